"""A photo's fingerprint, by which a graph knows its photo in any size, shape and compression.

It is the photo in grey, 16 pixels square. ``tools/check_fingerprints.py`` measures the limits.
"""

import base64
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from relgraph.errors import InputError
from relgraph.io.photos import Photo, full_size, open_photo, photo_file

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData

SIDE = 16
MAX_DISTANCE = 0.25
MAX_SPOT = 40  # grey levels at any one place, as where a fixed camera sees another object
NOISE = 1.0  # grey levels; fainter detail counts for little
MAX_SHADE = 16  # grey levels between two photos that have no detail to go by
TURN_RATIO = 0.5  # a photo is turned if turning it back leaves less than this of its distance
TURN_MARGIN = 0.01  # so that a symmetric photo is not


def fingerprint(photo: Photo) -> str:
    """The fingerprint of a photo as a viewer shows it, after EXIF rotation."""
    small = open_photo(photo).convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return base64.b64encode(small.tobytes()).decode()


def checked_fingerprint(text: object) -> str:
    """A file's fingerprint, which is empty if it has none."""
    if text in (None, ""):
        return ""
    if not (isinstance(text, str) and re.fullmatch(r"[A-Za-z0-9+/]{342}==", text)):
        raise InputError("its `fingerprint` is damaged; delete that key")
    return text


def same_photo(first: str, second: str) -> bool:
    """Whether two fingerprints are of one photo, the same way up. Neither may be empty."""
    return _difference(first, second) is None


def require_photo(graph: "HeteroData", photo: Photo) -> None:
    """Refuse a photo that is not the graph's. It may be a resized or recompressed copy."""
    where = getattr(graph, "file", "") or f"image {graph.image_id}"
    require_match(where, getattr(graph, "fingerprint", ""), graph["image"].wh[0].tolist(), photo)


def require_match(
    where: object, recorded: str, size: tuple[float, float] | None, photo: Photo
) -> None:
    """The same for the fingerprint and size that ``where`` records.

    Without a fingerprint, only a photo that lies on its side can be told.
    """
    image, cause = open_photo(photo), None
    if recorded:
        cause = _difference(recorded, fingerprint(image))
    elif size and _is_on_its_side(size, full_size(image)):
        cause = (
            "its width and height are swapped; "
            "the boxes must be those of the upright photo, after EXIF rotation"
        )
    if cause:
        name = photo_file(image) or "the given image"
        raise InputError(f"{where}: does not fit its photo, {name}: {cause}")


def _is_on_its_side(size: tuple[float, float], found: tuple[int, int]) -> bool:
    shape, other = np.log(size[0] / size[1]), np.log(found[0] / found[1])
    return bool(abs(shape) > 0.02 and abs(shape + other) < 0.01)


def _difference(recorded: str, found: str) -> str | None:
    """Why the photo that was found is not the recorded one, if it is not."""
    a, b = _pixels([recorded]), _pixels([found])[0]
    turns = np.stack([np.rot90(side, quarters) for side in (b, b.T) for quarters in range(4)])
    upright, *others = _distances(a, turns)[0]
    if min(others) <= MAX_DISTANCE and min(others) + TURN_MARGIN < TURN_RATIO * upright:
        return "that is a rotated or mirrored copy of the photo that the graph was made for"
    blank = _detail(np.stack([a[0], b])).std() < NOISE
    shaded = blank and abs(a.mean() - b.mean()) > MAX_SHADE
    if upright > MAX_DISTANCE or shaded or _worst_spot(a[0], b) > MAX_SPOT:
        return "the graph was made for another photo"
    return None


def _worst_spot(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference of a pixel, once brightness and contrast are evened out."""
    a, b = a - a.mean(), b - b.mean()
    return float(abs(a - b * (a.std() + NOISE) / (b.std() + NOISE)).max())


def distances(first: Sequence[str], second: Sequence[str]) -> np.ndarray:
    """For each pair of fingerprints: 0 if they have the same detail, about 1 if unrelated."""
    return _distances(_pixels(first), _pixels(second))


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    a, b = _detail(first), _detail(second)
    energy = (a**2).sum(1)[:, None] + (b**2).sum(1)
    return np.sqrt((energy - 2 * a @ b.T).clip(min=0) / (energy + 2 * a.shape[1] * NOISE**2))


def _pixels(prints: Sequence[str]) -> np.ndarray:
    pixels = np.frombuffer(b"".join(map(base64.b64decode, prints)), np.uint8)
    return pixels.reshape(-1, SIDE, SIDE).astype(np.float32)


def _detail(pixels: np.ndarray) -> np.ndarray:
    """The steps between neighbours. Sky over ground, which many photos share, counts for little."""
    steps = (np.diff(pixels, axis=axis).reshape(-1, SIDE * (SIDE - 1)) for axis in (1, 2))
    return np.concatenate(list(steps), axis=1)
