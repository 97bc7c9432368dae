"""Scene graphs of boxes that you already have."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.transforms import BaseTransform

from relgraph.devices import default_device
from relgraph.graph import make_graph
from relgraph.io.fingerprint import fingerprint, require_photo
from relgraph.io.photos import Photo, full_size, open_photo, photo_name, photo_path
from relgraph.pipeline import SceneGraphGenerator, extractor_for
from relgraph.recipe import OWN_BOXES
from relgraph.regions.config import RegionConfig
from relgraph.regions.given_boxes import read_given_boxes
from relgraph.relations.labellers import shared_labeller


def _for_given_boxes(
    model: str | Path | None, predicates: Sequence[str] | None, features: bool
) -> SceneGraphGenerator:
    """Return a generator without a detector. Parsing settings would cost as much as labelling."""
    labeller = shared_labeller(model, default_device()).with_predicates(predicates)
    extractor = extractor_for(labeller.model, RegionConfig(detector=OWN_BOXES), features=features)
    features = features or labeller.model.needs_features
    return SceneGraphGenerator.from_parts(extractor, labeller, features=features)


def graph_from_boxes(
    xyxy: object,
    labels: Sequence[str] | Sequence[int] | Tensor | None = None,
    size: tuple[float, float] | None = None,
    *,
    scores: Sequence[float] | Tensor | None = None,
    id2label: Mapping[int, str] | Sequence[str] | None = None,
    model: str | Path | None = None,
    photo: Photo | None = None,
    predicates: Sequence[str] | None = None,
) -> HeteroData:
    """Label the relations between boxes that you already have. They keep their order.

    >>> graph_from_boxes([[180, 40, 300, 260], [90, 130, 430, 400]], ["man", "horse"], (640, 480))
    >>> graph_from_boxes(detector("photo.jpg"), photo="photo.jpg")

    Args:
        xyxy: Boxes in pixels, ``[k, 4]``; or one image's result from supervision, Ultralytics or
            a detector of transformers, which also gives the labels and scores.
        labels: Each box's class name, or its number in ``id2label``.
        size: The image's width and height; by default the result's, or else the photo's.
        scores: From 0 to 1. Boxes with scores are a model's guesses, and others are ``stated``.
        id2label: The names of class numbers, such as ``model.config.id2label``.
        model: A run of ``relgraph teach`` or ``train``; by default, the starter model.
        photo: Gives the boxes and grid cells features, and so lets the model see them.
            It may be a resized copy, if ``size`` or the result gives the size.
        predicates: Relate the boxes by these words only.
    """
    image = None if photo is None else open_photo(photo)
    photo_size = None if image is None else full_size(image)
    given = read_given_boxes(
        xyxy, labels, size, scores=scores, id2label=id2label, photo_size=photo_size
    )
    boxes = given.size, given.xyxy, given.label, given.classes
    generator = _for_given_boxes(model, predicates, features=True)
    if photo is None or image is None:
        return generator.relate(make_graph("boxes", *boxes, score=given.score))
    recipe = generator.extractor.recipe.without_revisions()
    graph = make_graph(photo_name(photo), *boxes, score=given.score, recipe=recipe.settings)
    require_photo(graph, image)
    graph.photo, graph.fingerprint = photo_path(photo), fingerprint(image)
    return generator.relate(generator.extractor.with_features(graph, image))


class LabelEdges(BaseTransform):
    """Replace one graph's edges: prune its pairs of boxes (eq. 2), and label the rest with MOTIFS.

    Features that the graph lacks are computed from ``graph.photo``, if it has one.

    Args:
        model: A run of ``relgraph teach`` or ``train``; by default, the starter model.
        predicates: Relate the boxes by these words only.
    """

    def __init__(
        self, model: str | Path | None = None, *, predicates: Sequence[str] | None = None
    ) -> None:
        self._generator = _for_given_boxes(model, predicates, features=False)

    def forward(self, data: HeteroData) -> HeteroData:
        return self._generator.relate(data)
