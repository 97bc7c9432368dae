"""Readers of relation annotations. The format is told from a file's first keys.

To add a format, write a ``Reader`` in one of this folder's files, and give it a line in ``SIGNS``.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.graph_rows import graph_to_dict
from relgraph.io.annotations import SHARES, AnnotatedImage, UnitCheck, four_numbers
from relgraph.io.graph_files import graph_files_in, is_graph_file, json_files, read_graphs
from relgraph.io.reading import Faults, events, section
from relgraph.io.relations import json_formats, visual_genome
from relgraph.io.relations.entities import find_entry, is_entities, read_entities, split_list
from relgraph.language.english import plain_name


def read_graph_files(path: Path, _split: str | None, faults: Faults) -> Iterator[AnnotatedImage]:
    """Read a graph file, or all those in a folder. A model's guesses are marked as such."""
    homes = dict[str, Path]()
    for file, graph in _graphs(path, faults):
        with faults.at(file.name, image=graph.image_id):
            image = _graph_image(graph_to_dict(graph), faults)
            image.graph_file, image.fingerprint = str(file), graph.fingerprint
            if homes.setdefault(image.image_id, file) != file:
                raise ValueError(f"this image is in {homes[image.image_id]} too")
            yield image


def _graphs(path: Path, faults: Faults) -> Iterator[tuple[Path, HeteroData]]:
    for file in graph_files_in(path):
        try:
            graphs = read_graphs(file)
        except InputError as error:
            faults.add(str(file), ValueError(str(error).removeprefix(f"{file}: ")))
        else:
            yield from ((file, graph) for graph in graphs)


def graphs_in(path: Path, split: str | None, skip_corrupt: bool) -> Iterator[HeteroData]:
    """Yield the graphs of data that is in graph files, as they are: with guesses and scores."""
    for part in _files(path, split) if path.is_dir() else [path]:
        faults = Faults(part, skip_corrupt)
        yield from (graph for _, graph in _graphs(part, faults))
        faults.report()


def _graph_image(record: dict[str, Any], faults: Faults) -> AnnotatedImage:
    name = str(record["image_id"])
    image = AnnotatedImage(name, file_name=name, size=(record["width"], record["height"]))
    image.reviewed, numbers = record["reviewed"], {}
    for number, box in enumerate(record["boxes"]):
        if box["label"].strip() in ("", "unknown"):
            faults.left_out["boxes without a name, and their relations"] += 1
        else:
            numbers[number] = image.add_box(four_numbers(box["xyxy"]), plain_name(box["label"]))
            image.describe(numbers[number], box.get("attributes"))
    for r in record["relations"]:
        if r["subject"] in numbers and r["object"] in numbers:
            if not r["stated"]:
                image.guesses.add(len(image.triples))
            predicate = plain_name(r["predicate"])
            image.triples.append((numbers[r["subject"]], predicate, numbers[r["object"]]))
    return image


Reader = Callable[[Path, str | None, Faults], Iterator[AnnotatedImage]]

# A format's name, its reader, and the keys that give it away inside these objects and lists.
SIGNS: list[tuple[str, Reader, str, set[str]]] = [
    ("COCO-style", json_formats.read_coco, "{", {"images", "categories"}),
    ("COCO-style", json_formats.read_coco, "{", {"rel_categories", "rel_annotations"}),
    ("PSG", json_formats.read_psg, "{", {"thing_classes", "stuff_classes", "predicate_classes"}),
    ("PSG", json_formats.read_psg, "{[{", {"pan_seg_file_name", "relations"}),
    ("PSG", json_formats.read_psg_record, "{", {"pan_seg_file_name", "segments_info"}),
    ("HICO-DET", json_formats.read_hico, "{[{", {"boxes_h", "hoi"}),
    ("VRD", json_formats.read_vrd, "{[{{", {"category"}),
    ("GQA", visual_genome.read_gqa, "{{", {"objects"}),
    ("Visual Genome", visual_genome.read_visual_genome, "[{", {"relationships"}),
    ("graph", read_graph_files, "{[{", {"xyxy"}),
    ("graph", read_graph_files, "[{[{", {"xyxy"}),
]
SPLITS = ("train", "val", "test")
WITH_SPLITS = ("vg-sgg.h5", "vg-sgg-with-attri.h5", "psg.json")
PER_FOLDER = "_annotations.coco.json"
WITHOUT_SPLITS = ("scene_graphs.json", "relationships.json", PER_FOLDER)
COMPANIONS = ("rel", "image_data", "attributes", "objects", "predicates", "VG-SGG-dicts")  # .json


def read_relations(
    path: Path, split: str | None = None, *, skip_corrupt: bool = False
) -> list[AnnotatedImage]:
    return list(iter_relations(path, split, skip_corrupt=skip_corrupt))


def iter_relations(
    path: Path, split: str | None = None, *, skip_corrupt: bool = False, verbatim: bool = False
) -> Iterator[AnnotatedImage]:
    """Yield the images of ``split``: train, val, test, or None for all.

    A folder has a file for each split, VG150 and PSG mark theirs, and Flickr30k Entities lists
    them. Other files are read whole, and so is a folder of graph files. ``verbatim`` leaves
    HICO-DET's names and repeated boxes as they are, for a run that began with them.
    """
    path, seen = _data_set(path), set[str]()
    for file in _files(path, split) if path.is_dir() else [path]:
        name, read = _recognise(file)
        faults, check = Faults(file, skip_corrupt), UnitCheck(file)
        with expecting(file, f"a {name} relation file"):
            for image in read(file, split, faults):
                if name == "HICO-DET" and not verbatim:
                    image = json_formats.merge_hico_boxes(image)
                _in_pixels(image, check)
                if file.name == PER_FOLDER and path not in (file, file.parent):
                    # Each split has its own photos, and may number them anew.
                    image.file_name = image.file_name and f"{file.parent.name}/{image.file_name}"
                    if image.image_id in seen:
                        image.image_id = f"{file.parent.name}/{image.image_id}"
                    seen.add(image.image_id)
                yield image
        faults.report()
        check.report()


def _in_pixels(image: AnnotatedImage, check: UnitCheck) -> None:
    remark = "; they are scaled to it" if image.size else ""
    if check.add(image.image_id, image.boxes, image.size, remark) == SHARES and image.size:
        w, h = image.size
        image.boxes = [(x1 * w, y1 * h, x2 * w, y2 * h) for x1, y1, x2, y2 in image.boxes]


def has_val(path: Path) -> bool:
    """Whether the data has a validation split of its own."""
    if _split_file(path := _data_set(path), "val"):
        return True
    file = _files(path, "train")[0] if path.is_dir() else path
    return _recognise(file)[0] == "VG150" and visual_genome.vg150_has_val(file)


def find_test_split(path: Path) -> Path | None:
    """Find the file that holds or marks the data's test split, if it has one."""
    if file := _split_file(path := _data_set(path), "test"):
        return file
    file = _files(path, "train")[0] if path.is_dir() else path
    return file if _marks_splits(file) else None


def _marks_splits(file: Path) -> bool:
    name, _ = _recognise(file)
    return name == "VG150" or (name == "PSG" and bool(section(file, "test_image_ids")))


def has_split(path: Path, split: str) -> bool:
    """Whether the data holds or marks this split, or is the file of it in its folder."""
    if _split_file(path := _data_set(path), split) or _split_file(path.parent, split) == path:
        return True
    return _marks_splits(relation_format(path)[1]) and (split != "val" or has_val(path))


def require_split(path: Path, split: str | None, advice: str) -> None:
    """Refuse a split that the data lacks, for which :func:`iter_relations` may give all images."""
    if split not in (None, *SPLITS):
        raise InputError(f"split must be train, val or test, not {split!r}")
    if split and not has_split(path, split):
        others = " and ".join(name for name in SPLITS if has_split(path, name))
        raise InputError(f"{path}: has no {split} split{others and ', only '}{others}; {advice}")


def relation_format(path: Path) -> tuple[str, Path]:
    """Name the format of a file or a folder, and return a file of it. Refuse any other."""
    file = _files(path, None)[0] if (path := _data_set(path)).is_dir() else path
    return _recognise(file)[0], file


def is_graph_folder(path: Path, split: str | None) -> bool:
    """Whether this is a folder that is read for its graph files."""
    return path.is_dir() and _files(path, split) == [path] and not is_entities(path)


def _data_set(path: Path) -> Path:
    """Return the path that is read: RelTR's ``rel.json`` stands for its folder."""
    apart = path.name == "rel.json" and path.is_file() and _split_file(path.parent, "train")
    return path.parent if apart and section(path, "images") is None else path


def split_folders(split: str) -> tuple[str, ...]:
    """The names that a split's own folder may have."""
    return ("val", "valid") if split == "val" else (split,)


def _split_file(path: Path, split: str) -> Path | None:
    """Find the file that holds a folder's ``train``, ``val`` or ``test`` split, if any."""
    if is_entities(path):
        return split_list(path, split)
    names = ["{}.json", "annotations_{}.json", "{}_scenegraphs.json", "instances_{}2015.json"]
    inner = filter(Path.is_file, (path / folder / PER_FOLDER for folder in split_folders(split)))
    return find_entry(path, [name.format(split) for name in names]) or next(inner, None)


def _files(folder: Path, split: str | None) -> list[Path]:
    """List what to read for a folder's split: its files or, for two formats, the folder itself."""
    if is_entities(folder):
        return [folder]
    splits = (split,) if split else SPLITS
    if files := [file for name in splits if (file := _split_file(folder, name))]:
        return files
    if file := find_entry(folder, WITH_SPLITS + (WITHOUT_SPLITS if "train" in splits else ())):
        return [file]
    if any(map(is_graph_file, json_files(folder))):
        return [folder]
    found = ", ".join(sorted(file.name for file in folder.glob("[!.]*"))[:6]) or "nothing"
    raise InputError(
        f"{folder}: has no {splits[0]}.json, annotations_{splits[0]}.json or "
        f"{splits[0]}/{PER_FOLDER}, but {found}; name the file itself"
    )


def _recognise(path: Path) -> tuple[str, Reader]:
    """Tell a file's or a folder's format. Return its name and its reader."""
    if is_entities(path):
        return "Flickr30k Entities", read_entities
    if path.is_dir():
        return "graph", read_graph_files
    if path.suffix.lower() in (".h5", ".hdf5"):
        if not path.exists():
            raise InputError(f"{path}: No such file or directory")
        return "VG150", visual_genome.read_vg150
    inside, found = "", dict[str, None]()
    for event, value in events(path):
        if event in ("start_map", "start_array"):
            inside += "{" if event == "start_map" else "["
        elif event in ("end_map", "end_array"):
            inside = inside[:-1]
        elif event == "map_key":
            if inside == "{" and value == "idx_to_label":
                raise InputError(f"{path}: holds only VG150's names; give VG-SGG.h5, beside it")
            if len(found) < 8 and inside in ("{", "[{"):
                found[f"{value!r:.40}"] = None
            for name, read, place, keys in SIGNS:
                if inside == place and value in keys:
                    return name, read
    raise InputError(
        f"{path}: not a relation file in a known format (COCO-style, RelTR, VRD, Visual Genome, "
        "VG150, GQA, PSG, HICO-DET, graph files or a Flickr30k Entities folder). Its keys are "
        f"{', '.join(found) or 'none'}; docs/relation-files.md has the layouts"
    )
