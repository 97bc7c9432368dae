"""Sharing work among the processes that ``torchrun`` or ``accelerate launch`` started."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from relgraph.errors import InputError

T = TypeVar("T")
R = TypeVar("R")


def processes() -> PartialState:
    """This process's place among them; started alone, it is the only one."""
    return PartialState(cpu=not torch.cuda.is_available())


def spread(work: Callable[[T], R], jobs: Sequence[T], track: Callable = iter) -> list[R]:
    """Do each job in one process, and give every process all the results, in order."""
    state = processes()
    own: Iterable[int] = track(range(state.process_index, len(jobs), state.num_processes))
    done = dict(gather_object([(number, work(jobs[number])) for number in own]))
    return [done[number] for number in range(len(jobs))]


def on_main(work: Callable[[], object]) -> None:
    """Let the first process write while the others wait. Its mistake stops them all."""
    problem = None
    if processes().is_main_process:
        try:
            work()
        except (InputError, OSError) as error:
            problem = error
    if problem := gather_object([problem])[0]:
        raise problem


def main_first(work: Callable[[], R]) -> R:
    """Do ``work`` in every process, but in the others only once the first has filled its caches."""
    results: list[R] = []
    on_main(lambda: results.append(work()))
    return results[0] if results else work()
