"""Where the record of each step and epoch goes: the run's logs, its picture, trackers, a callback.

Only the main process calls these methods.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, TextIO

from relgraph.errors import InputError
from relgraph.files import WRONG_CONTENT, atomic
from relgraph.runs.folder import Run
from relgraph.runs.tensors import Position
from relgraph.training.curves import Curves
from relgraph.training.stage import RuntimeConfig, Stage
from relgraph.training.trackers import Trackers

Record = dict[str, Any]
Callback = Callable[[Record], object]


class History:
    """A run's records. ``steps.jsonl`` is long, so unlike the run's other files it is added to."""

    def __init__(self, run: Run, stages: Sequence[Stage], callback: Callback | None) -> None:
        self.run, self.stages, self.callback = run, stages, callback
        self.curves, self.trackers = Curves(run, stages), Trackers(run)

    def open(self, runtime: RuntimeConfig, saved: Position | None) -> None:
        """Drop the steps that will be done again, and give the trackers what they lack."""
        with atomic(self.run.steps) as temporary, temporary.open("wb") as file:
            file.writelines(self._lines_until(saved) if saved else ())
        self.trackers.start(runtime, resuming=bool(saved))
        if self.trackers.active:
            with self.run.steps.open("rb") as lines:
                for record in chain(map(json.loads, lines), self.run.read_log()):
                    self.trackers.send(record)
        self.curves.update()

    def _lines_until(self, saved: Position) -> Iterator[bytes]:
        names = [stage.name for stage in self.stages]
        stage = names.index(saved.stage)
        last = stage, saved.epoch * self.stages[stage].steps_per_epoch + saved.step
        with suppress(FileNotFoundError), self.run.steps.open("rb") as lines:
            for line in lines:
                with suppress(*WRONG_CONTENT):  # a kill can leave half a line
                    record = json.loads(line)
                    if (names.index(record["stage"]), record["step"]) <= last:
                        yield line

    def add_steps(self, records: Sequence[Record]) -> None:
        with self._appending() as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        for record in records:
            self._announce("step", record)

    def after_epoch(self, record: Record) -> None:
        """Pass on an epoch's record, which is in the log and has its checkpoint."""
        self.curves.after_epoch()
        self._announce("epoch", record)
        self.trackers.save()

    def before_checkpoint(self) -> None:
        """Make sure that not even a power cut leaves a checkpoint without its steps."""
        with self._appending() as file:
            os.fsync(file.fileno())
        self.trackers.save()

    @contextmanager
    def _appending(self) -> Iterator[TextIO]:
        try:
            with self.run.steps.open("a", encoding="utf-8") as file:
                yield file
        except OSError as error:
            path = self.run.steps
            raise InputError(f"{path}: {error.strerror}; the last checkpoint is kept") from error

    def _announce(self, kind: str, record: Record) -> None:
        self.trackers.send(record)
        if self.callback:
            self.callback({"kind": kind} | record)

    def close(self) -> None:
        self.trackers.close()
