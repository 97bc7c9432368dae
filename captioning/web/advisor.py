"""What the studio asks of the models: a first graph, captions, suggestions and the figure."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.captioner import Captioner
from captioning.config import Runs
from captioning.nn.kernels import Prepared
from captioning.steering.mentions import find_mentions
from captioning.steering.planning import Request
from captioning.web.folders import weak_guesses
from relgraph.drawing.figure import Look, matching_picture
from relgraph.errors import InputError
from relgraph.geometry import iou
from relgraph.graph import UNKNOWN, without_features
from relgraph.io.graph_records import Record, graph_from_dict, graph_to_dict
from relgraph.io.photos import open_photo
from relgraph.pipeline import SceneGraphGenerator
from relgraph.recipe import Recipe
from relgraph.regions import words
from relgraph.regions.config import OWL_VIT, RegionConfig, is_prompted
from relgraph.regions.detectors import clipped
from relgraph.regions.extractor import RegionExtractor, shared_extractor
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.relations.labellers import MotifsLabeller, StoredEdges
from relgraph.relations.model import RelationModel
from relgraph.selection import MAX_SHOWN

SUGGESTED = 6  # of names, of attributes, and of places
MIN_OVERLAP = 0.8  # of the best; of the detector's boxes this near, the surest stands for a box
MIN_PLACE_SCORE = 0.05  # see tools/measure_find.py; low, since a person will judge the place
CACHED_PHOTOS = 4  # whose inspection stays in memory
MAX_STATED = 3  # boxes in a caption that no one has chosen; more strain its grammar


class Inspection:
    """Keeps what an extractor's models saw in a photo. Boxes come and go as shares of its size."""

    def __init__(self, extractor: RegionExtractor, photo: Image.Image) -> None:
        self.extractor, self.photo = extractor, photo
        self._pixels = torch.tensor(photo.size).tile(2)
        [self.view] = extractor.views([photo])
        uses_siglip = extractor.namer or extractor.attribute_model
        self._siglip = extractor.siglip.views([photo])[0] if uses_siglip else self.view
        self._prompted = is_prompted(extractor.recipe["detector"])
        self._proposals = self._propose(None)[0] if self._prompted else None

    @cached_property
    def _finder(self) -> PromptedDetector:
        """The extractor's detector if it can look for a name, and else the default one."""
        extractor = self.extractor
        if not self._prompted:
            extractor = shared_extractor(RegionConfig("open").recipe(features=False))
        return cast(PromptedDetector, extractor.detector)

    @cached_property
    def _propose(self) -> Callable[[str | None], list[Proposals]]:
        return self._finder.view([self.photo])

    def names(self, box: Tensor) -> list[str]:
        """Suggest a box's names, the likeliest first. Only a text-prompted detector can tell."""
        if not (found := self._proposals):
            return []
        xyxy = clipped(box[None] * self._pixels, self.photo.size)
        overlap = iou(xyxy, found.xyxy)
        far = overlap < MIN_OVERLAP * overlap.max()
        row = found.logits.amax(-1).masked_fill(far, -torch.inf).argmax()[None]
        logits = found.logits[row]
        if namer := self.extractor.namer:
            proposal = found.rows(row)._replace(xyxy=xyxy)
            logits = namer(namer.candidates(proposal, self._siglip, self.photo.size))[0]
        best = logits[0].argsort(descending=True)[:SUGGESTED]
        return [self._finder.classes[label] for label in best.tolist()]

    def attributes(self, box: Tensor, name: str) -> list[str]:
        if not (model := self.extractor.attribute_model):
            return []
        return model.likely(self.photo, box * self._pixels, self._siglip, name)[:SUGGESTED]

    def find(self, name: str, min_score: float = MIN_PLACE_SCORE) -> list[tuple[Tensor, float]]:
        """Find the places where a name may be, with their scores, the likeliest first."""
        faint = {"names": [name], "min_score": min_score, "max_boxes": SUGGESTED}
        recipe = Recipe.of(**self._finder.recipe.settings | faint)
        found = self._finder.select(self._propose(name)[0], recipe)
        return list(zip(found.xyxy / self._pixels, found.score.tolist(), strict=True))


class Scene(NamedTuple):
    """A photo, its graph as the page has it, and what is selected there."""

    photo: Path
    graph: Record
    boxes: Sequence[int] = ()
    relation: int | None = None
    whole: bool = False
    """Whether the caption is to say the whole graph."""
    latest: Sequence[int] = ()
    """The boxes of the user's latest correction."""

    @property
    def chosen(self) -> list[int]:
        """The selected boxes, or the ends of the selected relation."""
        if self.relation is None:
            return list(self.boxes)
        return _ends(self.graph["relations"][self.relation])

    @property
    def scale(self) -> Tensor:
        """Turns a box's shares of the photo's size into the graph's pixels."""
        return torch.tensor([self.graph["width"], self.graph["height"]]).tile(2)


@contextmanager
def _sparing_a_core() -> Iterator[None]:
    """Leave the browser a core, since each of a search's small steps waits for every thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(threads - 1, 1))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Advisor:
    """Runs the studio's models. Only one thread at a time may call it."""

    def __init__(self, model: Runs, relation_model: str | Path | None) -> None:
        self.model = Captioner.load(model)
        self.model.recipe.require_photos_fit(self.model.run.path)
        if relation_model:  # which may have the detector look for names of its own
            self.generator = SceneGraphGenerator(relation_model)
        else:
            labeller = self.model.labeller
            if not labeller or isinstance(labeller, StoredEdges):
                labeller = MotifsLabeller(RelationModel.load())
            self.generator = SceneGraphGenerator.from_parts(self.model.extractor, labeller)
        assert self.generator.labeller
        self.labeller, self.steerable = self.generator.labeller, self.model.config.model.steering
        self._weights = Prepared()
        self._inspections, self._reads_words = lru_cache(CACHED_PHOTOS)(self._inspect), False

    def inspection(self, photo: Path) -> Inspection:
        """Run the large models on a photo, unless that has been done."""
        return self._inspections(photo, photo.stat().st_mtime_ns)

    def _inspect(self, photo: Path, _stamp: int) -> Inspection:
        return Inspection(self.model.extractor, open_photo(photo))

    def load_text_encoder(self) -> None:
        """Load the text encoder now, or the first unusual name would hold up a caption."""
        if self.model.extractor.attribute_model and not self._reads_words:
            self._reads_words = True
            words.embed_texts(OWL_VIT, ["a photo"], words.SHIPPED_REVISIONS[OWL_VIT])

    def first_graph(self, photo: Path) -> tuple[Record, Record]:
        """Find a photo's boxes, and the relations that a picture would show.

        The second record is what the graph's file is to say about those models.
        """
        self.inspection(photo)  # the edits that follow need it, and the graph reuses its work
        graph = self.generator.predict(photo)
        surest = graph["box"].score.argsort(descending=True, stable=True)[:MAX_SHOWN]
        record = graph_to_dict(graph.subgraph({"box": surest.sort().values}))
        weak = set(weak_guesses(record))
        relations = [row for number, row in enumerate(record["relations"]) if number not in weak]
        recipe = json.loads(without_features(graph).recipe)
        head = {"terms": graph.terms.splitlines(), "recipe": recipe}
        return record | {"relations": relations}, head

    def _described(self, scene: Scene) -> HeteroData:
        """Add features to the graph. The selected relation is stated, and comes first."""
        relations = list(scene.graph["relations"])
        if scene.relation is not None:
            relations.insert(0, relations.pop(scene.relation) | {"stated": True})
        more = {"relations": relations, "predicates": self.labeller.predicates}
        graph, seen = graph_from_dict(scene.graph | more), self.inspection(scene.photo)
        return self.model.extractor.with_features(graph, seen.photo, seen.view)

    def caption(self, scene: Scene) -> dict[str, Any]:
        """Caption the selection, or else what the user has stated, so that edits show."""
        graph, whole = self._described(scene), scene.whole and self.steerable
        chosen, why = _topic(scene)
        about = [] if whole else [box for box in chosen if graph["box"].label[box] != UNKNOWN]
        writer = self.model.writer(Request(about=about, follow=whole))
        writer.weights = self._weights  # laid out once, for all captions
        with _sparing_a_core(), torch.inference_mode():
            writer.write([plan := writer.plan(self.model.adapt(graph))])
        best = writer.candidates(plan)[0]
        mentions = find_mentions(graph, best.caption, about)
        topic = {"about": about, "why": why, "whole": whole}
        return {"text": best.caption, "mentions": mentions} | topic

    def suggestions(self, scene: Scene) -> dict[str, list[str]]:
        """Suggest names and attributes for a box, or predicates for a relation or two boxes."""
        if len(ends := scene.chosen) == 1:
            inspection, box = self.inspection(scene.photo), scene.graph["boxes"][ends[0]]
            place = torch.tensor(box["xyxy"]) / scene.scale
            names = inspection.names(place)
            return {"names": names, "attributes": inspection.attributes(place, box["label"])}
        if len(ends) == 2 and isinstance(self.labeller, MotifsLabeller):
            return {"predicates": self.labeller.likely(self._described(scene), *ends)[:SUGGESTED]}
        return {}

    def find(self, scene: Scene, name: str) -> list[dict[str, Any]]:
        places = self.inspection(scene.photo).find(name)
        return [{"xyxy": (box.double() * scene.scale).tolist(), "score": s} for box, s in places]

    def figure(
        self, scene: Scene, drawn: Sequence[int], look: Look, kind: str
    ) -> tuple[bytes, str]:
        """Draw the photo, its graph with the ``drawn`` relations, and any caption.

        The text has the letters that no font could draw.
        """
        said: dict[str, Any] = {"text": None, "mentions": ()}
        with suppress(InputError):  # the page has shown why
            said = self.caption(scene)
        relations = [scene.graph["relations"][number] for number in drawn]
        graph = graph_from_dict(scene.graph | {"relations": relations})
        photo, path = self.inspection(scene.photo).photo, Path(f"figure.{kind}")
        return matching_picture(
            graph, photo, path, look, caption=said["text"], mentions=said["mentions"]
        )


def _topic(scene: Scene) -> tuple[list[int], str]:
    """Choose the boxes that the caption is about, and name the reason.

    Of more stated boxes than a sentence can hold, the latest correction's count, or two large ones.
    """
    if scene.chosen:
        return scene.chosen, "selected"
    boxes, relations = scene.graph["boxes"], scene.graph["relations"]
    pairs = [_ends(relation) for relation in relations if relation["stated"]]
    touched = [number for number, box in enumerate(boxes) if box["stated"]]
    if len(stated := list(dict.fromkeys(chain(touched, *pairs)))) <= MAX_STATED:
        return stated, "stated"
    areas = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (box["xyxy"] for box in boxes)]
    if latest := [box for box in scene.latest if boxes[box]["label"] != UNKNOWN][:MAX_STATED]:
        pairs = [ends for ends in pairs if set(latest) <= set(ends)]
    alone = latest or sorted(touched, key=lambda box: -areas[box])[:2]
    about = max(pairs, key=lambda ends: min(areas[end] for end in ends), default=alone)
    return about, "latest" if latest else "largest"


def _ends(relation: Record) -> list[int]:
    return [relation["subject"], relation["object"]]
