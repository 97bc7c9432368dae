"""Signs that boxes are not in the pixels of their image."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

log = logging.getLogger(__name__)

Boxes = Sequence[Sequence[float]]

SLACK = 1.1  # boxes may jut out of the image a little
SHARES = "the boxes are all within 0 to 1, like shares of the image and not pixels"
OUTSIDE = "a box lies wholly outside the image"
BEYOND = "a box reaches far beyond the image, as if a corner had been taken for a width and height"
CORNER = "all boxes lie in the top left corner, like percentages or those of a smaller image"
SURE = 4  # boxes; fewer may lie in the corner by chance


def misfit(boxes: Boxes, size: Sequence[float] | None) -> str | None:
    width, height = size or (math.inf, math.inf)
    if min(width, height) > 2 and 0 < max(map(max, boxes), default=0) <= SLACK:
        return SHARES
    if any(x1 > width or y1 > height or x2 < 0 or y2 < 0 for x1, y1, x2, y2 in boxes):
        return OUTSIDE
    return BEYOND if any(x > SLACK * width or y > SLACK * height for *_, x, y in boxes) else None


def warn_of_misfit(where: str, boxes: Boxes, size: Sequence[float]) -> None:
    if fault := misfit(boxes, size):
        log.warning("%s (%g x %g): %s", where, *size, fault)


class FileCheck:
    """Gathers the signs in a whole file, and warns of each once."""

    def __init__(self, path: Path) -> None:
        self.path, self._images = path, defaultdict[str, list[str]](list)
        self._cornered, self._spread = 0, False

    def add(
        self, image_id: str, boxes: Boxes, size: Sequence[float] | None, if_shares: str = ""
    ) -> str | None:
        """Return the image's :func:`misfit`. ``if_shares`` is added to the warning of shares."""
        if fault := misfit(boxes, size):
            self._images[fault + if_shares if fault == SHARES else fault].append(image_id)
        if size and boxes and not self._spread:
            self._spread = bool(fault) or any(
                3 * x > size[0] or 3 * y > size[1] for *_, x, y in boxes
            )
            self._cornered += len(boxes)
        return fault

    def report(self) -> None:
        for fault, ids in self._images.items():
            more = f" and {len(ids) - 1} more" * (len(ids) > 1)
            log.warning("%s, image %s%s: %s", self.path, ids[0], more, fault)
        if self._cornered >= SURE and not self._spread:
            log.warning("%s: %s", self.path, CORNER)
