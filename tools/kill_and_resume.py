"""Kill training and extraction at random moments, and compare what they end with to unbroken runs.

    python tools/kill_and_resume.py [--training 20] [--extraction 5] [--regions.KEY VALUE ...]

Each try is the real command in a fork of this process, so no kill is spent on Python's start-up.
An unbroken run first lists its saves. Each kill picks one of them, and comes either just before
that file takes its name or at a random time before the next. Runs on the CPU; needs ``fork``.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import captioning.cli
import relgraph.cli
from relgraph import runtime
from relgraph.files import TEMPORARY
from relgraph.io.store import RegionStore, list_shards, stored_hashes
from relgraph.runs.folder import Run
from relgraph.runs.tensors import read_position

STAGES = ("pretrain", "xe", "scst")
SLOW_IMPORTS = ("captioning.training.train", "relgraph.extraction", "torch._dynamo")


@dataclass
class Job:
    command: Callable[[Path], int]
    phases: Sequence[str]
    place: Callable[[Path], str]  # how far a folder has come; the first word is the phase
    result: Callable[[Path], dict[str, object]]


def training(scenes: int, epochs: int) -> Job:
    flags = ["--config=synthetic", f"--data=[{{synthetic: {scenes}}}]", "--pretrain.batch_size=32"]
    flags += ["--model.dropout=0.1", "--scst.lr=0.001"]
    flags += ["--model.duplex.enabled=true", "--model.duplex.context=target"]  # it draws at random
    flags += ["--runtime.checkpoint_seconds=0", *(f"--{stage}.epochs={epochs}" for stage in STAGES)]

    def place(out: Path) -> str:
        if not (checkpoint := out / "checkpoint.safetensors").exists():
            return "start"
        at = read_position(checkpoint)
        return f"{at.stage} epoch {at.epoch + 1} step {at.step}"

    def result(out: Path) -> dict[str, object]:
        log = [entry | {"seconds": 0} for entry in Run(out, "captioning").read_log()]
        files = [*out.rglob("*.safetensors"), *out.rglob(TEMPORARY), out / "steps.jsonl"]
        found = {str(f.relative_to(out)): f.read_bytes() for f in files if "stores" not in f.parts}
        return {"log": log, **found}

    return Job(
        lambda out: captioning.cli.main(["train", *flags, f"--out={out}"]), STAGES, place, result
    )


def extracting(photos: Path, count: int, flags: Sequence[str]) -> Job:
    photos.mkdir()
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype="uint8")
        Image.fromarray(pixels).resize((160, 120)).save(photos / f"{number:03d}.png")
    runtime.SAVE_SECONDS = 0  # a shard for each batch
    arguments = ["extract", str(photos), "--regions.min_score=0", *flags]

    def result(out: Path) -> dict[str, object]:
        graphs = {
            graph.image_id: [
                value.tolist()
                for part in graph.stores
                for value in part.values()
                if torch.is_tensor(value)
            ]
            for graph in RegionStore(out)
        }
        return {"hashes": stored_hashes(out), "shards": len(list_shards(out)), **graphs}

    return Job(
        lambda out: relgraph.cli.main([*arguments, f"--out={out}"]),
        ["extraction"],
        lambda out: f"extraction shard {len(list_shards(out))}",
        result,
    )


def attempt(job: Job, out: Path, on_save: Callable[[str], object], status: int) -> None:
    """Run the command in a child, which calls ``on_save`` before each file takes its name."""

    def watch(event: str, arguments: tuple) -> None:
        if event == "os.rename" and (target := Path(arguments[1])).is_relative_to(out):
            name = "a shard" if target.suffix == ".h5" else target.relative_to(out)
            on_save(f"{job.place(out)}, saving {name}")

    output = out.with_suffix(".txt")
    if not (child := os.fork()):
        try:
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            sys.addaudithook(watch)
            os._exit(job.command(out))
        finally:
            traceback.print_exc()
            os._exit(1)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != status:
        sys.exit(f"the command ended with {code}, not {status}:\n{output.read_text()}")


def list_saves(job: Job, out: Path) -> dict[str, float]:
    """Run unbroken, and return each save with the seconds until the next."""
    notes = out.with_suffix(".jsonl")
    with notes.open("w", buffering=1) as file:
        attempt(job, out, lambda save: print(json.dumps([save, time.time()]), file=file), 0)
    saves, times = zip(*map(json.loads, notes.read_text().splitlines()), strict=True)
    return dict(zip(saves[:-1], np.diff(times).tolist(), strict=True))


def killer(saves: Sequence[str], delay: float) -> Callable[[str], None]:
    """Kill this process ``delay`` seconds after the first of ``saves`` that it comes to."""

    def on_save(save: str) -> None:
        if save in saves:
            timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
            timer.start()
            if not delay or save == saves[-1]:  # the command must not get to its end
                timer.join()

    return on_save


def survives(job: Job, kills: int, folder: Path, rng: random.Random) -> bool:
    unbroken, broken = folder / "unbroken", folder / "broken"
    folder.mkdir()
    gaps = list_saves(job, unbroken)
    saves, chosen = list(gaps), []
    for number, phase in enumerate(job.phases):
        own = [n for n, save in enumerate(saves) if save.split()[0] == phase]
        chosen += sorted(rng.choices(own, k=len(range(number, kills, len(job.phases)))))
    for number, index in enumerate(chosen):
        delay, before = number % 2 * rng.random() * gaps[saves[index]], set(broken.rglob(TEMPORARY))
        attempt(job, broken, killer(saves[index:], delay), -signal.SIGKILL)
        writing = ", in mid-save" if set(broken.rglob(TEMPORARY)) - before else ""
        print(f"killed after {job.place(broken)}{writing}", flush=True)
    attempt(job, broken, lambda save: None, 0)
    ours, theirs = job.result(broken), job.result(unbroken)
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    verdict = f"DIFFERENT in {differing}" if differing else "identical"
    print(f"{folder.name}: {verdict} after {len(chosen)} kills", flush=True)
    return not differing


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--training", type=int, default=20, help="kills of training")
    parser.add_argument("--extraction", type=int, default=5, help="kills of extraction")
    parser.add_argument("--scenes", type=int, default=200, help="synthetic scenes to train on")
    parser.add_argument("--epochs", type=int, default=3, help="of each stage")
    parser.add_argument("--photos", type=int, default=28, help="generated photos to extract")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    options, region_flags = parser.parse_known_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    for name in SLOW_IMPORTS:
        import_module(name)
    rng, passed = random.Random(options.seed), True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        if options.training:
            job = training(options.scenes, options.epochs)
            passed &= survives(job, options.training, folder / "training", rng)
        if options.extraction:
            import_module("transformers.modeling_utils")
            job = extracting(folder / "photos", options.photos, region_flags)
            passed &= survives(job, options.extraction, folder / "extraction", rng)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
