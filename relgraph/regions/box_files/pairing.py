"""Finding each photo's boxes, among files that are named after photos and files that list them."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from relgraph.errors import InputError
from relgraph.io.fingerprint import fingerprint, same_photo
from relgraph.io.folders import (
    absolute,
    differ_in_subject,
    in_other_folder,
    labels_other_folder,
    subject,
)
from relgraph.io.ids import ByImage
from relgraph.regions.box_files.records import PhotoBoxes


class Pairing:
    """Collects what the readers give, and pairs it with photos."""

    def __init__(self) -> None:
        self._listed: dict[str, PhotoBoxes] = {}
        self._files: dict[str, PhotoBoxes] = {}
        self._inside: dict[PhotoBoxes, str] = {}
        self._apart: dict[tuple[Path, Path], bool] = {}  # by the labels' and the photos' folder

    def add_listed(self, entries: Sequence[PhotoBoxes]) -> None:
        """Add photos that a file lists by name."""
        for entry in entries:
            if self._listed.setdefault(entry.stated_name, entry) is not entry:
                raise InputError(f"{entry.file}: image {entry.stated_name} is listed twice")

    def add_file(self, entry: PhotoBoxes, given: Path) -> None:
        """Add one photo's file, in the folder ``given``. Of ``a.xml`` and ``a.txt``, the first."""
        if self._files.setdefault(_photo_path(entry.file), entry) is entry:
            self._inside[entry] = entry.file.relative_to(given).as_posix()

    def names(self) -> dict[str, PhotoBoxes]:
        """The names that messages give: as stated, or a file's path without its suffix."""
        files = {entry.file.with_suffix("").as_posix(): entry for entry in self._inside}
        return files | self._listed

    def of_photos(self, photos: Mapping[str, Path]) -> dict[str, PhotoBoxes]:
        """Each photo's boxes. A file's name counts before the one inside, which may be stale."""
        found = ByImage(self._listed.items()).of_photos(photos)
        if not self._files:
            return found

        def pair(
            entries: Sequence[PhotoBoxes],
            name_of: Callable[[PhotoBoxes], str],
            paths: Mapping[str, Path] = photos,
        ) -> None:
            if len(found) == len(photos):
                return
            taken, known = set(found.values()), ByImage((name_of(e), e) for e in entries)
            for key, entry in known.of_photos(paths, any_folder=True).items():
                if key not in found and entry not in taken and self._fits(entry, key, photos[key]):
                    found[key] = entry

        files = list(self._files.values())
        pair(files, lambda entry: _photo_path(entry.file))
        by_subject = {key: _by_subject(path) for key, path in photos.items()}
        pair(files, lambda entry: _by_subject(entry.file).with_suffix("").as_posix(), by_subject)
        taken = set(found.values())
        stale = [entry for entry in files if entry.stated_name and entry not in taken]
        pair(stale, _stated_path, by_subject)
        return {key: found[key] for key in photos if key in found}

    def _fits(self, entry: PhotoBoxes, image_id: str, photo: Path) -> bool:
        """Whether the labels may be for the photo's folder. One photo is looked at for each."""
        if (folders := (entry.file.parent, photo.parent)) not in self._apart:
            self._apart[folders] = differ_in_subject(*folders) and (
                labels_other_folder(*folders) or _has_other_photo(entry.file, photo)
            )
        return not (self._apart[folders] or in_other_folder(self._inside[entry], image_id, photo))


def _has_other_photo(labels: Path, photo: Path) -> bool:
    """Whether a different picture of this name lies beside the labels, or in their ``images``."""
    for place in (absolute(labels).with_suffix("").as_posix(), _photo_path(labels)):
        with suppress(InputError):  # it is not there, or cannot be read
            return not same_photo(fingerprint(Path(place + photo.suffix)), fingerprint(photo))
    return False


def _photo_path(file: Path) -> str:
    """``labels/train/a.txt`` is for ``images/train/a``, with any suffix."""
    name = absolute(file).with_suffix("").as_posix()
    return re.sub("/Annotations(?=/)", "/JPEGImages", re.sub("/labels(?=/)", "/images", name))


def _stated_path(entry: PhotoBoxes) -> str:
    file_name = entry.stated_name.replace("\\", "/").rpartition("/")[2]
    return (_by_subject(entry.file).parent / file_name).as_posix()


def _by_subject(file: Path) -> Path:
    """The same for ``train/labelTxt/a`` and ``train_images/a``."""
    return Path("/", *filter(None, map(subject, absolute(file).parent.parts)), file.name)
