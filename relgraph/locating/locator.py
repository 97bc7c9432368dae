"""The locator: from a phrase and a photo or graph to the boxes that it may mean."""

import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.devices import PhotoPrecision, checked_device, default_device, defaulting_to
from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.geometry import as_boxes, iou, nms
from relgraph.graph import has_features, is_whole, require_finite, stale_boxes, with_edits_marked
from relgraph.io.fingerprint import require_photo
from relgraph.io.graph_files import load_graph, names_graph_file
from relgraph.io.photos import Photo, open_photo
from relgraph.locating.batches import Query, collate
from relgraph.locating.config import LocatorConfig
from relgraph.locating.network import LocatorNetwork
from relgraph.locating.scene import FEATURE_CHANNELS, MIN_IOU, Scene, scene_of, seen_scene
from relgraph.pipeline import SceneGraphGenerator
from relgraph.recipe import Recipe
from relgraph.regions.config import SIGLIP
from relgraph.runs.folder import Run
from relgraph.runs.hub import find_model, find_model_once
from relgraph.runs.settings import load_config
from relgraph.runtime import chunks
from relgraph.text import words_of

log = logging.getLogger(__name__)

STARTER = Path(__file__).parents[1] / "starter_locator"
MIN_PRESENT = 0.5  # the chance that the photo has the thing, below which nothing fits
MIN_SCORE, MAX_LOCATIONS = 0.02, 10  # of the places after the best
PHRASES_AT_ONCE = 32


class Location(NamedTuple):
    """A place that a phrase may mean."""

    box: int | None
    """Its number in the graph, or ``None`` for a box that the graph left out."""
    xyxy: tuple[float, ...]
    """In the graph's pixels, which for a photo are its own."""
    score: float
    """The chance that the phrase means it."""
    name: str
    """What the graph, or else the namer, calls it."""


class Locator:
    """Finds the box that a phrase means. Get one from :meth:`load`.

    >>> [best, *others] = Locator.load().locate("the man holding the umbrella", "photo.jpg")
    """

    def __init__(self, run: Run, config: LocatorConfig, precision: PhotoPrecision = "auto") -> None:
        self.run, self.config, self._precision = run, config, precision
        self.network = LocatorNetwork(config.model.width, config.model.layers, config.model.dropout)

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        precision: PhotoPrecision = "auto",
        device: str | torch.device | None = None,
    ) -> Self:
        """Load a run of ``relgraph train --config locator``; by default, the starter locator.

        Args:
            model: The run, or its name on the Hugging Face hub.
            precision: That of the detector and the backbone.
            device: Where the models compute; by default, as :func:`use_device` says.
        """
        run = Run(find_model(model, STARTER), "locating")
        locator = cls(run, load_config(LocatorConfig, run.config), precision)
        run.load_weights(locator.network)
        locator.network.to(checked_device(device)).eval()
        return locator

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.network.text_mean.device

    @cached_property
    def generator(self) -> SceneGraphGenerator:
        """Makes a photo's graph, which is that of ``relgraph graph``.

        :meta private:
        """
        return SceneGraphGenerator(precision=self._precision, device=self.device)

    def locate(
        self,
        text: str,
        source: Photo | HeteroData,
        *,
        photo: Photo | None = None,
        new_boxes: bool | None = None,
    ) -> list[Location]:
        """Return what :func:`relgraph.locate` does."""
        return self.locate_each([text], source, photo=photo, new_boxes=new_boxes)[0]

    def locate_each(
        self,
        texts: Sequence[str],
        source: Photo | HeteroData,
        *,
        photo: Photo | None = None,
        new_boxes: bool | None = None,
    ) -> list[list[Location]]:
        """Locate several phrases in one photo or graph, which is looked at once."""
        if isinstance(texts, str):
            raise InputError("locate_each takes a list of phrases; for one, use locate")
        for text in texts:
            words_of(text)  # so that a mistake is refused before the models load
        return self.in_photo(texts, *self.opened(source, photo), new_boxes)

    def opened(
        self, source: Photo | HeteroData, photo: Photo | None = None
    ) -> tuple[HeteroData, Image.Image | None]:
        """Return a photo's graph with it, or a graph with its photo, if that can be found.

        :meta private:
        """
        if isinstance(source, str | Path) and names_graph_file(source):
            source = load_graph(source)
        if not isinstance(source, HeteroData):
            if photo is not None:
                raise InputError(
                    "photo= goes with a graph; give a photo alone in the graph's place"
                )
            return self.generator.predict(image := open_photo(source)), image
        if not is_whole(source):
            raise InputError("give a photo or one scene graph; a batch must be taken apart")
        if photo is None:
            if not (photo := str(getattr(source, "photo", ""))):
                return source, None
            if not as_path(photo).exists():
                log.warning("%s: no such file, so its graph is searched without it", photo)
                return source, None
        require_photo(source, image := open_photo(photo))
        return source, image

    def scene(self, graph: HeteroData, photo: Image.Image | None) -> Scene:
        """Describe a graph's boxes by its photo, or else by any features of SigLIP's that it has.

        :meta private:
        """
        require_finite(graph)
        if photo is not None:
            return seen_scene(graph, photo, self.generator.extractor)
        x, siglip = graph["box"].x, Recipe(graph.recipe).backbone == SIGLIP
        usable = siglip and has_features(graph) and x.size(1) == FEATURE_CHANNELS
        return scene_of(graph, x if usable and not stale_boxes(graph).any() else None)

    def in_photo(
        self,
        texts: Sequence[str],
        graph: HeteroData,
        photo: Image.Image | None,
        new_boxes: bool | None = None,
    ) -> list[list[Location]]:
        """Locate phrases in a graph whose photo is at hand.

        :meta private:
        """
        if new_boxes is None:
            stated = with_edits_marked(graph)["box"].stated
            yours = getattr(graph, "reviewed", False) or (len(stated) and stated.all())
            new_boxes = photo is not None and not yours
        elif new_boxes and photo is None:
            raise InputError(f"{graph.image_id}: has no photo in which to find new boxes")
        with defaulting_to(self.device):  # for the text encoder
            scene = self.scene(graph, photo)
            found = self.rank(Query(scene, texts, not new_boxes))
        pixels = scene.xyxy * graph["image"].wh[0].cpu().tile(2)
        pixels[: scene.graph_boxes] = as_boxes(graph["box"].xyxy).cpu()

        def located(row: int, score: float) -> Location:
            box = row if row < scene.graph_boxes else None
            return Location(box, tuple(pixels[row].tolist()), score, scene.names[row])

        return [[located(*place) for place in places] for places in found]

    @torch.no_grad()
    def rank(self, query: Query) -> list[list[tuple[int, float]]]:
        """List, for each phrase, the scene's rows that it may mean with their scores, best first.

        :meta private:
        """
        scene, graph_only = query.scene, query.graph_only
        if not (scene.graph_boxes if graph_only else len(scene.xyxy)):
            return [[] for _ in query.texts]
        found = []
        for texts in chunks(query.texts, PHRASES_AT_ONCE):
            inputs = collate([query._replace(texts=texts)], self.config.model.edges)
            logits, present = (part.cpu() for part in self.network(inputs.to(self.device)))
            for chances, chance in zip(logits.softmax(-1), present.sigmoid().tolist(), strict=True):
                places = _places(scene, chances, graph_only) if chance >= MIN_PRESENT else []
                scored = [(row, score * chance) for row, score in places]
                found.append(scored[:1] + [place for place in scored[1:] if place[1] >= MIN_SCORE])
        return found


def _places(scene: Scene, chances: Tensor, graph_only: bool) -> list[tuple[int, float]]:
    """Rank the boxes. Proposals for one object share its chance, so the best gets all of theirs."""
    if graph_only:
        rows, scores = torch.arange(scene.graph_boxes), chances[: scene.graph_boxes]
    else:
        rows = nms(scene.xyxy, chances, MIN_IOU, len(chances))
        overlap = iou(scene.xyxy[:, None], scene.xyxy[rows])
        owner = (overlap > MIN_IOU).byte().argmax(-1)
        scores = torch.zeros(len(rows)).index_add(0, owner, chances * overlap.any(-1))
    best = scores.argsort(descending=True, stable=True)[:MAX_LOCATIONS]
    return list(zip(rows[best].tolist(), scores[best].clamp(max=1).tolist(), strict=True))


def locate(
    text: str,
    photo_or_graph: Photo | HeteroData,
    *,
    photo: Photo | None = None,
    model: str | Path | None = None,
    new_boxes: bool | None = None,
) -> list[Location]:
    """Return the boxes that a phrase may mean, the best first; none, if nothing fits.

    Args:
        text: An English phrase for one object, such as "the man holding the umbrella".
        photo_or_graph: A file, a Pillow image, a scene graph or a graph file. A graph is read with
            ``graph.photo``, if it has one.
        photo: A graph's photo, in place of that: for one that was made from a Pillow image, say.
        model: A run of ``relgraph train --config locator``; by default, the starter locator.
        new_boxes: Whether it may take a box that the graph left out. By default it may, unless
            a person has stated all of the graph's boxes or reviewed it, or there is no photo.
    """
    return shared_locator(model).locate(text, photo_or_graph, photo=photo, new_boxes=new_boxes)


def shared_locator(model: str | Path | None = None) -> Locator:
    """Keep a locator loaded from one call to the next, until its weights change."""
    weights = (path := find_model_once(model, STARTER)) / "weights.safetensors"
    return _loaded(
        path.resolve(), default_device(), weights.exists() and weights.stat().st_mtime_ns
    )


@lru_cache(maxsize=3)
def _loaded(path: Path, device: torch.device, _stamp: int) -> Locator:
    return Locator.load(path, device=device)
