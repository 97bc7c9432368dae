"""A photo as the locator reads it: its graph, and the detector's boxes that the graph left out."""

import json
from pathlib import Path
from typing import NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.files import expecting
from relgraph.geometry import as_boxes, iou
from relgraph.graph import EDGE, UNKNOWN, Direction, attribute_words, box_names, with_edits_marked
from relgraph.language.names import default_names
from relgraph.regions.attributes import LEVELS, histograms
from relgraph.regions.extractor import RegionExtractor
from relgraph.regions.naming import Candidates, Namer
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.runs.tensors import open_tensors, save_tensors

FEATURE_CHANNELS, EMBEDDING_CHANNELS = 768, 512  # SigLIP's and OWL-ViT's
COLOUR_CHANNELS = 6 * LEVELS**3
MIN_IOU = 0.5  # of a box that counts as the one that is meant
SAME_BOX_IOU = 0.7  # of a proposal that the graph has already
_PER_BOX = (
    "xyxy",
    "features",
    "colours",
    "embedding",
    "calibration",
    "standing",
    "names",
    "attributes",
)


class Sight(NamedTuple):
    """What the frozen networks see in a photo. Boxes are in shares of the photo."""

    photo: Image.Image
    proposals: Proposals
    """The detector's likeliest boxes."""
    features: Tensor
    """SigLIP's, of those."""
    naming: Tensor
    """The namer's logits for each one's name."""
    mentioned: Tensor
    """The chance that a caption would mention each."""

    @classmethod
    def of(
        cls, photo: Image.Image, proposals: Proposals, candidates: Candidates, namer: Namer
    ) -> Self:
        logits, mentioned, _ = namer(candidates)
        return cls(photo, proposals, candidates.x, logits, mentioned.sigmoid())


class Scene(NamedTuple):
    """The graph's boxes, followed by other proposals. What is unknown of a box is zero."""

    xyxy: Tensor
    """In shares of the photo."""
    features: Tensor
    colours: Tensor
    """Histograms of each box, and of its upper and lower parts."""
    embedding: Tensor
    calibration: Tensor
    """The detector's shift and scale, ``[boxes, 2]``."""
    standing: Tensor
    """``[boxes, 3]``: a box's score, its proposal's chance of a mention, and their IoU."""
    names: list[str]
    attributes: list[str]
    """Each box's, as one text, which may be empty."""
    graph_boxes: int
    pairs: Tensor
    """The subject and object of each of the graph's relations, ``[2, relations]``."""
    predicates: list[str]
    pair_score: Tensor

    @property
    def is_seen(self) -> bool:
        return bool(self.embedding.any())

    def first(self, count: int) -> Self:
        """Return the scene with only so many boxes, though with all of the graph's."""
        count = max(count, self.graph_boxes)
        return self._replace(**{key: getattr(self, key)[:count] for key in _PER_BOX})

    def unseen(self, keep_features: bool) -> Self:
        """Return the scene as it is without the photo, such as from a store or a graph file."""
        kept = self.first(0)
        return kept._replace(
            features=kept.features * keep_features,
            colours=torch.zeros_like(kept.colours),
            embedding=torch.zeros_like(kept.embedding),
            calibration=torch.zeros_like(kept.calibration),
            standing=kept.standing * torch.tensor([1, 0, 0]),
        )


def scene_of(graph: HeteroData, features: Tensor | None, sight: Sight | None = None) -> Scene:
    """Join a graph with SigLIP's ``features`` of its boxes and with what its photo shows."""
    graph = with_edits_marked(graph)
    boxes, edges = graph["box"], graph[EDGE]
    xyxy = as_boxes(boxes.xyxy).cpu() / graph["image"].wh[0].cpu().tile(2)
    named = (edges.direction == Direction.FORWARD) & (edges.predicate != UNKNOWN)
    score, k = boxes.score.masked_fill(boxes.stated, 1).float().cpu(), len(xyxy)
    scene = Scene(
        xyxy.clamp(0, 1),
        (torch.zeros(k, FEATURE_CHANNELS) if features is None else features).half().cpu(),
        torch.zeros(k, COLOUR_CHANNELS).half(),
        torch.zeros(k, EMBEDDING_CHANNELS).half(),
        torch.zeros(k, 2),
        torch.stack([score.clamp(0, 1), 0 * score, 0 * score], -1),
        box_names(graph),
        list(map(" ".join, attribute_words(graph))),
        k,
        edges.edge_index[:, named].cpu(),
        [graph.names.predicates[number] for number in edges.predicate[named].tolist()],
        edges.score.masked_fill(edges.stated, 1)[named].float().cpu(),
    )
    return scene if sight is None else _with_proposals(scene, sight)


def _with_proposals(scene: Scene, sight: Sight) -> Scene:
    proposals = sight.proposals
    overlap = iou(scene.xyxy[:, None], proposals.xyxy)
    order = sight.mentioned.argsort(descending=True, stable=True)
    others = order[(overlap[:, order] < SAME_BOX_IOU).all(0)]
    fit, nearest = overlap.max(-1)
    rows = torch.cat([nearest, others])
    score = torch.cat([scene.standing[:, 0], torch.zeros(len(others))])
    fit = torch.cat([fit, torch.ones(len(others))])
    listed = default_names().names
    return scene._replace(
        xyxy=(xyxy := torch.cat([scene.xyxy, proposals.xyxy[others]])),
        colours=_colours(sight.photo, xyxy),
        features=torch.cat([scene.features, sight.features[others].half()]),
        embedding=proposals.embedding[rows].half(),
        calibration=torch.cat([proposals.shift, proposals.scale], -1)[rows].float(),
        standing=torch.stack([score, sight.mentioned[rows], fit], -1),
        names=scene.names + [listed[n] for n in sight.naming[others].argmax(-1).tolist()],
        attributes=scene.attributes + [""] * len(others),
    )


def _colours(photo: Image.Image, xyxy: Tensor) -> Tensor:
    x1, y1, x2, y2 = (xyxy * torch.tensor(photo.size).tile(2)).unbind(-1)
    parts = [(y1, y2), (y1, y1.lerp(y2, 0.6)), (y1.lerp(y2, 0.5), y2)]
    each = [histograms(photo, torch.stack([x1, top, x2, bottom], -1)) for top, bottom in parts]
    return torch.cat(each, -1).sqrt().half()


@torch.no_grad()
def seen_scene(graph: HeteroData, photo: Image.Image, extractor: RegionExtractor) -> Scene:
    """Return a graph's scene, with what the default ``extractor`` sees in its photo."""
    detector, namer = extractor.detector, extractor.namer
    assert isinstance(detector, PromptedDetector) and namer, "as the default extractor's are"
    [view], size = extractor.siglip.views([photo]), torch.tensor(photo.size).tile(2)
    proposals = namer.likeliest(detector.propose([photo])[0])
    candidates = Candidates.of(proposals, view, photo.size)
    sight = Sight.of(photo, proposals._replace(xyxy=proposals.xyxy / size), candidates, namer)
    xyxy = as_boxes(graph["box"].xyxy).cpu() / graph["image"].wh[0].cpu().tile(2)
    return scene_of(graph, view(xyxy * size), sight)


def save_scene(path: Path, scene: Scene) -> None:
    parts = scene._asdict()
    tensors = {key: parts.pop(key).contiguous() for key in [*parts] if torch.is_tensor(parts[key])}
    save_tensors(path, tensors, {"scene": json.dumps(parts)})


def load_scene(path: Path) -> Scene:
    with open_tensors(path) as file, expecting(path, "a cached scene"):
        tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
        return Scene(**tensors, **json.loads(file.metadata()["scene"]))
