"""A GPU against the CPU. Nothing here downloads anything."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from captioning.config import CrossEntropyConfig, SearchConfig
from captioning.data.vocabulary import Vocabulary
from captioning.decoding import decode, stepper_for
from captioning.decoding.constraints import Required
from captioning.nn.kernels import prepared_weights
from captioning.training.cross_entropy import CrossEntropy
from captioning.training.reward import NgramReward
from relgraph import EDGE
from relgraph.devices import autocast
from relgraph.io.photos import open_photo
from relgraph.nn import GatedGCN, edgewise, laplacian_loss
from relgraph.regions.config import RegionConfig
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.labellers import load_labeller
from relgraph.runs.folder import Run
from relgraph.training.stage import RuntimeConfig, Stage
from relgraph.training.trainer import Trainer, loss

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and -m cuda"),
]

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SEARCH = SearchConfig(max_words=5)
MODELS = {
    "visrelnet": {},
    "visrelnet-lstm": {"decoder": "lstm"},
    "updown+duplex": {"encoder": "linear", "decoder": "updown", "duplex": {"jitter": 0}},
    "att2all": {"encoder": "linear", "decoder": "att2all"},
    "aoanet": {"encoder": "aoa", "decoder": "aoa"},
    "grounded": {"grounding": True},
    "transformer+duplex": {"encoder": "transformer", "duplex": {"jitter": 0}},
}


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request, build):
    return build(**request.param)


def gradients(model, batch, device, half=False):
    """The loss, and its gradient as one vector."""
    model = copy.deepcopy(model).to(device)
    with autocast(device, "auto" if half else "fp32"):
        value = loss(CrossEntropy(model, CrossEntropyConfig(), SEARCH).eval()(batch.to(device)))
    value.backward()
    return value.cpu(), torch.cat([p.grad.flatten() for p in model.parameters()]).cpu()


def test_loss_and_gradients(model, batch):
    plain = gradients(model, batch, CPU)
    torch.testing.assert_close(gradients(model, batch, GPU), plain, rtol=1e-3, atol=1e-4)
    value, gradient = gradients(model, batch, GPU, half=True)
    torch.testing.assert_close(value, plain[0], rtol=0.03, atol=0)
    assert torch.cosine_similarity(gradient, plain[1], dim=0) > 0.98


@pytest.mark.parametrize(
    "parts", [("gcn_lstm", "gcn_lstm"), ("m2", "m2"), ("sgae", "updown"), ("visrelnet", "lm")]
)
def test_other_papers_models_and_diverse_search(build, parts, batch, graphs, tiny_lms):
    settings = {"lm": {"pretrained": str(tiny_lms / "gpt2")}}
    model = build(encoder=parts[0], decoder=parts[1], decoders=settings)
    batch.scenes, search = model.collate(graphs), replace(SEARCH, n_best=3, groups=3)
    found = []
    for device in (CPU, GPU):
        value = loss(CrossEntropy(model.to(device), CrossEntropyConfig(), SEARCH)(batch.to(device)))
        found.append([value.cpu(), decode([(model, batch.scenes.to(device))], search).scores.cpu()])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_beam_search(model, batch):
    plain = decode([(model, batch.scenes)], SEARCH)
    found = decode([(model.to(GPU), batch.scenes.to(GPU))], SEARCH)
    assert found.tokens.tolist() == plain.tokens.tolist()
    torch.testing.assert_close(found.scores.cpu(), plain.scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("changes", MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_steps_in_half_precision(build, batch, changes):
    model = build(**changes, width=64, hidden=64, heads=2).to(GPU)  # large enough for fused kernels
    scenes, search = batch.scenes.to(GPU), replace(SEARCH, alpha=1)  # the drafts may differ
    full = stepper_for(model, scenes, search)
    with autocast(GPU, "auto"):
        half = stepper_for(model, scenes, search)
    for beams in (1, 3, 3, 3):
        last = torch.randint(4, 11, (5, beams), device=GPU)
        with autocast(GPU, "auto"), prepared_weights():
            found = half.step(last).exp()
        torch.testing.assert_close(found, full.step(last).exp(), atol=0.05, rtol=0)
        rows = beams * torch.arange(5)[:, None] + torch.randint(beams, (5, 3))
        for stepper in (full, half):
            stepper.select(rows.flatten().to(GPU))


@pytest.mark.parametrize("name", ["visrelnet", "updown+duplex"])
def test_a_compiled_search_is_replayed_as_a_cuda_graph(build, graphs, name):
    model = build(**MODELS[name]).to(GPU)
    counters.clear()
    for turn in range(3):  # a graph is recorded at the second call, and replayed from the third
        members = [(model, model.collate(graphs[turn:] + graphs[:turn]).to(GPU))]
        found, wanted = (decode(members, replace(SEARCH, compile=on)) for on in (True, False))
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]


def test_a_search_waits_for_the_device_only_every_fourth_word(build, batch):
    members, config = [(build().to(GPU), batch.scenes.to(GPU))], SearchConfig(min_words=20)
    decode(members, config)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            decode(members, config)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 5


def test_required_phrases(build, batch):
    model, phrases = build(), [[(5,)], [(11, 6)], [], [(9, 9, 4)], [(4,), (10,)]]
    plain, found = (
        decode([(model.to(to), batch.scenes.to(to))], SEARCH, required=Required(phrases, 11, to))
        for to in (CPU, GPU)
    )
    assert found.tokens.tolist() == plain.tokens.tolist()


def test_a_cross_entropy_step_never_waits_for_the_device(model, batch):
    config = CrossEntropyConfig()
    objective = CrossEntropy(model, config, SEARCH).train()
    stage = Stage("xe", config, model, objective, 1, list, dict, "loss")
    trainer, parts = Trainer(stage, RuntimeConfig(), GPU), [(batch.pin_memory(), True)]
    trainer.step(parts, config.lr)  # makes the optimiser's state
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = trainer.step(parts, config.lr)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms["gradient"][0].isfinite() and terms["gradient"][0] > 0


def test_the_reward():
    references = [[list("abcab"), list("abd")], [list("dcca")], [list("bbad"), list("c")]]
    reward = NgramReward(references, Vocabulary("abcd"), 1, 1)
    images, tokens = torch.arange(3), torch.randint(4, 8, (3, 5, 6))
    plain = reward(images, tokens)
    assert plain.any()
    torch.testing.assert_close(reward.to(GPU)(images.to(GPU), tokens.to(GPU)).cpu(), plain)


def test_features(tiny_models, write_photos, tmp_path):
    models = {"detector": str(tiny_models / "detector"), "backbone": str(tiny_models / "siglip")}
    photos = {p.name: open_photo(p) for p in write_photos(tmp_path, 3).iterdir()}
    plain, found = (
        torch.cat([graph["cell"].x.float().flatten().cpu() for graph in extractor(photos)])
        for extractor in (
            RegionExtractor(
                RegionConfig(**models, size=32).recipe(), precision=precision, device=device
            )
            for device, precision in ((CPU, "fp32"), (GPU, "auto"))
        )
    )
    assert torch.cosine_similarity(found, plain, dim=0) > 0.99


@pytest.mark.parametrize(
    "settings",
    [[], ["--runtime.precision=fp16"], ["--runtime.compile=true", "--search.compile=true"]],
    ids=["auto", "fp16", "compiled"],
)
def test_every_stage_trains_through_the_command(cli, tmp_path, settings):
    flags = ["--pretrain.epochs=1", "--scst.epochs=1", "--model.duplex.enabled=true"]
    printed = cli("captioning", "train", "--config=synthetic", *flags, *settings, "--out", tmp_path)
    assert "training on cuda" in printed.err
    stages = {entry["stage"] for entry in Run(tmp_path, "captioning").read_log()}
    assert stages == {"pretrain", "xe", "scst"}
    assert json.loads(cli("captioning", "eval", tmp_path, "--json").out)["synthetic_verbs"] > 0.9


def test_the_chunked_graph_path(monkeypatch):
    monkeypatch.setattr(edgewise, "DEVICE_CHUNK", 4000)
    layer, x = GatedGCN(8, 16, 4), torch.randn(50, 8)
    edges = torch.randint(50, (2, 900)), torch.randint(4, (900,)), torch.randint(3, (900,))

    def run(device, half=False):
        own = copy.deepcopy(layer).to(device)
        with autocast(device, "auto" if half else "fp32"):
            out = own(x.to(device), *(part.to(device) for part in edges))
            value = (out * torch.linspace(-1, 2, 16, device=device)).sum()
            value = value + laplacian_loss(out, edges[0].to(device))
        value.backward()
        return torch.cat([p.grad.flatten() for p in own.parameters()]).cpu()

    torch.testing.assert_close(run(GPU), run(CPU), rtol=1e-3, atol=1e-3)
    assert torch.cosine_similarity(run(GPU, half=True), run(CPU), dim=0) > 0.98


def test_edges_labelled_in_a_batch(random_graph, table_run):
    graphs, labeller = [random_graph(boxes) for boxes in (5, 0, 9, 2)], load_labeller(table_run)
    labeller.model.config.predict.threshold = 0
    found = [graph[EDGE].score for graph in labeller.each(graphs)]
    labeller.model.network.to(CPU)
    torch.testing.assert_close(found, [labeller(g)[EDGE].score for g in graphs], atol=2e-3, rtol=0)


def test_motifs_trains_and_scores(cli, relation_run, relation_file):
    scores = cli("relgraph", "eval", relation_run, "--relations", relation_file, "--json").out
    assert json.loads(scores)["predicate_detection"]["motifs"]["recall"] > 0.95


def test_retrieval_trains_and_scores(cli, tmp_path):
    flags = ['--data=[{"synthetic": 1000}]', "--text.min_count=1", "--rank.epochs=4"]
    cli("captioning", "train", "--config=cedar_flickr8k", *flags, "--out", tmp_path)
    scores = json.loads(cli("captioning", "eval", tmp_path, "--json").out)
    assert min(score for name, score in scores.items() if name.endswith("R@10")) > 0.9


def test_the_example_plug_in(cli, tmp_path):
    example = Path(__file__).parents[2] / "examples/own_model"
    plugin = f"--plugin={example}.py"
    cli("captioning", "train", plugin, f"--config={example}.yaml", "--out", tmp_path)
    scores = json.loads(cli("captioning", "eval", tmp_path, plugin, "--json").out)
    assert scores["synthetic_verbs"] > 0.9
