"""Finding and opening photos."""

import hashlib
import logging
import struct
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from relgraph.errors import InputError
from relgraph.io.ids import SUFFIXES, ByImage

log = logging.getLogger(__name__)

Photo = str | Path | Image.Image
UNREADABLE = {".heic", ".heif"}  # found all the same, so that they are named rather than missed
MAX_PIXELS = 150_000_000


def find_photos(paths: Iterable[str | Path]) -> dict[str, Path]:
    """Map ids to photos: a file's id is its name, or its path inside the folder that was given."""
    photos: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        for image_id, file in (_in_folder(path) if path.is_dir() else {path.name: path}).items():
            if photos.setdefault(image_id, file) != file and not photos[image_id].samefile(file):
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
        named = file.suffix.lower() in SUFFIXES | UNREADABLE and not hidden
        if named and (file.is_file() or not file.exists()):  # a dead link is a broken photo
            found[inside.as_posix()] = file
    if not found:
        raise InputError(f"{folder}: no photos in this folder ({', '.join(sorted(SUFFIXES))})")
    return found


def photos_for(
    file_names: Iterable[str], found: dict[str, Path], pair_lone: bool = True
) -> dict[str, Path]:
    """The photo for each of the file names that has one among those ``found``.

    With ``pair_lone``, one name and one photo go together, whatever the photo is called.
    """
    names = set(file_names)
    if pair_lone and len(names) == len(found) == 1:
        return dict(zip(names, found.values(), strict=True))
    paired = ByImage((name, name) for name in names).of_photos(found)
    files = {name: found[image_id] for image_id, name in paired.items()}
    by_id = ByImage(found.items())
    bare = (name for name in names - files.keys() if Path(name).suffix.lower() not in SUFFIXES)
    return files | {name: path for name in bare if (path := by_id.get(name))}


def photo_path(photo: Photo | None) -> str:
    """What a graph keeps of its photo. A Pillow image is not kept: graphs stay small."""
    return "" if photo is None or isinstance(photo, Image.Image) else str(Path(photo).absolute())


def photo_name(photo: Photo) -> str:
    return "photo" if isinstance(photo, Image.Image) else Path(photo).name


def open_photo(photo: Photo) -> Image.Image:
    """Return the photo as a viewer shows it: upright, in RGB, with white behind transparency."""
    too_large = f"has more than {MAX_PIXELS // 10**6} megapixels, the limit; scale it down"
    if isinstance(photo, Image.Image):
        if not 0 < photo.width * photo.height <= MAX_PIXELS:
            raise InputError(f"the photo {too_large if all(photo.size) else 'has no pixels'}")
        return _as_shown(photo)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of large sizes, and of skipped metadata
            Path(photo).open("rb") as file,  # given a name, Pillow garbles rotated grey TIFFs
            Image.open(file) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
                raise Image.UnidentifiedImageError
            return _as_shown(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"{photo}: {too_large}") from error
    except Image.UnidentifiedImageError as error:
        advice = "; convert it to JPEG" if Path(photo).suffix.lower() in UNREADABLE else ""
        raise InputError(f"{photo}: not a photo in a format that can be read{advice}") from error
    except (OSError, SyntaxError, ValueError, TypeError, RuntimeError, struct.error) as error:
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


def skip_broken(broken: Mapping[str, str], photos: int) -> None:
    """Warn of each broken photo. If all of the ``photos`` are, there is nothing to go on with."""
    if broken and len(broken) == photos:
        raise InputError(next(iter(broken.values())))
    for message in broken.values():
        log.warning("skipping %s", message)


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow's own conversion clips at 255
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(grey: np.ndarray) -> np.ndarray:
    """32-bit and float files state no range, so take the smallest usual one that holds them."""
    if grey.dtype.itemsize == 2:
        return (grey >> 8).astype(np.uint8)
    grey = np.nan_to_num(grey.astype(np.float32), posinf=0).clip(min=0)
    white = next(top for top in (1, 255, 65535, grey.max()) if grey.max() <= top)
    return (grey * (255 / white)).round().astype(np.uint8)


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
