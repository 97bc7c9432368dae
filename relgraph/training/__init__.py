"""The one training loop, for any PyTorch model. Only ``__all__`` is public."""

from typing import TYPE_CHECKING

from relgraph.lazy import lazy_exports

if TYPE_CHECKING:
    from relgraph.training.config import RuntimeConfig, StageConfig
    from relgraph.training.loop import fit
    from relgraph.training.stage import Stage, Term

__all__ = ["RuntimeConfig", "Stage", "StageConfig", "Term", "fit"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "RuntimeConfig": "config",
        "Stage": "stage",
        "StageConfig": "config",
        "Term": "stage",
        "fit": "loop",
    },
)
