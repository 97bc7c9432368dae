"""Sending a run's records to TensorBoard, W&B and MLflow, through Accelerate's trackers."""

import logging
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, ClassVar

import yaml
from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker

from relgraph.errors import InputError, printable
from relgraph.files import expecting, read_text, real_path
from relgraph.runs.folder import Run
from relgraph.runs.settings import flatten
from relgraph.training.stage import RuntimeConfig

log = logging.getLogger(__name__)

PROJECT = "relgraph"  # unless the tracker's own environment variable names another

Rows = list[dict[str, str]]


class _Tracker:
    """One tracker's run, which is started anew or, given its ``id``, continued."""

    module: ClassVar[str]
    tracker: Any

    def __init__(self, id: str | None, sent: dict[str, int]) -> None:
        self.id = id
        self.sent = sent  # the last number that it has on each axis, such as "xe_step"

    def start(self, run: Run) -> None:
        raise NotImplementedError

    def log(self, values: dict[str, float], axis: str, number: int) -> None:
        raise NotImplementedError

    def log_samples(self, name: str, rows: Rows, epoch: int) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        self.tracker.finish()


class _TensorBoard(_Tracker):
    module = "torch.utils.tensorboard"

    def start(self, run: Run) -> None:
        self.sent = {}  # its files are the run's own, and are written again from the logs
        for events in run.path.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        self.tracker = TensorBoardTracker("tensorboard", run.path)
        self.tracker.start()

    def log(self, values: dict[str, float], axis: str, number: int) -> None:
        self.tracker.log(values, step=number)

    def log_samples(self, name: str, rows: Rows, epoch: int) -> None:
        lines = (f"    {sample_line(row)}" for row in rows)  # indented, so not read as Markdown
        self.tracker.log({name: "\n".join(lines)}, step=epoch)


class _WandB(_Tracker):
    module = "wandb"

    def start(self, run: Run) -> None:
        self.id, self.defined = self.id or uuid.uuid4().hex, set[str]()
        project, name = os.environ.get("WANDB_PROJECT", PROJECT), os.environ.get("WANDB_NAME")
        name = name or real_path(run.path).name
        self.tracker = WandBTracker(project, id=self.id, resume="allow", name=name, dir=run.path)
        self.tracker.start()
        self.tracker.store_init_configuration(_settings(run))

    def log(self, values: dict[str, float], axis: str, number: int) -> None:
        """Log against an axis of our own, since W&B's cannot start again with each stage."""
        for name in values.keys() - self.defined:
            self.tracker.tracker.define_metric(name, step_metric=axis)
            self.defined.add(name)
        self.tracker.log(values | {axis: number})

    def log_samples(self, name: str, rows: Rows, epoch: int) -> None:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        data = [[epoch, *map(row.get, columns)] for row in rows]
        self.tracker.log_table(name, columns=["after epoch", *columns], data=data)


class _MLflow(_Tracker):
    module = "mlflow"

    def start(self, run: Run) -> None:
        self.mlflow, known = import_module(self.module), False
        with suppress(self.mlflow.MlflowException):  # it was in another store
            known = bool(self.id) and self.mlflow.get_run(self.id).info.lifecycle_stage == "active"
        if not known:
            self.id, self.sent = None, {}
        self.tracker = MLflowTracker(PROJECT, run_id=self.id, run_name=real_path(run.path).name)
        self.tracker.start()
        self.id = self.tracker.tracker.info.run_id
        if not known:  # it lets no parameter change
            self.tracker.store_init_configuration(self._allowed(_settings(run)))

    def log(self, values: dict[str, float], axis: str, number: int) -> None:
        self.tracker.log(self._allowed(values), step=number)

    def log_samples(self, name: str, rows: Rows, epoch: int) -> None:
        self.mlflow.log_dict({"samples": rows}, f"{name}/epoch_{epoch:03}.json")

    @staticmethod
    def _allowed(values: Mapping[str, Any]) -> dict[str, Any]:
        """Respell the names that MLflow refuses, such as ``R@1``."""
        return {re.sub(r"[^\w./ -]", "_", k.replace("@", "_at_")): v for k, v in values.items()}


TRACKERS: dict[str, type[_Tracker]] = {
    "tensorboard": _TensorBoard,
    "wandb": _WandB,
    "mlflow": _MLflow,
}
"""By the name of the setting in ``runtime``, which is also that of the package."""


def _settings(run: Run) -> dict[str, Any]:
    return flatten(yaml.safe_load(read_text(run.config)))


def sample_line(row: Mapping[str, str]) -> str:
    return printable(" | ".join(f"{key}: {value}" for key, value in row.items()))


def require_trackers(runtime: RuntimeConfig) -> list[str]:
    """Return the names of the trackers that are turned on, and refuse one that is not installed."""
    names = [name for name in TRACKERS if getattr(runtime, name)]
    for name in names:
        try:
            import_module(TRACKERS[name].module)
        except ImportError as error:
            raise InputError(
                f"runtime.{name} needs a package that cannot be imported ({error}): "
                f"run `pip install {name}`"
            ) from error
    return names


class Trackers:
    """The trackers that a run has turned on. Each gets a record once, however often it is sent."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.begun: dict[str, _Tracker] = {}  # by this or an earlier process
        self.active: dict[str, _Tracker] = {}

    def start(self, runtime: RuntimeConfig, resuming: bool) -> None:
        if not resuming:
            self.run.write("trackers", None)
        elif self.run.has("trackers"):
            with expecting(self.run.file("trackers"), "a run's record"):
                for name, state in self.run.read("trackers").items():
                    self.begun[name] = TRACKERS[name](state["id"], dict(state["sent"]))
        for name in require_trackers(runtime):
            tracker = self.begun.get(name) or TRACKERS[name](None, {})
            try:
                tracker.start(self.run)
            except Exception as error:  # each package has errors of its own
                raise InputError(f"runtime.{name}: cannot start: {error}") from error
            self.begun[name] = self.active[name] = tracker
            self.save()

    def send(self, record: Mapping[str, Any]) -> None:
        """Send a line of ``steps.jsonl`` or of ``log.jsonl``."""
        stage, kind = record["stage"], "step" if "step" in record else "epoch"
        axis, number = f"{stage}_{kind}", record[kind]
        if kind == "step":
            values = flatten(record["loss"] | {"lr": record["lr"]}, f"{stage}_step/")
        else:
            values = flatten(record["loss"], f"{stage}_loss/")
            values |= flatten(record["val"], f"{stage}_val/")
        for name, tracker in list(self.active.items()):
            if number > tracker.sent.get(axis, 0):
                with self._dropped_if_failing(name):
                    tracker.log(values, axis, number)
                    tracker.sent[axis] = number
                    if rows := record.get("samples"):
                        tracker.log_samples(f"{stage}_samples", rows, number)

    def save(self) -> None:
        """Record each tracker's run, and how far it has come."""
        if state := {n: {"id": t.id, "sent": t.sent} for n, t in self.begun.items() if t.id}:
            self.run.write("trackers", state)

    def close(self) -> None:
        for name, tracker in list(self.active.items()):
            with self._dropped_if_failing(name):
                tracker.finish()
        self.save()

    @contextmanager
    def _dropped_if_failing(self, name: str) -> Iterator[None]:
        """Let no tracker's trouble, such as a server that is down, end the training."""
        try:
            yield
        except Exception as error:
            message = "%s gets no more of this run, until the same command is run again: %s"
            log.warning(message, name, error)
            with suppress(Exception):
                self.active.pop(name).finish()
