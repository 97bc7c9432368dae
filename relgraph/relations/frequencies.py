"""The frequency baseline of a relation model's training data."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from relgraph.graph import Names
from relgraph.relations.data import unrelated_pairs


class Frequencies:
    """How often each pair of classes has each predicate: the baseline beside a relation model.

    ``rows`` has (subject class, object class, predicate, count) for the triples that occur. As in
    MOTIFS, the last predicate is the background. A class that is not listed has no counts.
    """

    def __init__(self, names: Names, rows: list[list[int]]) -> None:
        self.rows, self._classes = rows, len(names.classes)
        subject, obj, predicate, count = torch.from_numpy(np.array(rows, np.int64)).t()
        self._pairs, order = (subject * self._classes + obj).sort()
        self._predicate, self._count = predicate[order], count[order].float()
        totals = torch.ones(len(names.predicates) + 1).index_add_(0, predicate, count.float())
        self.overall, self.prior = totals / totals.sum(), totals[:-1] / totals[:-1].sum()

    @classmethod
    def count(cls, graphs: Iterable[Data], names: Names) -> "Frequencies":
        """Count every ordered pair of boxes; one that is not annotated, as the background."""
        counts = Counter[tuple[int, int, int]]()
        for graph in graphs:
            unrelated = unrelated_pairs(graph)
            subjects, objects = graph.label[torch.cat([graph.edge_index, unrelated], 1)].tolist()
            predicates = graph.predicate.tolist() + [len(names.predicates)] * unrelated.size(1)
            counts.update(zip(subjects, objects, predicates, strict=True))
        return cls(names, [[*triple, count] for triple, count in sorted(counts.items())])

    def counts(self, label: Tensor, edge_index: Tensor) -> Tensor:
        """Look up each pair's counts: ``[E, predicates + 1]``."""
        ends = label[edge_index]
        listed = ((ends >= 0) & (ends < self._classes)).all(0)
        pairs = (ends[0] * self._classes + ends[1]).masked_fill(~listed, -1)
        start = torch.searchsorted(self._pairs, pairs)
        lengths = torch.searchsorted(self._pairs, pairs, right=True) - start
        edge = torch.repeat_interleave(lengths)
        row = torch.arange(len(edge)) + (start + lengths - lengths.cumsum(0))[edge]
        counts = torch.zeros(len(pairs), len(self.overall))
        return counts.index_put_((edge, self._predicate[row]), self._count[row])

    def best_predicate(self, label: Tensor, edge_index: Tensor) -> Tensor:
        """The pair's most frequent predicate; ties and unseen pairs go by overall frequency."""
        return (self.counts(label, edge_index)[:, :-1] + self.prior).argmax(-1)

    def probabilities(self, label: Tensor, edge_index: Tensor) -> Tensor:
        """Each predicate's share of all training pairs of these classes, related or not."""
        return self._smoothed(self.counts(label, edge_index), 1.0)[:, :-1]

    def log_ratio(self, smoothing: float = 10.0) -> Tensor:
        """How much likelier each predicate is for each pair of classes, "unknown" the last."""
        label = torch.arange(self._classes + 1)
        counts = self.counts(label, torch.cartesian_prod(label, label).t())
        return (self._smoothed(counts, smoothing) / self.overall).log()

    def _smoothed(self, counts: Tensor, pairs: float) -> Tensor:
        """Shares, after adding so many ``pairs`` of the overall mix."""
        return (counts + pairs * self.overall) / (counts.sum(-1, keepdim=True) + pairs)
