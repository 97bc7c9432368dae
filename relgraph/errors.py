"""What users are told: their mistakes, a lack of memory, and their own text made safe to show."""

import errno
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# PyTorch and the loader of libraries say it only in words.
_NO_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|out of memory|not enough memory|bad_alloc"
    r"|failed to map segment|_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
# What XML forbids, and what a terminal obeys: control codes, and overrides of the direction.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

NOT_A_RUN = "not a run folder (it has no run.json)"
NOT_A_STORE = "not a region store; make one with `relgraph extract` or `relgraph import`"


class InputError(ValueError):
    """A file or setting cannot be used. The message names it and the cause."""


class DamagedFileError(InputError):
    """A file that relgraph wrote is damaged. Whoever can make it again may delete ``path``."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)  # a loader's worker passes on the message alone
        self.path = path


def require_positive(config: object, *fields: str, or_zero: bool = False) -> None:
    """Check fields of a config dataclass. An optional setting that is unset passes."""
    for field in fields:
        value = getattr(config, field)
        if value is not None and not (0 < value < math.inf or (or_zero and value == 0)):
            allowed = "0 or more" if or_zero else "above 0"
            raise InputError(f"{field} must be {allowed}, not {value}")


def require_share(config: object, *fields: str) -> None:
    for field in fields:
        value = getattr(config, field)
        if value is not None and not 0 <= value <= 1:
            raise InputError(f"{field} must be between 0 and 1, not {value}")


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and each one that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def lacks_memory(error: BaseException) -> bool:
    """Whether memory ran out, on a CPU or a GPU, whatever a library has made of it since."""
    return any(
        isinstance(cause, MemoryError)
        or (
            isinstance(cause, RuntimeError | OSError | ImportError)
            and _NO_MEMORY.search(getattr(cause, "strerror", None) or str(cause))
        )
        for cause in causes(error)
    )


@contextmanager
def if_memory_runs_out(advice: str) -> Iterator[None]:
    """Note on such an error what to do about it. The innermost block knows best."""
    try:
        yield
    except Exception as error:
        if lacks_memory(error) and not hasattr(error, "__notes__"):
            error.add_note(advice)
        raise


def explained(error: Exception) -> str | None:
    """Return the message for a failure that a user can mend; ``None`` for a fault in the code."""
    if lacks_memory(error):
        notes = (note for cause in causes(error) for note in getattr(cause, "__notes__", ()))
        place = "GPU memory" if re.search("CUDA|MPS", str(error)) else "memory"
        return f"out of {place}: {next(notes, 'free some, or give the command less at a time')}"
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return (
            "a process that loads batches was killed, perhaps for lack of memory; "
            "lower --runtime.workers, and the same command carries on from the last checkpoint"
        )
    if isinstance(error, OSError) and error.filename:
        return _loop(str(error.filename)) or f"{error.filename}: {error.strerror}"
    if isinstance(error, InputError | OSError) and not isinstance(error, BrokenPipeError):
        return _loop(str(error).partition(": ")[0]) or str(error)
    return None


def _loop(path: str) -> str | None:
    """Return a message if a path has a loop of links, which pathlib takes for a missing file."""
    try:
        Path(path).stat()
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.ELOOP:
            return f"{path}: is, or lies in, a link that points to itself"
    return None


def harmless(text: str) -> str:
    """Put ``?`` for each control character, line ends and tabs included."""
    return _UNSAFE.sub("?", text)


def printable(text: str) -> str:
    """Make text one harmless line, with single spaces."""
    return harmless(" ".join(text.split()))


def quoted_list(words: list[str], most: int = 20) -> str:
    """Quote the first words for a message, and count the rest."""
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(map(repr, words[:most])) + more
