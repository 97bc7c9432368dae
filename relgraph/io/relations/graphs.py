"""Our own graph files as annotations, such as those that were corrected in the studio."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.io.reading import Faults
from relgraph.io.relations.records import AnnotatedImage, four_numbers, plain_name

log = logging.getLogger(__name__)


def has_graphs(folder: Path) -> bool:
    from relgraph.io.graph_files import is_graph_file, json_files  # they import PyTorch

    return any(map(is_graph_file, json_files(folder)))


def read(path: Path, _split: str | None, faults: Faults) -> Iterator[AnnotatedImage]:
    """A graph file, or all those in a folder. Every relation counts, whatever its score."""
    from relgraph.io.export import graph_to_dict
    from relgraph.io.graph_files import is_graph_file, json_files, read_graphs

    guesses, homes = Counter[Path](), dict[str, Path]()
    for file in json_files(path):
        if file != path and not is_graph_file(file):
            log.warning("%s: left out, since it is no graph file", file)
            continue
        try:
            records = list(map(graph_to_dict, read_graphs(file)))
        except InputError as error:
            faults.add(str(file), ValueError(str(error).removeprefix(f"{file}: ")))
            continue
        guesses[file] = sum(r["score"] < 1 for own in records for r in own["relations"])
        for record in records:
            with faults.at(file.name, image=record["image_id"]):
                image = _image(record, faults)
                if homes.setdefault(image.image_id, file) != file:
                    raise ValueError(f"this image is in {homes[image.image_id]} too")
                yield image
    if guesses.total():
        log.warning(
            "%d relations are a model's guesses, since they score under 1, and count as true; "
            "most are in %s. Accept or delete them in `captioning studio`",
            *(guesses.total(), guesses.most_common(1)[0][0]),
        )


def _image(record: dict[str, Any], faults: Faults) -> AnnotatedImage:
    name = str(record["image_id"])
    image = AnnotatedImage(name, file_name=name, size=(record["width"], record["height"]))
    numbers = {}
    for number, box in enumerate(record["boxes"]):
        if box["label"].strip() in ("", "unknown"):
            faults.left_out["boxes without a name, and their relations"] += 1
        else:
            numbers[number] = image.add_box(four_numbers(box["xyxy"]), plain_name(box["label"]))
            image.describe(numbers[number], box.get("attributes"))
    image.triples = [
        (numbers[r["subject"]], plain_name(r["predicate"]), numbers[r["object"]])
        for r in record["relations"]
        if r["subject"] in numbers and r["object"] in numbers
    ]
    return image
