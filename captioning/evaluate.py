"""Scoring a model on captioned images."""

from collections.abc import Sequence

from captioning.data.sets import Example
from captioning.data.synthetic import shuffle_edge_labels, verb_accuracy
from captioning.trained import TrainedModel
from relgraph.runtime import progress


def caption_examples(
    model: TrainedModel, examples: Sequence[Example]
) -> tuple[list[str], list[list[str]]]:
    """Return each image's caption, and its references."""
    graphs = (example.graph() for example in progress(examples, "captioning", "image"))
    captions = [caption for _, caption in model.captions(graphs)]
    return captions, [example.image.captions for example in examples]


def synthetic_scores(
    model: TrainedModel, examples: Sequence[Example], captions: Sequence[str]
) -> dict[str, float]:
    """The share of verbs that are right, in ``captions`` and with the edge labels shuffled."""
    references = [example.image.captions for example in examples]
    graphs = [example.graph() for example in examples]
    shuffle_edge_labels(graphs)
    blind = [caption for _, caption in model.captions(graphs)]
    return {
        "synthetic_verbs": verb_accuracy(captions, references),
        "synthetic_verbs_shuffled": verb_accuracy(blind, references),
    }
