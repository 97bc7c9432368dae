"""The configs of the two tasks, captioning and retrieval, with the settings of their data.

This package imports no PyTorch, since ``--help`` reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from captioning.config.model import (
    DECODERS,
    ENCODERS,
    LOSSES,
    CedarConfig,
    ModelConfig,
    SearchConfig,
)
from captioning.config.stages import (
    CrossEntropyConfig,
    PretrainConfig,
    RankConfig,
    SelfCriticalConfig,
    SentencesConfig,
)
from relgraph.errors import InputError, require_positive, require_share
from relgraph.regions.config import RegionConfig
from relgraph.runs.hub import find_model
from relgraph.training.stage import RuntimeConfig

STAGES = ("pretrain", "sentences", "xe", "scst")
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
    boxes: str | None = None
    """The photos' true boxes, for CHAIR and for `scst.reward.invented`."""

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
    """A relation run, `spatial`, or `edges:NAME` for a store's. Unset, the starter."""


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
    regions: RegionConfig = field(default_factory=RegionConfig)
    graph: GraphConfig = field(default_factory=GraphConfig)
    text: TextConfig = field(default_factory=TextConfig)

    @property
    def reads_edges(self) -> bool:
        """Whether the model reads edges, and so needs a labeller."""
        return True

    @property
    def reads_captions(self) -> bool:
        """Whether any stage reads captions."""
        return True


@dataclass
class RetrievalConfig(TaskConfig):
    task: Literal["retrieval"] = "retrieval"
    model: CedarConfig = field(default_factory=CedarConfig)
    rank: RankConfig = field(default_factory=RankConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


@dataclass
class CaptionConfig(TaskConfig):
    task: Literal["captioning"] = "captioning"
    init: str | None = None
    """Start from the weights and words of this run, of one on the hub, or of `starter`."""
    model: ModelConfig = field(default_factory=ModelConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    pretrain: PretrainConfig = field(default_factory=PretrainConfig)
    xe: CrossEntropyConfig = field(default_factory=CrossEntropyConfig)
    scst: SelfCriticalConfig = field(default_factory=SelfCriticalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)
    steering: SteeringConfig = field(default_factory=SteeringConfig)
    sentences: SentencesConfig = field(default_factory=SentencesConfig)

    def __post_init__(self) -> None:
        if not (self.learns_to_caption or self.stages):
            raise InputError("nothing to train: in at least one stage, epochs must be above 0")
        if self.steering.text and not (self.model.steering and self.model.encoder_class.steerable):
            raise InputError("steering.text needs --model.steering true, and VisRelNet's Gated GCN")

    @property
    def stages(self) -> dict[str, Any]:
        """The settings of the stages that run, in order."""
        names = STAGES if self.model.encoder_class.pretrains else STAGES[1:]  # without pretraining
        return {name: getattr(self, name) for name in names if getattr(self, name).epochs}

    @property
    def learns_to_caption(self) -> bool:
        """Whether `xe` or `scst` runs. The stages before them only prepare a model."""
        return bool(self.xe.epochs or self.scst.epochs)

    @property
    def reads_captions(self) -> bool:
        return self.stages.keys() != {"pretrain"}

    @property
    def reads_edges(self) -> bool:
        return self.model.encoder_class.reads_edges

    @property
    def region_tasks(self) -> list[str]:
        """Region BERT's tasks that have a weight in any stage, and so need a head."""
        with_regions = (stage for name, stage in self.stages.items() if name != "sentences")
        tasks = {task for stage in with_regions for task in stage.weights.region_tasks}
        return sorted(tasks) if self.model.encoder_class.pretrains else []

    @property
    def plugins(self) -> dict[str, str]:
        """Where each of the model's plug-ins came from."""
        model = self.model
        origins = ENCODERS.origins([model.encoder]) | DECODERS.origins([model.decoder])
        return origins | LOSSES.origins(model.losses)

    def settled(self) -> "CaptionConfig":
        """The config as a run records it: with every setting of just the plug-ins in use."""
        model = self.model
        xe, scst = (
            replace(
                stage, losses={name: w for name, w in stage.losses.items() if w and stage.epochs}
            )
            for stage in (self.xe, self.scst)
        )
        duplex = model.duplex if model.duplex.enabled else replace(model.duplex, context="draft")
        model = replace(
            model,
            duplex=duplex,
            steering=model.steering and bool(model.encoder_class.steerable),
            encoders=ENCODERS.settled([model.encoder], model.encoders),
            decoders=DECODERS.settled([model.decoder], model.decoders),
            losses=LOSSES.settled(sorted(xe.losses | scst.losses), model.losses),
        )
        return replace(self, model=model, xe=xe, scst=scst)  # type: ignore[arg-type]


TASKS = (CaptionConfig, RetrievalConfig)

STARTER = Path(__file__).parent.parent / "starter"
Runs = str | Path | Sequence[str | Path] | None


def locate(run: str | Path | None) -> Path:
    """Find a captioner's or a retriever's run; by default, the starter's."""
    return find_model(run, STARTER)


def locate_all(runs: Runs) -> list[Path]:
    """Find one run, or each run of an ensemble."""
    listed = [runs] if isinstance(runs, str | PathLike) else runs or []
    return list(map(locate, listed)) or [STARTER]
