"""From a run's name to its folder. Imports no PyTorch, since ``--help`` reads a run's config."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from relgraph.hub import find_run

STARTER = Path(__file__).parent.parent / "starter"
Runs = str | Path | Sequence[str | Path] | None


def locate(run: str | Path | None) -> Path:
    """``run`` is a folder or, if there is no such run, ``starter`` or a name on the hub."""
    if run is None or (run == "starter" and not Path(run, "run.json").exists()):
        return STARTER
    return find_run(run)


def locate_all(runs: Runs) -> list[Path]:
    listed = [runs] if isinstance(runs, str | PathLike) else runs or []
    return list(map(locate, listed)) or [STARTER]
