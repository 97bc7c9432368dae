"""Holding back Ctrl-C and SIGTERM until the work is saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals; the first takes effect when the block ends.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if number == signal.SIGINT:  # not through sys.stderr, which may be in mid-write
            os.write(2, b"\nsaving first; Ctrl-C again stops at once\n")

    allowed = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, hold) for n in (signal.SIGINT, signal.SIGTERM) if allowed}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # where its handler returns


@contextmanager
def saving(save: Callable[[], None]) -> Iterator[list[int]]:
    """As :func:`deferred_signals`, and ``save`` however the block ends."""
    with deferred_signals() as signals:
        try:
            yield signals
        finally:
            save()
