"""Batches. Every size and index is worked out here, on the host, so the model never has to ask."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor
from torch_geometric.data import Batch, HeteroData

from captioning.data.vocabulary import START
from captioning.nn.packing import Packing
from relgraph.graph import EDGE, Direction
from relgraph.transforms import AddDirections


class _Movable:
    def to(self, device: torch.device) -> Self:
        parts = {f.name: getattr(self, f.name).to(device) for f in fields(self)}  # type: ignore[arg-type]
        return replace(self, **parts)  # type: ignore[type-var]


@dataclass
class SceneBatch(_Movable):
    """Scene graphs as one list of nodes, image by image: the whole image, its boxes, its cells.

    The whole image and the cells are nodes without neighbours. Every image thus has a node, even
    one without boxes.
    """

    x: Tensor  # [nodes, D], fp16 until it reaches the device
    pos: Tensor  # [nodes, 6]
    edge_index: Tensor  # [2, E], with backward edges and self-loops
    predicate: Tensor  # [E]
    direction: Tensor  # [E]
    packing: Packing  # nodes to [images, most nodes]


@dataclass
class CaptionBatch(_Movable):
    """Images, each with all its captions."""

    scenes: SceneBatch
    inputs: Tensor  # [tokens]
    targets: Tensor  # [tokens]
    packing: Packing  # tokens to [images, most captions, longest caption]


def collate_scenes(graphs: Sequence[HeteroData], cells: bool) -> SceneBatch:
    batch = AddDirections()(Batch.from_data_list(list(graphs)))
    images, edges = len(graphs), batch[EDGE]
    batch["image"].pos = torch.tensor([0.0, 1, 0, 1, 1, 1]).expand(images, -1)
    kinds = [batch[kind] for kind in (("image", "box", "cell") if cells else ("image", "box"))]
    owner = torch.cat([kind.batch for kind in kinds])
    order = owner.argsort(stable=True)
    place = order.argsort()
    lone = torch.cat([place[:images], place[images + batch["box"].num_nodes :]])
    return SceneBatch(
        x=torch.cat([kind.x for kind in kinds])[order],
        pos=torch.cat([kind.pos for kind in kinds])[order],
        edge_index=torch.cat([place[images + edges.edge_index], lone.expand(2, -1)], dim=1),
        predicate=torch.cat([edges.predicate, torch.full_like(lone, -1)]),
        direction=torch.cat([edges.direction, torch.full_like(lone, Direction.SELF)]),
        packing=Packing.from_lengths(owner.bincount()),
    )


def collate_captions(scenes: SceneBatch, captions: Sequence[Sequence[list[int]]]) -> CaptionBatch:
    """``captions`` holds, for each image, the tokens to predict for each of its captions."""
    most = max(map(len, captions))
    lengths = [[len(tokens) for tokens in own] + [0] * (most - len(own)) for own in captions]
    flat = [tokens for own in captions for tokens in own]
    return CaptionBatch(
        scenes,
        inputs=torch.tensor([token for tokens in flat for token in (START, *tokens[:-1])]),
        targets=torch.tensor([token for tokens in flat for token in tokens]),
        packing=Packing.from_lengths(torch.tensor(lengths)),
    )
