"""Train a locator as the starter was trained, from the cache of ``tools/cache_photos.py``.

    python tools/train_locator.py --data DATA --photos PHOTOS --cache cache --out runs/locator

Any setting of the config ``locator`` may follow, such as ``--seed 1 --model.edges none``.
"""

import argparse
import logging
from pathlib import Path

import torch
from starters.photos import add_data_flags
from starters.phrases import refer_examples, training_examples

from relgraph.locating.config import LocatorConfig
from relgraph.locating.locator import Locator
from relgraph.locating.train import centre_on, fit_locator
from relgraph.runs.folder import Run
from relgraph.runs.settings import override

SETTINGS = {"init": None, "xe": {"epochs": 7, "batch_size": 12, "lr": 1e-3, "weight_decay": 0.6}}
# An epoch has all of RefCOCO's examples, and so many of the others.
ENTITIES_EXAMPLES, MADE_UP_EXAMPLES = 1200, 400


def main(options: argparse.Namespace, settings: dict[str, str]) -> None:
    config = override(override(LocatorConfig(), SETTINGS), settings)
    refer, entities, made_up = training_examples(options)
    groups = [[example] for example in refer]
    for examples, count in (entities, ENTITIES_EXAMPLES), (made_up, MADE_UP_EXAMPLES):
        groups += [examples[start::count] for start in range(count)]
    val = [example for both in refer_examples(options, "val") for example in both]
    with Run.begin(options.out, config) as run:
        torch.manual_seed(config.seed)
        locator = Locator(run, config)
        centre_on(locator.network, refer)
        fit_locator(locator, groups, val)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_flags(parser)
    parser.add_argument("--out", type=Path, required=True, help="the run")
    arguments, flags = parser.parse_known_args()
    keys = (flag.removeprefix("--") for flag in flags[::2])
    main(arguments, dict(zip(keys, flags[1::2], strict=True)))
