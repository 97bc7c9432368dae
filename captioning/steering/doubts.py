"""How likely a caption is to say something false, by what its graph bears out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_geometric.data import HeteroData

from captioning.data.tokenizer import words_of
from captioning.steering.outline import Object, ParsedCaption
from captioning.steering.planning import whole_outline
from relgraph.language.english import COLOURS, PREPOSITIONS, Words, participle
from relgraph.language.names import ATTRIBUTE_GROUPS, Match, kind_of, match
from relgraph.language.parsing import said_names
from relgraph.language.sentences import count_repeats
from relgraph.selection import all_relations


class Doubts(NamedTuple):
    """What speaks against a sentence."""

    repeats: float
    names: float  # for each name, 1 less the best score of a box that has it
    verbs: float  # the same for each verb, and the relations between its subject and object
    attributes: float  # phrases whose boxes all have another colour, or the like
    words: float  # but for those of stated boxes and relations
    obscurity: float  # 1 less the best product of a relation's score and salience


# In log odds; fitted to the starter's captions as docs/captioning.md describes.
WEIGHTS, PRIOR = Doubts(2.96, 0.29, 0.66, 0.61, 0.17, 1.82), 4.05
PENALTY_SHARE = 0.5  # of those log odds, which a candidate loses from its score
SEEN_SCORE = 0.3  # and up to as much for each object whose best box scores less than this
MIN_CONFIDENCE = 0.7  # a caption with less is named as doubtful
GROUP_OF = {word: group for group, words in ATTRIBUTE_GROUPS.items() for word in words.split()}
GROUP_OF |= dict.fromkeys(COLOURS, "colour")


class Evidence:
    """A graph, against which sentences are weighed."""

    def __init__(self, graph: HeteroData) -> None:
        self.outline, self.relations = whole_outline(graph), all_relations(graph)
        self.names = self.outline.labels()
        stated = [p for o in self.outline.objects if o.stated for p in (o.name, *o.attributes)]
        stated += [r.predicate for r in self.outline.relations if r.stated]
        self.stated = {word for phrase in stated for word in phrase}

    def penalty(self, words: Sequence[str]) -> float:
        """What a candidate's score loses. Its length is left to the search's own setting."""
        objects = (name for name in said_names(words, self.names) if kind_of(name) != "scenery")
        scores = (_best(self._boxes(name, Match.RELATED)) for name in objects)
        unseen = sum(max(1 - score / SEEN_SCORE, 0) for score in scores)
        return PENALTY_SHARE * (
            unseen + _weighed(self.doubts(words)._replace(words=0, obscurity=0))
        )

    def confidence(self, words: Sequence[str]) -> float:
        """Estimate the chance that a sentence says nothing false."""
        return 1 / (1 + math.exp(min(_weighed(self.doubts(words)) - PRIOR, 50)))

    def doubts(self, words: Sequence[str]) -> Doubts:
        said = ParsedCaption.of_text(" ".join(words), self.names).outline
        boxes = [self._boxes(obj.label, Match.RELATED) for obj in said.objects]
        named = (self._boxes(name, Match.KIND) for name in said_names(words, self.names))
        verbs = [
            self._verb_score(boxes[r.subject], participle(r.predicate[0]), boxes[r.object])
            for r in said.relations
            if r.predicate[0] not in PREPOSITIONS
        ]
        clashes = [
            all(_contradicts(obj.attributes, box.attributes) for box in own)
            for obj, own in zip(said.objects, boxes, strict=True)
            if own
        ]
        worth = (1 if r.stated else r.score * (r.salience or r.score) for r in self.relations)
        return Doubts(
            repeats=count_repeats(words),
            names=sum(1 - _best(own) for own in named),
            verbs=len(verbs) - sum(verbs),
            attributes=sum(clashes),
            words=sum(word not in self.stated for word in words),
            obscurity=1 - max(worth, default=float(bool(self.stated))),
        )

    def _boxes(self, name: str, least: Match) -> list[Object]:
        return [box for box in self.outline.objects if match(name, box.label) >= least]

    def _verb_score(self, subjects: list[Object], verb: str, objects: list[Object]) -> float:
        pairs = {(a.box, b.box) for a in subjects for b in objects}
        between = (r for r in self.relations if (r.subject, r.object) in pairs)
        alike = (r for r in between if verb in map(participle, words_of(r.predicate)[:1]))
        return max((min(max(r.certainty, 0), 1) for r in alike), default=0)


def _contradicts(said: Sequence[Words], attributes: Sequence[Words]) -> bool:
    """Whether ``attributes`` have a colour, or the like, but none of those that are said."""
    groups = {GROUP_OF.get(words[0]) for words in said}
    borne_out = {GROUP_OF.get(words[0]) for words in said if words in attributes}
    return any(GROUP_OF.get(words[0], "") in groups - borne_out for words in attributes)


def _best(boxes: Sequence[Object]) -> float:
    return max((box.score for box in boxes), default=0)


def _weighed(doubts: Doubts) -> float:
    return sum(weight * doubt for weight, doubt in zip(WEIGHTS, doubts, strict=True))
