"""Two gloo processes against one. They are started once, and run every job in turn."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import relgraph.cli
from relgraph.io.shards import Shard
from relgraph.io.store import list_shards
from relgraph.runs.folder import Run

WORKER = Path(__file__).with_name("two_processes.py")
SPLITS = {"train": 13, "val": 7, "test": 103}  # in batches of 6, a process is left with no image
STAGES = ("pretrain", "xe", "scst")
DUPLEX = ["--model.duplex.enabled=true", "--model.duplex.context=target"]
ALL_STAGES = [f"--{stage}.epochs=1" for stage in STAGES] + DUPLEX
NO_DROPOUT = ["--model.dropout=0", "--model.feature_dropout=0"]
JOBS = {
    "gradients": [*NO_DROPOUT, "--xe.lr=1e-9", "--xe.clip=99"],
    "learnt": [*NO_DROPOUT, "--xe.epochs=4", "--xe.batch_size=2", "--xe.lr=0.02"],
    "transformer": ALL_STAGES,
    "recurrent": [
        *ALL_STAGES,
        *("--model.decoder=lstm", "--model.duplex.context=draft", "--model.duplex.feedback=true"),
        *("--xe.accumulate=2", "--scst.baseline=greedy", "--scst.weights.xe=1"),
        *(f"--xe.weights.{term}=0.1" for term in ("mim", "mrm", "ord", "lap", "con", "gate_l2")),
    ],
    "plug-in": [
        *ALL_STAGES,
        f"--plugin={Path(__file__).parents[1] / 'examples/own_model.py'}",
        *("--model.encoder=graph_transformer", "--model.decoder=attentive_gru"),
        "--xe.losses.bag_of_words=0.5",  # so its parameters rest in the other stages
    ],
    "sgae": [
        *("--model.encoder=sgae", "--model.encoders.sgae.entries=5", "--model.decoder=gcn_lstm"),
        *("--sentences.epochs=1", "--sentences.batch_size=6", "--model.duplex.enabled=true"),
    ],
}
NORMED = """
import torch
from captioning.nn import Encoder, register_encoder

@register_encoder("normed")
class Normed(Encoder):
    def __init__(self, channels, width):
        super().__init__(channels)
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))

    def encode(self, scenes, trace=None):
        return self.layers(scenes.x)

    def train(self, mode=True):
        if not mode:
            print(self.layers[1].running_mean.tolist())
        return super().train(mode)
"""

observe = runpy.run_path(str(WORKER))["observe"]


def write_data(folder):
    """Imported regions, some without an edge, each with 1 to 3 captions of 1 to 7 words."""
    rng, images = np.random.default_rng(0), []
    (folder / "features").mkdir()
    for number, split in enumerate(name for name, size in SPLITS.items() for _ in range(size)):
        kind, boxes = number % 3, 1 + number % 4
        corner, size = 40 * rng.random((2, boxes, 2))
        arrays = {"features": np.eye(3)[kind] + 0.3 * rng.normal(size=(boxes, 3))}
        arrays |= {"boxes": np.hstack([corner, corner + size + 1]), "image_w": 99, "image_h": 99}
        np.savez(folder / "features" / f"{number}.npz", **arrays)
        words = [f"{letter}{kind}" for letter in "abcdefg"]
        texts = [" ".join(words[: rng.integers(1, 8)]) for _ in range(rng.integers(1, 4))]
        about = {"filename": f"{number}.jpg", "imgid": number, "split": split}
        images.append(about | {"sentences": [{"raw": text} for text in texts]})
    (folder / "captions.json").write_text(json.dumps({"images": images}))
    assert relgraph.cli.main(["import", str(folder / "features"), f"--out={folder}/store"]) == 0
    config = {
        "data": [{"captions": f"{folder}/captions.json", "store": f"{folder}/store"}],
        "graph": {"labeller": "spatial"},
        "text": {"min_count": 1, "max_words": 8},
        "search": {"max_words": 8},
        "model": {"width": 16, "heads": 2, "feedforward": 16, "decoder_layers": 1},
    } | {stage: {"batch_size": 6, "epochs": int(stage == "xe")} for stage in STAGES}
    (folder / "config.yaml").write_text(json.dumps(config))


def training(folder, name, flags):
    return [
        "captioning",
        "train",
        f"--config={folder}/config.yaml",
        f"--out={folder / name}",
        *flags,
    ]


def scoring(folder, split, results):
    flags = [f"--split={split}", f"--results={folder / results}", "--json"]
    return ["captioning", "eval", str(folder / "learnt"), *flags]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    write_data(folder)
    return folder


@pytest.fixture(scope="module")
def both(folder, relation_file, write_photos, region_flags):
    """For each job, what each of the two processes saw."""
    jobs = {name: training(folder, name, flags) for name, flags in JOBS.items()}
    jobs |= dict.fromkeys(("interrupted", "resumed"), training(folder, "resumed", ALL_STAGES))
    (folder / "normed.py").write_text(NORMED)
    normed = [f"--plugin={folder}/normed.py", "--model.encoder=normed"]
    jobs["normed"] = training(folder, "normed", normed)
    jobs["refused"] = training(folder, "resumed", [])
    jobs["scores"] = scoring(folder, "test", "two.json")
    jobs["relations"] = ["relgraph", "train", "--config=motifs", f"--relations={relation_file}"]
    jobs["relations"] += ["--model.width=8", "--xe.epochs=1", f"--out={folder}/relations"]
    photos = sorted(write_photos(folder / "photos", 9).iterdir())
    photos[0].write_text("broken")
    (folder / "photos.csv").write_text("".join(f"{p.name},a {p.stem} photo\n" for p in photos))
    data = [f"--captions={folder}/photos.csv", f"--photos={folder}/photos", *region_flags]
    jobs["photos"] = training(folder, "extracted", [*data, "--splits.train=[train,val,test]"])
    jobs["extract"] = ["relgraph", "extract", f"{folder}/photos", f"--out={folder}/regions"]
    jobs["extract"] += region_flags
    (folder / "jobs.json").write_text(json.dumps(jobs))
    settings = {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", WORKER, folder]  # -P: tests/captioning would hide the package
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
    seen = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return {name: [process[name] for process in seen] for name in jobs}


pytestmark = pytest.mark.slow


def test_the_gradients_are_those_of_one_process(both, folder):
    alone = observe(*training(folder, "alone", JOBS["gradients"]))
    assert len(alone["gradients"]) == 3
    assert all(0.1 < gradient.norm() < 99 for gradient in alone["gradients"])
    for process in both["gradients"]:
        torch.testing.assert_close(process["gradients"], alone["gradients"], rtol=1e-4, atol=1e-6)


def test_the_scores_are_those_of_one_process(both, folder):
    alone = observe(*scoring(folder, "test", "one.json"))
    assert [process["out"] for process in both["scores"]] == [alone["out"], ""]
    one, two = (json.loads((folder / f"{name}.json").read_text()) for name in ("one", "two"))
    assert one == two
    assert len({row["image_id"] for row in two}) == len(two) == SPLITS["test"]
    assert len({row["caption"] for row in two}) > 1

    logged = [entry["val"]["CIDEr"] for entry in Run(folder / "learnt", "captioning").read_log()]
    validated = json.loads(observe(*scoring(folder, "val", "val.json"))["out"])
    assert 0 < max(logged) == pytest.approx(validated["CIDEr"])


@pytest.mark.parametrize("name", ["transformer", "recurrent", "plug-in", "relations"])
def test_every_stage_keeps_the_processes_in_step(both, folder, name):
    first, second = both[name]
    assert (first["status"], second["status"], second["err"]) == (0, 0, "")
    for key in ("weights", "gradients"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    assert not first["weights"][-1].equal(first["weights"][-2])
    log = list(map(json.loads, (folder / name / "log.jsonl").read_text().splitlines()))
    assert [entry["stage"] for entry in log] == (["xe"] if name == "relations" else list(STAGES))
    assert name == "relations" or all("aux" in entry["loss"] for entry in log[1:])


def test_the_stage_of_sentences_keeps_them_in_step_too(both):
    first, second = both["sgae"]
    assert (first["status"], second["status"]) == (0, 0)
    assert len({len(weights) for weights in first["weights"]}) == 2  # each stage has its own
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def test_a_signal_to_one_process_saves_and_stops_both(both, folder):
    assert [(seen["status"], len(seen["weights"])) for seen in both["interrupted"]] == [
        (130, 4)
    ] * 2
    assert [(seen["status"], len(seen["weights"])) for seen in both["resumed"]] == [(0, 5)] * 2
    for file in ("weights.safetensors", "steps.jsonl"):
        files = [folder / name / file for name in ("resumed", "transformer")]
        assert files[0].read_bytes() == files[1].read_bytes()
    assert files[0].read_text().count("\n") == 9


def test_a_mistake_that_one_process_finds_stops_both(both):
    for process in both["refused"]:
        assert process["status"] == 1
        assert "pretrain.epochs was 1, now 0" in process["err"]


def test_both_validate_with_the_same_batch_statistics(both):
    first, second = (process["out"] for process in both["normed"])
    assert any(json.loads(first.splitlines()[0]))
    assert first == second


def test_each_process_extracts_a_share_of_the_photos(both, folder):
    assert [process["status"] for process in both["photos"]] == [0, 0]
    assert "00.png" in both["photos"][0]["err"]
    shards = [Shard(path).ids() for path in list_shards(folder / "extracted/stores/0")]
    assert sorted(shards) == [[f"0{n}.png" for n in range(first, 9, 2)] for first in (1, 2)]


def test_a_broken_photo_fails_only_the_process_that_extracts_it(both, folder):
    assert [process["status"] for process in both["extract"]] == [1, 0]
    assert "00.png" in both["extract"][0]["err"]
    assert sorted(relgraph.RegionStore(folder / "regions").ids) == [
        f"0{n}.png" for n in range(1, 9)
    ]
