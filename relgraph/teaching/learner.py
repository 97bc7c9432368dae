"""Learning from the examples, and finding out by cross-validation how well that works."""

import logging
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.devices import CPU
from relgraph.errors import InputError
from relgraph.language.english import plain_name
from relgraph.language.names import default_names
from relgraph.numbering import numbered
from relgraph.recipe import OWL_VIT, Recipe
from relgraph.regions.config import RegionConfig
from relgraph.regions.detectors import Detections
from relgraph.regions.owl import PromptedDetector
from relgraph.regions.taught import LIMITS, TaughtObjects, joined, looks_like
from relgraph.regions.words import name_vectors
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.relations.open_model import OpenRelationModel
from relgraph.relations.taught_model import NEVER, TaughtModel
from relgraph.selection import drafted_relations
from relgraph.teaching.examples import Example
from relgraph.teaching.labels import Labels
from relgraph.teaching.metrics import Draft, ap_by_name, count_triplets
from relgraph.teaching.objects import calibration, learn_objects, likeness
from relgraph.teaching.relations import extended, learn_predicates, likeliest_names, scene_graph

log = logging.getLogger(__name__)

T = TypeVar("T")
FOLDS = 3
MIN_PHOTOS_TO_REPLACE, MIN_GAIN = 3, 0.1  # for a taught word to replace a starter's
CALIBRATED_FROM = 0.02  # the lowest score of the held-out boxes that calibration is fitted to


class Learner:
    """Teaches the starters. ``step`` is called after each of the ``steps`` of :meth:`learn`."""

    steps = 2 * (FOLDS + 1)

    def __init__(self, labels: Labels, everyday: bool, step: Callable[[], object]) -> None:
        self.labels, self.everyday, self.step = labels, everyday, step
        self.base = cast(OpenRelationModel, RelationModel.load(device=CPU))
        self.recipe = RegionConfig(**LIMITS).recipe()  # type: ignore[arg-type]
        self._named = F.normalize(name_vectors(OWL_VIT, list(map(plain_name, labels.names))))
        self._numbers, classes = numbered(
            default_names().names, list(map(plain_name, labels.names))
        )
        self._classes = [*labels.names, *classes[len(labels.names) :]]
        self._listed = F.normalize(name_vectors(OWL_VIT, default_names().names))

    def learn(self, examples: Sequence[Example]) -> tuple[TaughtModel, list[Draft]]:
        """Return the model, and for each photo the draft of one that has not learnt from it.

        The complete photos must come first, so that each fold has its share of them.
        """
        folds = min(FOLDS, len(examples))
        detectors = [self._objects(_without(examples, fold, folds)) for fold in range(folds)]

        def held_out(recipe: Recipe) -> list[Detections]:
            return [
                detectors[number % folds].detect(e.proposals, e.x.float(), e.size, recipe)
                for number, e in enumerate(examples)
            ]

        faint = held_out(Recipe.of(**self.recipe.settings | {"min_score": CALIBRATED_FROM}))
        complete = [example for example in examples if example.complete]
        fitted = calibration(complete, faint[: len(complete)], len(self.labels.names))
        for objects in (*detectors, final := self._objects(examples)):
            objects.calibration.copy_(fitted)
        found = held_out(self.recipe)
        left = self._left_to_namer(complete, found) if self.everyday else []
        shipped = self._beside_everyday(examples, found, left) if self.everyday else found

        models = [
            self._model(_without(examples, fold, folds), _without(shipped, fold, folds), left)
            for fold in range(folds if self.labels.predicates else 0)
        ]
        model = self._model(examples, shipped, left)
        model.taught.objects.load_state_dict(final.state_dict())
        if models and self.everyday:
            untaught = extended(self.base, self.labels, self._likeness(examples), True, left)
            drafts = (self._drafts(complete, shipped, some) for some in ([untaught], models))
            starters = self._left_to_starter(complete, *drafts)
            for each in (*models, model):
                each.taught_predicates.bias[starters] = NEVER
        return model, self._drafts(examples, shipped, models)

    def _left_to_namer(self, examples: Sequence[Example], found: Sequence[Detections]) -> list[str]:
        """List the default names that teaching does not clearly find better than the namer does.

        A few examples teach less than the namer's thousands, unless the user means something else.
        """
        names, truth = self.labels.names, [(e.xyxy, e.label) for e in examples]
        ours = ap_by_name(found[: len(truth)], truth, len(names))
        theirs = ap_by_name(list(map(self._named_boxes, examples)), truth, len(names))
        photos = _photos_with([example.label for example in examples], len(names))
        return [
            name
            for name, a, b, count in zip(names, ours, theirs, photos, strict=True)
            if plain_name(name) in default_names().names
            and (count < MIN_PHOTOS_TO_REPLACE or (a or 0) < (b or 0) + MIN_GAIN)
        ]

    def _left_to_starter(
        self, examples: Sequence[Example], theirs: Sequence[Draft], ours: Sequence[Draft]
    ) -> Tensor:
        """Tell the same of the predicates that the starter has, by their F1."""
        words = self.labels.predicates
        before, after = (count_triplets(examples, d, len(words)).f1 for d in (theirs, ours))
        photos = _photos_with([example.triplets[:, 1] for example in examples], len(words))
        known = torch.tensor([plain_name(word) in self.base.names.predicates for word in words])
        return known & ((photos < MIN_PHOTOS_TO_REPLACE) | (after < before + MIN_GAIN))

    def _named_boxes(self, example: Example) -> Detections:
        return example.named._replace(label=self._numbers[example.named.label])

    def _beside_everyday(
        self, examples: Sequence[Example], found: Sequence[Detections], left: Sequence[str]
    ) -> list[Detections]:
        """Join each photo's taught boxes with the namer's, as :class:`TaughtDetector` does."""
        wanted = torch.tensor([name not in left for name in self.labels.names])
        alike = looks_like(likeliest_names(self._likeness(examples)), default_names().names)
        found = [taught.rows(wanted[taught.label]) for taught in found]
        return [
            joined(taught, self._named_boxes(e), alike[taught.label][:, e.named.label])
            for e, taught in zip(examples, found, strict=True)
        ]

    def _likeness(self, examples: Sequence[Example]) -> Tensor:
        return likeness(examples, len(self.labels.names))

    def _objects(self, examples: Sequence[Example]) -> TaughtObjects:
        alike = F.normalize(self._likeness(examples) @ self._listed)
        alike = alike.where(alike.any(-1, keepdim=True), self._named)  # a name without examples
        objects = learn_objects(examples, torch.stack([self._named, alike], 1))
        self.step()
        return objects

    def _model(
        self, examples: Sequence[Example], found: Sequence[Detections], left: Sequence[str]
    ) -> TaughtModel:
        model = extended(self.base, self.labels, self._likeness(examples), self.everyday, left)
        if self.labels.predicates:
            learn_predicates(model, examples, found, self._classes, self.recipe)
        self.step()
        return model

    def _drafts(
        self,
        examples: Sequence[Example],
        found: Sequence[Detections],
        models: Sequence[TaughtModel],
    ) -> list[Draft]:
        """Relate each photo's boxes by the model of its fold."""
        labellers = cycle(list(map(MotifsLabeller, models)) or [None])
        return list(map(self._draft, examples, found, labellers))

    def untaught(self, examples: Sequence[Example]) -> list[Draft]:
        """Return the default graphs or, without everyday things, what the user's words find."""
        if self.everyday:
            default = MotifsLabeller(self.base)
            return [self._draft(e, self._named_boxes(e), default) for e in examples]
        recipe = RegionConfig(names=self.labels.names, max_boxes=self.recipe["max_boxes"]).recipe()
        try:
            asked = self.labels.predicates
            labeller = MotifsLabeller(self.base).with_predicates(asked) if asked else None
        except InputError as error:
            log.warning("the triplets are not scored as they were before teaching: %s", error)
            labeller = None
        drafts = []
        for example in examples:
            proposals = example.proposals._replace(logits=example.proposals.logits_for(self._named))
            drafts.append(
                self._draft(example, PromptedDetector.select(proposals, recipe), labeller)
            )
        return drafts

    def _draft(self, example: Example, boxes: Detections, labeller: MotifsLabeller | None) -> Draft:
        if not labeller:
            return Draft(boxes, None)
        graph = labeller(scene_graph(example, boxes, self._classes, self.recipe))
        words = {plain_name(word): number for number, word in enumerate(self.labels.predicates)}
        taught = (boxes.label < len(self.labels.names)).tolist()
        rows = [
            (subject, words[plain_name(predicate)], obj)
            for subject, predicate, obj, *_ in drafted_relations(graph)
            if plain_name(predicate) in words and taught[subject] and taught[obj]
        ]
        return Draft(boxes, torch.tensor(rows, dtype=torch.long).view(-1, 3))


def _photos_with(numbers: Sequence[Tensor], words: int) -> Tensor:
    """Count for each word the photos that have its number."""
    return torch.cat([of_photo.unique() for of_photo in numbers]).bincount(minlength=words)


def _without(items: Sequence[T], fold: int, folds: int) -> list[T]:
    return [item for number, item in enumerate(items) if number % folds != fold]
