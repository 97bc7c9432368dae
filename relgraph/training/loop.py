"""The training loop."""

import logging
import math
import random
import signal
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from relgraph.errors import InputError
from relgraph.runtime import autocast, progress
from relgraph.training.batches import Epoch
from relgraph.training.checkpoint import Position, load_checkpoint, read_position, save_checkpoint
from relgraph.training.cluster import on_main, processes
from relgraph.training.config import RuntimeConfig
from relgraph.training.interrupts import deferred_signals
from relgraph.training.run import Run, save_tensors
from relgraph.training.stage import Stage
from relgraph.training.step import Learner

log = logging.getLogger(__name__)

CHECK_EVERY = 10  # steps on a GPU, where reading a loss makes the host wait


def fit(stages: Sequence[Stage], run: Run, seed: int, runtime: RuntimeConfig) -> None:
    """Run the stages in order, or carry on from the run's checkpoint, and keep the best weights.

    Each stage starts from the best weights of the one before, which stay in ``stages/``. Each
    epoch's order and each step's randomness follow from ``seed`` and the position alone, so a
    resumed run repeats an unbroken one.
    """
    saved = read_position(run.checkpoint) if run.checkpoint.exists() else None
    first = [stage.name for stage in stages].index(saved.stage) if saved else 0
    for number, stage in enumerate(stages[first:], start=first):
        if number > first:
            run.load_weights(stage.model)
        training = _Training(stage, run, seed, runtime)
        if number > first:
            training.save()
        elif saved:
            training.resume(saved)
        training.finish()
        if stage is not stages[-1]:
            on_main(lambda name=stage.name: run.copy_model(run.path / "stages" / name))  # type: ignore[misc]


class _Training:
    def __init__(self, stage: Stage, run: Run, seed: int, runtime: RuntimeConfig) -> None:
        self.stage, self.run, self.seed, self.runtime = stage, run, seed, runtime
        self.learner = Learner(stage, runtime, processes().device)
        self.position = Position(stage.name)
        self.saved_at = time.monotonic()

    def resume(self, position: Position) -> None:
        load_checkpoint(self.run.checkpoint, self.stage.model, self.learner.optimizer)
        self.position = position
        steps = f" and {position.step} steps" if position.step else ""
        done = f"{position.epoch} of {self.stage.config.epochs} epochs{steps}"
        log.info("%s has finished %s of %s", self.run.path, done, position.stage)

    def save(self) -> None:
        state = (self.stage.model, self.learner.optimizer, self.position)
        on_main(lambda: save_checkpoint(self.run.checkpoint, *state))
        self.saved_at = time.monotonic()

    def finish(self) -> None:
        config, position = self.stage.config, self.position
        while position.epoch < config.epochs:
            if config.patience and position.epoch - position.best_epoch >= config.patience:
                log.info(
                    "%s ends early: %d epochs brought no gain", position.stage, config.patience
                )
                break
            with deferred_signals() as signals:
                self._train_epoch(signals)
            self._validate()
        log.info(
            "%s holds the weights of %s epoch %d",
            self.run.path,
            position.stage,
            position.best_epoch,
        )

    def _train_epoch(self, signals: list[int]) -> None:
        stage, position, device = self.stage, self.position, self.learner.device
        epoch, rank = Epoch(stage, self.seed, position.epoch), processes().process_index
        sums = {name: torch.tensor(pair, device=device) for name, pair in position.sums.items()}
        started = time.monotonic() - position.seconds
        stage.on_epoch(position.epoch)
        stage.objective.train()
        steps = epoch.load(position.step, self.runtime.workers, device)
        title = f"{stage.name} {position.epoch + 1}/{stage.config.epochs}"
        bar = progress(steps, title, "batch", total=len(epoch), initial=position.step)
        for parts in bar:
            step = position.epoch * len(epoch) + position.step
            name = f"{self.seed}/{stage.name}/step {step}" + (f"/rank {rank}" if rank else "")
            torch.manual_seed(random.Random(name).getrandbits(63))
            for term, pair in self.learner.step(parts, stage.config.rate(step, len(epoch))).items():
                sums[term] = sums.get(term, 0) + pair
            position.step += 1
            last = position.step == len(epoch)
            if last or device.type == "cpu" or step % CHECK_EVERY == 0:
                self._note(sums, time.monotonic() - started)
                bar.set_postfix_str(_format(_means(position.sums)), refresh=False)
                due = time.monotonic() - self.saved_at >= self.runtime.checkpoint_seconds
                stop, due = self._agree(bool(signals), due)
                if stop or due or last:
                    self.save()
                if stop:
                    log.info(
                        "saved at step %d of %s; the same command carries on", position.step, title
                    )
                    signals.append(signal.SIGTERM)  # for a process that got none of its own
                    return

    def _note(self, sums: Mapping[str, Tensor], seconds: float) -> None:
        position = self.position
        position.sums, position.seconds = {n: pair.tolist() for n, pair in sums.items()}, seconds
        if broken := [
            name for name, (total, _) in position.sums.items() if not math.isfinite(total)
        ]:
            raise InputError(
                f"{broken[0]} is not finite in epoch {position.epoch + 1}, and nothing since the "
                f"last checkpoint was saved; lower {position.stage}.lr in a new run"
            )

    def _agree(self, *wishes: bool) -> list[bool]:
        """Whether any process has each wish."""
        votes = torch.tensor(wishes, dtype=torch.long, device=self.learner.device)
        return self.learner.accelerator.reduce(votes, "sum").bool().tolist()

    def _validate(self) -> None:
        stage, position, started = self.stage, self.position, time.monotonic()
        stage.objective.eval()
        with torch.no_grad(), autocast(self.learner.device, self.learner.precision):
            scores = dict(stage.validate())
        score, verdict = -math.inf, "no validation"
        if scores:
            value = scores[stage.monitor]
            score, shown = (-value, value) if stage.monitor == "loss" else (value, 100 * value)
            verdict = f"validation {stage.monitor} {shown:.4g}"
        position.epoch += 1
        if score >= position.best_score:
            position.best_epoch, position.best_score = position.epoch, score
            on_main(lambda: save_tensors(self.run.weights, stage.model.state_dict()))
        losses, seconds = _means(position.sums), position.seconds + time.monotonic() - started
        entry = {"stage": stage.name, "epoch": position.epoch, "seconds": round(seconds, 1)}
        on_main(lambda: self.run.log_epoch(entry | {"loss": losses, "val": scores}))
        position.step, position.sums, position.seconds = 0, {}, 0
        self.save()
        title = f"{stage.name} {position.epoch}/{stage.config.epochs}"
        log.info("%s  %s  %s  (%.0f s)", title, _format(losses), verdict, seconds)


def _means(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: total / max(count, 1) for name, (total, count) in sums.items()}


def _format(losses: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in losses.items() if name != "gradient")
