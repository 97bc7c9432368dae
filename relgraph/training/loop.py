"""The training loop."""

import logging
import math
import random
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from relgraph.devices import autocast, default_device
from relgraph.distributed import all_reduce_any, barrier, on_main, this_process
from relgraph.errors import InputError, if_memory_runs_out
from relgraph.files import as_path
from relgraph.plugins import Scalar, Table
from relgraph.runs.folder import Run
from relgraph.runs.tensors import (
    Position,
    load_checkpoint,
    read_position,
    save_checkpoint,
    save_tensors,
)
from relgraph.runtime import deferred_signals, progress
from relgraph.training.batches import Epoch, Loader
from relgraph.training.history import Callback, History, Record
from relgraph.training.stage import RuntimeConfig, Stage, extended_rate
from relgraph.training.trackers import sample_line
from relgraph.training.trainer import Trainer
from relgraph.training.validation import images_at_once, measure, monitors_a_loss

log = logging.getLogger(__name__)

CHECK_EVERY = 10  # steps on a GPU, where reading a loss makes the host wait


@dataclass
class _OwnTask:
    """What a run of the user's own task records, and resuming checks."""

    task: str = "own"
    seed: int = 0
    stages: Table = field(default_factory=dict)


def fit(
    stages: Sequence[Stage],
    run: "str | Path | Run",
    seed: int = 0,
    runtime: RuntimeConfig | None = None,
    callback: Callback | None = None,
) -> None:
    """Train the stages in order, or carry on from the run's checkpoint, and keep the best weights.

    Each stage starts from the best weights of the one before, which stay in ``stages/``. Each
    epoch's order and each step's randomness follow from ``seed`` and the position alone, so a
    resumed run repeats an unbroken one. Under ``torchrun``, the processes share each batch.

    Args:
        stages: What to train. They share one model, which ends in evaluation mode with the
            best weights of the last stage.
        run: The folder to train into. It resumes only with the same seed and stage configs,
            except that the last stage to have begun, and any later one, may get more ``epochs``.
        seed: Seeds the order of examples and dropout; not the weights, which exist already.
        runtime: The precision, the loader's workers, the time between checkpoints, and trackers.
        callback: Gets each step's and each epoch's record, in the main process: its line of
            ``steps.jsonl`` or ``log.jsonl`` as a dict, whose ``"kind"`` is ``"step"`` or
            ``"epoch"``.
    """
    runtime = runtime or RuntimeConfig()
    if isinstance(run, Run):
        return _fit(stages, run, seed, runtime, callback)
    stages = [stage for stage in stages if stage.config.epochs]
    configs: Table = {
        stage.name: {
            k: v if isinstance(v, Scalar) else str(v) for k, v in vars(stage.config).items()
        }
        for stage in stages
    }
    if not stages or len(configs) < len(stages):
        raise InputError("fit needs a stage with epochs above 0, and each needs a name of its own")
    stages = [replace(s, mode="min") if monitors_a_loss(s) else s for s in stages]
    with Run.begin(as_path(run), _OwnTask(seed=seed, stages=configs)) as begun:
        on_main(lambda: _record_monitors(begun, stages))
        begun.record("data", {stage.name: stage.images for stage in stages})
        _fit(stages, begun, seed, runtime, callback)
        with barrier():
            begun.load_weights(stages[-1].model)
    stages[-1].model.eval()


def _record_monitors(run: Run, stages: Sequence[Stage]) -> None:
    """Refuse to resume by another score, which could not be compared with the best so far."""
    now = {s.name: f"the {'lowest' if s.seeks_low else 'highest'} {s.monitor}" for s in stages}
    before = run.read("monitors") if run.weights.exists() and run.has("monitors") else {}
    if name := next((name for name in now if before.get(name, now[name]) != now[name]), None):
        raise InputError(
            f"{run.path}: {name} has kept the weights with {before[name]}, and cannot go on by "
            f"{now[name]}; train into another folder"
        )
    run.write("monitors", now)


def _fit(
    stages: Sequence[Stage], run: Run, seed: int, runtime: RuntimeConfig, callback: Callback | None
) -> None:
    with barrier():
        saved = read_position(run.checkpoint) if run.checkpoint.exists() else None
    names = [stage.name for stage in stages]
    if saved and saved.stage not in names:
        raise InputError(f"{run.checkpoint}: is of the stage {saved.stage}, which this run lacks")
    first = names.index(saved.stage) if saved else 0
    with deferred_signals() as signals, closing(History(run, stages, callback)) as history:
        on_main(lambda: history.open(runtime, saved))
        for number, stage in enumerate(stages[first:], start=first):
            if number > first:
                with barrier():
                    run.load_weights(stage.model)
            training = _Training(stage, history, seed, runtime, signals)
            with closing(training.trainer), closing(training.loader):
                if number > first:
                    training.save()
                elif saved:
                    training.resume(saved)
                advice = f"lower --{stage.name}.batch_size, or raise --{stage.name}.accumulate"
                with if_memory_runs_out(advice):
                    finished = training.finish()
            on_main(history.curves.update)
            if not finished:
                signals.append(signal.SIGTERM)  # for a process that got none of its own
                return
            del training  # and its optimiser's memory
            if stage is not stages[-1]:
                on_main(partial(run.copy_model, run.path / "stages" / stage.name))


class _Step(NamedTuple):
    """A step whose terms are still on the device."""

    number: int
    rate: float
    terms: Mapping[str, Tensor]


class _Training:
    """One stage in progress: its epochs, its validation and its checkpoints."""

    def __init__(
        self,
        stage: Stage,
        history: History,
        seed: int,
        runtime: RuntimeConfig,
        signals: Sequence[int],
    ) -> None:
        self.stage, self.run, self.seed, self.runtime = stage, history.run, seed, runtime
        self.history, self.signals = history, signals
        with barrier():
            self.earlier_epochs = self.run.earlier_epochs(stage.name, stage.config.epochs)
        self.trainer = Trainer(stage, runtime, default_device())
        self.loader = Loader(stage, runtime.workers, self.trainer.device)
        self.position = Position(stage.name)
        self.saved_at = time.monotonic()

    def resume(self, position: Position) -> None:
        load_checkpoint(self.run.checkpoint, self.stage.model, self.trainer.optimizer)
        if position.scaler:
            self.trainer.scaler.load_state_dict(position.scaler)
        self.position = position
        log.info("%s has finished %s", self.run.path, self._done())
        if position.extensions < len(self.earlier_epochs):  # so patience counts anew
            position.extensions, position.stale = len(self.earlier_epochs), 0
        if position.epoch == self.stage.config.epochs:
            log.info("raise %s.epochs to train it further", position.stage)

    def save(self) -> None:
        model = self.stage.model
        if not torch.stack([p.isfinite().all() for p in model.parameters()]).all():
            raise self._not_finite("a weight")
        self.position.scaler = self.trainer.scaler.state_dict()
        state = (model, self.trainer.optimizer, self.position)
        on_main(self.history.before_checkpoint)
        on_main(lambda: save_checkpoint(self.run.checkpoint, *state))
        self.saved_at = time.monotonic()

    def finish(self) -> bool:
        """Train to the stage's end, unless a signal to any process comes first."""
        config, position, name = self.stage.config, self.position, self.stage.name
        if self.stage.validate_first and not (position.epoch or position.step):
            self._keep_first_weights()
        while position.epoch < config.epochs:
            if config.patience and position.stale >= config.patience:
                gain = f"gain above {config.min_gain:g}" if config.min_gain else "gain"
                log.info("%s ends early: %d epochs brought no %s", name, config.patience, gain)
                break
            if not self._train_epoch():
                log.info("saved after %s; the same command carries on", self._done())
                return False
            on_main(partial(self.history.after_epoch, self._end_epoch()))
        if position.best_epoch:
            log.info(
                "%s holds the weights of %s epoch %d", self.run.path, name, position.best_epoch
            )
        else:
            message = "%s holds the weights that it began with, since every epoch validated worse"
            log.warning(message, self.run.path)
        return True

    def _done(self) -> str:
        position = self.position
        steps = f" and {position.step} steps" if position.step else ""
        return f"{position.epoch} of {self.stage.config.epochs} epochs{steps} of {position.stage}"

    def _seed(self, moment: str) -> None:
        rank = this_process().rank
        name = f"{self.seed}/{self.stage.name}/{moment}" + (f"/rank {rank}" if rank else "")
        # Seeding every kind of device can take as long as a small model's step.
        generators = torch.default_generator if self.trainer.device.type == "cpu" else torch
        generators.manual_seed(random.Random(name).getrandbits(63))

    def _train_epoch(self) -> bool:
        stage, position, device = self.stage, self.position, self.trainer.device
        epoch = Epoch(stage, self.seed, position.epoch)
        sums = {name: torch.tensor(pair, device=device) for name, pair in position.sums.items()}
        started = time.monotonic() - position.seconds
        if stage.on_epoch:
            stage.on_epoch(position.epoch)
        stage.objective.train()
        title = f"{stage.name} {position.epoch + 1}/{stage.config.epochs}"
        steps, unread = self.loader.steps(epoch, position.step), list[_Step]()
        with progress(steps, title, "batch", total=len(epoch), initial=position.step) as bar:
            for parts in bar:
                step = position.epoch * len(epoch) + position.step
                self._seed(f"step {step}")
                rate = extended_rate(stage.config, self.earlier_epochs, step, len(epoch))
                terms = self.trainer.step(parts, rate)
                unread.append(_Step(step + 1, rate, terms))
                sums |= {name: sums.get(name, 0) + pair for name, pair in terms.items()}
                position.step += 1
                due = time.monotonic() - self.saved_at >= self.runtime.checkpoint_seconds
                stop, due = all_reduce_any(bool(self.signals), due or position.step == len(epoch))
                if stop or due or device.type == "cpu" or step % CHECK_EVERY == 0:
                    self._note(sums, time.monotonic() - started)
                    on_main(lambda: self.history.add_steps(self._records(unread)))
                    unread.clear()
                    bar.set_postfix_str(_format(_means(position.sums)), refresh=False)
                if stop or due:
                    self.save()
                if stop:
                    return False
        return True

    def _note(self, sums: Mapping[str, Tensor], seconds: float) -> None:
        position = self.position
        position.sums, position.seconds = {n: pair.tolist() for n, pair in sums.items()}, seconds
        for name, (total, _) in position.sums.items():
            if not math.isfinite(total):
                raise self._not_finite("the gradient" if name == "gradient" else f"the loss {name}")

    def _records(self, steps: Sequence[_Step]) -> list[Record]:
        """Read these steps' terms from the device, all at once."""
        pairs = iter(torch.stack([pair for step in steps for pair in step.terms.values()]).tolist())
        place = {"stage": self.stage.name, "epoch": self.position.epoch + 1}
        return [
            place | {"step": number, "lr": rate, "loss": _means({n: next(pairs) for n in terms})}
            for number, rate, terms in steps
        ]

    def _not_finite(self, what: str) -> InputError:
        return InputError(
            f"{what} is not finite in epoch {self.position.epoch + 1}, and nothing since the last "
            f"checkpoint was saved; lower {self.stage.name}.lr in a new run"
        )

    def _validate(self) -> tuple[dict[str, float], list[dict[str, str]]]:
        """Return the validation scores, and the samples."""
        stage, count = self.stage, self.runtime.samples
        self.trainer.share_buffers()
        stage.objective.eval()
        self._seed("validation")
        with torch.no_grad(), autocast(self.trainer.device, self.trainer.precision):
            scores = {name: float(value) for name, value in stage.validate().items()}
            if load := stage.load_val_batch:
                size = images_at_once(stage.config)
                scores = measure(stage.objective, load, stage.val_images, size) | scores
            rows = stage.samples(count) if stage.samples and count else []
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f'{stage.name}: samples must return a list of {{"name": "text"}}')
        return scores, [{str(key): str(value) for key, value in row.items()} for row in rows]

    def _judged(self, scores: Mapping[str, float]) -> tuple[float, str]:
        """Return the score that is to be high, and the words for the log."""
        stage = self.stage
        if not scores:
            return -math.inf, "no validation"
        if (value := scores.get(stage.monitor)) is None:
            raise InputError(f"{stage.name}: monitor must be one of {', '.join(scores)}")
        if not math.isfinite(value):
            raise self._not_finite(f"the validation {stage.monitor}")
        score, shown = (-value, value) if stage.seeks_low else (value, 100 * value)
        verdict = f"validation {stage.monitor} {shown:.4g}"
        if "loss" in scores and stage.monitor != "loss":
            verdict += f", loss {scores['loss']:.4g}"
        if "accuracy" in scores and stage.monitor != "accuracy":
            verdict += f", accuracy {100 * scores['accuracy']:.4g}"
        return score, verdict

    def _keep_first_weights(self) -> None:
        self.position.best_score, verdict = self._judged(self._validate()[0])
        self.save()
        on_main(lambda: save_tensors(self.run.weights, self.stage.model.state_dict()))
        log.info("before training: %s", verdict)

    def _end_epoch(self) -> Record:
        """Validate, keep the weights if they are the best, log and save. Return the log's line."""
        stage, position, started = self.stage, self.position, time.monotonic()
        scores, samples = self._validate()
        score, verdict = self._judged(scores)
        position.epoch += 1
        if position.epoch <= stage.config.min_epochs:
            position.best_score = -math.inf
        flat = scores and score <= position.best_score + stage.config.min_gain
        position.stale = position.stale + 1 if flat else 0
        if score >= position.best_score:
            position.best_epoch, position.best_score = position.epoch, score
            on_main(lambda: save_tensors(self.run.weights, stage.model.state_dict()))
        losses, seconds = _means(position.sums), position.seconds + time.monotonic() - started
        entry: Record = {"stage": stage.name, "epoch": position.epoch, "steps": position.step}
        entry |= {"seconds": round(seconds, 1), "loss": losses, "val": scores}
        if samples:
            entry["samples"] = samples
        on_main(lambda: self.run.log_epoch(entry))
        position.step, position.sums, position.seconds = 0, {}, 0
        self.save()
        title = f"{stage.name} {position.epoch}/{stage.config.epochs}"
        log.info("%s  %s  %s  (%.0f s)", title, _format(losses), verdict, seconds)
        for row in samples:
            log.info("  %s", sample_line(row))
        return entry


def _means(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: total / max(count, 1) for name, (total, count) in sums.items()}


def _format(losses: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in losses.items() if name != "gradient")
