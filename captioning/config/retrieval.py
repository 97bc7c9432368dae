"""The config of a retrieval model."""

from dataclasses import dataclass, field
from typing import Literal

from captioning.config.data import TaskConfig
from relgraph.errors import InputError, require_positive, require_share
from relgraph.training.config import RuntimeConfig, StageConfig

MAX_CONCEPTS = 5000  # their pairs are counted in a dense table


@dataclass
class ConsensusConfig:
    enabled: bool = True
    """Without the consensus level, the model is its two encoders."""
    concepts: int = 300
    """The size of the concept vocabulary."""
    neighbours: int = 8
    """The most edges into a concept."""
    layers: int = 1
    """Gated GCN layers over the concept graph."""
    sharpness: float = 10.0
    """Multiplies the cosines before the softmax over concepts."""
    prior: float = 0.35
    """The share of a sentence's attention that goes to the concepts that it names."""
    share: float = 0.25
    """The consensus level's share of a pair's score."""

    def __post_init__(self) -> None:
        require_positive(self, "concepts", "layers", "sharpness", "share")
        require_positive(self, "neighbours", or_zero=True)
        require_share(self, "prior", "share")
        if self.concepts > MAX_CONCEPTS:
            raise InputError(f"concepts is {self.concepts}; the limit is {MAX_CONCEPTS}")


@dataclass
class BackboneConfig:
    enabled: bool = False
    """Start from SigLIP's own match of photo and sentence, and learn what to add to it."""
    share: float = 0.98
    """That match's share of a pair's score."""

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise InputError(f"share must be above 0 and below 1, not {self.share}")


@dataclass
class CedarConfig:
    width: int = 256
    """The width of both encoders, and of each level's vectors."""
    heads: int = 4
    """The text encoder's attention heads."""
    feedforward: int = 256
    """The hidden width of its blocks."""
    text_layers: int = 1
    """Its blocks; with none it is a weighted bag of words."""
    gcn_layers: int = 1
    """Gated GCN layers over the scene graph."""
    dropout: float = 0.1
    """The dropout rate inside the encoders."""
    feature_dropout: float = 0.2
    """The dropout rate on the input features."""
    cells: bool = True
    """Give the image encoder grid cells beside the boxes."""
    consensus: ConsensusConfig = field(default_factory=ConsensusConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)

    def __post_init__(self) -> None:
        require_positive(self, "width", "heads", "feedforward", "gcn_layers")
        require_positive(self, "text_layers", or_zero=True)
        require_share(self, "dropout", "feature_dropout")
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads})")


@dataclass
class RankWeights:
    """The weight of each term. Without a consensus level, there is only the first."""

    fused: float = 1.0
    """The ranking loss on a pair's whole score."""
    instance: float = 1.0
    """The ranking loss on the two encoders alone."""
    consensus: float = 0.3
    """The ranking loss on the concepts alone."""
    kl: float = 0.3
    """How far a caption's concepts are from its image's."""

    def __post_init__(self) -> None:
        require_positive(self, "fused")
        require_positive(self, "instance", "consensus", "kl", or_zero=True)


@dataclass
class RankConfig(StageConfig):
    batch_size: int = 128
    lr: float = 2e-3
    temperature: float = 0.07
    """Divides the cosines in the ranking losses."""
    weights: RankWeights = field(default_factory=RankWeights)
    backbone_temperature: float = 0.014
    """With `model.backbone`, the same for a pair's whole score, which varies far less."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs", "temperature", "backbone_temperature")
        if self.label_smoothing:
            raise InputError("the ranking losses take no label_smoothing")
        if self.batch_size < 2 * self.accumulate:
            raise InputError("ranking needs rivals: batch_size must be at least twice accumulate")


@dataclass
class RetrievalConfig(TaskConfig):
    task: Literal["retrieval"] = "retrieval"
    model: CedarConfig = field(default_factory=CedarConfig)
    rank: RankConfig = field(default_factory=RankConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
