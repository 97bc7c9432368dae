"""The one way from a photo to its scene graph."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from torch_geometric.data import HeteroData

from relgraph import __version__
from relgraph.devices import PhotoPrecision, checked_device, defaulting_to
from relgraph.digests import content_hash, short_digest
from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.graph import (
    EDGE,
    box_names,
    set_edges,
    stale_boxes,
    used_predicates,
    without_features,
)
from relgraph.io.fingerprint import require_photo
from relgraph.io.outputs import without_pictures
from relgraph.io.photos import Photo, find_photos, open_photo, photo_file, photo_name, photo_path
from relgraph.recipe import FEATURE_KEYS, OWN_BOXES
from relgraph.regions.aliases import Aliases
from relgraph.regions.config import Preset, RegionConfig
from relgraph.regions.extractor import (
    RegionExtractor,
    model_versions,
    shared_extractor,
    warn_of_unfound,
)
from relgraph.regions.naming import namer_digest
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.relations.labellers import Labeller, MotifsLabeller, label_each, shared_labeller
from relgraph.relations.model import RelationModel
from relgraph.runtime import progress as progress_bar

log = logging.getLogger(__name__)

Photos = Photo | Iterable[Photo] | Mapping[str, Photo]


def named_photos(photos: Photos) -> Iterable[tuple[str, Photo]]:
    """Give each photo its id. The result has a length if that is known without reading ahead."""
    if isinstance(photos, Mapping):
        return [(str(image_id), photo) for image_id, photo in photos.items()]
    if isinstance(photos, str | Path):
        return without_pictures(find_photos([photos])).items()
    named = _each_named([photos] if isinstance(photos, Image.Image) else photos)
    return list(named) if isinstance(photos, list | tuple) else named


def _each_named(photos: Iterable[Photo]) -> Iterator[tuple[str, Photo]]:
    taken = set[str]()
    for place, photo in enumerate(photos):
        if isinstance(photo, Image.Image):
            yield f"photo {place}", photo
            continue
        for name, file in (
            named_photos(photo) if as_path(photo).is_dir() else [(photo_name(photo), photo)]
        ):
            yield (str(file) if name in taken else name), file
            taken.add(name)


class SceneGraphGenerator:
    """Turns photos into scene graphs: it finds and names the objects, and labels their relations.

    The pretrained models load at the first photo. All generators and captioners that use a
    model share one copy of it.

    >>> generator = SceneGraphGenerator(names=["person", "horse"])
    >>> graph = generator.predict("photo.jpg")
    >>> for graph in generator.stream("holiday/"):
    ...     print(graph)

    Args:
        model: A run of ``relgraph teach`` or ``train``; by default, the starter model.
        names: Look for these names only. ``{"deck": "skateboard"}`` looks for the second word, and
            calls it by the first.
        rename: Call what is found by other names: ``{"picture": "poster"}``.
        without: Leave out the boxes that are found with these names.
        predicates: Relate the boxes by these words only.
        preset: Which detector settings to use; by default, ``open``.
        regions: The detector's settings, as ``--regions.KEY`` gives them: ``{"max_boxes": 20}``.
        features: Keep the features of boxes and grid cells in the graphs, as a store does.
        precision: That of the detector and the backbone.
        device: Where the models compute; by default, as :func:`use_device` says.
    """

    _loaded = False
    _predicates = False  # whether to warn of those that fit nowhere

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        names: Aliases | None = None,
        rename: Aliases | None = None,
        without: Sequence[str] | None = None,
        predicates: Sequence[str] | None = None,
        preset: Preset | None = None,
        regions: Mapping[str, object] | None = None,
        features: bool = False,
        precision: PhotoPrecision = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        config = RegionConfig.parse(
            regions, preset=preset, names=names, rename=rename, without=without, refuse=FEATURE_KEYS
        )
        labeller = shared_labeller(model, checked_device(device)).with_predicates(predicates)
        self.extractor = extractor_for(labeller.model, config, precision, features=features)
        self.labeller: Labeller | None = labeller
        self._names = self.extractor.recipe.expected_names if config.names else None
        self._predicates = predicates is not None
        self._features = torch.float32 if features or labeller.model.needs_features else None

    @classmethod
    def from_parts(
        cls,
        extractor: RegionExtractor,
        labeller: Labeller | None,
        *,
        features: bool = True,
        names: list[str] | None = None,
    ) -> Self:
        """Return a generator that runs these parts, such as a store's or a trained run's.

        It keeps any ``features`` in fp16, and warns of the ``names`` that it does not find.

        :meta private:
        """
        generator = cls.__new__(cls)
        generator.extractor, generator.labeller, generator._names = extractor, labeller, names
        generator._features = torch.half if features else None
        return generator

    def predict(self, photo: Photo) -> HeteroData:
        """Return the scene graph of a file or a Pillow image. Calling the generator does too."""
        [graph] = self._graphs({photo_name(photo): open_photo(photo)}, None)
        warn_of_unfound(self._names, box_names(graph))
        self._warn_of_unused(used_predicates(graph))
        return graph

    __call__ = predict

    def stream(
        self, photos: Photos, broken: dict[str, str] | None = None, *, progress: bool = True
    ) -> Iterator[HeteroData]:
        """Yield the scene graphs of many photos, in order, as they are asked for.

        A broken photo is skipped with a warning. On a GPU, photos are read one batch ahead.

        Args:
            photos: A folder or a file; any iterable of files, folders and Pillow images; or a
                mapping from ids to photos. A graph's ``image_id`` is that id as a string, its
                photo's path inside the folder, its file's name (or path, if the name is taken),
                or ``"photo 0"``, ``"photo 1"`` and so on by a Pillow image's place.
            broken: Gets each skipped photo's id and the cause, in place of the warning.
            progress: Show a bar, if there is a terminal.
        """
        named, found, used = named_photos(photos), set[str](), set[str]()
        faults = dict[str, str]() if broken is None else broken

        def warn() -> None:
            while broken is None and faults:
                log.warning("skipping %s", faults.pop(next(iter(faults))))

        shown = progress_bar(named, "photos", "photo") if progress else named
        for batch in self.extractor.batches(shown, faults):
            graphs = self._graphs(batch, faults)
            warn()
            found.update(name for graph in graphs for name in box_names(graph))
            used.update(*map(used_predicates, graphs))
            yield from graphs
        warn()
        warn_of_unfound(self._names, found)
        self._warn_of_unused(used)

    def _warn_of_unused(self, used: set[str]) -> None:
        if self._predicates and isinstance(self.labeller, MotifsLabeller):
            self.labeller.warn_of_unused(used)

    def relate(self, graph: HeteroData) -> HeteroData:
        """Replace the relations of a graph that has its boxes, in place.

        Features that the relation model reads and the graph lacks, or that an edit has made
        stale, are computed from ``graph.photo``. They are not added to the graph.
        """
        assert isinstance(self.labeller, MotifsLabeller), "as in every generator that users make"
        with defaulting_to(self.extractor.device):
            seen = self.labeller(self._with_features(graph, self.labeller.model))
        if seen is graph:
            return graph
        edges, graph.terms = seen[EDGE], seen.terms
        columns = edges.edge_index, edges.predicate, seen.names.predicates, edges.score
        return set_edges(graph, *columns, salience=edges.salience)

    def digest(self, image_id: str = "") -> str:
        """Return a hash of the models and settings, and of any boxes given for this image."""
        boxes = self.extractor.boxes
        return short_digest([self._settings, boxes and boxes.fingerprint(image_id)])

    def _with_features(self, graph: HeteroData, model: RelationModel) -> HeteroData:
        """Return a copy with the features that the model reads, if needed and available."""
        photo, fitting = getattr(graph, "photo", ""), model.reads_features_of(graph)
        if not (model.backbone and photo) or (fitting and not stale_boxes(graph).any()):
            return graph
        if not as_path(photo).exists():
            log.warning("%s: no such file, so %s is labelled without it", photo, graph.image_id)
            return graph
        require_photo(graph, image := open_photo(photo))
        self._load_backbone()
        return self.extractor.completed(graph, image, fitting) if self.extractor.backbone else graph

    def _graphs(
        self, photos: Mapping[str, Image.Image], broken: dict[str, str] | None
    ) -> list[HeteroData]:
        self._load_backbone()
        with defaulting_to(self.extractor.device):  # for the text encoder, if a name needs it
            graphs = self.extractor(photos, broken)
            graphs = label_each(self.labeller, graphs) if self.labeller else graphs
        if not self._loaded:  # a model that has just been downloaded has a revision
            self._loaded = True
            vars(self).pop("_settings", None)
        for graph in graphs:
            graph.photo = photo_path(photo_file(photos[graph.image_id]) or None)
            if self._features is None:
                without_features(graph)
            elif self._features != torch.half:
                graph.apply(lambda x: x.to(self._features), "x")
        return graphs

    def _load_backbone(self) -> None:
        """Load the backbone, or go on without it if that fails and nothing depends on it."""
        old = self.extractor
        if self._features or old.attribute_model or old.taught:
            return
        try:
            _ = old.backbone
        except InputError as error:
            log.warning("the relation model goes by names and boxes alone: %s", error)
            recipe = old.recipe.without_revisions().without_features()
            self.extractor = RegionExtractor(
                recipe, boxes=old.boxes, precision=old.precision, device=old.device
            )

    @cached_property
    def _settings(self) -> str:
        assert isinstance(self.labeller, MotifsLabeller), "as in every generator that users make"
        recipe, run = self.extractor.recipe.without_revisions(), self.labeller.model.run
        relations = list(map(content_hash, (run.config, run.weights, run.path / "labels.json")))
        regions = [recipe.text, self.extractor.precision, model_versions(recipe), namer_digest()]
        asked = self.labeller.is_restricted and self.labeller.predicates
        return short_digest([__version__, regions, relations, asked])


def extractor_for(
    model: RelationModel,
    config: RegionConfig,
    precision: PhotoPrecision = "auto",
    *,
    features: bool = False,
    boxes: OwnBoxes | None = None,
) -> RegionExtractor:
    """Return the extractor whose unset settings suit a relation model."""
    recipe = model.regions(model.detector_settings(config).recipe(features=features))
    if boxes:
        return RegionExtractor(recipe, boxes=boxes, precision=precision, device=model.device)
    taught = None if recipe.detector == OWN_BOXES else model.taught
    return shared_extractor(recipe, precision, model.device, taught)


def graph_from_photo(
    photo: Photo,
    *,
    model: str | Path | None = None,
    features: bool = False,
    names: Aliases | None = None,
    rename: Aliases | None = None,
    without: Sequence[str] | None = None,
    predicates: Sequence[str] | None = None,
    preset: Preset | None = None,
    regions: Mapping[str, object] | None = None,
) -> HeteroData:
    """Detect the objects in a photo, a file or a Pillow image, and label their relations.

    The other arguments are those of :class:`SceneGraphGenerator`.
    """
    return SceneGraphGenerator(
        model,
        names=names,
        rename=rename,
        without=without,
        predicates=predicates,
        preset=preset,
        regions=regions,
        features=features,
    ).predict(photo)
