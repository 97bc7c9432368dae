"""The user's own boxes, in place of a detector."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from PIL import Image

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, sides
from relgraph.io.annotations import SHARES, UnitCheck, misfit, warn_of_misfit
from relgraph.io.fingerprint import fingerprint, require_match, same_photo
from relgraph.io.folder_names import (
    absolute,
    differ_in_topic,
    in_other_folder,
    labels_other_folder,
    topic,
)
from relgraph.io.ids import SUFFIXES, ByImage, base_name, example_with_hint
from relgraph.io.photos import full_size
from relgraph.io.reading import head
from relgraph.io.triplet_files import is_triplet_file
from relgraph.regions.box_files import FORMATS, Classes, PhotoBoxes
from relgraph.regions.box_files.json_xml import is_for_one_photo, read_json_boxes, read_xml
from relgraph.regions.box_files.relation_files import is_graph_or_relations, read_with_relations
from relgraph.regions.box_files.tables import read_table
from relgraph.regions.box_files.yolo import has_rows, read_text_files
from relgraph.regions.detectors import Detections, clipped

log = logging.getLogger(__name__)

_PHOTO_FOLDERS = ("images", "JPEGImages", "photos")
_IN_FOLDERS = (".xml", ".txt", ".json")  # where a photo has several, the first counts
_ONE_FOR_ALL = (".json", ".csv", ".tsv")


class OwnBoxes:
    """The boxes of each of the ``photos`` that the files list, under one list of classes.

    Every box is kept, in the file's order, but for those that a warning counts. If they are read
    ``to_learn`` from, they have their relations, and a data set's test split is left out.
    """

    def __init__(
        self, paths: Sequence[Path], photos: Mapping[str, Path], *, to_learn: bool = False
    ) -> None:
        self._classes = Classes()
        self.files: list[Path] = []
        pairing = Pairing()
        for path in paths:
            inside = list(_label_files(path)) if path.is_dir() else []
            if all(
                file.suffix.lower() == ".txt" and not has_rows(file) for file in inside
            ) and is_graph_or_relations(path, to_learn):
                entries = list(read_with_relations(path, self._classes, to_learn))
                pairing.add(entries, path)
                self.files += dict.fromkeys(entry.file for entry in entries)
            elif path.is_dir():
                for file in inside:
                    pairing.add(self._read_in_folder(file), path)
                    self.files.append(file)
            else:
                pairing.add(self._read_file(path, photos), path.parent)
                self.files.append(path)
        listed = pairing.names()
        self._listed, self._where = ByImage(listed.items()), ", ".join(map(str, paths))
        self.found = pairing.of_photos(photos)
        lacking = [image_id for image_id in photos if image_id not in self.found]
        if not self.found:
            raise _nothing_found(paths, listed, lacking)
        if self._read_text_files() and lacking and not to_learn:  # so YOLO marks an empty photo
            message = "%s: has no labels for %d photos, such as %s; they get no boxes"
            log.warning(message, paths[0], len(lacking), example_with_hint(lacking, listed))
            paired = set(self.found.values())
            if unused := [e.file for e in listed.values() if e not in paired and has_rows(e.file)]:
                log.warning(
                    "left out %d label files without a photo, such as %s", len(unused), unused[0]
                )
            self.found |= dict.fromkeys(lacking, PhotoBoxes(paths[0]))
        self.classes = tuple(self._classes)
        self._report(paths[0])

    def fingerprint(self, image_id: str) -> str:
        """Return text that changes whenever this photo's boxes do."""
        entry = self.found.get(image_id)
        parts = entry and [entry.size, entry.boxes, entry.labels, entry.scores, entry.fault]
        return json.dumps([self.classes, parts])

    def stated(self, image_id: str) -> torch.Tensor:
        """Whether a person drew each of the photo's boxes: those that their file gives no score."""
        return torch.tensor(self.found[image_id].stated, dtype=torch.bool)

    def __call__(self, image_id: str, photo: Image.Image) -> Detections:
        """Return the photo's boxes, scaled to it if it is a resized copy of the annotated one."""
        if (entry := self.found.get(image_id)) is None:
            near = self._listed.near(image_id)
            raise InputError(
                f"{image_id}: no file_name in {self._where} fits this photo alone{near}"
            )
        where, size = f"{image_id}: in {entry.file},", entry.size or full_size(photo)
        if entry.fault:
            raise InputError(f"{where} {entry.fault}")
        if entry.is_graph:
            require_match(entry.file, entry.fingerprint, entry.size, photo)
        if len(entry.boxes) > MAX_BOXES:
            raise InputError(f"{where} it has {len(entry.boxes)} boxes; the limit is {MAX_BOXES}")
        try:
            xyxy = on_photo(torch.tensor(entry.boxes).reshape(-1, 4), size, photo)
        except InputError as error:
            raise InputError(f"{where} {error}") from error
        if not entry.size:  # else they have been checked
            warn_of_misfit(f"{entry.file}, image {image_id}", entry.boxes, size)
        label = torch.tensor(entry.labels, dtype=torch.long)
        return Detections(xyxy, label, torch.tensor(entry.scores))

    def _read_in_folder(self, file: Path) -> PhotoBoxes | list[PhotoBoxes]:
        """Read one of a folder's label files. A fault in it stops only its own photo."""
        if file.suffix.lower() == ".txt":  # read once it has a photo: others are lists and notes
            return PhotoBoxes(file)
        if file.suffix.lower() == ".xml":
            return read_xml(file, self._classes)
        try:
            return read_json_boxes(file, self._classes)
        except InputError as error:
            return PhotoBoxes(file, fault=str(error).removeprefix(f"{file}: "))

    def _read_file(self, file: Path, photos: Mapping[str, Path]) -> PhotoBoxes | list[PhotoBoxes]:
        if (suffix := file.suffix.lower()) == ".xml":
            return read_xml(file, self._classes)
        if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".zip", *SUFFIXES):
            raise InputError(f"{file}: {suffix} files are not read. {FORMATS}")
        if is_triplet_file(file):
            raise InputError(f"{file}: is an export for other tools; give the graph's JSON file")
        start = "".join(line for _, line in head(file)).lstrip()
        if suffix == ".txt" and (not start or has_rows(file)):
            return PhotoBoxes(file)
        if suffix == ".json" or start.startswith(("[", "{")):
            return read_json_boxes(file, self._classes)
        return read_table(file, self._classes, photos)

    def _read_text_files(self) -> bool:
        """Return whether any photo has one."""
        folders = defaultdict[Path, list[PhotoBoxes]](list)
        for entry in self.found.values():
            if entry.file.suffix.lower() == ".txt":
                folders[entry.file.parent].append(entry)
        for folder, entries in folders.items():
            self.files += read_text_files(folder, entries, self._classes)
        return bool(folders)

    def _report(self, path: Path) -> None:
        check, left_out = UnitCheck(path), defaultdict[str, list[str]](list)
        for image_id, entry in self.found.items():
            check.add(image_id, entry.boxes, entry.size)
            for kind, place in entry.left_out:
                left_out[kind].append(f"{place} in {entry.file}")
        for kind, places in left_out.items():
            log.warning("left out %d %s, such as %s", len(places), kind, places[0])
        check.report()


def _label_files(folder: Path) -> Iterator[Path]:
    """Yield the files that may each hold one photo's boxes, the preferred formats first."""
    files = sorted(folder.rglob("[!.]*"))
    for suffix in _IN_FOLDERS:
        for file in (f for f in files if f.suffix.lower() == suffix and f.is_file()):
            if is_for_one_photo(file) if suffix == ".json" else not is_triplet_file(file):
                yield file


def on_photo(given: torch.Tensor, size: tuple[float, ...], photo: Image.Image) -> torch.Tensor:
    """Scale the boxes of an image of ``size`` to the photo. Refuse those that cannot be its own."""
    actual = full_size(photo)
    if size != actual and size == actual[::-1]:
        raise InputError(
            "its width and height are swapped; "
            "the boxes must be those of the upright photo, after EXIF rotation"
        )
    if misfit(given.tolist(), size) == SHARES:
        raise InputError("its boxes are shares of the photo; give them in pixels")
    xyxy = clipped(given * (torch.tensor(actual) / torch.tensor(size)).tile(2), actual)
    if (outside := ~(sides(xyxy) > 0).all(-1)).any():
        raise InputError(f"the box at {given[outside][0, :2].tolist()} lies outside it")
    return xyxy


def _nothing_found(
    paths: Sequence[Path], listed: Mapping[str, PhotoBoxes], photos: Sequence[str]
) -> InputError:
    """Say what the files hold instead."""
    for entry in listed.values():
        if entry.fault and not entry.stated_name and entry.file in paths:
            return InputError(f"{entry.file}: {entry.fault}")
    message = f"{', '.join(map(str, paths))}: lists none of these photos"
    message += f", such as {example_with_hint(photos or ['any'], listed)}"
    inside = sorted(
        f for path in paths if path.is_dir() for f in path.rglob("[!.]*") if f.is_file()
    )
    if not inside and any(entry.stated_name for entry in listed.values()):
        return InputError(f"{message}; its names are like {next(iter(listed))}")
    if kinds := Counter(file.suffix.lower() or file.name for file in inside):
        counts = (f"{count} {suffix}" for suffix, count in kinds.most_common(5))
        message += f". The files there are {', '.join(counts)}"
    tables = (file for file in inside if file.suffix.lower() in _ONE_FOR_ALL)
    if whole := next((file for file in tables if not is_triplet_file(file)), None):
        message += f"; if {whole} has the boxes, name that file itself"
    return InputError(f"{message}. {FORMATS}")


class Pairing:
    """Collects what the readers give, and pairs it with photos."""

    def __init__(self) -> None:
        self._listed: dict[str, PhotoBoxes] = {}
        self._files: dict[str, PhotoBoxes] = {}
        self._inside: dict[PhotoBoxes, str] = {}
        # Each by the labels' and the photos' folder
        self._for_other_folder, self._homes = cache(labels_other_folder), cache(_other_homes)
        self._rivals: dict[tuple[Path, Path], Path | None] = {}

    def add(self, found: PhotoBoxes | list[PhotoBoxes], given: Path) -> None:
        """Add the photos that a file lists by name, or one photo's file in the folder ``given``.

        Of ``a.xml`` and ``a.txt``, the first counts.
        """
        if isinstance(found, list):
            for entry in found:
                if self._listed.setdefault(entry.stated_name, entry) is not entry:
                    raise InputError(f"{entry.file}: image {entry.stated_name} is listed twice")
        elif self._files.setdefault(_photo_path(found.file), found) is found:
            self._inside[found] = found.file.relative_to(given).as_posix()

    def names(self) -> dict[str, PhotoBoxes]:
        """Return the names that messages give: as stated, or a file's path without its suffix."""
        files = {entry.file.with_suffix("").as_posix(): entry for entry in self._inside}
        return files | self._listed

    def of_photos(self, photos: Mapping[str, Path]) -> dict[str, PhotoBoxes]:
        """Pair photos with boxes. A file's name beats the one inside, which may be stale."""
        found = ByImage(self._listed.items()).of_photos(photos)
        for image_id, entry in found.items():
            self._require_same_folder(entry, photos[image_id])
        if not self._files:
            return found

        def pair(named: Iterable[tuple[str, PhotoBoxes]], paths: Mapping[str, Path]) -> None:
            if len(found) == len(photos):
                return
            taken, known = set(found.values()), ByImage(named)
            for key, entry in known.of_photos(paths, any_folder=True).items():
                if key not in found and entry not in taken and self._fits(entry, key, photos[key]):
                    found[key] = entry

        pair(self._files.items(), photos)
        files, by_topic = self._files.values(), {key: _by_topic(p) for key, p in photos.items()}
        pair(((_by_topic(e.file).with_suffix("").as_posix(), e) for e in files), by_topic)
        taken = set(found.values())
        pair(((_stated_path(e), e) for e in files if e.stated_name and e not in taken), by_topic)
        return {key: found[key] for key in photos if key in found}

    def _fits(self, entry: PhotoBoxes, image_id: str, photo: Path) -> bool:
        """Whether one photo's file may be for the photo's folder."""
        return not (
            self._for_other_folder(entry.file.parent, photo.parent)
            or in_other_folder(self._inside[entry], image_id, photo)
            or self._rival(entry.file.parent, photo)
        )

    def _require_same_folder(self, entry: PhotoBoxes, photo: Path) -> None:
        """Refuse a file that lies with other photos of these names, unless it names this folder."""
        if rival := self._rival(entry.file.parent, photo):
            folder = next(filter(None, map(topic, reversed(absolute(photo).parent.parts))), "")
            if folder not in topic(f"{entry.file.stem} {entry.stated_name.rpartition('.')[0]}"):
                raise InputError(
                    f"{entry.file}: lies with {rival}, which is another picture than {photo}. "
                    f"Give those photos; or, if the boxes are for these, move it to {photo.parent}"
                )

    def _rival(self, labels: Path, photo: Path) -> Path | None:
        """Return a different picture of this name that lies with the labels.

        The first namesake that is found decides for the photo's whole folder.
        """
        if (folders := (labels, photo.parent)) not in self._rivals:
            for namesake in (home / photo.name for home in self._homes(*folders)):
                with suppress(InputError):  # it is not there, or cannot be read
                    same = same_photo(fingerprint(namesake), fingerprint(photo))
                    self._rivals[folders] = None if same else namesake
                    break
        return self._rivals.get(folders)


def _other_homes(labels: Path, photos: Path) -> list[Path]:
    """Return where a folder of labels would have its photos, if ``photos`` has another topic."""
    if not differ_in_topic(labels, photos):
        return []
    labels = absolute(labels)
    above = labels if topic(labels.name) else labels.parent
    homes = [labels, _photo_folder(labels), *(above / name for name in _PHOTO_FOLDERS)]
    return [] if absolute(photos) in homes else list(filter(Path.is_dir, dict.fromkeys(homes)))


def _photo_folder(labels: Path) -> Path:
    """Return the photos' folder for one of labels: ``images/train`` for ``labels/train``."""
    partners = {"labels": "images", "Annotations": "JPEGImages"}
    return Path(*(partners.get(part, part) for part in absolute(labels).parts))


def _photo_path(file: Path) -> str:
    """Return the path of a label file's photo, without a suffix."""
    return (_photo_folder(file.parent) / file.stem).as_posix()


def _stated_path(entry: PhotoBoxes) -> str:
    return (_by_topic(entry.file).parent / base_name(entry.stated_name)).as_posix()


def _by_topic(file: Path) -> Path:
    """Return a path of topics, the same for ``train/labelTxt/a`` and ``train_images/a``."""
    return Path("/", *filter(None, map(topic, absolute(file).parent.parts)), file.name)
