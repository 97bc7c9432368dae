"""The training loop."""

import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from relgraph.errors import InputError
from relgraph.runtime import chunks, progress
from relgraph.training.checkpoint import Position, load_checkpoint, save_checkpoint
from relgraph.training.config import StageConfig
from relgraph.training.run import Run, save_tensors

log = logging.getLogger(__name__)

REPORT_EVERY = 20  # steps; reading a loss makes the host wait for the device


@dataclass
class Term:
    """One part of a loss. It adds ``weight * total / count``."""

    total: Tensor
    count: int
    weight: float = 1.0


@dataclass
class Stage:
    """What to train, and how to judge it."""

    name: str
    config: StageConfig
    model: nn.Module
    objective: nn.Module
    """Holds the model, and maps a batch to named :class:`Term` s."""
    images: int
    load_batch: Callable[[Sequence[int]], Any]
    """Maps image numbers to a batch that has a ``to(device)`` method."""
    validate: Callable[[], Mapping[str, float]]
    """Returns scores; without validation data none, and then the last weights are kept."""
    monitor: str
    """The validation score whose highest value picks the weights to keep."""


def fit(stage: Stage, run: Run, seed: int) -> None:
    """Train, or carry on from the run's last finished epoch, and leave the best weights in it.

    Each epoch's order and each step's randomness follow from ``seed`` and the position alone, so a
    resumed run repeats an unbroken one.
    """
    accelerator = Accelerator()
    if accelerator.num_processes > 1:
        raise InputError("training runs in one process; start it without a multi-process launcher")
    stage.objective.to(accelerator.device)
    optimizer = _adam(stage.objective, stage.config)
    position = Position()
    if run.checkpoint.exists():
        position = load_checkpoint(run.checkpoint, stage.model, optimizer)
        log.info("%s has finished %d of %d epochs", run.path, position.epoch, stage.config.epochs)
    else:  # so that the run can be resumed even if it is stopped just after its first weights
        save_checkpoint(run.checkpoint, stage.model, optimizer, position)
    objective, optimizer = accelerator.prepare(stage.objective, optimizer)

    while position.epoch < stage.config.epochs:
        started = time.monotonic()
        losses = _train_epoch(stage, objective, optimizer, accelerator, position.epoch, seed)
        position.epoch += 1
        stage.model.eval()
        scores = stage.validate()
        score = scores[stage.monitor] if scores else -math.inf
        if score >= position.best_score:
            position.best_epoch, position.best_score = position.epoch, score
            save_tensors(run.weights, stage.model.state_dict())
        save_checkpoint(run.checkpoint, stage.model, optimizer, position)
        seconds = round(time.monotonic() - started, 1)
        entry = {"stage": stage.name, "epoch": position.epoch, "seconds": seconds}
        run.append_log(entry | {"loss": losses, "val": scores})
        verdict = f"validation {stage.monitor} {100 * score:.1f}" if scores else "no validation"
        epochs = f"{position.epoch}/{stage.config.epochs}"
        log.info("epoch %s  %s  %s  (%.0f s)", epochs, _format(losses), verdict, seconds)
    log.info("%s holds the weights of epoch %d", run.path, position.best_epoch)


def _train_epoch(
    stage: Stage,
    objective: nn.Module,
    optimizer: torch.optim.Optimizer,
    accelerator: Accelerator,
    epoch: int,
    seed: int,
) -> dict[str, float]:
    config = stage.config
    order = random.Random(f"{seed}/{stage.name}/epoch {epoch}").sample(
        range(stage.images), stage.images
    )
    batches = list(chunks(order, config.batch_size))
    totals: dict[str, Any] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)

    def means() -> dict[str, float]:
        losses = {name: float(total) / max(counts[name], 1) for name, total in totals.items()}
        if not all(map(math.isfinite, losses.values())):
            raise InputError(f"the loss is not finite in epoch {epoch + 1}; lower {stage.name}.lr")
        return losses

    objective.train()
    bar = progress(batches, f"epoch {epoch + 1}/{config.epochs}", "batch")
    for step, images in enumerate(bar, start=epoch * len(batches)):
        torch.manual_seed(random.Random(f"{seed}/{stage.name}/step {step}").getrandbits(63))
        for group in optimizer.param_groups:
            group["lr"] = config.lr * warmup_cosine(
                step, config.epochs * len(batches), config.warmup
            )
        terms = objective(stage.load_batch(images).to(accelerator.device))
        accelerator.backward(sum(t.weight * t.total / max(t.count, 1) for t in terms.values()))
        accelerator.clip_grad_norm_(objective.parameters(), config.clip)
        optimizer.step()
        optimizer.zero_grad()
        for name, term in terms.items():
            totals[name] += term.total.detach()
            counts[name] += term.count
        if step % REPORT_EVERY == 0:
            bar.set_postfix_str(_format(means()), refresh=False)
    return means()


def warmup_cosine(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at ``step``, counted from 0."""
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def _adam(module: nn.Module, config: StageConfig) -> torch.optim.Optimizer:
    parameters = [p for p in module.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, fused=True)


def _format(losses: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in losses.items())
