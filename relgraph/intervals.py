"""The 95% intervals of scores, and saying how little a score from few images means."""

import logging
import math
from collections.abc import Callable

import numpy as np

log = logging.getLogger(__name__)

FEW_IMAGES = 200
Z = 1.96  # for 95%
RESAMPLES, RESAMPLES_AT_ONCE = 2000, 100


def share_interval(share: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval of a share, such as a recall."""
    centre = share * trials + Z**2 / 2
    half = Z * math.sqrt(share * (1 - share) * trials + Z**2 / 4)
    return max((centre - half) / (trials + Z**2), 0), min((centre + half) / (trials + Z**2), 1)


def bootstrap_shares(shares: Callable[[np.ndarray], np.ndarray], images: int) -> np.ndarray:
    """Return the ends of several shares' 95% bootstrap intervals: ``[2, shares]``.

    ``shares`` turns how often each image is drawn, ``[resamples, images]``, into ``[resamples,
    shares]``. Each interval is moved so that the resamples' median is the set's own figure: a
    resample lacks some rare predicates, which raises a mean over predicates.
    """
    rng, chances = np.random.default_rng(0), np.full(images, 1 / images)
    parts = range(RESAMPLES // RESAMPLES_AT_ONCE)
    draws = (rng.multinomial(images, chances, RESAMPLES_AT_ONCE) for _ in parts)
    resampled = np.concatenate([shares(counts.astype(float)) for counts in draws])
    low, median, high = np.nanquantile(resampled, [0.025, 0.5, 0.975], axis=0)
    return (np.stack([low, high]) - median + shares(np.ones((1, images)))).clip(0, 1)


def warn_of_few(images: int, score: str, low: float, high: float, remark: str = "") -> None:
    log.warning(
        "%d %s too few for a reliable score: the 95%% interval of %s is %.1f to %.1f%s",
        *(images, "image is" if images == 1 else "images are", score, 100 * low, 100 * high),
        remark and f". {remark}",
    )
