"""What every relation classifier does: boxes and pairs to predicates."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from relgraph.nn.reranker import FeatureReranker
from relgraph.plugins import HEADS, Builder


class RelationHead(nn.Module, ABC):
    """The base of a network that names the predicate of pairs of boxes, as :class:`Motifs` does.

    It is given only the inputs whose sizes it passes on to this constructor.

    Args:
        num_classes: The number of object classes.
        feature_channels: The size of each box's visual features, if it reads ``x``.
        word_channels: The size of the names' text vectors, if it reads ``words``.
        joint_regions: Whether it reads ``scene`` and ``scene_xyxy``. Needs ``feature_channels``.
    """

    def __init__(
        self,
        num_classes: int,
        feature_channels: int = 0,
        word_channels: int = 0,
        joint_regions: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes, self.feature_channels = num_classes, feature_channels
        self.word_channels, self.joint_regions = word_channels, joint_regions
        self.reranker: FeatureReranker | None = None
        """Set by a run whose features are read beside the head, to be saved and trained with it."""
        if joint_regions and not feature_channels:
            raise ValueError("joint_regions needs feature_channels")
        if word_channels:
            self.words = nn.Buffer(torch.zeros(num_classes, word_channels))
        if feature_channels:
            self.feature_mean = nn.Buffer(torch.zeros(feature_channels))
            self.feature_std = nn.Buffer(torch.ones(feature_channels))

    @abstractmethod
    def forward(
        self, label: Tensor, xyxy: Tensor, edge_index: Tensor, batch: Tensor | None = None
    ) -> Tensor:
        """Return logits ``[E, predicates + 1]``; the last column is "no relation".

        The shapes, and the keywords for further inputs, are those of :class:`Motifs`. Label -1
        is a class that is unknown, and ``batch`` is ``None`` for a single image.
        """

    def standardise_by(self, x: Tensor) -> None:
        """From now on, scale each channel of the features by its mean and spread in ``x``."""
        std, mean = torch.std_mean(x.float(), dim=0, correction=0)
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std.clamp(min=1e-3))

    def standardised(self, x: Tensor) -> Tensor:
        """Scale features as :meth:`standardise_by` measured. A row of zeros stays one."""
        return (x - self.feature_mean) / self.feature_std * x.any(-1, keepdim=True)


def register_head(name: str) -> Callable[[Builder], Builder]:
    """Return a decorator that makes a :class:`RelationHead` available as ``model.head: NAME``.

    The constructor's arguments that have no default are supplied by name, such as ``classes`` and
    ``predicates``. Those with a default are its settings, under ``model.heads.NAME``.
    """
    return HEADS.register(name)
