"""The settings of the training stages: a captioner's four, and a retriever's one."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Literal

from captioning.config.model import LOSSES
from relgraph.errors import InputError, require_positive, require_share
from relgraph.training.stage import StageConfig


@dataclass
class PretrainWeights:
    """The weight of each term of a stage's loss. A term with weight 0 is not computed."""

    mim: float = 1.0
    """Image matching, eq. 14."""
    mrm: float = 1.0
    """Masked regions, eq. 15."""
    ric: float = 0.1
    """Region-image contrast, eq. 16."""
    ord: float = 1.0
    """Order consistency, section 3.3.4."""

    def __post_init__(self) -> None:
        require_positive(self, *vars(self), or_zero=True)

    @property
    def region_tasks(self) -> list[str]:
        return [task for task in ("mim", "mrm", "ric", "ord") if getattr(self, task)]


@dataclass
class JointWeights(PretrainWeights):
    """Eq. 29. Terms of a part that the model lacks are left out."""

    mim: float = 0.0
    mrm: float = 0.0
    ric: float = 0.0
    ord: float = 0.0
    lap: float = 0.0
    """Laplacian smoothing, eq. 9."""
    con: float = 0.0
    """Edge contrast, eq. 10."""
    gate_entropy: float = 0.0
    """The entropy of DMA's gate, eq. 22."""
    gate_l2: float = 0.0
    """The squared norm of DMA's gate matrix, eq. 22."""
    aux: float = 1.0
    """The loss of DUPLEX's second path: its lambda 1."""
    steered: float = 0.5
    """With steering: cross-entropy on steered captions, and again on those without photos."""


@dataclass
class SelfCriticalWeights(JointWeights):
    rl: float = 1.0
    """The policy gradient, eq. 28."""
    xe: float = 0.0
    """Cross-entropy on the references: 1 in eq. 30, and DUPLEX's lambda 2."""
    steered: float = 0.1


@dataclass
class RewardConfig:
    """The weight of each metric in the reward, and of each penalty."""

    cider: float = 1.0
    """The weight of CIDEr-D in the reward."""
    bleu: float = 0.0
    """That of BLEU-4."""
    spice: float = 0.0
    """That of SPICE, which needs Java."""
    invented: float = 0.0
    """Taken off for each object that the true boxes, the references and the graph lack."""
    unsupported: float = 0.0
    """Taken off for each verb, attribute or number that the references and the graph lack."""
    repeats: float = 0.0
    """Taken off for each thing that is said twice. The penalties need English."""

    def __post_init__(self) -> None:
        require_positive(self, *vars(self), or_zero=True)
        if not (self.cider or self.bleu or self.spice):
            raise InputError("the reward needs a metric with a weight above 0")


@dataclass
class PretrainConfig(StageConfig):
    epochs: int = 0
    batch_size: int = 64
    lr: float = 1e-3
    weights: PretrainWeights = field(default_factory=PretrainWeights)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs and not self.weights.region_tasks:
            raise InputError("pretraining needs a task with a weight above 0")


@dataclass
class SentencesConfig(StageConfig):
    """Rebuilding sentences from their graphs, without photos. A batch counts sentences."""

    epochs: int = 0
    batch_size: int = 160
    lr: float = 1e-3
    label_smoothing: float = 0.1
    text: list[str] = field(default_factory=list)
    """Files of further sentences, one a line, beside the training captions."""


@dataclass
class CaptionStageConfig(StageConfig):
    """What the two stages that read captions share."""

    weights: JointWeights = field(default_factory=JointWeights)
    losses: dict[str, float] = field(default_factory=dict)
    """The weight of each plug-in loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(SimpleNamespace(**self.losses), *self.losses, or_zero=True)
        for name in self.losses:
            LOSSES.require(name)
            if name in LOSSES.built_in:
                raise InputError(f"the weight of {name} goes under `weights`, not `losses`")

    @property
    def extra_losses(self) -> dict[str, float]:
        """The registered losses that have a weight, the built-in ones first."""
        weights = {name: getattr(self.weights, name) for name in LOSSES.built_in} | self.losses
        return {name: weight for name, weight in weights.items() if weight}


@dataclass
class CrossEntropyConfig(CaptionStageConfig):
    label_smoothing: float = 0.1
    scheduled_sampling: float = 0.0
    """The share of input words that are the model's own in the last epoch; it rises from 0."""
    new_words_lr: float | None = None
    """With `init`, a higher rate for the words that its run did not have."""
    monitor: Literal["CIDEr", "loss"] = "CIDEr"
    """The validation score that picks the weights. On a few images, the loss is far steadier."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_share(self, "scheduled_sampling")
        require_positive(self, "new_words_lr")


@dataclass
class SelfCriticalConfig(CaptionStageConfig):
    epochs: int = 0
    lr: float = 5e-5
    samples: int = 5
    """Captions sampled for each image."""
    temperature: float = 1.0
    """Sharpens the policy that is sampled and trained. Below 1, it undoes label smoothing."""
    baseline: Literal["greedy", "mean"] = "mean"
    """What a sample has to beat: the greedy caption, or the mean of the image's other samples."""
    reward: RewardConfig = field(default_factory=RewardConfig)
    weights: SelfCriticalWeights = field(default_factory=SelfCriticalWeights)
    reward_revisions: bool = False
    """DUPLEX: also sample from the second path, given the draft, and reward it for its own gain."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "samples", "temperature")
        require_positive(self.weights, "rl")
        if self.baseline == "mean" and self.samples < 2:
            raise InputError("the mean baseline needs at least 2 samples")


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
