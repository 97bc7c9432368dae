"""The studio's Learn button: teaching from what is reviewed, and drafting the other photos anew."""

import logging
import threading
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice
from typing import Any

from torch_geometric.data import HeteroData

from captioning.web.advisor import Advisor
from captioning.web.folders import Folders
from relgraph.errors import InputError, explained
from relgraph.graph import EDGE
from relgraph.teaching.job import teach_from
from relgraph.teaching.labels import MIN_PHOTOS, read_labels

log = logging.getLogger(__name__)

MAX_DRAFTED = 500  # photos; any others wait until they are opened
DOUBTS = 3  # a photo's doubt is the mean of so many, so that a crowded one does not always lead


class _Stopped(Exception):
    """The studio is closing."""


class Learning:
    """Learns in a thread of its own, one round at a time. ``status`` is what the page shows."""

    def __init__(self, folders: Folders, advisor: Advisor, worker: Executor) -> None:
        self.folders, self.advisor, self.worker = folders, advisor, worker
        self.status: dict[str, Any] = {"round": 0, "doing": None}
        self._thread: threading.Thread | None = None
        self._starting, self._stopping = threading.Lock(), threading.Event()

    def start(self) -> None:
        """Begin a round, unless one is under way."""
        with self._starting:
            if self.status["doing"]:
                return
            reviewed = (p for p in self.folders.ids() if self.folders.state(p) == "Reviewed")
            if len(list(islice(reviewed, MIN_PHOTOS))) < MIN_PHOTOS:
                raise InputError(f"Correct and accept at least {MIN_PHOTOS} photos to learn from.")
            self.status = {"round": self.status["round"], "doing": "reading your graphs"}
            self._thread = threading.Thread(target=self._run, name="learning", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """End the round at its next step. The model of the round before stays whole."""
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def _step(self, doing: str, done: int, total: int) -> None:
        if self._stopping.is_set():
            raise _Stopped
        self.status = self.status | {"doing": doing, "done": done, "total": total}

    def _run(self) -> None:
        outcome: dict[str, Any] = {}
        try:
            self._learn()
            outcome["first"] = self._draft_the_rest()
        except _Stopped:
            pass
        except Exception as error:
            if (message := explained(error)) is None:
                log.exception("learning failed")
            outcome["error"] = message or "the studio failed; its terminal says why"
        self.status = self.status | outcome | {"doing": None}

    def _learn(self) -> None:
        folders = self.folders
        marked = [p for p in folders.ids() if folders.state(p) in ("Reviewed", "Edited")]
        photos = {photo: folders.photo_file(photo) for photo in marked}
        labels = read_labels(list(map(folders.graph_file, marked)), photos)
        sources, run = [folders.out], folders.taught_run
        everyday = labels.is_open_ended
        report = teach_from(labels, sources, run, everyday, overwrite=True, progress=self._step)
        self.worker.submit(self.advisor.draft_with, run).result()
        learnt = {"report": report, "words": self.advisor.words}
        self.status = self.status | learnt | {"round": self.status["round"] + 1}

    def _draft_the_rest(self) -> str | None:
        """Draft the photos that no one has touched, and put the most doubtful first. Return it."""
        state, doubts = self.folders.state, dict[str, float]()
        left = (photo for photo in self.folders.ids() if state(photo) == "Draft")
        for number, photo in enumerate(photos := list(islice(left, MAX_DRAFTED))):
            self._step("drafting photos", number, len(photos))
            with suppress(InputError):  # it is broken, or its file is the user's
                file = self.folders.photo_file(photo)
                graph = self.worker.submit(self.advisor.generator.predict, file).result()
                self.folders.redraft(photo, graph)
                doubts[photo] = doubt(graph)
        ranked = sorted((p for p in doubts if state(p) == "Draft"), key=lambda p: -doubts[p])
        self.folders.put_next(ranked)
        return next(iter(ranked), None)


def doubt(graph: HeteroData) -> float:
    """Return from 0 to 1 how near a graph's scores are to a half, or how unsure its best box is."""
    boxes = graph["box"].score.tolist()
    unsure = sorted(4 * score * (1 - score) for score in boxes + graph[EDGE].score.tolist())
    return max(sum(unsure[-DOUBTS:]) / DOUBTS, 1 - max(boxes, default=0))
