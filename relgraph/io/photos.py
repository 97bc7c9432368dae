"""Finding and opening photos."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relgraph.errors import InputError

Photo = str | Path | Image.Image
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"}


def find_photos(paths: Iterable[str | Path]) -> dict[str, Path]:
    """Map ids to photos: a file's id is its name, or its path inside the folder that was given."""
    photos: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        for image_id, file in (_in_folder(path) if path.is_dir() else {path.name: path}).items():
            if not photos.setdefault(image_id, file).samefile(file):
                raise InputError(
                    f"{photos[image_id]} and {file} would both be called {image_id!r}; "
                    "give a folder that holds them both"
                )
    return photos


def _in_folder(folder: Path) -> dict[str, Path]:
    found = {}
    for file in sorted(folder.rglob("*")):
        inside = file.relative_to(folder)
        hidden = any(part.startswith(".") for part in inside.parts)
        if file.suffix.lower() in SUFFIXES and not hidden and file.is_file():
            found[inside.as_posix()] = file
    if not found:
        raise InputError(f"{folder}: no photos in this folder ({', '.join(sorted(SUFFIXES))})")
    return found


def photo_name(photo: Photo) -> str:
    return "photo" if isinstance(photo, Image.Image) else Path(photo).name


def open_photo(photo: Photo) -> Image.Image:
    """Return the photo as a viewer shows it: upright, in RGB, with white behind transparency."""
    if isinstance(photo, Image.Image):
        return _as_shown(photo)
    try:
        with Image.open(photo) as image:
            return _as_shown(image)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{photo}: not a photo in a format that can be read") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{photo}: cannot read this photo: {cause}") from error


def readable_photos(
    photos: Iterable[tuple[str, Path]], broken: dict[str, str]
) -> Iterator[tuple[str, Image.Image]]:
    """Open each photo in turn; for one that is broken, put a message in ``broken`` and go on."""
    for image_id, path in photos:
        try:
            if image_id != image_id.encode(errors="replace").decode():
                raise InputError(f"{str(path)!a}: its name is not valid Unicode; rename it")
            yield image_id, open_photo(path)
        except InputError as error:
            broken[image_id] = str(error)


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
