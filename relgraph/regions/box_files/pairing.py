"""Finding each photo's boxes, among files that are named after photos and files that list them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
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

_PHOTO_FOLDERS = ("images", "JPEGImages", "photos")


class Pairing:
    """Collects what the readers give, and pairs it with photos."""

    def __init__(self) -> None:
        self._listed: dict[str, PhotoBoxes] = {}
        self._files: dict[str, PhotoBoxes] = {}
        self._inside: dict[PhotoBoxes, str] = {}
        # Each by the labels' and the photos' folder
        self._for_other_folder, self._homes = cache(labels_other_folder), cache(_other_homes)
        self._rivals: dict[tuple[Path, Path], Path | None] = {}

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
        for image_id, entry in found.items():
            self._require_same_folder(entry, photos[image_id])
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
        """Whether one photo's file may be for the photo's folder."""
        return not (
            self._for_other_folder(entry.file.parent, photo.parent)
            or in_other_folder(self._inside[entry], image_id, photo)
            or self._rival(entry.file.parent, photo)
        )

    def _require_same_folder(self, entry: PhotoBoxes, photo: Path) -> None:
        """Refuse a file that lies with other photos of these names, unless it names this folder."""
        if rival := self._rival(entry.file.parent, photo):
            folder = next(filter(None, map(subject, reversed(absolute(photo).parent.parts))), "")
            if folder not in subject(f"{entry.file.stem} {entry.stated_name.rpartition('.')[0]}"):
                raise InputError(
                    f"{entry.file}: lies with {rival}, which is another picture than {photo}. "
                    f"Give those photos; or, if the boxes are for these, move it to {photo.parent}"
                )

    def _rival(self, labels: Path, photo: Path) -> Path | None:
        """A different picture of this name that lies with the labels.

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
    """Where the photos of a folder of labels would lie, if ``photos`` has another subject."""
    if not differ_in_subject(labels, photos):
        return []
    labels = absolute(labels)
    above = labels if subject(labels.name) else labels.parent
    homes = [labels, _photo_folder(labels), *(above / name for name in _PHOTO_FOLDERS)]
    return [] if absolute(photos) in homes else list(filter(Path.is_dir, dict.fromkeys(homes)))


def _photo_folder(labels: Path) -> Path:
    """``labels/train`` is for ``images/train``."""
    partners = {"labels": "images", "Annotations": "JPEGImages"}
    return Path(*(partners.get(part, part) for part in absolute(labels).parts))


def _photo_path(file: Path) -> str:
    """The path of a label file's photo, without a suffix."""
    return (_photo_folder(file.parent) / file.stem).as_posix()


def _stated_path(entry: PhotoBoxes) -> str:
    file_name = entry.stated_name.replace("\\", "/").rpartition("/")[2]
    return (_by_subject(entry.file).parent / file_name).as_posix()


def _by_subject(file: Path) -> Path:
    """The same for ``train/labelTxt/a`` and ``train_images/a``."""
    return Path("/", *filter(None, map(subject, absolute(file).parent.parts)), file.name)
