"""VisRelNet: an explicit and an implicit branch, and a decoder that mixes them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from captioning.config import ModelConfig
from captioning.nn.dma import Memory
from captioning.nn.region_bert import RegionBERT
from captioning.nn.transformer import TransformerDecoder
from relgraph.nn import GatedGCN

if TYPE_CHECKING:
    from captioning.data.batch import SceneBatch

POSITION_CHANNELS = 32


class Standardize(nn.Module):
    """Give each feature channel mean 0 and variance 1 on the training data."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(channels))
        self.std = nn.Buffer(torch.ones(channels))

    def fit(self, x: Tensor) -> None:
        std, mean = torch.std_mean(x.float(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-4, std, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class VisRelEncoder(nn.Module):
    """Reads the same nodes twice: along the labelled edges, and all against all.

    The Gated GCN gets each feature joined with an embedding of its position (section 3.1).
    """

    def __init__(
        self, in_channels: int, explicit: GatedGCN, implicit: RegionBERT, dropout: float
    ) -> None:
        super().__init__()
        self.standardize = Standardize(in_channels)
        self.dropout = nn.Dropout(dropout)
        self.position = nn.Sequential(
            nn.Linear(6, POSITION_CHANNELS), nn.LayerNorm(POSITION_CHANNELS)
        )
        self.explicit, self.implicit = explicit, implicit

    def forward(self, scenes: "SceneBatch") -> Memory:
        x, packing = self.dropout(self.standardize(scenes.x)), scenes.packing
        placed = torch.cat([x, self.position(scenes.pos)], dim=-1)
        explicit = self.explicit(placed, scenes.edge_index, scenes.predicate, scenes.direction)
        implicit = self.implicit._forward_packed(x, scenes.pos, packing)
        return Memory(packing.pad(explicit), packing.pad(implicit), packing.mask)


class CaptionModel(nn.Module):
    def __init__(self, encoder: VisRelEncoder, decoder: TransformerDecoder) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder


def build_model(config: ModelConfig, channels: int, predicates: int, words: int) -> CaptionModel:
    width, heads, feedforward, dropout = (
        config.width,
        config.heads,
        config.feedforward,
        config.dropout,
    )
    explicit = GatedGCN(channels + POSITION_CHANNELS, width, predicates, config.gcn_layers, dropout)
    implicit = RegionBERT(channels, width, config.bert_layers, heads, feedforward, dropout)
    return CaptionModel(
        VisRelEncoder(channels, explicit, implicit, config.feature_dropout),
        TransformerDecoder(words, width, config.decoder_layers, heads, feedforward, dropout),
    )
