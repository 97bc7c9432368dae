"""Readers of labelled boxes. The format is told from the suffix and the content."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from relgraph.errors import InputError
from relgraph.io.ids import SUFFIXES, ByImage, telling
from relgraph.io.reading import head
from relgraph.io.units import FileCheck
from relgraph.regions.box_files.json_files import is_for_one_photo, read_json_boxes
from relgraph.regions.box_files.pairing import Pairing
from relgraph.regions.box_files.records import FORMATS, Classes, PhotoBoxes
from relgraph.regions.box_files.tables import read_table
from relgraph.regions.box_files.text_files import has_rows, read_text_files
from relgraph.regions.box_files.xml_files import read_xml

log = logging.getLogger(__name__)

_IN_FOLDERS = (".xml", ".txt", ".json")  # where a photo has several, the first counts
_ONE_FOR_ALL = (".json", ".csv", ".tsv")


class BoxFiles:
    """The boxes of each of the ``photos`` that the files list, under one list of classes."""

    def __init__(self, paths: Sequence[Path], photos: Mapping[str, Path]) -> None:
        self.classes = Classes()
        self.files: list[Path] = []
        self._pairing = Pairing()
        for path in paths:
            if path.is_dir():
                self._read_folder(path)
            else:
                self._add(self._read_file(path, photos), path, path.parent)
        listed = self._pairing.names()
        self.names = ByImage(listed.items())
        self.found = self._pairing.of_photos(photos)
        lacking = [image_id for image_id in photos if image_id not in self.found]
        if not self.found:
            raise _nothing_found(paths, listed, lacking)
        if self._read_text_files() and lacking:  # so YOLO marks a photo without objects
            message = "%s: has no labels for %d photos, such as %s; they get no boxes"
            log.warning(message, paths[0], len(lacking), telling(lacking, listed))
            paired = set(self.found.values())
            if unused := [e.file for e in listed.values() if e not in paired and has_rows(e.file)]:
                log.warning(
                    "left out %d label files without a photo, such as %s", len(unused), unused[0]
                )
            self.found |= dict.fromkeys(lacking, PhotoBoxes(paths[0]))
        self._report(paths[0])

    def _read_folder(self, folder: Path) -> None:
        files = sorted(folder.rglob("[!.]*"))
        for suffix in _IN_FOLDERS:
            for file in (f for f in files if f.suffix.lower() == suffix and f.is_file()):
                if suffix == ".txt":  # read once it has a photo: the others are lists and notes
                    self._add(PhotoBoxes(file), file, folder)
                elif suffix == ".xml":
                    self._add(read_xml(file, self.classes), file, folder)
                elif is_for_one_photo(file):
                    try:
                        found = read_json_boxes(file, self.classes)
                    except InputError as error:
                        found = PhotoBoxes(file, fault=str(error).removeprefix(f"{file}: "))
                    self._add(found, file, folder)

    def _read_file(self, file: Path, photos: Mapping[str, Path]) -> PhotoBoxes | list[PhotoBoxes]:
        if (suffix := file.suffix.lower()) == ".xml":
            return read_xml(file, self.classes)
        if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".zip", *SUFFIXES):
            raise InputError(f"{file}: {suffix} files are not read. {FORMATS}")
        start = "".join(line for _, line in head(file)).lstrip()
        if suffix == ".txt" and (not start or has_rows(file)):
            return PhotoBoxes(file)
        if suffix == ".json" or start.startswith(("[", "{")):
            return read_json_boxes(file, self.classes)
        return read_table(file, self.classes, photos)

    def _add(self, found: PhotoBoxes | list[PhotoBoxes], file: Path, folder: Path) -> None:
        if isinstance(found, list):
            self._pairing.add_listed(found)
        else:
            self._pairing.add_file(found, folder)
        self.files.append(file)

    def _read_text_files(self) -> bool:
        """Return whether any photo has one."""
        folders = defaultdict[Path, list[PhotoBoxes]](list)
        for entry in self.found.values():
            if entry.file.suffix.lower() == ".txt":
                folders[entry.file.parent].append(entry)
        for folder, entries in folders.items():
            self.files += read_text_files(folder, entries, self.classes)
        return bool(folders)

    def _report(self, path: Path) -> None:
        check, left_out = FileCheck(path), defaultdict[str, list[str]](list)
        for image_id, entry in self.found.items():
            check.add(image_id, entry.boxes, entry.size)
            for kind, place in entry.left_out:
                left_out[kind].append(f"{place} in {entry.file}")
        for kind, places in left_out.items():
            log.warning("left out %d %s, such as %s", len(places), kind, places[0])
        check.report()


def _nothing_found(
    paths: Sequence[Path], listed: Mapping[str, PhotoBoxes], photos: Sequence[str]
) -> InputError:
    """Say what the files hold instead."""
    for entry in listed.values():
        if entry.fault and not entry.stated_name and entry.file in paths:
            return InputError(f"{entry.file}: {entry.fault}")
    message = f"{', '.join(map(str, paths))}: lists none of these photos"
    message += f", such as {telling(photos or ['any'], listed)}"
    inside = sorted(
        f for path in paths if path.is_dir() for f in path.rglob("[!.]*") if f.is_file()
    )
    if not inside and any(entry.stated_name for entry in listed.values()):
        return InputError(f"{message}; its names are like {next(iter(listed))}")
    if kinds := Counter(file.suffix.lower() or file.name for file in inside):
        counts = (f"{count} {suffix}" for suffix, count in kinds.most_common(5))
        message += f". The files there are {', '.join(counts)}"
    if whole := next((file for file in inside if file.suffix.lower() in _ONE_FOR_ALL), None):
        message += f"; if {whole} has the boxes, name that file itself"
    return InputError(f"{message}. {FORMATS}")
