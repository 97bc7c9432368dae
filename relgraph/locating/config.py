"""The config of a locator."""

from dataclasses import dataclass, field
from typing import Literal

from relgraph.errors import require_positive, require_share
from relgraph.training.stage import RuntimeConfig, StageConfig


@dataclass
class NetworkConfig:
    width: int = 128
    """The width of every layer."""
    layers: int = 2
    """The number of Gated GCN layers."""
    dropout: float = 0.5
    """The dropout rate."""
    edges: Literal["all", "graph", "none"] = "all"
    """`graph`: the scene graph's relations. `all`: also spatial edges, to like and near boxes."""

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers")
        require_share(self, "dropout")


@dataclass
class LocatorStageConfig(StageConfig):
    batch_size: int = 8
    lr: float = 3e-4
    weight_decay: float = 0.1


@dataclass
class LocatorConfig:
    task: Literal["locating"] = "locating"
    """Marks the config as a locator's."""
    seed: int = 0
    """Seeds the weights, the order of photos, augmentation and dropout."""
    phrases: str | None = None
    """A file of phrases with their boxes, or boxes in any format whose labels are phrases."""
    photos: str | None = None
    """A folder that holds their photos."""
    val: str | None = None
    """Such a file of other photos, which chooses the weights; unset, `val_share` are held out."""
    val_share: float = 0.15
    """The share of photos held out if there is no `val`; 0 keeps the last weights."""
    init: str | None = "starter"
    """A locator to start from, whose `model` settings these must equal; null starts anew."""
    model: NetworkConfig = field(default_factory=NetworkConfig)
    xe: LocatorStageConfig = field(default_factory=LocatorStageConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        require_share(self, "val_share")
        require_positive(self.xe, "epochs")
