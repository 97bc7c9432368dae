"""Scene-Graph-Benchmark's ``custom_prediction.json``, beside its ``custom_data_info.json``."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import expecting, read_json
from relgraph.io.annotations import four_numbers, look_up, name_table
from relgraph.io.ids import as_id
from relgraph.io.reading import Faults, entries, events

log = logging.getLogger(__name__)

PREDICTIONS, INFO = "custom_prediction.json", "custom_data_info.json"
RESIZED = (600, 1000)  # INPUT.MIN_SIZE_TEST and MAX_SIZE_TEST, in the benchmark's relation configs
_KEYS = ("bbox", "bbox_labels", "bbox_scores", "rel_pairs", "rel_labels", "rel_scores")


class ScoredPairs(NamedTuple):
    """One image. Its boxes are in the pixels of the resized photo that the network saw."""

    file_name: str
    labels: list[str]
    xyxy: Tensor
    pairs: Tensor
    scores: Tensor
    """``[pairs, predicates]``: the predicate's probability times both boxes' scores, by which the
    benchmark ranks. The file's own order is another. A triple that it does not score has -1.
    """


def benchmark_file(path: Path) -> Path | None:
    """Find the predictions, if ``path`` is such a file or the folder of one."""
    if path.is_dir():
        return path / PREDICTIONS if (path / PREDICTIONS).is_file() else None
    if path.name in (PREDICTIONS, INFO):
        return path.with_name(PREDICTIONS)
    with suppress(InputError):  # the reader of its true format names the fault
        match list(islice(events(path), 4)):
            case [("start_map", _), _, ("start_map", _), ("map_key", key)] if key in _KEYS:
                return path
    return None


def resized_size(size: Sequence[float], short: int, long: int) -> tuple[float, float]:
    """Scale a photo's size as the benchmark does: to the ``short`` side, unless the other would
    then be over ``long``. Both are whole pixels.
    """
    least, most = sorted(size)
    if most / least * short > long:
        short = round(long * least / most)
    other = int(short * most / least)
    return (short, other) if size[0] < size[1] else (other, short)


class BenchmarkFile:
    """The predictions, which are read an image at a time, and the names that they number."""

    def __init__(self, path: Path) -> None:
        self.path, info = path, path.with_name(INFO)
        if not info.is_file():
            raise InputError(f"{path}: needs {INFO} beside it, which names its photos and classes")
        with expecting(info, "Scene-Graph-Benchmark's list of photos and names"):
            content = read_json(info)
            if not isinstance(files := content["idx_to_files"], list):
                raise ValueError("idx_to_files is not a list")
            self._files = {str(number): as_id(name) for number, name in enumerate(files)}
            self._classes = name_table(content["ind_to_classes"])
            self._predicates = name_table(content["ind_to_predicates"])
            if self._predicates["0"].strip("_") != "background":
                raise ValueError("ind_to_predicates does not begin with __background__")
        self.classes = list(self._classes.values())[1:]
        self.predicates = list(self._predicates.values())[1:]
        self._only_best = 0

    def read(self, skip_corrupt: bool) -> Iterator[ScoredPairs]:
        faults = Faults(self.path, skip_corrupt)
        for key, row in entries(self.path):
            with faults.at(f"image {key}"):
                yield self._image(look_up(self._files, key, f"in {INFO}, image"), row)
        faults.report()
        if self._only_best:
            message = "%s: %d images have no rel_all_scores, so each pair offers one predicate"
            log.warning(message, self.path, self._only_best)

    def _image(self, name: str, row: dict[str, Any]) -> ScoredPairs:
        xyxy = torch.tensor(list(map(four_numbers, row["bbox"]))).view(-1, 4)
        if not (xyxy.isfinite().all() and (xyxy[:, 2:] + 1 >= xyxy[:, :2]).all()):
            raise ValueError("a bbox is not x1, y1, x2, y2")
        box_score = _table(row, "bbox_scores", len(xyxy))
        numbers = _table(row, "bbox_labels", len(xyxy)).tolist()
        labels = [look_up(self._classes, number, "class") for number in numbers]
        ends = _table(row, "rel_pairs", len(row["rel_pairs"]), 2)
        if not ((ends == ends.long()) & (ends < len(xyxy))).all():
            raise ValueError(f"rel_pairs names a box that is not one of the {len(xyxy)}")
        pairs = ends.long().t()
        weight = box_score[pairs].prod(0)
        if "rel_all_scores" in row:  # the first column is the background's
            chances = _table(row, "rel_all_scores", len(ends), len(self._predicates))[:, 1:]
            return ScoredPairs(name, labels, xyxy, pairs, weight[:, None] * chances)
        best = _table(row, "rel_labels", len(ends))
        chosen = best[:, None] == torch.arange(1, len(self._predicates))
        if not chosen.any(1).all():
            raise ValueError(f"rel_labels must be from 1 to {len(self.predicates)}")
        scores = weight * _table(row, "rel_scores", len(ends))
        self._only_best += 1
        return ScoredPairs(name, labels, xyxy, pairs, scores[:, None].where(chosen, -1))


def _table(row: dict[str, Any], key: str, *shape: int) -> Tensor:
    """Read a list, or a list of lists, of numbers that are 0 or more."""
    try:
        values = torch.from_numpy(np.array(row[key], np.float32))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is not a table of numbers") from error
    if values.shape != shape and (values.numel() or shape[0]):
        raise ValueError(f"{key} has the shape {list(values.shape)}, not {list(shape)}")
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{key} has a number that is missing, negative or too large")
    return values.reshape(shape)
