"""The config of a relation model."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from relgraph.errors import InputError, require_positive, require_share
from relgraph.language.english import plain_name
from relgraph.plugins import HEADS, Table
from relgraph.regions.config import SIGLIP
from relgraph.training.stage import RuntimeConfig, StageConfig


@dataclass
class RelationSet:
    relations: str
    """A relation file, or a folder with one for each split."""


@dataclass
class LabelConfig:
    classes: dict[str, list[str]] | None = None
    """Each class to keep, with the other names that mean it. Unset, all are kept as they are."""
    predicates: dict[str, list[str]] | None = None
    """The same for predicates."""

    def __post_init__(self) -> None:
        for aliases in (self.classes or {}, self.predicates or {}):
            if not all(isinstance(name, str) for name in aliases):
                raise InputError('under `labels`, put quotes around "on", "off" and numbers')
            counts = Counter(
                n for name, others in aliases.items() for n in set(map(plain_name, [name, *others]))
            )
            if repeated := [name for name, count in counts.items() if count > 1]:
                raise InputError(f"under `labels`, {repeated[0]!r} is given two meanings")


@dataclass
class MotifsConfig:
    width: int = 128
    """The width of every layer."""
    dropout: float = 0.2
    """The dropout rate."""
    backbone: str = SIGLIP
    """The vision transformer that describes the boxes, if there are `photos`."""
    features: Literal["auto", "head", "rerank"] = "auto"
    """What reads them. `auto` is `head` if nearly all images have photos, and else `rerank`."""
    class_table: bool = False
    """Know the data's classes alone, with a bias for each pair, and need no text encoder."""
    head: Literal["motifs"] | str = "motifs"
    """The network: MOTIFS, or a plug-in's."""
    heads: Table = field(default_factory=dict)
    """The settings of plug-in heads, under each one's name."""

    def __post_init__(self) -> None:
        HEADS.require(self.head)
        require_positive(self, "width")
        require_share(self, "dropout")
        if self.width % 2:
            raise InputError(f"width must be even, not {self.width}")


@dataclass
class PredictConfig:
    threshold: float = 0.1
    """A pair keeps its best predicate if that is at least this probable; 0 keeps every pair."""
    min_salience: float = 0.0
    """With the starter's network, it also needs this chance that a person would mention it."""
    balance: float = 0.0
    """Divide each predicate's probability by its frequency to this power: "riding" over "on"."""
    box_power: float = 0.0
    """Multiply a relation's score by those of its two boxes, each to this power."""
    also_blind: bool = False
    """In a graph, also label each pair without its features, and keep the surer answer."""
    any_object: bool = False
    """On bare photos, have the detector look for its default names, not this model's classes."""

    def __post_init__(self) -> None:
        require_share(self, "threshold", "min_salience", "balance", "box_power")


@dataclass
class RelationStageConfig(StageConfig):
    epochs: int = 20
    lr: float = 3e-3
    weight_decay: float = 0.3
    background_weight: float = 1.0
    """The weight of telling related pairs from others, beside that of naming the predicate."""
    unknown_rate: float = 0.08
    """The share of boxes whose class is hidden, which teaches the class "unknown"."""
    jitter: float = 0.03
    """The standard deviation by which box sides move, as a share of the box."""
    mirror_rate: float = 0.0
    """The share of images mirrored, but never one with "left" or "right" in a predicate."""
    blind_rate: float = 0.0
    """The share of images whose features are hidden. Above 0, the model also works without any."""
    negatives: int = 256
    """The most unrelated pairs that one image adds to a step; they are drawn anew each time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs", "negatives")
        require_positive(self, "background_weight", or_zero=True)
        require_share(self, "unknown_rate", "jitter", "mirror_rate", "blind_rate")


@dataclass
class RelationConfig:
    task: Literal["relations"] = "relations"
    """Marks the config as a relation model's."""
    seed: int = 0
    """Seeds the weights, the order of images and dropout."""
    data: list[RelationSet] = field(default_factory=list)
    """The data sets, which train together; `--relations` gives them too."""
    init: str | None = None
    """A run to start from, or `starter`. It gives the network's size and kind."""
    photos: str | None = None
    """A folder that holds the images' photos. With it, MOTIFS also reads visual features."""
    exclude: str | None = None
    """A file that lists images to leave out."""
    val_share: float = 0.1
    """The share of images held out where a set has no val file; 0 keeps the last weights."""
    labels: LabelConfig = field(default_factory=LabelConfig)
    model: MotifsConfig = field(default_factory=MotifsConfig)
    predict: PredictConfig = field(default_factory=PredictConfig)
    xe: RelationStageConfig = field(default_factory=RelationStageConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

    def __post_init__(self) -> None:
        require_share(self, "val_share")

    @property
    def plugins(self) -> dict[str, str]:
        return HEADS.origins([self.model.head])
