"""The settings that say what a model learns from."""

from dataclasses import dataclass, field
from typing import Literal

from relgraph.errors import InputError, require_positive, require_share
from relgraph.regions.config import RegionSettings

Split = Literal["train", "val", "test"]
HELD_OUT_SHARE = 0.05


@dataclass
class CaptionSet:
    captions: str | None = None
    """A caption file. Without one, the images serve only for pretraining."""
    photos: str | None = None
    """The folder of photos. Those that the store lacks are extracted."""
    store: str | None = None
    """The region store. Unset, one is made inside the run."""
    split: Split | None = None
    """Put every image in this split. Unset, use the file's splits, or else a fixed random one."""
    synthetic: int | None = None
    """Instead of the above, generate this many synthetic scenes."""
    skip_corrupt: bool = False
    """Name each corrupt row of the caption file, and go on without it."""
    entities: str | None = None
    """A Flickr30k Entities folder for these photos; steering learns from its phrases and boxes."""
    columns: dict[str, str] | None = None
    """Which columns hold the `image`, `id`, `caption` or `split`, if their names leave a doubt."""
    scenes: Literal["verbs", "queues"] = "verbs"
    """Synthetic scenes in which an edge's label decides the verb, or else a later word does."""

    def __post_init__(self) -> None:
        if self.synthetic is not None:
            require_positive(self, "synthetic")


@dataclass
class SplitConfig:
    train: list[Split] = field(default_factory=lambda: ["train"])
    """The splits to train on."""
    val: list[Split] = field(default_factory=lambda: ["val"])
    """The splits that pick the best weights, unless they are trained on."""
    val_share: float = HELD_OUT_SHARE
    """The share of a file without splits that becomes `val`; at most a third."""
    captioned: list[float] = field(default_factory=lambda: [0.0, 1.0])
    """Only this stretch of the training images keeps its captions: `[0, 0.1]` is a fixed tenth."""

    def __post_init__(self) -> None:
        require_positive(self, "val_share")
        require_share(self, "val_share")
        if len(self.captioned) != 2 or not 0 <= self.captioned[0] < self.captioned[1] <= 1:
            raise InputError(
                f"captioned must be two rising shares, such as [0, 0.1], not {self.captioned}"
            )


@dataclass
class GraphConfig:
    labeller: str | None = None
    """A relation run, `coco80`, `spatial`, or `edges:NAME` for a store's. Unset, the starter."""


@dataclass
class TextConfig:
    min_count: int = 5
    """Keep words that the training captions use at least this often."""
    max_words: int = 20
    """Cut training captions to this length."""
    other_language: bool | None = None
    """With `init`: the captions are not in English. Unset, it is so if most words are new."""

    def __post_init__(self) -> None:
        require_positive(self, "min_count", "max_words")


@dataclass
class SteeringConfig:
    """What a model with `model.steering` learns from, beside free captions."""

    captions: int = 2
    """Steered captions for each image of a batch."""
    edits: float = 0.4
    """The share of those in which a word is changed, so that it disagrees with the photo."""
    text: list[str] = field(default_factory=list)
    """Files of captions without photos, one a line, plain or with Entities' markup."""
    texts: int = 3
    """Captions from those files for each image of a batch."""
    min_count: int = 50
    """Also keep the words that those files use this often. Rarer ones are copied from the graph."""

    def __post_init__(self) -> None:
        require_positive(self, "captions", "texts", "min_count")
        require_share(self, "edits")


@dataclass
class TaskConfig:
    """What every task's config starts with."""

    task: str = ""
    """`captioning` or `retrieval`; the config's file sets it."""
    seed: int = 0
    """Seeds the weights, the order of images and dropout."""
    data: list[CaptionSet] = field(default_factory=list)
    """The data sets, which train together; `--captions` and the like give one."""
    splits: SplitConfig = field(default_factory=SplitConfig)
    regions: RegionSettings = field(default_factory=RegionSettings)
    graph: GraphConfig = field(default_factory=GraphConfig)
    text: TextConfig = field(default_factory=TextConfig)

    @property
    def reads_edges(self) -> bool:
        return True
