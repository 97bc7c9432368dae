"""Photos to graphs that have boxes and features, but no edges yet."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, cast, get_args

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.devices import PhotoPrecision, announce, default_device, fitting_batch_size
from relgraph.errors import InputError, if_memory_runs_out, lacks_memory, quoted_list
from relgraph.geometry import MAX_BOXES, as_boxes, grid_cells, position_code, sides
from relgraph.graph import box_names, make_graph, set_attributes, stale_boxes
from relgraph.io.fingerprint import fingerprint
from relgraph.io.photos import Photo, decoded_batches, full_size, readable_photos
from relgraph.language.names import ATTRIBUTES
from relgraph.recipe import OWN_BOXES, Recipe
from relgraph.regions.attributes import AttributeModel
from relgraph.regions.backbone import Backbone, View, photo_dtype
from relgraph.regions.config import OWL_VIT, SIGLIP, RegionConfig, is_prompted
from relgraph.regions.detectors import Detections, Detector, Renaming, clipped, detector_class
from relgraph.regions.naming import Namer, namer_digest
from relgraph.regions.non_photos import non_photo_kind
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.regions.own_boxes import OwnBoxes, on_photo
from relgraph.regions.taught import TaughtDetector
from relgraph.runs.hub import cached_revision, model_version

log = logging.getLogger(__name__)

LIMITS = {"max_boxes": MAX_BOXES, "size": 4096, "grid": 32}
MODEL_KEYS = ("detector", "backbone", "checkpoint", "classes")


class RegionExtractor:
    """Finds boxes and, if the recipe has a backbone, describes them.

    The models and ``transformers`` take seconds to load, so they wait for the first photo. They
    load at the recipe's revisions, and ``self.recipe`` has those of the models loaded so far. On a
    CPU, photos go through them one at a time: a batch's size would sway the last bits. SigLIP
    sees a photo once, whether it serves the namer, the attributes, the features or all three.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        boxes: OwnBoxes | None = None,
        taught: TaughtDetector | None = None,
        precision: PhotoPrecision = "auto",
        device: torch.device | None = None,
    ) -> None:
        given = RegionConfig.from_recipe(recipe).given()
        for key, limit in LIMITS.items():
            if given.get(key, 0) > limit:
                raise InputError(f"{key} is {given[key]}; the limit is {limit}")
        if precision not in (known := get_args(PhotoPrecision)):
            raise InputError(f"precision must be one of {', '.join(known)}, not {precision!r}")
        if boxes and recipe.detector != OWN_BOXES:
            raise InputError(f"with your own boxes, detector must be {OWN_BOXES!r}")
        if recipe.names and not is_prompted(recipe["detector"]):
            raise InputError(
                f"{recipe.detector}: has fixed classes; names need a text-prompted detector, "
                f"such as {OWL_VIT}"
            )
        self.recipe, self._pinned = recipe.without_revisions(), recipe
        self.boxes, self.precision, self.device = boxes, precision, device or default_device()
        self.taught = taught.for_recipe(recipe) if taught else None
        if self.taught:
            self.recipe = self.recipe.with_taught(self.taught.wanted.values())

    def _load(self, model: str, detects: bool) -> Any:
        """Load a detector, or else a backbone, and record its revision."""
        dtype = photo_dtype(self.precision, self.device, model)
        announce("looking at photos", self.device, dtype)
        if detects:
            loaded: Any = detector_class(model)(self._pinned, self.device, dtype)
        else:
            loaded = Backbone(model, self.device, dtype, self._pinned.revisions.get(model))
        if revision := self._pinned.revisions.get(model) or cached_revision(model):
            self.recipe = self.recipe.with_revisions({model: revision})
        return loaded

    @cached_property
    def detector(self) -> Detector:
        if self.recipe.detector == OWN_BOXES:
            raise InputError(
                "these regions come from your own boxes, so a photo alone is not enough; "
                "make a store with `relgraph extract --boxes`"
            )
        return self._load(self.recipe["detector"], detects=True)

    @cached_property
    def backbone(self) -> Any:
        """What has ``views`` of photos: a :class:`Backbone` or a Faster R-CNN; or ``None``."""
        if not (name := self.recipe.backbone):
            return None
        if self.recipe.roi_pooled and name == self.recipe.detector:
            return self.detector
        return self.siglip if name == SIGLIP else self._load(name, detects=self.recipe.roi_pooled)

    @cached_property
    def siglip(self) -> Backbone:
        return self._load(SIGLIP, detects=False)

    @cached_property
    def namer(self) -> Namer | None:
        """The namer, which serves only the detector and the names that it was trained for."""
        if self.recipe.detector != OWL_VIT or self.recipe.names:
            return None
        if self.taught and not self.taught.everyday:
            return None
        self.recipe = self.recipe.with_namer(namer_digest())
        return Namer.load()

    @cached_property
    def _renaming(self) -> Renaming:
        own = (self.boxes or self.detector).classes
        return Renaming(self.taught.classes(own) if self.taught else own, self.recipe)

    @property
    def uses_siglip(self) -> bool:
        """Whether SigLIP helps to find or describe the boxes, whatever the backbone is."""
        return bool(self.namer or self.taught or self.attribute_model)

    @cached_property
    def attribute_model(self) -> AttributeModel | None:
        return AttributeModel.load() if self.recipe.settings.get("attributes") else None

    @cached_property
    def batch_size(self) -> int:
        """How many photos go through the models together. It halves if memory runs out."""
        return fitting_batch_size(self.device, self.recipe["size"])

    def batches(
        self, photos: Iterable[tuple[str, Photo]], broken: dict[str, str]
    ) -> Iterator[dict[str, Image.Image]]:
        """Open photos, a batch at a time. Those that cannot be read are noted in ``broken``."""
        if self.device.type == "cpu":  # whose cores are all busy with the models
            return (dict([opened]) for opened in readable_photos(photos, broken))
        return decoded_batches(photos, broken, self.batch_size)

    @if_memory_runs_out("lower --regions.size, --regions.max_boxes or --regions.grid")
    def __call__(
        self, photos_by_id: Mapping[str, Image.Image], broken: dict[str, str] | None = None
    ) -> list[HeteroData]:
        """Return the photos' graphs. One with unusable boxes or features goes in any ``broken``."""
        faults = {} if broken is None else broken
        graphs, waiting = [], list(photos_by_id.items())
        while photos := dict(waiting[: self.batch_size]):
            try:
                graphs += self._graphs(photos, faults)
                del waiting[: len(photos)]
            except (RuntimeError, MemoryError) as error:
                if len(photos) == 1 or not lacks_memory(error):
                    raise
                self.batch_size = len(photos) // 2
                log.info("memory ran out; going on with %d photos at a time", self.batch_size)
        if broken is None and faults:
            raise InputError("\n  ".join(faults.values()))
        return graphs

    def _graphs(self, by_id: Mapping[str, Image.Image], faults: dict[str, str]) -> list[HeteroData]:
        photos = list(by_id.values())
        siglip = self.siglip.views(photos) if self.uses_siglip else []
        detected = [] if self.boxes else self._detect(photos, siglip)
        shared = siglip and self.recipe.backbone == SIGLIP
        views = siglip if shared or not self.backbone else self.backbone.views(photos)
        graphs = []
        for number, (image_id, photo) in enumerate(by_id.items()):
            size = full_size(photo)
            whole, cells = (grid_cells(side, *size) for side in (1, self.recipe.grid or 0))
            try:
                found = self.boxes(image_id, photo) if self.boxes else detected[number]
                regions = torch.cat([whole, found.xyxy, cells])
                x = describe(image_id, photo, views[number], regions) if self.backbone else None
            except InputError as error:
                faults[image_id] = str(error)
                continue
            graph = make_graph(
                image_id,
                size,
                found.xyxy,
                found.label,
                self._renaming.classes,
                score=found.score,
                stated=self.boxes.stated(image_id) if self.boxes else False,
                cells=cells,
                features=x,
                recipe=self.recipe.settings,
            )
            graph.fingerprint = fingerprint(photo)
            if self.namer and (kind := non_photo_kind(siglip[number](grid_cells(1, *photo.size)))):
                log.warning(
                    "%s: looks like %s, not a photo; its graph may be wrong", image_id, kind
                )
            if model := self.attribute_model:
                xyxy = graph["box"].xyxy / _shrinkage(photo)
                names = list(map(self._everyday_name, box_names(graph)))
                words = model.describe(photo, xyxy, siglip[number](xyxy), names)
                set_attributes(graph, words, ATTRIBUTES)
            graphs.append(graph)
        return graphs

    def _everyday_name(self, name: str) -> str:
        """Return the word by which the attribute model best knows what a box's name means."""
        name = self.recipe.meanings.get(name, name)
        return self.taught.everyday_name(name) if self.taught else name

    def _detect(self, photos: Sequence[Image.Image], siglip: Sequence[View]) -> list[Detections]:
        """Return each photo's boxes, in its full size."""
        if self.namer or self.taught:
            proposed = cast(PromptedDetector, self.detector).propose(photos)
            found = list(map(self._choose, proposed, siglip, (photo.size for photo in photos)))
        else:
            found = self.detector(photos)
        return [
            boxes._replace(xyxy=clipped(boxes.xyxy * _shrinkage(photo), full_size(photo)))
            for photo, boxes in zip(photos, map(self._renaming, found), strict=True)
        ]

    def _choose(self, proposals: Proposals, view: View, size: tuple[int, int]) -> Detections:
        named = None
        if namer := self.namer:
            named = namer.choose(namer.candidates(proposals, view, size), self.recipe)
        if self.taught:
            return self.taught(proposals, view, size, self.recipe, self.detector.classes, named)
        return cast(Detections, named)

    def views(self, photos: Sequence[Image.Image]) -> list[View]:
        assert self.backbone, "the recipe has no backbone"
        return self.backbone.views(photos)

    def with_features(
        self, graph: HeteroData, photo: Image.Image, view: View | None = None
    ) -> HeteroData:
        """Return a copy of the graph with this grid, and features of its boxes where they now are.

        The photo may be a resized copy of the graph's. Its ``view`` spares the backbone's work.
        """
        graph, xyxy = copy.copy(graph), as_boxes(graph["box"].xyxy).cpu()
        wh = graph["image"].wh[0].float().cpu()
        whole, cells = (grid_cells(side, *wh.tolist()) for side in (1, self.recipe["grid"]))
        regions = torch.cat([whole, xyxy, cells]) * (torch.tensor(full_size(photo)) / wh).tile(2)
        rows = describe(graph.image_id, photo, view or self.views([photo])[0], regions).float()
        graph["image"].x, *rest = rows.split([1, len(xyxy), len(cells)])
        for kind, x, boxes in zip(("box", "cell"), rest, (xyxy, cells), strict=True):
            graph[kind].update({"x": x, "xyxy": boxes, "pos": position_code(boxes, wh)})
        graph.recipe = Recipe(graph.recipe).with_features_of(self.recipe).text
        return graph

    def completed(self, graph: HeteroData, photo: Image.Image, fitting: bool) -> HeteroData:
        """Return a copy of the graph in which every box has current features, from its photo.

        If the graph's own are ``fitting``, only those of boxes that have moved are replaced.
        """
        boxes, wh = graph["box"], graph["image"].wh[0]
        xyxy = as_boxes(boxes.xyxy)
        try:
            on_photo(xyxy[(sides(xyxy) > 0).all(-1)].cpu(), tuple(wh.tolist()), photo)
        except InputError as error:
            raise InputError(f"{graph.image_id}: does not fit its photo: {error}") from error
        fresh = self.with_features(graph, photo)
        if not fitting:
            return fresh
        x = fresh["box"].x.to(boxes.x).where(stale_boxes(graph)[:, None], boxes.x)
        graph = copy.copy(graph)
        graph["box"].update({"x": x, "xyxy": xyxy, "pos": position_code(xyxy, wh)})
        return graph

    def __getstate__(self) -> dict[str, object]:
        """Leave out the loaded models, so that a loader's worker can be sent an extractor."""
        lazy = {key for key, value in vars(type(self)).items() if type(value) is cached_property}
        return {key: value for key, value in vars(self).items() if key not in lazy}


def describe(image_id: str, photo: Image.Image, view: View, regions: Tensor) -> Tensor:
    """Return the features of regions, which are in the photo's full size.

    They are rounded as a store rounds them, so a photo and its stored row give one caption.
    """
    features = view(regions / _shrinkage(photo)).half()
    if not features.isfinite().all():
        raise InputError(f"{image_id}: the backbone's features are NaN, or too large for fp16")
    return features


def _shrinkage(photo: Image.Image) -> Tensor:
    """Return the factor for each of a box's sides by which a very large photo was shrunk."""
    return (torch.tensor(full_size(photo)) / torch.tensor(photo.size)).tile(2)


def warn_of_unfound(names: Sequence[str] | None, found: Iterable[str]) -> None:
    """Say which of the user's own names no box has."""
    seen = {name.lower() for name in found}
    if missing := [name for name in names or [] if name not in seen]:
        message = "found nowhere: %s. Try other words, or a lower --regions.min_score"
        log.warning(message, quoted_list(missing))


def shared_extractor(
    recipe: Recipe,
    precision: PhotoPrecision = "auto",
    device: torch.device | None = None,
    taught: TaughtDetector | None = None,
) -> RegionExtractor:
    """Return the extractor for these settings: the same one, until a local model's files change."""
    others = {model: r for model, r in recipe.revisions.items() if r != cached_revision(model)}
    files = [model_version(model) for model in _models(recipe) if Path(model).exists()]
    pinned = recipe.without_revisions().with_revisions(others)
    return _extractor(pinned, precision, device or default_device(), taught, repr(files))


@lru_cache(maxsize=3)
def _extractor(
    recipe: Recipe,
    precision: PhotoPrecision,
    device: torch.device,
    taught: TaughtDetector | None,
    _files: str,
) -> RegionExtractor:
    return RegionExtractor(recipe, taught=taught, precision=precision, device=device)


def model_versions(recipe: Recipe) -> list[object]:
    """Return each hub model's commit, and the sizes and times of a local one's files."""
    return list(map(model_version, _models(recipe)))


def _models(recipe: Recipe) -> list[str]:
    models = [recipe.settings.get(key) for key in MODEL_KEYS]
    if recipe.settings.get("attributes") or recipe.detector == OWL_VIT:
        models.append(SIGLIP)
    return [str(model) for model in models if model]
