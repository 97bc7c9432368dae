"""The locator's network: a phrase reweighs each box, and instructs a Gated GCN over them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.geometry import PAIR_GEOMETRY_SIZE
from relgraph.locating.batches import (
    MAX_WORDS_READ,
    PLACE_CHANNELS,
    SPATIAL,
    Boxes,
    Inputs,
    Phrases,
)
from relgraph.locating.scene import COLOUR_CHANNELS, EMBEDDING_CHANNELS, FEATURE_CHANNELS
from relgraph.nn import GatedGCN
from relgraph.text import CHANNELS

HEADS = 4  # ways of weighing a phrase's words, such as for its subject and for its colour
CUES = 4  # ways in which a text can fit a box
LABEL_CHANNELS = 32
NEVER = -1e4  # the logit of a box that may not be chosen


class Located(NamedTuple):
    logits: Tensor
    """Which box each phrase means, if any: ``[phrases, boxes]``."""
    present: Tensor
    """The log odds that it means one of them, ``[phrases]``."""


class LocatorNetwork(nn.Module):
    """Scores each box of a scene for each phrase.

    A box is read twice: through learnt weights, and through *cues*, which compare each word's
    vector with the detector's embedding of the box and with its name. The cues need no training,
    and so carry over to words that no training phrase had. The constant factors bring each input
    to about unit size, and are part of what the weights mean.
    """

    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.text_mean = nn.Buffer(torch.zeros(CHANNELS))
        self.looks_mean = nn.Buffer(torch.zeros(FEATURE_CHANNELS + EMBEDDING_CHANNELS))
        self.word, self.sentence = nn.Linear(CHANNELS, width), nn.Linear(CHANNELS, width)
        self.position = nn.Parameter(0.1 * torch.randn(MAX_WORDS_READ, width))
        self.context = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(2))
        self.attention = nn.Linear(width, HEADS)
        self.phrase = nn.Sequential(nn.Linear((HEADS + 1) * width, width), nn.GELU())
        self.looks = nn.Linear(len(self.looks_mean) + 2 * CHANNELS, width)
        self.colours = nn.Linear(COLOUR_CHANNELS, width)
        self.place = _mlp(PLACE_CHANNELS, width, width)
        self.cues = nn.Linear(2 * (HEADS + 1) * CUES, width)
        self.gains = nn.Linear(width, 5 * width)
        self.spatial = nn.Embedding(len(SPATIAL), LABEL_CHANNELS)
        self.predicate = nn.Linear(CHANNELS, LABEL_CHANNELS)
        self.gcn = GatedGCN(
            *(width, width, 0, layers),
            instructions=True,
            condition_dim=width,
            edge_dim=PAIR_GEOMETRY_SIZE + 2,
            label_dim=LABEL_CHANNELS,
        )
        self.score = _mlp(width, width, 1)
        self.evidence, self.role = nn.Linear(4 * CUES + 2, width), nn.Linear(width, width)
        self.verdict = nn.Linear(width, 2)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Inputs) -> Located:
        boxes, phrases, links = inputs
        words, weights, phrase = self._read(phrases)
        fits = self._fits(boxes, phrases)  # [phrases, boxes, CUES, words + 1]
        of_heads = (fits[..., :-1].flatten(1, 2) @ weights.mT).view(*fits.shape[:3], HEADS)
        cues = torch.cat([of_heads, fits[..., -1:]], -1).flatten(2)
        allowed = boxes.allowed[phrases.scene]
        best = cues.masked_fill(~allowed[..., None], NEVER).amax(1, keepdim=True)
        compared = self.cues(torch.cat([cues, 2 * (cues - best)], -1))

        looks, place = (x[phrases.scene] for x in (self._looks(boxes), self.place(boxes.place)))
        gains = self.gains(phrase)[:, None]
        for_looks, for_colours, for_place, for_cues, shift = gains.chunk(5, -1)
        x = looks * for_looks + place * (1 + for_place) + compared * (1 + for_cues) + shift
        x = x + self.colours(4 * boxes.colours)[phrases.scene] * for_colours
        labels = torch.cat([self.spatial.weight, self.predicate(self._centred(links.predicates))])
        each = torch.arange(len(x), device=x.device).repeat_interleave(x.size(1))
        x = self.gcn(
            *(F.gelu(x).flatten(0, 1), links.edge_index, links.label, links.direction),
            *(links.edge_attr, words, each),
            label_attr=labels,
            condition_mask=phrases.mask,
        ).view_as(x)
        logits = 3 * self.score(x)[..., 0].float().masked_fill(~allowed, NEVER)

        chances = logits.detach().softmax(-1)
        return Located(logits, self._present(fits, words, chances, allowed, inputs))

    def _centred(self, vectors: Tensor) -> Tensor:
        """Remove what all texts have in common. Zeros, which stand for no text, stay."""
        return F.normalize(vectors - self.text_mean, dim=-1) * vectors.any(-1, keepdim=True)

    def _read(self, phrases: Phrases) -> tuple[Tensor, Tensor, Tensor]:
        """Return the words in their context, each head's weights for them, and the whole phrase."""
        words = self.dropout(self.word(12 * self._centred(phrases.words)))
        words = words + self.position[: words.size(1)]
        for conv in self.context:
            words = words + F.gelu(conv((words * phrases.mask[..., None]).mT)).mT
        weights = self.attention(words).masked_fill(~phrases.mask[..., None], NEVER).softmax(1).mT
        sentence = self.dropout(self.sentence(12 * self._centred(phrases.sentence)))
        return words, weights, self.phrase(torch.cat([(weights @ words).flatten(1), sentence], -1))

    def _looks(self, boxes: Boxes) -> Tensor:
        means = self.looks_mean.split([FEATURE_CHANNELS, EMBEDDING_CHANNELS])
        seen = [
            F.normalize(F.normalize(x, dim=-1) - mean, dim=-1) * x.any(-1, keepdim=True)
            for x, mean in zip((boxes.features, boxes.embedding), means, strict=True)
        ]
        said = [self._centred(x) / 2 for x in (boxes.name, boxes.attributes)]
        x = 16 * torch.cat([*seen, *said], -1)
        return self.looks(x * self.dropout(torch.ones_like(x[:, :1])))  # one mask for a scene

    def _fits(self, boxes: Boxes, phrases: Phrases) -> Tensor:
        """Tell how well each word, and last the whole phrase, fits each box, in every way."""
        sentence = phrases.sentence[:, None]
        words, bigrams = (torch.cat([x, sentence], 1) for x in (phrases.words, phrases.bigrams))
        embedding = boxes.embedding[phrases.scene]
        shift, scale = boxes.calibration[phrases.scene].chunk(2, -1)
        fits = [
            ((embedding @ x.mT + shift) * scale / 3 + 2) * scale.sign() for x in (words, bigrams)
        ]
        centred = self._centred(words).mT
        for said in (boxes.name, boxes.attributes):
            fits.append(3 * self._centred(said)[phrases.scene] @ centred)
        return torch.stack(fits, -2)

    def _present(
        self, fits: Tensor, words: Tensor, chances: Tensor, allowed: Tensor, inputs: Inputs
    ) -> Tensor:
        """Weigh what each word says of whether the thing is there: a noun that fits no box, say."""
        best = fits.masked_fill(~allowed[..., None, None], NEVER).amax(1).mT
        chosen = (chances[..., None, None] * fits).sum(1).mT
        evidence = torch.cat([best, chosen], -1)  # [phrases, words + 1, 2 * CUES]
        flags = inputs.boxes.place[inputs.phrases.scene, :1, -2:]  # seen, and only the graph
        whole = torch.cat([evidence[:, -1:], flags], -1).expand(-1, words.size(1), -1)
        x = self.evidence(3 * torch.cat([evidence[:, :-1], whole], -1) - 2)
        weight, verdict = self.verdict(F.gelu(x + self.role(words.detach()))).float().unbind(-1)
        weight = (4 * weight).masked_fill(~inputs.phrases.mask, NEVER).softmax(-1)
        return 8 * (weight * verdict).sum(-1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))
