"""MOTIFS, the relation classifier."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_geometric.utils import scatter, to_dense_batch

from relgraph.geometry import (
    PAIR_GEOMETRY_SIZE,
    centres,
    intersection,
    pair_geometry,
    position_code,
)
from relgraph.nn.relation_head import RelationHead

CONTEXT_SCALE = 0.25
CONTEXT_DROPOUT = 0.5
FEATURE_SCALE = 0.1
FEATURE_DROPOUT = 0.5
JOINT_SCALE = 0.2
WORD_SCALE = 3.0
PAIR_RANK = 64


class Motifs(RelationHead):
    """The stacked motif network of Zellers et al. (2018), on labels, boxes and optional features.

    One BiLSTM reads an image's boxes from left to right for object context, and a second reads the
    result for edge context. The pair head joins the two ends with their geometry, and adds a
    trainable frequency bias for the pair of classes. Positions are taken within the extent of an
    image's boxes, so no image size is needed and stretching an image changes nothing.

    With ``word_channels``, a name enters as its text vector as well, so it need not be one of the
    classes. The bias is then a low-rank product of the two names, and no table has a row for each
    pair of classes. With ``joint_regions``, the pair head also sees the whole photo and the hull
    of the pair's boxes, whose features are the mean of the grid cells that it covers.

    On a few thousand images the BiLSTMs learn the scenes by heart. So their output is scaled down,
    and in training it is dropped both by channel and for whole images.

    Args:
        num_classes: The number of object classes. Label -1, "unknown", is always allowed.
        num_predicates: The number of predicates, without the background.
        hidden_channels: The width of every layer. Must be even.
        dropout: The dropout rate.
        feature_channels: The size of each box's visual features; 0 for a model without them. A row
            of zeros stands for a box that has none.
        word_channels: The size of the names' text vectors; 0 for a model without them. Put the
            classes' own in ``words``, which serves where ``forward`` is given none.
        joint_regions: Read ``scene`` too. Needs ``feature_channels``.

    Shapes:
        - input: ``label`` [k], ``xyxy`` [k, 4], ``edge_index`` [2, E] (subject, object),
          ``batch`` [k], ``x`` [k, feature_channels], ``words`` [k, word_channels],
          ``scene`` [images, 1 + cells, feature_channels] and ``scene_xyxy`` [images, 1 + cells, 4]:
          each whole photo, then its grid cells
        - output: logits [E, num_predicates + 1]; the last column is the background, "no relation"
    """

    def __init__(
        self,
        num_classes: int,
        num_predicates: int,
        hidden_channels: int = 128,
        dropout: float = 0.2,
        feature_channels: int = 0,
        *,
        word_channels: int = 0,
        joint_regions: bool = False,
    ) -> None:
        super().__init__(num_classes, feature_channels, word_channels, joint_regions)
        width = hidden_channels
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
        if word_channels:
            self.meaning = nn.Linear(word_channels, width, bias=False)
            self.factors = nn.Linear(width, 2 * PAIR_RANK)
            self.pair_bias = nn.Linear(PAIR_RANK, num_predicates + 1, bias=False)
        else:
            self.frequency_bias = nn.Embedding((num_classes + 1) ** 2, num_predicates + 1)
        self.dropout = nn.Dropout(dropout)
        if feature_channels:
            self.appearance = nn.Linear(feature_channels, width, bias=False)
        if joint_regions:
            self.pair_looks = nn.Linear(feature_channels, 2 * width, bias=False)
            self.scene_looks = nn.Linear(feature_channels, 2 * width, bias=False)
        self._reset_tables()

    def reset_parameters(self) -> None:
        """Draw all weights afresh. What :meth:`standardise_by` measured is kept."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LSTM):
                module.reset_parameters()
        self._reset_tables()

    def _reset_tables(self) -> None:
        nn.init.normal_(self.embedding.weight, std=0.02 if self.word_channels else 0.15)
        nn.init.zeros_((self.pair_bias if self.word_channels else self.frequency_bias).weight)

    def forward(
        self,
        label: Tensor,
        xyxy: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        x: Tensor | None = None,
        *,
        words: Tensor | None = None,
        scene: Tensor | None = None,
        scene_xyxy: Tensor | None = None,
    ) -> Tensor:
        if (channels := 0 if x is None else x.size(-1)) != self.feature_channels:
            raise ValueError(f"x must have {self.feature_channels} channels, not {channels}")
        if len(label) == 0:
            return self.head(self.embedding.weight[:0].tile(2))
        pair, names = self.encode_pairs(label, xyxy, edge_index, batch, x, words, scene, scene_xyxy)
        bias = self.pair_bias(names) if self.word_channels else self.frequency_bias(names)
        return self.head(pair) + bias

    def encode_pairs(
        self,
        label: Tensor,
        xyxy: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        x: Tensor | None = None,
        words: Tensor | None = None,
        scene: Tensor | None = None,
        scene_xyxy: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the input of the pair head, and that of the bias for the two names."""
        batch = torch.zeros_like(label) if batch is None else batch
        label = label.masked_fill(label < 0, self.num_classes)  # unknown is the last row
        low = scatter(xyxy[:, :2], batch, reduce="min")[batch]
        extent = (scatter(xyxy[:, 2:], batch, reduce="max")[batch] - low).clamp(min=1e-6)
        word = self.embedding(label)
        if self.word_channels:
            words = F.pad(self.words, (0, 0, 0, 1))[label] if words is None else words
            word = word + WORD_SCALE * self.meaning(words)
        word = self.dropout(word)
        place = self.position(2 * position_code(xyxy - low.tile(2), extent) - 1)
        if x is not None and self.feature_channels:
            x = self._features(x)
            place = place + FEATURE_SCALE * self.appearance(x)

        order = centres(xyxy)[:, 0].argsort(stable=True)
        order = order[batch[order].argsort(stable=True)]
        objects = self._context(self.object_context, torch.cat([word, place], -1), batch, order)
        context = self._context(self.edge_context, torch.cat([word, objects], -1), batch, order)

        subject, obj = edge_index
        ends = self.ends(torch.cat([word, place, context], -1))
        joint = self.geometry(pair_geometry(xyxy[subject], xyxy[obj]))
        if self.joint_regions:
            ends = ends + JOINT_SCALE * self.pair_looks(x)
            if scene is not None and scene_xyxy is not None:
                joint = joint + self._joint_features(
                    xyxy[edge_index], batch[subject], scene, scene_xyxy
                )
        as_subject, as_object = _of_pairs(ends, edge_index)
        pair = torch.cat([(as_subject + as_object + joint).relu(), as_subject * as_object], -1)
        if self.word_channels:
            return pair, torch.mul(*_of_pairs(self.factors(word), edge_index))
        return pair, label[subject] * (self.num_classes + 1) + label[obj]

    def _features(self, x: Tensor) -> Tensor:
        return F.dropout(self.standardised(x), FEATURE_DROPOUT, self.training)

    def _joint_features(
        self, ends: Tensor, image: Tensor, scene: Tensor, scene_xyxy: Tensor
    ) -> Tensor:
        """Project the features of each pair's photo and hull. ``ends`` is ``[2, E, 4]``."""
        seen = scene[:, 0].any(-1)  # most images may have no photo
        rows = self.scene_looks(self._features(scene[seen]))
        whole, cells = (
            rows.new_zeros(len(scene), *rows.shape[1:]).index_put((seen,), rows).chunk(2, -1)
        )
        hull = torch.cat([ends[..., :2].amin(0), ends[..., 2:].amax(0)], -1)
        share = intersection(hull[:, None], scene_xyxy[image])  # [E, 1 + cells]
        share[:, 0] = 1e-9  # the photo stands in where there are no cells
        share = share / share.sum(-1, keepdim=True)
        pooled = (share[..., None] * cells.index_select(0, image)).sum(1)
        return JOINT_SCALE * (whole[:, 0].index_select(0, image) + pooled)

    def _context(self, lstm: nn.LSTM, x: Tensor, batch: Tensor, order: Tensor) -> Tensor:
        """Run ``lstm`` over each image's boxes in ``order``, and return rows in the given order."""
        dense, mask = to_dense_batch(x[order].to(self.embedding.weight.dtype), batch[order])
        lengths = mask.sum(1).clamp(min=1).cpu()  # an image without boxes reads one row of padding
        packed = pack_padded_sequence(dense, lengths, batch_first=True, enforce_sorted=False)
        with torch.autocast(x.device.type, enabled=False):  # CUDA's gives it fp16, even in bf16
            states, _ = pad_packed_sequence(lstm(packed)[0], batch_first=True)
        scale = F.dropout(
            states.new_full((len(states), 1, 1), CONTEXT_SCALE), CONTEXT_DROPOUT, self.training
        )
        return F.dropout((scale * states)[mask][order.argsort()], CONTEXT_DROPOUT, self.training)


def motifs_head(
    classes: int,
    predicates: int,
    width: int,
    dropout: float,
    feature_channels: int,
    word_channels: int,
    joint_regions: bool,
) -> Motifs:
    reads: Any = {"word_channels": word_channels, "joint_regions": joint_regions}
    return Motifs(classes, predicates, width, dropout, feature_channels, **reads)


def _of_pairs(rows: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the first half of each subject's row, and the second half of each object's."""
    first, second = rows.chunk(2, -1)
    return first.index_select(0, edge_index[0]), second.index_select(0, edge_index[1])
