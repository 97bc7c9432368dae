"""How often each pair of classes has each predicate: MOTIFS's prior, and the baseline beside it."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch_geometric.data import Data

from relgraph.errors import InputError
from relgraph.graph import Names

MAX_ENTRIES = 100_000_000


class Frequencies:
    """Counts ``[subject class, object class, predicate]``.

    As in MOTIFS, the last class is "unknown" and the last predicate the background.
    """

    def __init__(self, names: Names, rows: list[list[int]]) -> None:
        classes, predicates = len(names.classes) + 1, len(names.predicates) + 1
        if classes**2 * predicates > MAX_ENTRIES:
            raise InputError(
                f"{classes - 1} classes and {predicates - 1} predicates are too many (classes² x "
                f"predicates may reach {MAX_ENTRIES:,}); list those to keep under `labels`"
            )
        self.rows = rows
        self.counts = torch.zeros(classes, classes, predicates)
        subject, obj, predicate, count = torch.tensor(rows).t()
        self.counts[subject, obj, predicate] = count.float()
        totals = self.counts.sum((0, 1)) + 1
        self.overall, self.prior = totals / totals.sum(), totals[:-1] / totals[:-1].sum()

    @classmethod
    def count(cls, graphs: Iterable[Data], names: Names) -> "Frequencies":
        rows = []
        for graph in graphs:
            background = torch.full_like(graph.unrelated_index[0], len(names.predicates))
            ends = graph.label[torch.cat([graph.edge_index, graph.unrelated_index], dim=1)]
            rows.append(torch.cat([ends, torch.cat([graph.predicate, background])[None]]))
        sizes = (len(names.classes), len(names.predicates) + 1)
        subject, obj, predicate = torch.cat(rows, dim=1)
        keys, counts = ((subject * sizes[0] + obj) * sizes[1] + predicate).unique(
            return_counts=True
        )
        triples = torch.unravel_index(keys, (sizes[0], *sizes))
        return cls(names, torch.stack([*triples, counts], dim=1).tolist())

    def best_predicate(self, label: Tensor, edge_index: Tensor) -> Tensor:
        """The pair's most frequent predicate; ties and unseen pairs go by overall frequency."""
        return (self.counts[label[edge_index[0]], label[edge_index[1]], :-1] + self.prior).argmax(
            -1
        )

    def probabilities(self, label: Tensor, edge_index: Tensor) -> Tensor:
        """Each predicate's share of all training pairs of these classes, related or not."""
        return self._smoothed(self.counts[label[edge_index[0]], label[edge_index[1]]], 1.0)[:, :-1]

    def log_ratio(self, smoothing: float = 10.0) -> Tensor:
        """How much likelier each predicate is for each pair of classes than for any pair."""
        return (self._smoothed(self.counts, smoothing) / self.overall).log().flatten(0, 1)

    def _smoothed(self, counts: Tensor, pairs: float) -> Tensor:
        """Shares, after adding so many ``pairs`` of the overall mix."""
        return (counts + pairs * self.overall) / (counts.sum(-1, keepdim=True) + pairs)
