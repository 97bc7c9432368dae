"""HICO-DET, in Frederic Zhang's conversion."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from relgraph.io.ids import as_id
from relgraph.io.reading import Faults, rows, section
from relgraph.io.relations.records import (
    AnnotatedImage,
    from_corner_pixels,
    look_up,
    numbered,
    stated_size,
)


def read(path: Path, split: str | None, faults: Faults) -> Iterator[AnnotatedImage]:
    """Each pair has its own two boxes, so equal ones are one object. The subject is a person."""
    classes, verbs = (numbered(section(path, key)) for key in ("objects", "verbs"))
    lists = (rows(path, key) for key in ("annotation", "filenames", "size"))
    for (place, row), (_, name), (_, size) in zip(*lists, strict=True):
        with faults.at(place, image=name):
            sides = dict(zip(("width", "height"), size, strict=True))
            image = AnnotatedImage(as_id(name), file_name=as_id(name), size=stated_size(sides))
            pairs = zip(
                *(row[key] for key in ("boxes_h", "boxes_o", "object", "verb")), strict=True
            )
            box_for = cache(image.add_box)
            for number, (human, thing, label, verb) in enumerate(pairs, start=1):
                with faults.at(f"{place}, pair {number}", image=name):
                    subject = box_for(from_corner_pixels(human), "person")
                    obj = box_for(from_corner_pixels(thing), look_up(classes, label, "object"))
                    if (predicate := look_up(verbs, verb, "verb")) != "no_interaction":
                        image.triples.append((subject, predicate, obj))
            yield image
