"""What a model has to tell the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from relgraph.training.config import StageConfig


@dataclass
class Term:
    """One part of a loss. It adds ``weight * total / count``; with weight 0 it is only logged."""

    total: Tensor
    count: int | Tensor
    weight: float = 1.0


@dataclass
class Stage:
    """What to train, and how to judge it."""

    name: str
    config: StageConfig
    model: nn.Module
    objective: nn.Module
    """Holds the model, and maps a batch to named :class:`Term` s, the main one first."""
    images: int
    load_batch: Callable[[Sequence[int]], Any]
    """Maps image numbers to a batch that has a ``to(device)`` method."""
    validate: Callable[[], Mapping[str, float]]
    """Returns scores; without validation data none, and then the last weights are kept."""
    monitor: str
    """The validation score that picks the weights to keep: the highest, or the lowest ``loss``."""
    frozen: Sequence[nn.Module] = ()
    """The parts of the model that the objective does not use."""
    on_epoch: Callable[[int], None] = lambda epoch: None
