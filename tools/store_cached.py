"""Make a region store of the photos that ``tools/cache_photos.py`` has seen, in milliseconds each.

    python tools/store_cached.py PHOTOS --cache cache --out stores/coco_large

It holds what ``relgraph extract`` would store, but for rounding, and that command adds the rest.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from cache_photos import cache_file
from starters.candidates import CandidateReader
from starters.examples import Detected
from starters.photos import Photo
from torch_geometric.data import HeteroData

from relgraph.digests import photo_hash
from relgraph.extraction import SHARD_ROWS
from relgraph.graph import box_names, set_attributes
from relgraph.io.fingerprint import fingerprint
from relgraph.io.photos import find_photos, open_photo
from relgraph.io.store import add_shard, stored_hashes
from relgraph.language.names import ATTRIBUTES
from relgraph.regions.attributes import AttributeModel
from relgraph.regions.config import RegionConfig
from relgraph.regions.naming import Namer, namer_digest
from relgraph.runtime import progress, save_in_chunks


def cached_graphs(photos: Mapping[str, Path], cache: Path) -> Iterator[HeteroData]:
    reader, namer, attributes = CandidateReader(cache), Namer.load(), AttributeModel.load()
    for image_id, path in progress(photos.items(), "storing", "photo"):
        if (file := cache_file(cache, path)).exists():
            graph, image = Detected(Photo(path, file, ""), reader, namer).graph(), open_photo(path)
            words = attributes.describe(image, graph["box"].xyxy, graph["box"].x, box_names(graph))
            graph.image_id, graph.fingerprint = image_id, fingerprint(image)
            yield set_attributes(graph, words, ATTRIBUTES)


@torch.no_grad()
def main(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    stored, recipe = stored_hashes(options.out), RegionConfig("open").recipe()
    photos = {key: path for key, path in find_photos([options.photos]).items() if key not in stored}

    def save(graphs: list[HeteroData]) -> None:
        hashes = [photo_hash(photos[graph.image_id]) for graph in graphs]
        add_shard(options.out, graphs, hashes, recipe.with_namer(namer_digest()).settings)

    save_in_chunks(cached_graphs(photos, options.cache), save, SHARD_ROWS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", type=Path, help="a folder; photos that the cache lacks are left out"
    )
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the store")
    main(parser.parse_args())
