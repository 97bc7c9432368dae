"""The config of a captioner."""

from dataclasses import dataclass, field
from typing import Literal

from relgraph.checks import require_positive, require_share
from relgraph.errors import InputError
from relgraph.regions.config import RegionConfig
from relgraph.training.config import StageConfig

Split = Literal["train", "val", "test"]


@dataclass
class CaptionSet:
    captions: str | None = None
    """A Flickr token file or a COCO caption file."""
    photos: str | None = None
    """The folder of photos. Those that the store lacks are extracted."""
    store: str | None = None
    """The region store. Unset, one is made inside the run."""
    split: Split | None = None
    """Put every image in this split. Unset, use the file's splits, or else a fixed random one."""
    synthetic: int | None = None
    """Instead of the above, generate this many synthetic scenes."""

    def __post_init__(self) -> None:
        if self.synthetic is not None:
            require_positive(self, "synthetic")


@dataclass
class GraphConfig:
    labeller: str | None = None
    """The relation run that labels edges. Unset, the starter relation model does."""


@dataclass
class TextConfig:
    min_count: int = 5
    """Keep words that the training captions use at least this often."""
    max_words: int = 20
    """Cut training captions to this length."""

    def __post_init__(self) -> None:
        require_positive(self, "min_count", "max_words")


@dataclass
class ModelConfig:
    width: int = 256
    """The width of both branches and of the decoder."""
    heads: int = 4
    """Attention heads."""
    feedforward: int = 1024
    """The hidden width of the Transformer blocks."""
    gcn_layers: int = 1
    """Layers of the explicit branch, the Gated GCN."""
    bert_layers: int = 1
    """Layers of the implicit branch, Region BERT."""
    decoder_layers: int = 2
    """Layers of the decoder."""
    dropout: float = 0.1
    """The dropout rate inside the model."""
    feature_dropout: float = 0.2
    """The dropout rate on the input features."""
    cells: bool = True
    """Give grid cells to both branches. Without them, this is the paper's model."""

    def __post_init__(self) -> None:
        require_positive(
            self, "width", "heads", "feedforward", "gcn_layers", "bert_layers", "decoder_layers"
        )
        require_share(self, "dropout", "feature_dropout")
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads})")


@dataclass
class SearchConfig:
    beam_size: int = 3
    """Captions kept at each step; 1 is greedy search."""
    length_penalty: float = 0.7
    """The exponent of eq. 31; higher favours longer captions."""
    max_words: int = 20
    """The longest caption."""

    def __post_init__(self) -> None:
        require_positive(self, "beam_size", "max_words")
        require_positive(self, "length_penalty", or_zero=True)


@dataclass
class CrossEntropyConfig(StageConfig):
    label_smoothing: float = 0.1


@dataclass
class CaptionConfig:
    task: Literal["captioning"] = "captioning"
    seed: int = 0
    data: list[CaptionSet] = field(default_factory=list)
    regions: RegionConfig = field(default_factory=RegionConfig)
    graph: GraphConfig = field(default_factory=GraphConfig)
    text: TextConfig = field(default_factory=TextConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    xe: CrossEntropyConfig = field(default_factory=CrossEntropyConfig)
