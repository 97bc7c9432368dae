"""Scoring a model on captioned images."""

from collections.abc import Sequence
from itertools import chain

from captioning.data.sets import Example, graphs_of
from captioning.data.synthetic import shuffle_edge_labels, verb_accuracy
from captioning.trained import SEARCH_BATCH, TrainedModel
from relgraph.runtime import chunks, progress
from relgraph.training.cluster import spread


def caption_examples(
    model: TrainedModel, examples: Sequence[Example]
) -> tuple[list[str], list[list[str]]]:
    """Return each image's caption, and its references."""

    def work(batch: list[Example]) -> list[str]:
        return [found[0].caption for _, found in model.captions(graphs_of(batch))]

    batches = list(chunks(examples, SEARCH_BATCH))
    found = spread(work, batches, lambda own: progress(own, "captioning", "batch"))
    return list(chain.from_iterable(found)), [example.image.captions for example in examples]


def synthetic_scores(
    model: TrainedModel, examples: Sequence[Example], captions: Sequence[str]
) -> dict[str, float]:
    """The share of verbs that are right, in ``captions`` and with the edge labels shuffled."""
    references = [example.image.captions for example in examples]
    graphs = graphs_of(examples)
    shuffle_edge_labels(graphs)
    blind = [found[0].caption for _, found in model.captions(graphs)]
    return {
        "synthetic_verbs": verb_accuracy(captions, references),
        "synthetic_verbs_shuffled": verb_accuracy(blind, references),
    }
