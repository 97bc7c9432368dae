"""Saying how little a score from few images means."""

import logging
import math

log = logging.getLogger(__name__)

FEW_IMAGES = 200
Z = 1.96  # for 95%


def share_interval(share: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval of a share, such as a recall."""
    centre = share * trials + Z**2 / 2
    half = Z * math.sqrt(share * (1 - share) * trials + Z**2 / 4)
    return max((centre - half) / (trials + Z**2), 0), min((centre + half) / (trials + Z**2), 1)


def warn_of_few(images: int, score: str, low: float, high: float, remark: str = "") -> None:
    log.warning(
        "%d %s too few for a reliable score: the 95%% interval of %s is %.1f to %.1f%s",
        *(images, "image is" if images == 1 else "images are", score, 100 * low, 100 * high),
        remark and f". {remark}",
    )
