"""What the studio asks of the models: a first graph, captions, suggestions and the figure."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from captioning.captioner import Captioner
from captioning.config import Runs
from captioning.nn.kernels import Prepared
from captioning.steering.mentions import find_mentions
from captioning.steering.planning import Request
from captioning.web.folders import as_draft, weak_guesses
from captioning.web.inspection import SUGGESTED, Inspection
from relgraph.drawing.figure import Look, matching_picture
from relgraph.errors import InputError
from relgraph.graph import UNKNOWN, without_features
from relgraph.graph_rows import graph_to_dict
from relgraph.io.graph_records import Record, graph_from_dict
from relgraph.io.photos import open_photo
from relgraph.language.names import ATTRIBUTES, default_names
from relgraph.language.parsing import is_description
from relgraph.locating.locator import shared_locator
from relgraph.pipeline import SceneGraphGenerator
from relgraph.regions import words
from relgraph.regions.config import OWL_VIT
from relgraph.relations.labellers import Labeller, MotifsLabeller, StoredEdges
from relgraph.relations.model import RelationModel

CACHED_PHOTOS = 4  # whose inspection stays in memory
MAX_STATED = 3  # boxes in a caption that no one has chosen; more strain its grammar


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
        if relation_model:
            self.draft_with(relation_model)
        else:
            labeller = self.model.labeller
            if not labeller or isinstance(labeller, StoredEdges):
                labeller = MotifsLabeller(RelationModel.load())
            self.generator = SceneGraphGenerator.from_parts(self.model.extractor, labeller)
        self.steerable = self.model.config.model.steering
        self._weights = Prepared()
        self._inspections, self._reads_words = lru_cache(CACHED_PHOTOS)(self._inspect), False

    def draft_with(self, relation_model: str | Path) -> None:
        """Use a relation model from now on, which may have the detector look for its own names."""
        self.generator = SceneGraphGenerator(relation_model)

    @property
    def labeller(self) -> Labeller:
        return cast(Labeller, self.generator.labeller)

    @property
    def words(self) -> dict[str, Sequence[str]]:
        """What the page's fields complete."""
        taught = self.generator.extractor.recipe.taught
        names = list(dict.fromkeys([*taught, *default_names().names]))
        return {"names": names, "attributes": ATTRIBUTES, "predicates": self.labeller.predicates}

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
        record = graph_to_dict(as_draft(graph))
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
            names = inspection.names(place, self.generator.extractor.taught)
            return {"names": names, "attributes": inspection.attributes(place, box["label"])}
        if len(ends) == 2 and isinstance(self.labeller, MotifsLabeller):
            return {"predicates": self.labeller.likely(self._described(scene), *ends)[:SUGGESTED]}
        return {}

    def find(self, scene: Scene, text: str) -> list[dict[str, Any]]:
        """List the places of a name. Those of a phrase each have a ``name`` of their own."""
        inspection, taught = self.inspection(scene.photo), self.generator.extractor.taught
        names = [*(taught.likeness if taught else ()), *(b["label"] for b in scene.graph["boxes"])]
        if is_description(text.lower().split()) and text.lower() not in map(str.lower, names):
            graph = graph_from_dict(scene.graph)
            [found] = shared_locator().in_photo([text], graph, inspection.photo, new_boxes=True)
            return [place._asdict() for place in found[:SUGGESTED]]
        places = inspection.find(text, taught=taught)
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
