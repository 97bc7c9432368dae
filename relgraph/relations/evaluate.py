"""Predicate detection, VRD's protocol: each annotated pair is given, and gets one predicate."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from relgraph.relations.model import RelationModel
from relgraph.runtime import chunks


class PredicateRecall:
    """Recall pooled over all triples, and its mean over the predicates that occur."""

    def __init__(self, num_predicates: int) -> None:
        self.hits = torch.zeros(num_predicates, dtype=torch.float64)
        self.triples = torch.zeros(num_predicates, dtype=torch.float64)

    def update(self, predicted: Tensor, true: Tensor) -> None:
        self.hits += true[predicted == true].bincount(minlength=len(self.hits))
        self.triples += true.bincount(minlength=len(self.hits))

    def result(self) -> dict[str, float]:
        return {
            "recall": float(self.hits.sum() / self.triples.sum()),
            "mean_recall": float((self.hits / self.triples).nanmean()),
        }


def predicate_detection(model: RelationModel, graphs: Iterable[Data]) -> dict[str, Any]:
    """Score the model, and the frequency baseline of its training data."""
    motifs, frequency = (PredicateRecall(len(model.names.predicates)) for _ in range(2))
    for batch in map(Batch.from_data_list, chunks(graphs, 128)):
        predicted, _ = model.predict(batch.label, batch.xyxy, batch.edge_index, batch.batch)
        motifs.update(predicted, batch.predicate)
        frequency.update(
            model.frequencies.best_predicate(batch.label, batch.edge_index), batch.predicate
        )
    return {"motifs": motifs.result(), "frequency": frequency.result()}
