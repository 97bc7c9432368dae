"""MOTIFS, the relation classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_geometric.utils import scatter, to_dense_batch

from relgraph.geometry import PAIR_GEOMETRY_SIZE, centres, pair_geometry, position_code

CONTEXT_SCALE = 0.25
CONTEXT_DROPOUT = 0.5
FEATURE_SCALE = 0.1
FEATURE_DROPOUT = 0.5


class Motifs(nn.Module):
    """The stacked motif network of Zellers et al. (2018), on labels, boxes and optional features.

    One BiLSTM reads an image's boxes from left to right for object context, and a second reads the
    result for edge context. The pair head joins the two ends with their geometry, and adds a
    trainable frequency bias for the pair of classes. Positions are taken within the extent of an
    image's boxes, so no image size is needed and stretching an image changes nothing.

    On a few thousand images the BiLSTMs learn the scenes by heart. So their output is scaled down,
    and in training it is dropped both by channel and for whole images.

    Args:
        num_classes: The number of object classes. Label -1, "unknown", is always allowed.
        num_predicates: The number of predicates, without the background.
        hidden_channels: The width of every layer. Must be even.
        dropout: The dropout rate.
        feature_channels: The size of each box's visual features; 0 for a model without them. A row
            of zeros stands for a box that has none.

    Shapes:
        - input: ``label`` [k], ``xyxy`` [k, 4], ``edge_index`` [2, E] (subject, object),
          ``batch`` [k], ``x`` [k, feature_channels]
        - output: logits [E, num_predicates + 1]; the last column is the background, "no relation"
    """

    def __init__(
        self,
        num_classes: int,
        num_predicates: int,
        hidden_channels: int = 128,
        dropout: float = 0.2,
        feature_channels: int = 0,
    ) -> None:
        super().__init__()
        width = hidden_channels
        self.num_classes, self.feature_channels = num_classes, feature_channels
        self.embedding = nn.Embedding(num_classes + 1, width)
        self.position = nn.Sequential(nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width))
        self.object_context = nn.LSTM(2 * width, width // 2, batch_first=True, bidirectional=True)
        self.edge_context = nn.LSTM(2 * width, width // 2, batch_first=True, bidirectional=True)
        self.ends = nn.Linear(3 * width, 2 * width)
        self.geometry = nn.Sequential(
            nn.Linear(PAIR_GEOMETRY_SIZE, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.head = nn.Sequential(
            nn.Linear(2 * width, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, num_predicates + 1),
        )
        self.frequency_bias = nn.Embedding((num_classes + 1) ** 2, num_predicates + 1)
        self.dropout = nn.Dropout(dropout)
        if feature_channels:
            self.appearance = nn.Linear(feature_channels, width, bias=False)
            self.feature_mean = nn.Buffer(torch.zeros(feature_channels))
            self.feature_std = nn.Buffer(torch.ones(feature_channels))
        self._reset_tables()

    def reset_parameters(self) -> None:
        """Draw all weights afresh. What :meth:`standardise_by` measured is kept."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LSTM):
                module.reset_parameters()
        self._reset_tables()

    def standardise_by(self, x: Tensor) -> None:
        """From now on, scale each channel of the features by its mean and spread in ``x``."""
        std, mean = torch.std_mean(x.float(), dim=0, correction=0)
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std.clamp(min=1e-3))

    def _reset_tables(self) -> None:
        nn.init.normal_(self.embedding.weight, std=0.15)
        nn.init.zeros_(self.frequency_bias.weight)

    def forward(
        self,
        label: Tensor,
        xyxy: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        if (channels := 0 if x is None else x.size(-1)) != self.feature_channels:
            raise ValueError(f"x must have {self.feature_channels} channels, not {channels}")
        if len(label) == 0:
            return self.frequency_bias.weight[:0]
        batch = torch.zeros_like(label) if batch is None else batch
        label = label.masked_fill(label < 0, self.num_classes)  # unknown is the last row
        low = scatter(xyxy[:, :2], batch, reduce="min")[batch]
        extent = (scatter(xyxy[:, 2:], batch, reduce="max")[batch] - low).clamp(min=1e-6)
        word = self.dropout(self.embedding(label))
        place = self.position(2 * position_code(xyxy - low.tile(2), extent) - 1)
        if x is not None and channels:
            x = (x - self.feature_mean) / self.feature_std * x.any(-1, keepdim=True)
            place = place + FEATURE_SCALE * self.appearance(
                F.dropout(x, FEATURE_DROPOUT, self.training)
            )

        order = centres(xyxy)[:, 0].argsort(stable=True)
        order = order[batch[order].argsort(stable=True)]
        objects = self._read(self.object_context, torch.cat([word, place], -1), batch, order)
        context = self._read(self.edge_context, torch.cat([word, objects], -1), batch, order)

        subject, obj = edge_index
        as_subject, as_object = self.ends(torch.cat([word, place, context], -1)).chunk(2, -1)
        as_subject, as_object = as_subject.index_select(0, subject), as_object.index_select(0, obj)
        geometry = self.geometry(pair_geometry(xyxy[subject], xyxy[obj]))
        pair = torch.cat([(as_subject + as_object + geometry).relu(), as_subject * as_object], -1)
        classes = label[subject] * (self.num_classes + 1) + label[obj]
        return self.head(pair) + self.frequency_bias(classes)

    def _read(self, lstm: nn.LSTM, x: Tensor, batch: Tensor, order: Tensor) -> Tensor:
        """Run ``lstm`` over each image's boxes in ``order``, and return rows in the given order."""
        dense, mask = to_dense_batch(x[order], batch[order])
        lengths = mask.sum(1).clamp(min=1).cpu()  # an image without boxes reads one row of padding
        packed = pack_padded_sequence(dense, lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(lstm(packed)[0], batch_first=True)
        scale = F.dropout(
            states.new_full((len(states), 1, 1), CONTEXT_SCALE), CONTEXT_DROPOUT, self.training
        )
        return F.dropout((scale * states)[mask][order.argsort()], CONTEXT_DROPOUT, self.training)
