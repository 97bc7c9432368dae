"""Boxes in graph files and relation files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.graph_rows import graph_to_dict
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.graph_files import graph_files_in, is_graph_file, read_graphs
from relgraph.io.reading import section
from relgraph.io.relations import has_val, iter_relations, relation_format
from relgraph.regions.box_files import Classes, PhotoBoxes
from relgraph.selection import is_vetted


def _format(path: Path) -> tuple[str, Path]:
    """Tell the format as the readers of relations do. They do not know a graph without boxes."""
    try:
        return relation_format(path)
    except InputError:
        if path.is_file() and is_graph_file(path):
            return "graph", path
        raise


def is_graph_or_relations(path: Path, with_relations: bool) -> bool:
    """Whether a file or folder is read here.

    A COCO file has a reader of its own, which keeps its scores and its names' case. It is read
    here only if it has relations, and those are wanted.
    """
    if not (path.is_dir() or path.suffix.lower() in (".json", ".h5", ".hdf5")):
        return False
    try:
        kind, file = _format(path)
    except InputError:  # the readers of boxes will say what it is
        return False
    if kind != "COCO-style":
        return True
    related = section(file, "rel_categories") is not None or file.with_name("rel.json").is_file()
    return related and (with_relations or file != path)


def read_with_relations(path: Path, classes: Classes, to_learn: bool) -> Iterator[PhotoBoxes]:
    """Yield each image's boxes and relations; ``to_learn`` from, none of a test split."""
    kind, file = _format(path)
    if kind == "graph" and file == path:
        for each in graph_files_in(path):
            for graph in read_graphs(each):
                entry = _of_graph(each, graph_to_dict(graph), classes)
                entry.reviewed = is_vetted(graph) or (graph.reviewed and not entry.boxes)
                entry.fingerprint = graph.fingerprint
                yield entry
        return
    splits = [None] if not to_learn else ["train", "val"] if has_val(path) else ["train"]
    for split in splits:
        yield from (_of_image(file, image, classes) for image in iter_relations(path, split))


def _of_graph(file: Path, record: dict[str, Any], classes: Classes) -> PhotoBoxes:
    size = record["width"], record["height"]
    entry, numbers = PhotoBoxes(file, size, str(record["image_id"]), is_graph=True), {}
    entry.image_id = entry.stated_name
    for number, box in enumerate(record["boxes"]):
        if box["label"].strip() in ("", "unknown"):
            entry.left_out.append(("boxes without a name", f"box {number}"))
            continue
        place = len(entry.boxes)
        entry.add(f"box {number}", box["xyxy"], classes.number(box["label"]), box["score"])
        if len(entry.boxes) > place:
            numbers[number], entry.stated[place] = place, box["stated"]
    for r in record["relations"]:
        if r["subject"] in numbers and r["object"] in numbers:
            subject, obj = numbers[r["subject"]], numbers[r["object"]]
            if r["stated"]:
                entry.triples.append((subject, r["predicate"], obj))
            else:
                entry.guessed_pairs.append((subject, obj))
    return entry


def _of_image(file: Path, image: AnnotatedImage, classes: Classes) -> PhotoBoxes:
    entry = PhotoBoxes(file, image.size, image.file_name or image.image_id, reviewed=True)
    entry.image_id, numbers = image.image_id, {}
    for number, (xyxy, name) in enumerate(zip(image.boxes, image.labels, strict=True)):
        place = len(entry.boxes)
        entry.add(f"box {number} of image {image.image_id}", xyxy, classes.number(name))
        if len(entry.boxes) > place:
            numbers[number] = place
    entry.triples = [
        (numbers[s], p, numbers[o]) for s, p, o in image.triples if s in numbers and o in numbers
    ]
    return entry
