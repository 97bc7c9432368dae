"""Scenes and phrases as the tensors that the locator's network reads."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relgraph.geometry import centres, intersection, iou, pair_geometry, position_code, sides
from relgraph.graph import Direction
from relgraph.locating.scene import Scene
from relgraph.relations.labellers import PREDICATES as SPATIAL
from relgraph.relations.labellers import spatial_predicates
from relgraph.text import CHANNELS, text_vectors, words_of

Edges = Literal["all", "graph", "none"]
RIVALS, NEIGHBOURS = 3, 4  # the boxes from which each one hears, beside its relations
PLACE_CHANNELS = 17
MAX_WORDS_READ = 24


class Query(NamedTuple):
    """Phrases to locate in one scene."""

    scene: Scene
    texts: Sequence[str]
    graph_only: bool = False
    """Whether the boxes that the graph left out are only context."""


class Boxes(NamedTuple):
    """``[scenes, boxes, ...]``, padded."""

    features: Tensor
    colours: Tensor
    embedding: Tensor
    calibration: Tensor
    name: Tensor
    attributes: Tensor
    place: Tensor
    present: Tensor
    allowed: Tensor


class Phrases(NamedTuple):
    scene: Tensor
    """Each phrase's row of :class:`Boxes`."""
    sentence: Tensor
    words: Tensor
    bigrams: Tensor
    """The vector of each word with the one before it."""
    mask: Tensor


class Links(NamedTuple):
    """The edges of a copy of its scene for each phrase, as :class:`GatedGCN` takes them."""

    edge_index: Tensor
    label: Tensor
    """Numbers the spatial predicates, and then the rows of ``predicates``."""
    direction: Tensor
    edge_attr: Tensor
    predicates: Tensor


class Inputs(NamedTuple):
    boxes: Boxes
    phrases: Phrases
    links: Links

    def to(self, device: torch.device, non_blocking: bool = False) -> "Inputs":
        boxes, phrases, links = ([x.to(device, non_blocking=non_blocking) for x in p] for p in self)
        return Inputs(Boxes(*boxes), Phrases(*phrases), Links(*links))


def collate(queries: Sequence[Query], edges: Edges) -> Inputs:
    each = zip(*(_boxes(query.scene, query.graph_only) for query in queries), strict=True)
    boxes = Boxes(*(pad_sequence(list(part), batch_first=True) for part in each))
    scene = torch.tensor([row for row, query in enumerate(queries) for _ in query.texts])
    split = [words_of(text)[:MAX_WORDS_READ] for query in queries for text in query.texts]
    words, bigrams = (
        pad_sequence([text_vectors(texts) for texts in part], batch_first=True)
        for part in (split, map(_bigrams, split))
    )
    sentences = text_vectors(list(map(" ".join, split)))
    phrases = Phrases(scene, sentences, words, bigrams, words.ne(0).any(-1))
    return Inputs(boxes, phrases, _links(queries, edges, boxes.place.size(1)))


def texts_to_embed(text: str) -> list[str]:
    """List all that :func:`collate` embeds for a phrase."""
    words = words_of(text)[:MAX_WORDS_READ]
    return [" ".join(words), *words, *_bigrams(words)]


def _bigrams(words: list[str]) -> list[str]:
    return [words[0], *map(" ".join, pairwise(words))]


def _name_vectors(names: Sequence[str]) -> Tensor:
    return text_vectors([name.lower() for name in names]) if names else torch.zeros(0, CHANNELS)


def _boxes(scene: Scene, graph_only: bool) -> Boxes:
    xyxy, count = scene.xyxy, len(scene.xyxy)
    in_graph, extent = torch.arange(count) < scene.graph_boxes, sides(xyxy).clamp(min=0.005)
    flags = torch.tensor([scene.is_seen, graph_only]).expand(count, -1)
    place = [
        4 * position_code(xyxy, torch.ones(2)) - 2,
        4 * centres(xyxy) - 2,
        extent.log() + 1.5,
        (centres(xyxy) - 0.5).norm(dim=-1, keepdim=True) * 4 - 1,
        2 * scene.standing - 1,
        torch.cat([in_graph[:, None], flags], -1).float(),
    ]
    described = torch.tensor(list(map(bool, scene.attributes)))[:, None]
    return Boxes(
        scene.features.float(),
        scene.colours.float(),
        scene.embedding.float(),
        scene.calibration,
        _name_vectors(scene.names),
        _name_vectors(scene.attributes) * described,
        torch.cat(place, -1),
        torch.ones(count, dtype=torch.bool),
        in_graph | (not graph_only),
    )


def _links(queries: Sequence[Query], edges: Edges, stride: int) -> Links:
    predicates = sorted({words for query in queries for words in query.scene.predicates})
    parts, first = [], 0
    for scene, texts, graph_only in queries:
        labels = [len(SPATIAL) + predicates.index(words) for words in scene.predicates]
        index, *rest = _edges(scene, torch.tensor(labels, dtype=torch.long), edges, graph_only)
        starts = stride * torch.arange(first, first := first + len(texts))
        index = (index[:, None] + starts[:, None]).flatten(1)
        parts.append([index.T, *(torch.cat([part] * len(texts)) for part in rest)])
    index, label, direction, edge_attr = map(torch.cat, zip(*parts, strict=True))
    return Links(index.T.contiguous(), label, direction, edge_attr, _name_vectors(predicates))


def _edges(scene: Scene, labels: Tensor, edges: Edges, graph_only: bool) -> list[Tensor]:
    """Return one scene's ``edge_index``, labels, directions and ``edge_attr``."""
    xyxy, loops = scene.xyxy, torch.arange(len(scene.xyxy))
    looks = scene.embedding.float() if scene.is_seen else _name_vectors(scene.names)
    looks = F.normalize(looks - looks.mean(0))
    alike = looks @ looks.T
    kinds = [(loops.expand(2, -1), 0 * loops, Direction.SELF, torch.zeros(len(loops)))]
    if edges != "none":
        kinds.append((scene.pairs, labels, Direction.FORWARD, scene.pair_score))
        kinds.append((scene.pairs.flip(0), labels, Direction.BACKWARD, scene.pair_score))
    if edges == "all":
        pairs = _spatial_pairs(xyxy, alike, loops < scene.graph_boxes, graph_only)
        where = spatial_predicates(xyxy[pairs[0]], xyxy[pairs[1]])
        kinds.append((pairs, where, Direction.FORWARD, torch.zeros(len(where))))
    ends, label, direction, score = zip(*kinds, strict=True)
    source, target = index = torch.cat(ends, 1)
    facts = torch.stack([torch.cat(score), 2 * alike[source, target]], -1)
    return [
        index,
        torch.cat(label),
        torch.cat(list(map(torch.full_like, label, direction))),
        torch.cat([pair_geometry(xyxy[source], xyxy[target]), facts], -1),
    ]


def _spatial_pairs(xyxy: Tensor, alike: Tensor, in_graph: Tensor, graph_only: bool) -> Tensor:
    """Join each box that may be chosen to the others of its kind, and to those in or near it.

    "The left dog" is judged against the first, and "the man in a hat" by the second.
    """
    distinct = iou(xyxy[:, None], xyxy) < 0.5
    distinct.fill_diagonal_(False)
    inside = intersection(xyxy[:, None], xyxy) / sides(xyxy).prod(-1).clamp(min=1e-9)
    rival = alike + (1.0 if graph_only else 0.25) * in_graph - 0.5 * (inside + inside.T)
    near = inside - torch.cdist(centres(xyxy), centres(xyxy)) + 0.25 * in_graph
    joined = torch.zeros_like(distinct)
    for closeness, count in (rival, RIVALS), (near, NEIGHBOURS):
        best = closeness.masked_fill(joined | ~distinct, -torch.inf).topk(min(count, len(xyxy)))
        joined.scatter_(1, best.indices, True)
    return (joined & distinct & (in_graph | (not graph_only))[:, None]).nonzero().T.flip(0)
