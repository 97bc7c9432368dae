"""Which boxes a caption's noun phrases mean. It goes by their words, so it suits any model."""

import re
from collections.abc import Collection
from functools import cache
from itertools import product
from typing import TypedDict

from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.data.tokenizer import caption_words, detokenize
from captioning.steering.outline import Object, Outline, ParsedCaption, phrase_object, reword
from relgraph.graph_rows import decimals
from relgraph.language.english import NUMBERS, Words, is_plural, plural
from relgraph.language.names import Match, default_names, kind_of, listed_number, match
from relgraph.language.parsing import name_and_attributes, noun_phrases
from relgraph.regions.config import SIGLIP
from relgraph.regions.words import name_vectors

SAME_FIT, SYNONYM_FIT, RELATED_FIT = 1.0, 0.9, 0.6  # two names that do not match fit less
MIN_COSINE = 0.2  # of two such names, if they may mean one box; being of one kind adds as much
SCORE_BONUS, CUE_BONUS, CHOSEN_BONUS = 0.5, 0.15, 1.0  # for a box's score, a shared word, a choice
MIN_PLURAL_SHARE = 0.35  # a plural's further boxes score at least this share of the first one's


class Mention(TypedDict):
    """A noun phrase of a caption, and where it is in the photo."""

    words: str
    span: list[int]
    """``caption[start:stop]`` is ``words``."""
    box: int | None
    """Its number in the graph; ``None`` if no box fits."""
    others: list[int]
    """The further boxes of a plural."""
    xyxy: list[float] | None
    """The pixels of its box, or of the hull of all its boxes."""


def find_mentions(graph: HeteroData, caption: str, chosen: Collection[int] = ()) -> list[Mention]:
    """Find the caption's noun phrases and boxes. Of boxes that fit alike, a ``chosen`` one wins."""
    whole = Outline.of_graph(graph)
    names = whole.labels()
    lower, meant = _with_names_joined("".join(c.lower()[0] for c in caption), names)
    mentions, names, end = [], names | meant.keys(), 0
    for text in re.split(r"(?<=[.!?])\s", lower):
        words, spans = [], []
        for word in (*caption_words(text, names), ","):
            if (start := lower.find(word, end)) >= 0 and word != ",":
                end = start + len(word)
            words.append(word)
            spans.append((start if start >= 0 else end, end))
        phrases = noun_phrases(words, names)
        objects = tuple(phrase_object(words[start:stop], names) for start, stop, _ in phrases)
        said = ParsedCaption.of_text(text, names).outline
        relations = said.relations if said.objects == objects else ()
        objects = tuple(obj._replace(name=reword(obj.name, meant)) for obj in objects)
        found = match_boxes(Outline(objects, relations), whole, chosen=chosen)
        for (start, stop, _), boxes in zip(phrases, found, strict=True):
            span = [spans[start][0], spans[stop - 1][1]]
            corners = graph["box"].xyxy[boxes]
            hull = boxes and decimals(corners[:, :2].amin(0)) + decimals(corners[:, 2:].amax(0))
            mentions.append(
                Mention(
                    words=caption[span[0] : span[1]],
                    span=span,
                    box=boxes[0] if boxes else None,
                    others=boxes[1:],
                    xyxy=hull or None,
                )
            )
    return [mention for mention in mentions if mention["words"]]


def _with_names_joined(text: str, names: Collection[str]) -> tuple[str, dict[str, Words]]:
    """Make one word, of the same length, of each name that would be read in pieces.

    Such are "st. bernard" and "cup of tea". Return the text, and what each new word stands for.
    """
    meant: dict[str, Words] = {}
    for name in sorted(names, key=lambda name: (-len(name), name)):
        if not (words := tuple(name.split()))[1:] or _is_one_phrase(words, names):
            continue
        for form in (words, plural(words)):
            written = detokenize(form)
            meant[word := re.sub(r"\W", "_", written)] = form
            text = re.sub(rf"(?<!\w){re.escape(written)}(?!\w)", word, text)
    return text, meant


def _is_one_phrase(name: Words, names: Collection[str]) -> bool:
    ends_sentence = any(word.endswith((".", "!", "?")) for word in name[:-1])
    phrases = noun_phrases(words := ("a", *name), names)
    whole = [phrase.stop for phrase in phrases] == [len(words)]
    return whole and not ends_sentence and name_and_attributes(words, names)[0] == name


def match_boxes(
    said: Outline, whole: Outline, loosely: bool = True, chosen: Collection[int] = ()
) -> list[list[int]]:
    """List each ``said`` object's boxes in a graph's ``whole`` outline, best first.

    Beside the name, a box's score counts, and the attributes and relations that it shares. The
    surest matches are made first, and take their boxes away from the rest.
    """
    fits = [[_name_fit(obj.label, box.label) for box in whole.objects] for obj in said.objects]
    lowest = MIN_COSINE * RELATED_FIT if loosely else RELATED_FIT
    offers = []
    for (number, obj), (box, seen) in product(enumerate(said.objects), enumerate(whole.objects)):
        if (fit := fits[number][box]) >= lowest:
            cues = _shared_relations(said, number, whole, box, fits)
            cues += len({*obj.attributes} & {*seen.attributes})
            bonus = SCORE_BONUS * seen.score + CUE_BONUS * cues
            bonus += CHOSEN_BONUS if box in chosen and fit >= RELATED_FIT else 0
            offers.append((fit + bonus, number, box))
    offers.sort(key=lambda offer: -offer[0])
    found: list[list[int]] = [[] for _ in said.objects]
    taken, scores = set(), [seen.score for seen in whole.objects]
    for _, number, box in offers:
        if not found[number] and box not in taken:
            found[number].append(box)
            taken.add(box)
    for _, number, box in offers:
        boxes = found[number]
        if fits[number][box] < RELATED_FIT:
            continue
        room = box not in taken and len(boxes) < _max_boxes(said.objects[number])
        if not boxes or (room and scores[box] >= MIN_PLURAL_SHARE * scores[boxes[0]]):
            boxes.append(box)  # "a man" and "the man" may share one
    return found


def _name_fit(said: str, name: str) -> float:
    """Score from 0 to 1 how well a name suits a box. Vectors rank the names that do not match."""
    if (found := match(said, name)) > Match.NONE:
        return {Match.SAME: SAME_FIT, Match.SYNONYM: SYNONYM_FIT}.get(found, RELATED_FIT)
    first, second = listed_number(said), listed_number(name)
    if first is None or second is None:
        return 0
    cosine = float(_centred_vectors()[first] @ _centred_vectors()[second])
    return RELATED_FIT * min(cosine + MIN_COSINE * (kind_of(said) == kind_of(name)), 0.99)


@cache
def _centred_vectors() -> Tensor:
    vectors = name_vectors(SIGLIP, default_names().names)
    vectors = vectors - vectors.mean(0)
    return vectors / vectors.norm(dim=-1, keepdim=True)


def _shared_relations(
    said: Outline, number: int, whole: Outline, box: int, fits: list[list[float]]
) -> float:
    """Sum, over an object's relations, the best score of one like it that the box has."""
    total = 0.0
    for r in (r for r in said.relations if number in r.ends):
        alike = (
            other.score * (1 + (other.predicate == r.predicate))
            for other in whole.relations
            if (other.subject if r.subject == number else other.object) == box
            and min(fits[r.subject][other.subject], fits[r.object][other.object]) >= RELATED_FIT
        )
        total += max(alike, default=0)
    return total


def _max_boxes(obj: Object) -> int:
    counts = (count for count, word in enumerate(NUMBERS, start=2) if (word,) in obj.attributes)
    return next(counts, 100 if is_plural(obj.name[-1]) else 1)
