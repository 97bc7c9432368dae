"""Time a tiny captioner's training and evaluation, and take their peak memory, on growing stores.

    python tools/scale.py [--images 10000 100000] [--captions 1] [--channels 64]

The stores and captions are synthetic. Each command runs in a process of its own, start-up included.
Training is one epoch; evaluation captions and scores all the training images. For Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from copy import copy
from itertools import accumulate
from pathlib import Path

BOXES, SCENES, SHARD, WORDS, LENGTH = 4, 100, 2048, 500, 8
TINY = (
    "--config small --graph.labeller spatial --model.width 16 --model.feedforward 16 "
    "--model.decoder_layers 1 --xe.epochs 1 --xe.batch_size 128 "
    f"--search.method greedy --search.max_words {LENGTH}"
)


def write_store(store: Path, images: int, channels: int) -> None:
    """A few scenes, stored again and again under new ids."""
    # A child's peak memory starts at its parent's, so the parent must never import PyTorch.
    import torch

    from relgraph.graph import make_graph
    from relgraph.io.shards import write_edges
    from relgraph.io.store import add_shard, edges_path, list_shards
    from relgraph.labelling.spatial import SpatialLabeller
    from relgraph.runtime import chunks

    torch.manual_seed(0)
    labeller, scenes = SpatialLabeller(), []
    for _ in range(SCENES):
        corner, size = 1 + 49 * torch.rand(2, BOXES, 2)
        xyxy, label = torch.cat([corner, corner + size], -1), torch.full((BOXES,), -1)
        features = torch.randn(1 + BOXES, channels)
        scenes.append(labeller(make_graph(0, (100, 100), xyxy, label, (), features=features)))
    for ids in chunks(range(images), SHARD):
        graphs = [copy(scenes[number % SCENES]) for number in ids]
        for graph, number in zip(graphs, ids, strict=True):
            graph.image_id = number
        add_shard(store, graphs, [""] * len(ids), {"source": "imported", "channels": channels})
        write_edges(edges_path(list_shards(store)[-1], labeller.name), graphs)


def write_captions(path: Path, images: int, captions: int) -> None:
    """Words drawn one by one by Zipf's law, so most longer n-grams occur only once."""
    rng, words = random.Random(0), [f"w{rank}" for rank in range(WORDS)]
    weights = list(accumulate(1 / rank for rank in range(1, WORDS + 1)))
    with path.open("w") as file:
        for number in range(images):
            texts = [
                " ".join(rng.choices(words, cum_weights=weights, k=LENGTH)) for _ in range(captions)
            ]
            split = "train" if number % 20 else "val"
            print(json.dumps({"image_id": number, "caption": texts, "split": split}), file=file)


def measure(script: str, *arguments: object) -> str:
    """A command's CPU time, wall time and peak memory, as cells of a table."""
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    started = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{script} failed")
    seconds = f"{usage.ru_utime + usage.ru_stime:.0f} s | {time.monotonic() - started:.0f} s"
    return f"{seconds} | {usage.ru_maxrss / 1024:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--captions", type=int, default=1, help="for each image")
    parser.add_argument("--channels", type=int, default=64)
    given = parser.parse_args()
    print("| images | work | CPU time | wall time | peak memory |", "| --- " * 5 + "|", sep="\n")
    for images in given.images:
        with tempfile.TemporaryDirectory() as folder:
            store, captions, run = (Path(folder, name) for name in ("store", "a.jsonl", "run"))
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_store, store, images, given.channels).result()
            write_captions(captions, images, given.captions)
            data = ["--captions", captions, "--store", store]
            for work, script, arguments in (
                ("training", "train.py", [*TINY.split(), *data, "--out", run]),
                ("evaluation", "evaluate.py", [run, "--split", "train"]),
            ):
                print(f"| {images:,} | {work} | {measure(script, *arguments)} |", flush=True)


if __name__ == "__main__":
    main()
