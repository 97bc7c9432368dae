"""The settings of a captioner's network."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from relgraph.errors import InputError, require_positive, require_share
from relgraph.plugins import Registry, Table

EncoderName = Literal["visrelnet", "explicit", "implicit", "linear", "aoa", "transformer"]
DecoderName = Literal["transformer", "lstm", "gru", "updown", "att2all", "aoa"]

# The tables of parts. Importing `captioning.nn` gives the built-in names their code.
_MODELS = {name: f"captioning.models.{name}" for name in ("gcn_lstm", "m2", "sgae", "lm")}
ENCODERS = Registry(
    "encoder", get_args(EncoderName), shipped={n: _MODELS[n] for n in ("gcn_lstm", "m2", "sgae")}
)
DECODERS = Registry(
    "decoder", get_args(DecoderName), shipped={n: _MODELS[n] for n in ("gcn_lstm", "m2", "lm")}
)
LOSSES = Registry(
    "loss",
    ("lap", "con", "gate_entropy", "gate_l2"),
    # The other terms in the log
    taken=(
        *("xe", "rl", "aux", "reward", "revised_reward", "gradient"),
        *("mim", "mrm", "ric", "ord", "steered", "texts"),
    ),
)


@dataclass
class DuplexConfig:
    enabled: bool = False
    """Attach DUPLEX's refinement path to the decoder."""
    context: Literal["target", "draft"] = "target"
    """What the path reads in training: the caption being predicted, or the greedy draft."""
    jitter: int = 2
    """Make a target context up to this many words longer or shorter, to hide where it ends."""
    hard: bool = False
    """Attend to single words of the context."""
    feedback: bool = False
    """Feed the path's state back into a recurrent decoder."""

    def __post_init__(self) -> None:
        require_positive(self, "jitter", or_zero=True)
        if self.feedback and self.context != "draft":
            raise InputError("feedback would leak the target word; it needs `context: draft`")

    @property
    def reads_drafts(self) -> bool:
        return self.enabled and self.context == "draft"


@dataclass
class ModelConfig:
    """The ``model`` section of a captioner's config."""

    encoder: EncoderName | str = "visrelnet"
    """VisRelNet, one of its branches, a baseline, `gcn_lstm`, `m2`, `sgae` or a plug-in."""
    decoder: DecoderName | str = "transformer"
    """Any decoder goes with any encoder. There are also `gcn_lstm`, `m2`, `lm` and plug-ins."""
    mix: Literal["dma", "add"] = "dma"
    """How the summaries of two branches are joined."""
    width: int = 256
    """The width of the encoder, and of the Transformer decoder."""
    hidden: int | None = None
    """The size of a recurrent decoder's cells and word embedding; unset, `width`."""
    attention: int | None = None
    """The hidden size of additive attention; unset, `width`."""
    heads: int = 4
    """Attention heads."""
    feedforward: int = 1024
    """The hidden width of the Transformer blocks."""
    gcn_layers: int = 1
    """Layers of the explicit branch, the Gated GCN."""
    bert_layers: int = 1
    """Layers of Region BERT, the implicit branch, or of an `aoa`, `transformer` or `m2` encoder."""
    decoder_layers: int = 2
    """Layers of the Transformer decoder."""
    dropout: float = 0.1
    """The dropout rate inside the model."""
    decoder_dropout: float | None = None
    """Another rate for the decoder."""
    feature_dropout: float = 0.2
    """The dropout rate on the input features."""
    cells: bool = True
    """Give the encoder grid cells beside the boxes. Without them, this is the paper's model."""
    duplex: DuplexConfig = field(default_factory=DuplexConfig)
    grounding: bool = False
    """Favour the words that SigLIP's text encoder matches with the regions."""
    encoders: Table = field(default_factory=dict)
    """The settings of plug-in encoders, and of `m2` and `sgae`, under each one's name."""
    decoders: Table = field(default_factory=dict)
    """The same for plug-in decoders, `gcn_lstm` and `lm`."""
    losses: Table = field(default_factory=dict)
    """The same for plug-in losses. Their weights belong to the stages."""
    steering: bool = False
    """Let VisRelNet read the graph's names, attributes and predicates as words, and say them."""
    blend_regions: bool = True
    """Predict a masked region partly by copying visible ones; else from Region BERT's row alone."""

    def __post_init__(self) -> None:
        ENCODERS.require(self.encoder)
        DECODERS.require(self.decoder)
        require_positive(self, "width", "hidden", "attention", "heads", "feedforward")
        require_positive(self, "gcn_layers", "bert_layers", "decoder_layers")
        require_share(self, "dropout", "decoder_dropout", "feature_dropout")
        for name in ("width", "hidden") if self.duplex.enabled else ("width",):
            if (size := getattr(self, name) or 0) % self.heads:
                raise InputError(f"{name} ({size}) must be a multiple of heads ({self.heads})")
        if self.duplex.feedback and self.decoder == "transformer":
            raise InputError("duplex.feedback needs a recurrent decoder")


def reads_names(config: ModelConfig) -> bool:
    """Whether batches must hold the whole graph. The built-in encoders and M² need less of it."""
    return config.encoder not in (*ENCODERS.built_in, "m2")


def has_gcn(config: ModelConfig) -> bool:
    return config.encoder in ("visrelnet", "explicit")


def pretrains(config: ModelConfig) -> bool:
    """Whether the self-supervised tasks have something to train: Region BERT, or a plug-in."""
    ours = (*ENCODERS.built_in, *ENCODERS.shipped)
    return config.encoder in ("visrelnet", "implicit") or config.encoder not in ours
