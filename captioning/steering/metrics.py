"""Measuring how captions follow the graph (steering) and point back into it (grounding).

``docs/steering.md`` describes the scores.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from statistics import mean
from typing import NamedTuple

import torch
from torch_geometric.data import HeteroData

from captioning.data.sets import Example
from captioning.data.tokenizer import tokenize
from captioning.steering.augmentation import MIN_IOU, entity_boxes, parsed_references
from captioning.steering.edits import caption_edits
from captioning.steering.mentions import find_mentions
from captioning.steering.outline import ATTRIBUTE, NAME, PREDICATE, Outline, ParsedCaption
from captioning.steering.plain import plain_sentence
from captioning.steering.planning import Request, plan
from captioning.steering.writer import Sentence, Writer
from relgraph.geometry import iou
from relgraph.language.english import COLOURS, FUNCTION_WORDS, Words, is_plural, says, singular
from relgraph.language.names import ATTRIBUTES, Match, default_names, match
from relgraph.runtime import chunks, progress

POOL_SIZE = 50  # an edit's new word is one of this many commonest of its kind
BATCH = 250  # images

Marks = Iterator[tuple[str, bool]]  # a score's name, and whether one sentence earns it
Cider = Callable[[Sequence[Sequence[str]], Sequence[Sequence[Words]]], Sequence[float]]


class Case(NamedTuple):
    """An image, and the reference that steers its caption."""

    graph: HeteroData
    reference: ParsedCaption
    others: list[ParsedCaption]

    def fitting(self) -> list[Words]:
        """List the references that have the chosen one's outline."""
        return [other.words for other in self.others if other.outline == self.reference.outline]


def grounding_scores(examples: Sequence[Example], captions: Sequence[str]) -> dict[str, float]:
    """Compute Zhou et al.'s scores on the images with Entities. A noun counts once a caption."""
    counts = defaultdict[str, Counter[str]](Counter)
    for example, caption in zip(examples, captions, strict=True):
        if not (scene := example.scene()):
            continue
        graph, true = example.graph(), defaultdict[str, list[torch.Tensor]](list)
        for key, boxes in entity_boxes(scene, graph).items():
            for head in {phrase.head for phrase in scene.entities[key].phrases}:
                true[head].append(boxes)
        said = {
            singular(tokenize(mention["words"])[-1]): mention["xyxy"]
            for mention in reversed(find_mentions(graph, caption))
            if tokenize(mention["words"])
        }
        for noun in said.keys() | true.keys():
            shared, box = noun in said and noun in true, said.get(noun)
            best = iou(torch.tensor(box), torch.cat(true[noun])).max() if shared and box else 0
            counts[noun].update(
                said=noun in said, true=noun in true, shared=shared, right=bool(best >= MIN_IOU)
            )
    if not (shared_nouns := [count for count in counts.values() if count["shared"]]):
        return {}
    right, total = (sum(count[key] for count in shared_nouns) for key in ("right", "shared"))
    return {
        "grounding_accuracy": right / total,
        "grounding_F1_all": mean(
            2 * c["right"] / (c["said"] + c["true"]) for c in counts.values() if c["true"]
        ),
        "grounding_F1_loc": mean(count["right"] / count["shared"] for count in shared_nouns),
    }


def steering_scores(
    writer: Writer, examples: Sequence[Example], unseen: Sequence[str], cider: Cider
) -> dict[str, float]:
    """Steer each image's caption by one of its references, as it is and after random edits.

    ``unseen`` comes from :func:`unseen_names`, and ``cider`` scores each caption.
    """
    rng = random.Random(0)
    pools = _pools(text for example in examples for text in example.image.captions)
    edits = {
        "edit_name": (NAME, pools[NAME]),
        "edit_unseen_name": (NAME, unseen),
        "edit_verb": (PREDICATE, pools[PREDICATE]),
        "edit_attribute": (ATTRIBUTE, pools[ATTRIBUTE]),
    }
    marks = defaultdict[str, list[bool]](list)
    texts = defaultdict[str, list[tuple[Sequence[str], list[Words]]]](list)
    for batch in progress(list(chunks(examples, BATCH)), "steering", "batch"):
        graphs, cases = [example.graph() for example in batch], []
        for graph, captions in zip(graphs, map(parsed_references, batch, graphs), strict=True):
            if related := [caption for caption in captions if caption.outline.relations]:
                cases.append(Case(graph, rng.choice(related), captions))
        for key, words, fitting in _steered(writer, cases):
            texts[key].append((words, fitting))
        for key, earned in chain(
            *(_edits(writer, cases, key, *edit, rng) for key, edit in edits.items()),
            _renames(writer, graphs, pools[NAME], rng),
            _swaps(writer, cases),
            _about(writer, graphs, rng),
            _edited(writer, graphs, rng),
        ):
            marks[key].append(earned)
    scores = {key: mean(cider(*zip(*pairs, strict=True))) for key, pairs in texts.items()}
    order = [name for key in (*edits, "about") for name in (key, f"{key}_unforced")]
    order += ["edit_old_word_stays", "edit_swap", "edit_about", "edit_free"]
    order += ["edited_faithful", "edited_plain"]
    return scores | {key: float(mean(marks[key])) for key in order if marks[key]}


def _write(writer: Writer, sentences: Sequence[Sentence]) -> list[list[str]]:
    """Write each sentence as the user gets it, and return the words of the model's first try."""
    writer.decode_unconstrained(sentences)
    unforced, room = [sentence.words for sentence in sentences], writer.search.max_words
    writer.finish([s for s in sentences if sum(map(len, s.phrases)) <= room])
    return unforced


def _steered(writer: Writer, cases: Sequence[Case]) -> Iterator[tuple[str, list[str], list[Words]]]:
    """Yield a score's name, a sentence from an outline, and the references with that outline."""
    bare = [Case(c.graph, _bare(c.reference), list(map(_bare, c.others))) for c in cases]
    for key, group in (("steered_CIDEr", bare), ("steered_CIDEr_attributes", cases)):
        _write(writer, sentences := [Sentence(c.graph, c.reference.outline) for c in group])
        for case, sentence in zip(group, sentences, strict=True):
            yield key, sentence.words, case.fitting()
    for case in bare:
        yield "steered_CIDEr_template", plain_sentence(case.reference.outline), case.fitting()


def _bare(caption: ParsedCaption) -> ParsedCaption:
    return caption._replace(outline=caption.outline.without_attributes())


def _edits(
    writer: Writer,
    cases: Sequence[Case],
    key: str,
    role: int,
    pool: Sequence[str],
    rng: random.Random,
) -> Marks:
    """Replace a word of this ``role`` in each reference's outline, with one from ``pool``."""
    sentences, changes = [], []
    for graph, reference, _ in cases:
        old_words = _editable(reference.outline, role)
        new_words = [word for word in pool if not says(reference.words, (word,))]
        if old_words and new_words:
            old, new = rng.choice(old_words), rng.choice(new_words)
            sentences.append(Sentence(graph, reference.outline.reworded({old: (new,)})))
            changes.append((old, new))
    unforced = _write(writer, sentences)
    for sentence, first, (old, new) in zip(sentences, unforced, changes, strict=True):
        yield key, says(sentence.words, (new,))
        yield f"{key}_unforced", says(first, (new,))
        yield "edit_old_word_stays", says(sentence.words, (old,))


def _replaceable(role: int, words: Words) -> str | None:
    """Accept a singular name of one word, a verb in "-ing", or a colour, size, age or material."""
    word = words[0]
    if role == ATTRIBUTE:
        return word if word in COLOURS or word in ATTRIBUTES else None
    if word in FUNCTION_WORDS or is_plural(word):
        return None
    return word if (word.endswith("ing") if role == PREDICATE else len(words) == 1) else None


def _pools(texts: Iterable[str]) -> dict[int, list[str]]:
    counts = {role: Counter[str]() for role in (NAME, ATTRIBUTE, PREDICATE)}
    phrases = chain.from_iterable(ParsedCaption.of_text(text).outline.phrases() for text in texts)
    for role, words in phrases:
        if (word := _replaceable(role, words)) and not (role == NAME and word in COLOURS):
            counts[role][word] += 1
    return {role: [word for word, _ in counts[role].most_common(POOL_SIZE)] for role in counts}


def _editable(outline: Outline, role: int) -> list[str]:
    """List the words that an outline has once, save those of objects with no pixels to disagree."""
    uses = Counter(map(singular, outline.words()))
    seen = outline.with_objects(obj for obj in outline.objects if obj.box is not None)
    words = (_replaceable(role, phrase) for other, phrase in seen.phrases() if other == role)
    return [word for word in words if word and uses[word] == 1]


def _swaps(writer: Writer, cases: Sequence[Case]) -> Marks:
    """Reverse a reference's first relation, alone. It is followed if the object now comes first."""
    sentences, orders = [], []
    for graph, reference, _ in cases:
        relation, objects = reference.outline.relations[0], reference.outline.objects
        ends = objects[relation.object], objects[relation.subject]
        if match(ends[0].name[-1], ends[1].name[-1]) < Match.SAME:
            outline = Outline(ends, (relation._replace(subject=0, object=1),), closed=True)
            sentences.append(Sentence(graph, outline))
            orders.append([ends[0].name[-1], relation.predicate[0], ends[1].name[-1]])
    _write(writer, sentences)
    for sentence, order in zip(sentences, orders, strict=True):
        rest = map(singular, sentence.words)  # `in` uses up the words before it
        yield "edit_swap", all(singular(word) in rest for word in order)


def _renames(
    writer: Writer, graphs: Sequence[HeteroData], pool: Sequence[str], rng: random.Random
) -> Marks:
    """In each image's own graph, rename the boxes that have the surest one's name.

    A caption follows if it has the new name and not the old: one about that box, and a free one.
    """
    sentences, changes = [], []
    for graph in graphs:
        whole = Outline.of_graph(graph)
        others = [(word,) for word in pool if word not in whole.labels()]
        if others and (named := [obj for obj in whole.objects if obj.name]):
            surest, new = max(named, key=lambda obj: obj.score), rng.choice(others)
            [about] = plan(graph, Request(about=str(surest.box)), writer.search.max_words)
            for key, outline in (("edit_about", about), ("edit_free", whole)):
                sentences.append(Sentence(graph, outline.renamed(surest.name, new)))
                changes.append((key, surest.name, new))
    _write(writer, sentences)
    for sentence, (key, old, new) in zip(sentences, changes, strict=True):
        yield key, says(sentence.words, new) and not says(sentence.words, old)


def _about(writer: Writer, graphs: Sequence[HeteroData], rng: random.Random) -> Marks:
    """Ask for a caption about one box, drawn from all that each image's own graph has."""
    sentences, names = [], []
    for graph in graphs:
        if named := [obj for obj in Outline.of_graph(graph).objects if obj.name]:
            chosen = rng.choice(named)
            [outline] = plan(graph, Request(about=str(chosen.box)), writer.search.max_words)
            sentences.append(Sentence(graph, outline))
            names.append(chosen.name)
    for sentence, first, name in zip(sentences, _write(writer, sentences), names, strict=True):
        yield "about", says(sentence.words, name)
        yield "about_unforced", says(first, name)


def _edited(writer: Writer, graphs: Sequence[HeteroData], rng: random.Random) -> Marks:
    for edit in caption_edits(writer, graphs, rng) if writer.reads_back else ():
        yield "edited_faithful", edit.is_faithful
        yield "edited_plain", edit.sentence.plain


def unseen_names(training: Sequence[Example]) -> list[str]:
    """List the default names of one word that no training photo's caption has."""
    used = {singular(word) for example in training for words in example.words() for word in words}
    return [name for name in default_names().names if name.isalpha() and singular(name) not in used]
