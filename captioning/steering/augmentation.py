"""A steerable model's training examples: captions with their outlines, and their augmentation.

Pixels never disagree with a caption's words, so a model that only saw true outlines would let them
overrule an edit. Some words are therefore changed in both the outline and the caption.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.config import SteeringConfig
from captioning.data.batch import CaptionBatch, SceneBatch, collate_captions
from captioning.data.corpus import Corpus
from captioning.data.sets import Example, graphs_of
from captioning.data.vocabulary import SLOTS, Vocabulary
from captioning.steering.encoder import collate_outlines
from captioning.steering.mentions import match_boxes
from captioning.steering.outline import (
    ATTRIBUTE,
    NAME,
    PREDICATE,
    Object,
    Outline,
    ParsedCaption,
    Relation,
    into_slots,
    plain_words,
    reword,
)
from relgraph.errors import InputError
from relgraph.files import read_text
from relgraph.geometry import iou
from relgraph.io.relations.entities import Scene
from relgraph.language.english import (
    DETERMINERS,
    FUNCTION_WORDS,
    LINKING,
    ONE,
    Words,
    is_plural,
    plural,
    singular_name,
    with_right_articles,
)
from relgraph.language.names import Match, match
from relgraph.language.parsing import name_and_attributes, noun_phrases

MIN_IOU = 0.5  # of a box with the one that Entities gives a phrase
TRIES = 8  # to draw a sentence that suits
# The share of examples that...
ABOUT_RATE = 0.6  # keep the photo's whole graph, and want one or two of its boxes
RELATION_RATE = 0.5  # of those, want both ends of a relation
SWAP_RATE = 0.5  # of edited names, change places with another
FREE_TEXT_RATE = 0.2  # have no photo, and become a free caption of their names
RENAME_RATE = 0.1  # are free captions, and have one name changed
SLOT_RATES = {NAME: 0.08, ATTRIBUTE: 0.04, PREDICATE: 0.03}  # of words: these go in a slot

OutlinedExample = tuple[Outline, HeteroData | None, Words]


def parsed_references(
    example: Example, graph: HeteroData, choose: Callable[[Sequence[str]], Iterable[str]] = iter
) -> list[ParsedCaption]:
    """Parse an image's reference captions, and tie their objects to the boxes of its graph.

    With Entities, a phrase gets the box that overlaps its own; otherwise one of its name.
    """
    if (scene := example.scene()) and scene.sentences:
        boxes = _overlapping(scene, graph)
        marked = map(ParsedCaption.of_text, choose(scene.sentences))
        return [_tied(caption, map(boxes.get, caption.chains)) for caption in marked]
    whole, image = Outline.of_graph(graph), example.image
    texts = list(map(" ".join, image.tokens)) if image.tokens else image.captions
    captions = (ParsedCaption.of_text(text, whole.labels()) for text in choose(texts))
    found = ((c, match_boxes(c.outline, whole, loosely=False)) for c in captions)
    return [_tied(c, (row[0] if row else None for row in rows)) for c, rows in found]


def entity_boxes(scene: Scene, graph: HeteroData) -> dict[str, Tensor]:
    """Return each chain's boxes and, last, their hull, in the graph's pixels."""
    wh = graph["image"].wh[0]
    scale = (wh / torch.tensor(scene.size or wh.tolist())).tile(2)
    return {key: torch.tensor([*e.boxes, e.hull]) * scale for key, e in scene.entities.items()}


def _overlapping(scene: Scene, graph: HeteroData) -> dict[str, int]:
    if not len(xyxy := graph["box"].xyxy):
        return {}
    chains = entity_boxes(scene, graph).items()
    best = {chain: iou(boxes[:, None], xyxy).amax(0).max(0) for chain, boxes in chains}
    return {chain: int(box) for chain, (overlap, box) in best.items() if overlap >= MIN_IOU}


def _tied(caption: ParsedCaption, boxes: Iterable[int | None]) -> ParsedCaption:
    objects = (o._replace(box=box) for o, box in zip(caption.outline.objects, boxes, strict=True))
    return caption._replace(outline=caption.outline.with_objects(objects))


class Form(NamedTuple):
    """Words of one form can replace each other without harm to the grammar."""

    role: int
    ending: str
    article: str


def read_lines(paths: Sequence[str]) -> list[str]:
    """Read captions without photos, one a line."""
    lines = []
    for path in paths:
        if not (found := [line for line in read_text(Path(path)).splitlines() if line.strip()]):
            raise InputError(f"{path}: has no captions; a file of text has one a line")
        lines += found
    return lines


@dataclass(eq=False)
class SteeringCorpus(Corpus):
    """A corpus whose batches add ``steered`` captions of their photos, and ``texts`` of none."""

    channels: int
    config: SteeringConfig
    lines: Sequence[str] = ()  # captions without photos

    def scenes(self, images: Sequence[int]) -> SceneBatch:
        graphs = graphs_of([self.examples[image] for image in images])
        return self._collate(list(map(Outline.of_graph, graphs)), graphs)

    def training_batch(self, images: Sequence[int], rename: bool) -> CaptionBatch:
        """Augment a batch. With ``rename``, a free caption may differ from its reference."""
        rng = random.Random(int(torch.randint(2**62, ())))
        examples = [self.examples[image] for image in images]
        graphs = graphs_of(examples)
        outlines, captions = list(map(Outline.of_graph, graphs)), list(map(self.captions, images))
        steered, draw = [], partial(rng.choices, k=self.config.captions)
        for number, (example, graph) in enumerate(zip(examples, graphs, strict=True)):
            for reference in parsed_references(example, graph, draw):
                steered.append(self._steered(reference, outlines[number], graph, rng))
            if rename and rng.random() < RENAME_RATE:
                outlines[number], texts = self._renamed(outlines[number], example.words(), rng)
                captions[number] = [self.vocabulary.encode(t, self.max_words) for t in texts]
        scenes = self._collate(outlines, graphs)
        batch = CaptionBatch(scenes, collate_captions(captions), torch.tensor(images))
        batch.extra["steered"] = self._batch(steered)
        if self.lines:
            count = self.config.texts * len(images)
            batch.extra["texts"] = self._batch([self._text(rng) for _ in range(count)])
        return batch

    def _collate(
        self, outlines: Sequence[Outline], graphs: Sequence[HeteroData | None]
    ) -> SceneBatch:
        return collate_outlines(outlines, graphs, self.vocabulary, self.channels, self.cells)

    def _batch(self, examples: Sequence[OutlinedExample]) -> CaptionBatch:
        outlines, graphs, texts = zip(*examples, strict=True)
        captions = collate_captions([[self.vocabulary.encode(t, self.max_words)] for t in texts])
        return CaptionBatch(self._collate(outlines, graphs), captions, torch.arange(len(texts)))

    def _steered(
        self, reference: ParsedCaption, whole: Outline, graph: HeteroData, rng: random.Random
    ) -> OutlinedExample:
        outline = reference.outline
        boxed = any(obj.box is not None for obj in outline.objects)
        if boxed and (rng.random() < ABOUT_RATE or not reference.is_covered):
            outline = _about(outline, whole, rng)
        outline, words = self._augmented(outline, reference.words, self.config.edits, rng)
        return outline, graph, words

    def _text(self, rng: random.Random) -> OutlinedExample:
        """Draw a caption without a photo, whose outline has its words: others would be invented."""
        for _ in range(TRIES):
            words, outline, _ = caption = ParsedCaption.of_text(rng.choice(self.lines))
            if len(words) <= self.max_words and caption.is_covered:
                break
        if rng.random() < FREE_TEXT_RATE:
            names = (tuple(singular_name(obj.label).split()) for obj in outline.objects)
            objects = (Object(name, score=rng.uniform(0.2, 0.9), wanted=False) for name in names)
            return Outline(tuple(objects)), None, words
        outline, words = self._augmented(outline, words, self.config.edits, rng)
        return outline, None, words

    def _augmented(
        self, outline: Outline, words: Words, edits: float, rng: random.Random
    ) -> tuple[Outline, Words]:
        """Perhaps make an edit; then put unknown words, and a few others, in slots."""
        if rng.random() < edits and (changes := self._edit(outline, words, rng)):
            outline, words = outline.reworded(changes), self._articles(reword(words, changes))
        hidden = [
            word
            for role, phrase in outline.phrases()
            for word in phrase
            if word not in self.vocabulary.numbers
            or (word not in LINKING and rng.random() < SLOT_RATES[role])
        ]
        changes = into_slots(hidden, rng.sample(SLOTS, len(SLOTS)))
        return outline.reworded(changes), reword(words, changes)

    def _edit(self, outline: Outline, caption: Words, rng: random.Random) -> dict[str, Words]:
        """Replace a word with another of its form, or let two names change places."""
        forms = {
            words[0]: _form(role, words[0], caption)
            for role, words in outline.phrases()
            if _editable(role, words)
        }
        if not forms:
            return {}
        word, form = rng.choice(list(forms.items()))
        others = [other for other in forms if other != word and forms[other] == form]
        if form.role == NAME and others and rng.random() < SWAP_RATE:
            other = rng.choice(others)
            return {word: (other,), other: (word,)}
        return {word: rng.choice(self._pools.get(form, [(word,)]))}

    def _renamed(
        self, outline: Outline, captions: Sequence[Sequence[str]], rng: random.Random
    ) -> tuple[Outline, Sequence[Sequence[str]]]:
        """Give the boxes of one name another, and likewise every word for it in the captions."""
        said = list(map(_named_spans, captions))

        def spans(obj: Object, named: list[tuple[str, slice]]) -> list[slice]:
            return [span for name, span in named if match(name, obj.label) >= Match.SYNONYM]

        names = [obj for obj in outline.objects if any(spans(obj, named) for named in said)]
        if not (names and (pool := self._pools.get(Form(NAME, "", "a")))):
            return outline, captions
        old, new, texts = rng.choice(names), rng.choice(pool), []
        for words, named in zip(map(list, captions), said, strict=True):
            for span in reversed(spans(old, named)):
                words[span] = plural(new) if is_plural(words[span][-1]) else new
            texts.append(self._articles(tuple(words)))
        return outline.renamed(old.name, new), texts

    def _articles(self, words: Words) -> Words:
        return tuple(with_right_articles(words)) if self.vocabulary.english else words

    @cached_property
    def _pools(self) -> dict[Form, list[Words]]:
        """List words for edits, each about as often as the square root of its frequency."""
        rng, counts = random.Random(0), Counter[tuple[Form, Words]]()
        examples = rng.sample(self.examples, min(len(self.examples), 1000))
        texts = [text for example in examples for text in example.image.captions]
        texts += rng.sample(self.lines, min(len(self.lines), 5000))
        for caption, outline, _ in map(ParsedCaption.of_text, texts):
            for role, words in outline.phrases():
                if role == NAME or _editable(role, words):
                    words = words if role == NAME else words[:1]
                    counts[_form(role, words[-1], caption), words] += 1
        pools: dict[Form, list[Words]] = {}
        for (form, words), count in counts.items():
            pools.setdefault(form, []).extend([words] * round(count**0.5))
        return pools


def _about(said: Outline, whole: Outline, rng: random.Random) -> Outline:
    """Mark one or two boxes of the photo's graph as wanted, in the caption's words."""
    first = {obj.box: n for n, obj in reversed(list(enumerate(said.objects)))}
    numbers = sorted(n for box, n in first.items() if box is not None)
    chosen = {numbers[0] if rng.random() < 0.5 else rng.choice(numbers)}
    if (related := [r for r in said.relations if r.ends <= {*numbers}]) and (
        rng.random() < RELATION_RATE
    ):
        chosen = rng.choice(related).ends
    elif rng.random() < 0.2:
        chosen.add(rng.choice(numbers))
    boxes = {n: box for box, n in first.items() if n in chosen and box is not None}
    objects = (said.objects[first[o.box]] if o.box in boxes.values() else o for o in whole.objects)
    wanted = (r for r in said.relations if r.ends <= chosen)
    relations = [Relation(boxes[r.subject], r.predicate, boxes[r.object]) for r in wanted]
    taken = {(r.subject, r.object) for r in relations}
    relations += [r for r in whole.relations if (r.subject, r.object) not in taken]
    return Outline(tuple(objects), tuple(relations))


def _editable(role: int, words: Words) -> bool:
    return bool(words) and (role == PREDICATE or len(words) == 1) and words[0] not in FUNCTION_WORDS


def _form(role: int, word: str, caption: Words) -> Form:
    ending = "s" if is_plural(word) else next((e for e in ("ing", "ed") if word.endswith(e)), "")
    before = caption[: caption.index(word)] if role == NAME and word in caption else ()
    opener = next((w for w in reversed(before[-3:]) if w in FUNCTION_WORDS), "")
    return Form(role, ending, "a" if opener in ONE else "the" if opener in DETERMINERS else "")


def _named_spans(caption: Sequence[str]) -> list[tuple[str, slice]]:
    said = ((name_and_attributes(caption[a:b])[0], b) for a, b, _ in noun_phrases(caption))
    return [(" ".join(name), slice(stop - len(name), stop)) for name, stop in said]


def steering_vocabulary(of_captions: Vocabulary, config: SteeringConfig) -> Vocabulary:
    """Join the slots, the captions' words, and the common ones of the captions without photos."""
    from_text = Vocabulary.build(map(plain_words, read_lines(config.text)), config.min_count)
    return Vocabulary(SLOTS, of_captions.foreign).including([*of_captions.words, *from_text.words])
