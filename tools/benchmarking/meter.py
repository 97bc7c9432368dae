"""Timing jobs turn by turn, each in a fresh process so that its peak memory is its own."""

import importlib
import math
import multiprocessing
import os
import resource
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarking.workload import Case


@dataclass
class Job:
    load: Callable[[int], Any]
    """Makes a turn's input, off the clock."""
    run: Callable[[Any], object]
    parameters: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Result:
    seconds: float  # the median turn, without the first if there are others
    memory: float  # the peak, in MB
    parameters: int | None
    operations: int | None  # floating-point, in a turn's matrix products
    notes: dict[str, Any]


def measure(cases: Sequence[Case], clock: Callable[[], float], count: bool = False) -> list[Result]:
    """Let the cases take turns. With ``count``, ours take one more, to count their operations."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch_geometric"])
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in cases]
        for started in [pool.submit(_start, c) for pool, c in zip(pools, cases, strict=True)]:
            started.result()
        for turn in range(cases[0].turns):
            for pool in pools:
                pool.submit(_turn, turn, clock).result()
        return [pool.submit(_finish, count).result() for pool in pools]


class _Process:
    """What a job's process keeps between turns."""

    case: Case
    job: Job
    baseline: float
    seconds: list[float]


def _start(case: Case) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peer prints as it scores
    side = importlib.import_module("benchmarking.peer" if case.peer else "benchmarking.ours")
    if case.peer:
        side.import_from(Path(case.peer))
    torch.manual_seed(0)
    _Process.case, _Process.baseline, _Process.seconds = case, _peak_memory(case), []
    _Process.job = side.JOBS[case.task](case)


def _turn(turn: int, clock: Callable[[], float]) -> None:
    batch = _Process.job.load(turn)
    _wait()
    started = clock()
    _Process.job.run(batch)
    _wait()
    _Process.seconds.append(clock() - started)


def _finish(count: bool) -> Result:
    case, job, seconds = _Process.case, _Process.job, _Process.seconds
    memory, operations = _peak_memory(case) - _Process.baseline, None
    if count and not case.peer and not case.compile:
        products = {torch.ops.mkldnn._linear_pointwise: _product_operations}
        with FlopCounterMode(display=False, custom_mapping=products) as counter:
            job.run(job.load(case.turns - 1))
        operations = counter.get_total_flops()
    median = statistics.median(seconds[1:] or seconds)
    return Result(median, memory, job.parameters, operations, job.notes)


def _product_operations(x: Sequence[int], *_: Any, out_shape: Sequence[int]) -> int:
    return 2 * x[-1] * math.prod(out_shape)


def _wait() -> None:
    if _Process.case.device != "cpu":
        torch.cuda.synchronize(_Process.case.device)


def _peak_memory(case: Case) -> float:
    if case.device != "cpu":
        return torch.cuda.max_memory_allocated(case.device) / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
