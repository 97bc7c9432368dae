"""The scenes that ``relgraph locate`` would make of cached photos, but for rounding."""

from collections.abc import Mapping
from pathlib import Path

import torch
from cache_photos import cache_file
from store_cached import cached_graphs
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.graph import make_graph
from relgraph.io.photos import open_photo
from relgraph.language.names import default_numbering
from relgraph.locating.scene import Scene, Sight, load_scene, save_scene, scene_of
from relgraph.numbering import numbered
from relgraph.regions.config import RegionConfig
from relgraph.regions.naming import Namer, namer_digest
from relgraph.regions.owl import Proposals
from relgraph.relations.labellers import load_labeller
from starters.candidates import CandidateReader
from starters.photos import Photo

TrueBoxes = tuple[Tensor, list[str]]
"""A photo's labelled boxes, in shares of it, and their names."""


@torch.no_grad()
def cached_scenes(photos: Mapping[Path, TrueBoxes | None], cache: Path) -> dict[Path, list[Scene]]:
    """Return each cached photo's scene, followed by that of any true boxes, and keep them."""
    reader, namer, labeller = CandidateReader(cache), Namer.load(), load_labeller()
    folder, files = cache / f"scenes-{namer_digest()}-{labeller.name}", {}
    for path, true in photos.items():
        if (file := cache_file(cache, path)).exists():
            files[path] = [
                folder / kind / file.name for kind in ("found", "true")[: 1 + bool(true)]
            ]
    new = {str(path): path for path in files if not files[path][-1].exists()}
    for graph in cached_graphs(new, cache):
        path = Path(graph.image_id)
        rows = reader.rows(photo := Photo(path, cache_file(cache, path), ""))
        boxes = reader.candidates(rows)
        found = Proposals(boxes.xyxy, boxes.logits, boxes.embedding, rows["shift"], rows["scale"])
        graphs, sight = [graph], Sight.of(open_photo(path), found, boxes, namer)
        if true := photos[path]:
            graphs.append(_graph_of(true, reader.view(photo)(true[0]), graph))
        for file, each in zip(files[path], graphs, strict=True):
            save_scene(file, scene_of(labeller(each), each["box"].x, sight))
    return {path: list(map(load_scene, kept)) for path, kept in files.items()}


def _graph_of(true: TrueBoxes, features: Tensor, found: HeteroData) -> HeteroData:
    size, cells = found["image"].wh[0], found["cell"]
    return make_graph(
        *(found.image_id, size.tolist(), true[0] * size.tile(2)),
        *numbered(true[1], default_numbering().classes),
        cells=cells.xyxy,
        features=torch.cat([found["image"].x, features, cells.x]),
        recipe=RegionConfig("open").recipe().settings,
    )
