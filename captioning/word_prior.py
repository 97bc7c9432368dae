"""Starting a recurrent decoder at the frequencies of its words.

From even odds, Adam's quickest way to those frequencies is to saturate the cells, whose constant
output then serves as a bias. A saturated cell passes little gradient, and takes epochs to recover.
"""

from collections import Counter
from collections.abc import Sequence

import torch

from captioning.data.sets import Example
from captioning.nn.recurrent import RecurrentDecoder
from captioning.trained import TrainedModel


def start_at_word_frequencies(model: TrainedModel, training: Sequence[Example]) -> None:
    """Set the output bias. It is centred, so a new word also fits in among another run's words."""
    decoder, config, vocabulary = model.network.decoder, model.config, model.vocabulary
    if not isinstance(decoder, RecurrentDecoder):
        return
    uses = Counter[int]()
    for example in training:
        for words in example.words():
            uses.update(vocabulary.encode(words, config.text.max_words))
    counts = torch.tensor([uses[token] + 1.0 for token in range(len(vocabulary))])
    logits = counts.lerp(counts.mean(), config.xe.label_smoothing).log()
    decoder.output.bias.data.copy_(logits - logits.mean())
