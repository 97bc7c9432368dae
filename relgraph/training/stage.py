"""What the training loop is told: a stage, its settings, and the terms of its loss.

It imports no PyTorch, since ``--help`` reads the settings. Their annotations must not be postponed,
or the parser would run the imports under ``TYPE_CHECKING``.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from relgraph.errors import InputError, require_positive, require_share

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer


@dataclass
class StageConfig:
    """The length, batches and learning rate of one training stage."""

    epochs: int = 10
    """Passes over the training images; 0 leaves the stage out."""
    batch_size: int = 32
    """Images per step, over all processes."""
    lr: float = 5e-4
    """Adam's peak learning rate."""
    warmup: float = 0.05
    """The share of all steps over which the rate rises; it then falls along a cosine."""
    weight_decay: float = 0.0
    """Decoupled weight decay on matrices."""
    clip: float = 1.0
    """The largest gradient norm."""
    label_smoothing: float = 0.0
    """The share of each target's probability that is spread over all classes."""
    decay: float | None = None
    """Instead of the cosine, multiply the rate by this after each epoch."""
    patience: int | None = None
    """End the stage after this many epochs without a better validation score."""
    accumulate: int = 1
    """Take each process's share of a batch in this many parts, to save memory."""
    min_epochs: int = 0
    """Keep no weights from before this epoch, whatever their validation score."""
    min_gain: float = 0.0
    """For `patience`, an epoch whose score is no more than this above the best brings no gain."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "lr", "clip", "decay", "patience", "accumulate")
        require_positive(self, "epochs", "weight_decay", "min_epochs", "min_gain", or_zero=True)
        require_share(self, "warmup", "label_smoothing", "decay")

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """The learning rate at ``step``, counted from 0."""
        steps = self.epochs * steps_per_epoch
        rising = int(self.warmup * steps)
        if step < rising:
            return self.lr * (step + 1) / rising
        if self.decay is not None:
            return self.lr * self.decay ** (step // steps_per_epoch - rising // steps_per_epoch)
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def extended_rate(
    config: StageConfig, earlier_epochs: Sequence[int], step: int, steps_per_epoch: int
) -> float:
    """The learning rate of a stage whose ``epochs`` had these lower values, in turn, before.

    Each stretch of epochs follows the cosine of a stage that ends with it. An added one first
    rises to that, since the stretch before it ended at 0. With ``decay`` the rate just falls on.
    """
    start, planned = 0, copy.copy(config)
    for epochs in (*earlier_epochs, config.epochs):
        planned.epochs, end = epochs, epochs * steps_per_epoch
        if step < end or config.decay is not None:
            break
        start = end
    rising = int(config.warmup * (end - start)) if start else 0
    return planned.rate(step, steps_per_epoch) * min((step - start + 1) / max(rising, 1), 1)


@dataclass
class RuntimeConfig:
    """How the work is done. These may change when a run is resumed."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 with loss scaling on an older one, else fp32."""
    workers: int | None = None
    """Processes that load batches; unset, 4 on a GPU and none on a CPU."""
    compile: bool = False
    """Run the model's blocks through `torch.compile`."""
    checkpoint_seconds: float = 600.0
    """The longest time between checkpoints."""
    tensorboard: bool = False
    """Also write the log for TensorBoard, to the run's `tensorboard/`."""
    wandb: bool = False
    """Also send the log and the settings to Weights & Biases."""
    mlflow: bool = False
    """Also send the log and the settings to MLflow."""
    samples: int = 3
    """How many validation images a captioner shows after each epoch, with their captions."""

    def __post_init__(self) -> None:
        require_positive(self, "workers", "checkpoint_seconds", "samples", or_zero=True)


@dataclass
class Term:
    """One part of a loss. It adds ``weight * total / count``; with weight 0 it is only logged."""

    total: "Tensor"
    count: "int | Tensor"
    weight: float = 1.0


@dataclass
class Stage:
    """What to train, and how to judge it.

    ``objective`` holds ``model``, and maps what ``load_batch`` returns to named :class:`Term` s.
    ``images`` counts the training examples, whatever they are. ``docs/extending.md`` explains the
    other fields.
    """

    name: str
    config: StageConfig
    model: "nn.Module"
    """What is saved. It holds every parameter to train; one without ``requires_grad`` stays."""
    objective: "nn.Module"
    """Holds the model, and maps a batch to named :class:`Term` s, the main one first."""
    images: int
    """The number of training examples."""
    load_batch: Callable[[Sequence[int]], Any]
    """Maps their numbers to a batch: tensors, tuples or dicts of them, or anything with ``to``."""
    validate: Callable[[], Mapping[str, float]] = dict
    """Returns scores. With none, and no ``val_images``, the last weights are kept."""
    monitor: str = "loss"
    """The validation score that picks the weights to keep."""
    frozen: Sequence["nn.Module"] = ()
    """The parts of the model that the objective does not use."""
    on_epoch: Callable[[int], None] | None = None
    """Called before each epoch, with its number from 0."""
    optimizer: "Callable[[list[nn.Parameter]], Optimizer] | None" = None
    """Makes the optimiser; by default AdamW. Its own rates become the schedule's peaks."""
    mode: Literal["min", "max"] | None = None
    """Whether ``monitor`` should be low or high; unset, low if it is a term that has a weight, or
    if its name has "loss" in it."""
    val_images: int = 0
    """The number of validation examples, on which the objective is measured after each epoch.

    The mean of each term, and their weighted sum ``loss``, join the scores of ``validate``.
    """
    load_val_batch: Callable[[Sequence[int]], Any] | None = None
    """Maps their numbers to a batch, as ``load_batch`` does."""
    samples: Callable[[int], Sequence[Mapping[str, object]]] | None = None
    """Returns so many examples of the model's output, as named texts, to log after each epoch."""
    validate_first: bool = False
    """Validate before training too, and keep those weights unless an epoch does as well."""

    def __post_init__(self) -> None:
        if self.val_images and not self.load_val_batch:
            raise InputError(f"{self.name}: val_images needs load_val_batch, to load them")

    @property
    def seeks_low(self) -> bool:
        """Whether the lowest ``monitor`` is the best.

        :meta private:
        """
        return self.mode == "min" if self.mode else "loss" in self.monitor

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.images / self.config.batch_size)
