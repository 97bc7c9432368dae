"""GQA's scene graphs."""

from collections.abc import Iterator
from pathlib import Path

from relgraph.io.relations.records import (
    AnnotatedImage,
    Faults,
    from_xywh,
    look_up,
    plain_name,
    stated_size,
)
from relgraph.io.relations.stream import entries


def read(path: Path, split: str | None, faults: Faults) -> Iterator[AnnotatedImage]:
    for image_id, row in entries(path):
        with faults.at(f"image {image_id}"):
            image = AnnotatedImage(image_id, file_name=f"{image_id}.jpg", size=stated_size(row))
            numbers = {}
            for key, box in row["objects"].items():
                with faults.at(f"image {image_id}, object {key}"):
                    xyxy = from_xywh([box[side] for side in "xywh"])
                    numbers[key] = image.add_box(xyxy, plain_name(box["name"]))
                    image.describe(numbers[key], box.get("attributes"))
            for key, subject in numbers.items():
                for number, relation in enumerate(row["objects"][key].get("relations", []), 1):
                    with faults.at(f"image {image_id}, object {key}, relation {number}"):
                        obj = look_up(numbers, relation["object"], "object")
                        image.triples.append((subject, plain_name(relation["name"]), obj))
            yield image
