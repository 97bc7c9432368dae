"""Sharing an extraction among the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
from torch import distributed

from relgraph.errors import InputError
from relgraph.runtime import default_device


class Process(NamedTuple):
    rank: int
    total: int
    device: torch.device


@contextmanager
def this_process() -> Iterator[Process]:
    """Yield this process's place among the others, and under torchrun wait for them at the end.

    torchrun kills every process once one fails, as one does that has skipped a broken photo.
    """
    values = [os.environ.get(key, "") for key in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    rank, total, local = (int(value) if value.isdecimal() else -1 for value in values)
    if not values[1] or total == 1:
        yield Process(0, 1, default_device())
        return
    if not 0 <= rank < total:
        raise InputError(f"RANK is {values[0]!r}, and must be below WORLD_SIZE, {values[1]!r}")
    device = default_device()
    if device.type == "cuda":
        device = torch.device("cuda", max(local, 0) % torch.cuda.device_count())
    if launched := distributed.is_torchelastic_launched():
        distributed.init_process_group("gloo", timeout=timedelta(days=30))
    try:
        yield Process(rank, total, device)
        if launched:
            distributed.barrier()
    finally:
        if launched:
            distributed.destroy_process_group()
