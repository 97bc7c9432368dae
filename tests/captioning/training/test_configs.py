"""Every shipped config builds, and takes a step in each of its stages."""

import math

import pytest
import torch

from captioning.config import CaptionConfig
from captioning.nn.model import CaptionModel
from captioning.training.contract import NAMES
from captioning.training.train import train
from relgraph.runs.folder import Run
from relgraph.runs.settings import load_config, shipped_configs

CONFIGS = shipped_configs("captioning")
RETRIEVERS = [name for name in CONFIGS if name.startswith("cedar_")]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in RETRIEVERS])
def test_every_stage_takes_a_step(name, tmp_path, tiny_lms):
    settings = {
        "data": [{"synthetic": 9, "captions": None, "photos": None, "store": None}],
        "text": {"min_count": 1, "max_words": 6},
        "init": None,
    }
    settings["search.max_words"] = 3
    settings["model"] = {"width": 16, "hidden": 24, "attention": 8, "feedforward": 16}
    settings["model"]["decoders"] = {"lm": {"pretrained": str(tiny_lms / "gpt2")}}
    config = load_config(CaptionConfig, CONFIGS[name], settings)
    for stage in config.stages.values():
        stage.epochs = 1
    train(config, tmp_path)
    log = Run(tmp_path, "captioning").read_log()
    assert [entry["stage"] for entry in log] == list(config.stages)
    for entry in log:
        assert 0 < entry["loss"]["gradient"] < math.inf or entry["loss"]["rl"] == 0


@pytest.mark.parametrize("name", RETRIEVERS)
def test_every_retriever_takes_a_step(cli, name, tmp_path):
    flags = ["--data", "[{synthetic: 9}]", "--text.min_count", 1, "--rank.epochs", 1]
    flags += ["--model.backbone.enabled", "false"]  # synthetic scenes have no backbone
    cli("captioning", "train", "--config", name, *flags, "--out", tmp_path)
    [entry] = Run(tmp_path, "retrieval").read_log()
    assert list(entry["loss"]) == ["fused", "instance", "consensus", "kl", "gradient"]
    assert all(0 < value < math.inf for value in entry["loss"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n in CONFIGS if n.startswith("coco_") and n not in ("coco_lm", "coco_small")]
)
def test_coco_configs_build_at_full_size_with_the_papers_settings(name):
    config = load_config(CaptionConfig, CONFIGS[name])
    with torch.device("meta"):
        model = CaptionModel(config.model, 2048, 50, 10_373, config.region_tasks, NAMES)
    assert 30e6 < sum(parameter.numel() for parameter in model.parameters()) < 120e6
    assert (config.text.max_words, config.text.min_count, config.search.beam_size) == (16, 5, 3)
    assert (config.xe.epochs, config.scst.baseline, config.model.cells) == (30, "greedy", False)
