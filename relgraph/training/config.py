"""The settings of one training stage."""

from dataclasses import dataclass

from relgraph.checks import require_positive, require_share


@dataclass
class StageConfig:
    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 32
    """Images per step."""
    lr: float = 5e-4
    """Adam's peak learning rate."""
    warmup: float = 0.05
    """The share of all steps over which the rate rises; it then falls along a cosine."""
    weight_decay: float = 0.0
    """Decoupled weight decay on matrices."""
    clip: float = 1.0
    """The largest gradient norm."""
    label_smoothing: float = 0.0
    """The share of each target's probability that is spread over all classes."""

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "batch_size", "lr", "clip")
        require_positive(self, "weight_decay", or_zero=True)
        require_share(self, "warmup", "label_smoothing")
