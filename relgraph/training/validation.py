"""Measuring a loss on validation examples, on one process or many."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device

from relgraph.devices import default_device
from relgraph.distributed import map_and_gather, this_process
from relgraph.runtime import chunks
from relgraph.training.stage import Stage, StageConfig, Term
from relgraph.training.trainer import require_terms

Objective = Callable[[Any], Mapping[str, Term]]


def measure(
    objective: Objective, load: Callable[[list[int]], Any], images: int, batch_size: int
) -> dict[str, float]:
    """Return each term's mean over all images, and as ``loss`` the means' weighted sum.

    The random draws are the same in every epoch. If no term has a weight, there is no ``loss``.
    """

    def work(batch: list[int]) -> dict[str, tuple[float, float, float]]:
        torch.manual_seed(batch[0])
        terms = objective(send_to_device(load(batch), default_device()))
        require_terms(terms)
        return {name: (float(t.total), float(t.count), t.weight) for name, t in terms.items()}

    sums, weights = dict[str, tuple[float, float]](), dict[str, float]()
    for found in map_and_gather(work, list(chunks(range(images), batch_size))):
        for name, (total, count, weight) in found.items():
            before = sums.get(name, (0.0, 0.0))
            sums[name], weights[name] = (before[0] + total, before[1] + count), weight
    means = {name: total / max(count, 1) for name, (total, count) in sums.items()}
    weighted = [weight * means[name] for name, weight in weights.items() if weight]
    return means | {"loss": sum(weighted)} if weighted else means


def images_at_once(config: StageConfig) -> int:
    """How many images one process passes through the model in training, and so has memory for."""
    return math.ceil(config.batch_size / (config.accumulate * this_process().world_size))


def monitors_a_loss(stage: Stage) -> bool:
    """Whether a stage that has no ``mode`` monitors a term that it minimises, by any name."""
    if stage.mode or stage.seeks_low or not (stage.val_images and stage.load_val_batch):
        return False
    objective = stage.objective.to(default_device()).eval()
    with torch.no_grad():
        terms = objective(send_to_device(stage.load_val_batch([0]), default_device()))
    require_terms(terms)
    return stage.monitor in terms and terms[stage.monitor].weight > 0
