"""Score locators on RefCOCO's phrases: among the true boxes, and from the photo alone.

    python tools/score_locator.py starter --data DATA --photos PHOTOS --split test
    python tools/score_locator.py runs/all-* --against runs/none-* ... --cache cache

Without ``--cache`` each photo goes through the product. Several runs are seeds of one model.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from experimenting.gains import names_a_relation, print_comparison
from starters.phrases import borrowed_phrases, coco_boxes, refer_examples, refer_rows
from torch import Tensor

from relgraph import Locator, graph_from_boxes
from relgraph.io.photos import size_on_disk
from relgraph.locating.examples import Example
from relgraph.locating.train import judged
from relgraph.runtime import progress

Pair = list[Example]
"""A photo's example with the boxes that are found, and that with its true boxes."""


def looked_at(locator: Locator, options: argparse.Namespace) -> list[Pair]:
    true, pairs = coco_boxes(options, options.split), []
    for path, rows in progress(refer_rows(options, options.split).items(), "looking", "photo"):
        pixels, (shares, names) = torch.tensor(size_on_disk(path) * 2), true[path]
        texts, xyxy = [row["text"] for row in rows], torch.tensor([row["xyxy"] for row in rows])
        sources = path, graph_from_boxes(shares * pixels, names, photo=path)
        scenes = (locator.scene(*locator.opened(source)) for source in sources)
        pairs.append([Example(s, texts, xyxy / pixels, bool(n)) for n, s in enumerate(scenes)])
    return pairs


def hits(locators: Sequence[Locator], examples: Sequence[Example]) -> Tensor:
    """Tell which phrases each locator gets right: ``[locators, phrases]``."""
    rows = [[hit for example in examples for hit in judged(one, example)] for one in locators]
    return torch.tensor(rows, dtype=torch.float32)


def main(options: argparse.Namespace) -> None:
    models = {"model": options.runs} | ({"against": options.against} if options.against else {})
    locators = {title: list(map(Locator.load, runs)) for title, runs in models.items()}
    [first, *_] = locators["model"]
    pairs = refer_examples(options, options.split) if options.cache else looked_at(first, options)
    rows = [row for listed in refer_rows(options, options.split).values() for row in listed]
    if len(rows) != sum(len(found.texts) for found, _ in pairs):
        raise SystemExit(f"{options.cache}: lacks some of these photos")
    parts = {"names a relation": [names_a_relation(row["text"]) for row in rows]}
    for source in sorted({row["source"] for row in rows}):
        parts[source] = [row["source"] == source for row in rows]
    photos = [row["file_name"] for row in rows]
    found, true = map(list, zip(*pairs, strict=True))
    for title, examples in ("among the true boxes", true), ("from the photo alone", found):
        print(f"\n{title}")
        print_comparison({k: hits(v, examples) for k, v in locators.items()}, photos, parts)

    unseen = [e._replace(scene=e.scene.unseen(keep_features=False)) for e in true]
    print(f"\namong the true boxes, without the photo: {hits([first], unseen).mean():.1%}")
    absent = borrowed_phrases(pairs, random.Random(0))
    refusable = [e._replace(xyxy=torch.zeros_like(e.xyxy)) for e in found]
    for title, examples in ("another photo's phrases", absent), ("its own", refusable):
        refused = hits([first], examples)
        print(f"nothing fits, for {refused.numel()} of {title}: {refused.mean():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="runs, or `starter`")
    parser.add_argument("--against", nargs="+", help="those of a model to compare with")
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--photos", type=Path, required=True, help="those of its coco_large")
    parser.add_argument("--cache", type=Path, help="that of tools/cache_photos.py")
    parser.add_argument("--split", choices=["val", "test"], default="val")
    main(parser.parse_args())
