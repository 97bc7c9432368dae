"""Learning from the examples, and finding out by cross-validation how well that works."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.devices import CPU
from relgraph.errors import InputError
from relgraph.graph import EDGE
from relgraph.language.english import plain_name
from relgraph.language.names import default_names
from relgraph.recipe import OWL_VIT, Recipe
from relgraph.regions.config import RegionConfig
from relgraph.regions.detectors import Detections
from relgraph.regions.owl import PromptedDetector
from relgraph.regions.taught import LIMITS, TaughtObjects
from relgraph.regions.words import name_vectors
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.relations.open_model import OpenRelationModel
from relgraph.relations.taught_model import TaughtModel
from relgraph.selection import THRESHOLDS
from relgraph.teaching.examples import Example
from relgraph.teaching.labels import Labels
from relgraph.teaching.objects import calibration, learn_objects, likeness
from relgraph.teaching.relations import extended, learn_predicates, scene_graph

log = logging.getLogger(__name__)

T = TypeVar("T")
FOLDS = 3
CALIBRATED_FROM = 0.02  # the lowest score of the held-out boxes that calibration is fitted to


class Draft(NamedTuple):
    """What a model finds in a photo."""

    boxes: Detections
    triplets: Tensor | None
    """The likely ones, as rows of subject, predicate and object; ``None`` if that is unknown."""


class Learner:
    """Teaches the starters. ``step`` is called after each of the ``steps`` of :meth:`learn`."""

    steps = 2 * (FOLDS + 1)

    def __init__(self, labels: Labels, everyday: bool, step: Callable[[], object]) -> None:
        self.labels, self.everyday, self.step = labels, everyday, step
        self.base = cast(OpenRelationModel, RelationModel.load(device=CPU))
        self.recipe = RegionConfig(**LIMITS).recipe()  # type: ignore[arg-type]
        self._named = F.normalize(name_vectors(OWL_VIT, list(map(plain_name, labels.names))))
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

        labellers = [
            MotifsLabeller(
                self._model(_without(examples, fold, folds), _without(found, fold, folds))
            )
            for fold in range(folds if self.labels.predicates else 0)
        ]
        drafts = [
            self._draft(example, boxes, labellers[number % folds] if labellers else None)
            for number, (example, boxes) in enumerate(zip(examples, found, strict=True))
        ]
        model = self._model(examples, found)
        model.taught.objects.load_state_dict(final.state_dict())
        return model, drafts

    def _objects(self, examples: Sequence[Example]) -> TaughtObjects:
        alike = F.normalize(likeness(examples, len(self.labels.names)) @ self._listed)
        objects = learn_objects(examples, torch.stack([self._named, alike], 1))
        self.step()
        return objects

    def _model(self, examples: Sequence[Example], found: Sequence[Detections]) -> TaughtModel:
        alike = likeness(examples, len(self.labels.names))
        model = extended(self.base, self.labels, alike, self.everyday)
        if self.labels.predicates:
            learn_predicates(model, examples, found, self.labels, self.recipe)
        self.step()
        return model

    def untaught(self, examples: Sequence[Example]) -> list[Draft]:
        """Return what ``--names`` and ``--predicates`` find by the user's words."""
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
        graph = labeller(scene_graph(example, boxes, self.labels.names, self.recipe))
        edges, words = graph[EDGE], list(map(plain_name, self.labels.predicates))
        said = map(plain_name, graph.names.predicates)
        predicate = torch.tensor([words.index(w) if w in words else -1 for w in said])[
            edges.predicate
        ]
        rows = torch.stack([edges.edge_index[0], predicate, edges.edge_index[1]], -1)
        return Draft(boxes, rows[(predicate >= 0) & (edges.score >= THRESHOLDS.min_taught_score)])


def _without(items: Sequence[T], fold: int, folds: int) -> list[T]:
    return [item for number, item in enumerate(items) if number % folds != fold]
