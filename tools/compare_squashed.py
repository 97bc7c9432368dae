"""Measure what a photo's shape changes: ``python tools/compare_squashed.py PHOTOS``.

The starter captioner was trained on photos squashed to squares. This captions each photo as it is
and squashed, and compares the captions and the graphs behind them.
"""

import argparse
from statistics import fmean

import torch.nn.functional as F
from PIL import Image
from torch_geometric.data import HeteroData

from captioning import Captioner
from relgraph import EDGE
from relgraph.io.photos import find_photos, open_photo


def compare(paths: list[str], size: int, model: str | None) -> None:
    captioner = Captioner.load(model)
    same, similarities, counts = 0, [], []
    for name, path in find_photos(paths).items():
        photo = open_photo(path)
        squashed = photo.resize((size, size), Image.Resampling.BICUBIC)
        graphs = [captioner.graph(photo), captioner.graph(squashed)]
        captions = captioner.caption_many(graphs)
        print(f"{name}\n  as it is: {captions[0]}\n  squashed: {captions[1]}")
        same += captions[0] == captions[1]
        similarities.append(F.cosine_similarity(*(g["image"].x.float() for g in graphs)).item())
        counts.append([*_sizes(graphs[0]), *_sizes(graphs[1])])
    means = [fmean(column) for column in zip(*counts, strict=True)]
    print(f"equal captions: {same} of {len(counts)}")
    print(f"lowest cosine between whole-image features: {min(similarities):.4f}")
    print(
        "mean boxes and edges: {:.1f} and {:.1f} as it is, {:.1f} and {:.1f} squashed".format(
            *means
        )
    )


def _sizes(graph: HeteroData) -> tuple[int, int]:
    return graph["box"].num_nodes, graph[EDGE].num_edges


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", metavar="PHOTOS")
    parser.add_argument("--size", type=int, default=224, help="the side of the square")
    parser.add_argument("--model", metavar="RUN", help="default: the starter model")
    compare(**vars(parser.parse_args()))
