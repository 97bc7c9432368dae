"""The starter relation model's batches and loss."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.geometry import intersection, prune_edges, sides
from relgraph.graph import UNKNOWN
from relgraph.nn.open_motifs import OpenMotifs
from relgraph.relations.config import RelationStageConfig
from relgraph.relations.predicates import predicate_vectors, starter_wordings
from relgraph.relations.train import TEXT_ONLY_RATE, mirrored
from relgraph.training.stage import Term
from starters.examples import SCENE, Example, needs_contact

SOURCES = ("coco", "flickr", "entities", "vcoco", "vrd", "visual_genome")
PRIORS = ("captions", "vcoco", "vrd", "visual_genome")  # each has its own habits of wording
MIN_USES = 4  # of a predicate that is not listed, for it to count in training
REWORDING_RATE = 0.25  # of the listed predicates are read by another of their wordings in a step
# Verbs in different groups rule each other out: who sits on a bench does not stand on it.
POSES = (
    *("standing grazing", "sitting perched", "lying sleeping", "walking", "running", "jumping"),
    *("flying", "swimming", "parked docked", "driving traveling"),
)
SYMMETRIC = ("next to", "with", "touching", "hugging", "kissing", "talking to", "far from")


class Vocabulary:
    """The predicates that train: the listed ones and then the rare, less those ``left_out``."""

    def __init__(self, examples: Sequence[Example], left_out: Sequence[str]) -> None:
        self.listed = [p for p in dict.fromkeys(starter_wordings().values()) if p not in left_out]
        uses = Counter(
            triple[1] for e in examples for triple in (*e.judged, *(t for t, _ in e.said))
        )
        rare = (p for p, count in uses.most_common() if count >= MIN_USES and p not in left_out)
        self.words = list(dict.fromkeys([*self.listed, *rare]))
        self.numbers = {word: number for number, word in enumerate(self.words)}
        counts = np.full((len(PRIORS), len(self.words)), 0.01, np.float32)
        for example in examples:
            for ((_, predicate, _), prior), weight in example.said.items():
                if predicate in self.numbers:
                    counts[PRIORS.index(prior), self.numbers[predicate]] += weight
        self.counts = torch.from_numpy(counts)
        self.vectors = predicate_vectors(self.words)
        others = {
            words: self.numbers[listed]
            for words, listed in starter_wordings().items()
            if listed in self.numbers and words.split()[-1] not in ("a", "obj", "instr")
        }
        self.wordings, self.meanings = (
            predicate_vectors(list(others)),
            torch.tensor([*others.values()]),
        )


class Numbered(NamedTuple):
    """An example in arrays. ``pairs`` has the labelled ones first, then those to sample from."""

    label: np.ndarray
    xyxy: np.ndarray
    x: np.ndarray | None
    scene: np.ndarray | None
    pairs: np.ndarray  # subject, object, share of captions, weight, whether the boxes touch
    labelled: int
    said: np.ndarray  # pair, predicate, prior, weight
    judged: np.ndarray  # pair, predicate, truth, weight
    source: int
    sided: bool


@cache
def other_poses(predicate: str) -> list[str]:
    """List the listed predicates that differ from this one by a verb that it rules out."""
    verb, _, rest = predicate.partition(" ")
    groups = [group.split() for group in POSES]
    if not any(verb in group for group in groups):
        return []
    others = (f"{other} {rest}" for group in groups if verb not in group for other in group)
    return [starter_wordings()[words] for words in others if words in starter_wordings()]


def numbered(example: Example, classes: Mapping[str, int], words: Mapping[str, int]) -> Numbered:
    related, places = example.related or {}, dict[tuple[int, int], int]()

    def place(s: int, o: int) -> int:
        return places.setdefault((s, o), len(places))

    said = [
        (place(s, o), words[p], PRIORS.index(prior), weight)
        for ((s, p, o), prior), weight in example.said.items()
        if p in words
    ]
    stated = {triple for triple, _ in example.said}
    verdicts = {(o, p, s): (False, 0.3) for s, p, o in sorted(stated) if not p.endswith(SYMMETRIC)}
    verdicts |= {(s, q, o): (False, 0.3) for s, p, o in sorted(stated) for q in other_poses(p)}
    verdicts |= {triple: (truth, 1.0) for triple, truth in example.judged.items()}
    verdicts |= dict.fromkeys(sorted(stated), (True, 1.0))
    judged = [(place(s, o), words[p], *v) for (s, p, o), v in verdicts.items() if p in words]
    for pair in related:
        place(*pair)
    labelled = len(places)
    for s, o in prune_edges(example.xyxy).T.tolist():
        if (s, o) not in example.doubtful:
            place(s, o)
    touch = (intersection(example.xyxy[:, None], example.xyxy) > 0).tolist()
    known = example.weight * (example.related is not None)
    pairs = [
        (
            s,
            o,
            related.get((s, o), 0),
            known * ((s, o) in related or (s, o) not in example.doubtful),
            touch[s][o],
        )
        for s, o in places
    ]
    return Numbered(
        np.array([classes[name] for name in example.names]),
        example.xyxy.numpy(),
        None if example.x is None else example.x.numpy(),
        None if example.scene is None else example.scene.numpy(),
        np.array(pairs, np.float32).reshape(-1, 5),
        labelled,
        np.array(said, np.float32).reshape(-1, 4),
        np.array(judged, np.float32).reshape(-1, 4),
        SOURCES.index(example.source),
        any("left" in p or "right" in p for _, p, _ in verdicts),
    )


def load_batch(
    examples: Sequence[Numbered], negatives: int, chosen: Sequence[int]
) -> dict[str, Tensor]:
    """Batch examples, each with a sample of its other pairs, weighted to stand for all."""
    rng, batch = np.random.default_rng(list(chosen)), [examples[number] for number in chosen]
    channels = next((e.x.shape[1] for e in examples if e.x is not None), 0)
    parts: dict[str, list[np.ndarray]] = {key: [] for key in ("pairs", "said", "judged", "others")}
    first_box = first_pair = 0
    for e in batch:
        others = e.labelled + rng.permutation(len(e.pairs) - e.labelled)
        pairs = np.concatenate([e.pairs[: e.labelled], e.pairs[others[:negatives]]])
        pairs[e.labelled :, 3] *= max(len(others) / negatives, 1)
        pairs[:, :2] += first_box
        parts["pairs"].append(pairs)
        for key, rows in (("said", e.said), ("judged", e.judged)):
            parts[key].append(rows + np.array([first_pair, 0, 0, 0], np.float32))
        if len(e.said):  # what is said of one pair is seldom true of another
            sampled = first_pair + np.arange(e.labelled, len(pairs))
            parts["others"].append(np.stack([sampled, rng.choice(e.said[:, 1], len(sampled))], 1))
        first_box, first_pair = first_box + len(e.label), first_pair + len(pairs)
    blank = np.zeros((1, channels), np.float16)
    parts["label"], parts["xyxy"] = [e.label for e in batch], [e.xyxy for e in batch]
    parts["x"] = [blank.repeat(len(e.label), 0) if e.x is None else e.x for e in batch]
    parts["scene"] = [
        (blank.repeat(len(SCENE), 0) if e.scene is None else e.scene)[None] for e in batch
    ]
    parts["batch"] = [np.full(len(e.label), number) for number, e in enumerate(batch)]
    parts["source"], parts["sided"] = (
        [np.array(column)] for column in zip(*(e[-2:] for e in batch), strict=True)
    )
    parts["others"].append(np.zeros((0, 2)))
    return {key: torch.from_numpy(np.concatenate(rows)) for key, rows in parts.items()}


class StarterObjective(nn.Module):
    """Three terms: whether a caption joins a pair, with which predicate, and what is true of it.

    Each data set has its own frequencies of predicates and of related pairs. They are offsets that
    only the loss applies, so the network learns no set's habits.
    """

    def __init__(
        self, network: OpenMotifs, words: Vocabulary, config: RelationStageConfig, offsets: Tensor
    ) -> None:
        super().__init__()
        self.network, self.config = network, config
        self.vectors, self.wordings, self.meanings = map(
            nn.Buffer, (words.vectors, words.wordings, words.meanings)
        )
        self.log_priors = nn.Buffer(F.normalize(words.counts, p=1).log())
        self.noise = nn.Buffer(words.counts.sum(0) ** 0.7)
        self.contact = nn.Buffer(torch.tensor(list(map(needs_contact, words.words))))
        self.offsets = nn.Buffer(offsets)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Term]:
        pairs, said, judged = (batch[key] for key in ("pairs", "said", "judged"))
        ends, (pair, predicate, prior) = pairs[:, :2].T.long(), said[:, :3].T.long()
        states = self.network.states(
            edge_index=ends, batch=batch["batch"], **self._augmented(batch)
        )
        keys = self.network.keys(self._reworded()).float().chunk(2, -1)
        states = F.pad(states.float(), (1, 0), value=1)

        logits = (states[pair] @ keys[0].T).float() + self.log_priors[prior]
        wording = F.cross_entropy(logits, predicate, reduction="none") @ said[:, 3].float()
        odds = self.network.related(states[:, 1:])[:, 0].float()
        odds = odds + self.offsets[batch["source"][batch["batch"][ends[0]]]]
        entropy = F.binary_cross_entropy_with_logits
        related = entropy(odds, pairs[:, 2], pairs[:, 3], reduction="sum")

        # A predicate that is drawn at random is mostly false, unless it is said of the pair.
        drawn = torch.multinomial(self.noise, 4 * len(pair) + 1, replacement=True)[1:]
        other_pair, other_predicate = batch["others"].T.long()
        impossible = self.contact[other_predicate] & (pairs[other_pair, 4] == 0)
        rows = torch.cat([judged[:, 0].long(), pair.repeat(4), other_pair])
        columns = torch.cat([judged[:, 1].long(), drawn, other_predicate])
        is_said = torch.isin(
            pair.repeat(4) * len(logits.T) + drawn, pair * len(logits.T) + predicate
        )
        weight = torch.cat([judged[:, 3], 0.25 * ~is_said, torch.where(impossible, 0.3, 0.05)])
        truth = F.pad(judged[:, 2], (0, len(rows) - len(judged)))
        holds = (states.index_select(0, rows) * keys[1].index_select(0, columns)).sum(-1)
        return {
            "predicate": Term(wording, said[:, 3].sum()),
            "related": Term(related, said[:, 3].sum(), self.config.background_weight),
            "holds": Term(entropy(holds, truth, weight, reduction="sum"), weight.sum(), 3.0),
        }

    def _reworded(self) -> Tensor:
        vectors = self.vectors.clone()
        if self.training:
            order = torch.randperm(len(self.meanings))
            order = order[torch.rand(len(vectors))[self.meanings[order]] < REWORDING_RATE]
            vectors[self.meanings[order]] = self.wordings[order]
        return F.dropout(vectors, 0.1, self.training)

    def _augmented(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        config, label, image, xyxy = self.config, batch["label"], batch["batch"], batch["xyxy"]

        def chance(count: int, rate: float) -> Tensor:
            return torch.rand(count) < rate * self.training

        hidden, images = chance(len(label), config.unknown_rate), len(batch["source"])
        mirror = chance(images, config.mirror_rate) & ~batch["sided"]
        seen = ~chance(images, config.blind_rate)
        noise = (config.jitter * self.training * torch.randn_like(xyxy)).clamp(-0.45, 0.45)
        return {
            "label": label.masked_fill(hidden | chance(len(label), TEXT_ONLY_RATE), UNKNOWN),
            "words": self.network.words[label] * ~hidden[:, None],
            "xyxy": mirrored(xyxy + noise * sides(xyxy).tile(2), mirror[image]),
            "x": batch["x"] * seen[image, None],
            "scene": batch["scene"] * seen[:, None, None],
            "scene_xyxy": mirrored(SCENE.expand(images, -1, -1), mirror[:, None]),
        }


def source_offsets(examples: Sequence[Numbered]) -> Tensor:
    """Return each source's log odds of relating a pair, less those of COCO's captions."""
    sums = np.ones((len(SOURCES), 2))
    for example in examples:
        _, _, share, weight, _ = example.pairs.T
        sums[example.source] += weight @ share, weight @ (1 - share)
    odds = torch.from_numpy(np.log(sums[:, 0] / sums[:, 1])).float()
    return odds - odds[0]
