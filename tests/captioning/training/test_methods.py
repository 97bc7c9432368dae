"""Stages, warm starts, DUPLEX, rewards and decoding, as a user reaches them."""

import json

import pytest
from pycocotools.coco import COCO

import captioning.cli
import relgraph.cli
from captioning import Captioner, train_captioner
from captioning.config import CaptionConfig
from captioning.data.synthetic import QUEUED, synthetic_set
from captioning.training.self_critical import SelfCritical
from relgraph import EDGE, InputError, RegionStore
from relgraph.graph import box_names
from relgraph.runs.folder import Run
from relgraph.runs.settings import load_config

pytestmark = pytest.mark.slow

COLOURS = ("red", "green", "blue")
IDS = range(15)
RIGHT = [f"a {COLOURS[i % 3]} thing" for i in IDS]


def write_captions(path, texts):
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in IDS]
    annotations = [{"id": i, "image_id": i, "caption": text} for i, text in enumerate(texts)]
    path.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations}))
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_features):
    """A store, its captions, and a run of all three stages from one config."""
    root = tmp_path_factory.mktemp("methods")
    features, store = write_features(root / "a.tsv", IDS), str(root / "store")
    assert relgraph.cli.main(["import", str(features), "--out", store]) == 0
    config = {
        "data": [{"captions": str(write_captions(root / "coco.json", RIGHT)), "store": store}],
        "graph": {"labeller": "spatial"},
        "text": {"min_count": 1, "max_words": 6},
        "search": {"max_words": 6},
        "model": {"decoder": "lstm", "width": 32, "feedforward": 32, "feature_dropout": 0},
        "pretrain": {"epochs": 1},
        "xe": {"epochs": 12, "batch_size": 4, "lr": 0.01},
        "scst": {"epochs": 1},
    }
    (root / "config.yaml").write_text(json.dumps(config))
    command = ["train", "--config", str(root / "config.yaml"), "--out", str(root / "run")]
    assert captioning.cli.main(command) == 0
    return root


@pytest.fixture
def caption(cli, root):
    def run(*flags, models=(root / "run",), key="caption"):
        chosen = [f"--model={model}" for model in models]
        printed = cli("captioning", "caption", "--store", root / "store", *chosen, "--json", *flags)
        return [row[key] for row in json.loads(printed.out)]

    return run


@pytest.fixture
def train_on(cli, root, tmp_path):
    """Start from the trained run, with its settings."""

    def run(*flags):
        start = ["--config", root / "run", "--init", root / "run", "--out", tmp_path / "new"]
        stages = ["--pretrain.epochs", 0, "--xe.epochs", 1, "--scst.epochs", 0]
        return tmp_path / "new", cli("captioning", "train", *start, *stages, *flags).err

    return run


def read_log(path):
    return Run(path, "captioning").read_log()


def test_one_config_runs_three_stages_and_keeps_each(cli, root, caption):
    stages = [entry["stage"] for entry in read_log(root / "run")]
    assert stages == ["pretrain", *["xe"] * 12, "scst"]
    assert caption() == caption(models=[root / "run/stages/xe"]) == RIGHT
    assert (
        json.loads(cli("captioning", "eval", root / "run/stages/xe", "--json").out)["Bleu_3"] == 1
    )


def test_a_run_keeps_its_words_and_adds_new_ones(cli, root, train_on, caption, tmp_path):
    other = write_captions(tmp_path / "other.json", [f"zebra zebra {text} ant" for text in RIGHT])
    run, printed = train_on("--captions", other, "--xe.lr", 1e-9)
    assert "knows 5 of the 7 words" in printed
    old, new = (Run(path, "captioning").read("vocabulary")["words"] for path in (root / "run", run))
    assert new == [*old, "zebra", "ant"]
    assert caption(models=[run]) == RIGHT
    assert "another vocabulary" in cli("captioning", "eval", root / "run", run, status=1).err


def test_duplex_is_attached_to_a_trained_run(train_on, caption):
    run, printed = train_on("--model.duplex.enabled", "true", "--xe.lr", 1e-9, "--scst.epochs", 1)
    assert "new weights in refiner" in printed
    assert [(e["stage"], "aux" in e["loss"]) for e in read_log(run)] == [
        ("xe", True),
        ("scst", True),
    ]
    fusions = ("primary", "fixed", "entropy", "kl")
    best = [
        caption("--search.fusion", fusion, "--search.n_best", 2, models=[run], key="candidates")
        for fusion in fusions
    ]
    assert [found[0]["caption"] for found in best[0]] == RIGHT
    assert len({found[0][0]["score"] for found in best}) == len(fusions)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_that_read_references_resumes_only_as_it_began(cli, tmp_path, interrupt, recorded):
    flags = ["--data=[{synthetic: 9}]", "--text.min_count=1", "--model.width=8"]
    flags += ["--xe.epochs=1", "--scst.epochs=1", "--search.max_words=3"]
    earlier = ["--config=flickr8k_updown", "--model.duplex.enabled=true", "--scst.weights.xe=0.05"]
    old, new = tmp_path / "old", tmp_path / "new"
    interrupt(SelfCritical, "forward", 0)
    earlier.append("--model.duplex.context=target")
    cli("captioning", "train", *earlier, *flags, "--out", old, status=130)
    begun = (old / "config.yaml").read_text()
    if not recorded:
        (old / "config.yaml").write_text(begun.replace("    context: target\n", ""))
    shipped = ["captioning", "train", "--config=flickr8k_updown_duplex", *flags]
    refusal = cli(*shipped, "--out", old, status=1).err
    assert "context was target, now draft" in refusal and f"`--config {old}`" in refusal
    cli("captioning", "train", "--config", old, "--out", old)
    assert (old / "config.yaml").read_text() == begun
    cli(*shipped, "--out", new)
    last = [read_log(run)[-1] for run in (old, new)]
    assert [(e["stage"], "revised_reward" in e["loss"]) for e in last] == [
        ("scst", False),
        ("scst", True),
    ]


def test_duplex_on_a_run_that_recorded_an_unused_context_reads_drafts(cases):
    recorded = cases.parent / "formats" / "run-3" / "captioner" / "config.yaml"
    assert "context: target" in recorded.read_text()
    config = load_config(CaptionConfig, recorded, {"model.duplex.enabled": True})
    assert config.model.duplex.reads_drafts


def test_a_reference_as_context_keeps_its_meaning(train_on):
    flags = "--model.duplex.enabled=true", "--scst.epochs=1", "--scst.reward_revisions=true"
    run, printed = train_on(*flags, "--model.duplex.context=target")
    assert "no revision is rewarded" in printed
    assert {"aux", "revised_reward"} & read_log(run)[-1]["loss"].keys() == {"aux"}


def test_a_share_of_the_captions_leaves_every_image_to_pretraining(cli, root, tmp_path):
    unique = write_captions(tmp_path / "unique.json", [f"w{'x' * number}" for number in IDS])
    flags = ["--config", root / "config.yaml", "--captions", unique, "--xe.epochs=1"]
    flags += ["--scst.epochs=0", "--pretrain.batch_size=1", "--xe.batch_size=1"]
    words = []
    for number, (shares, steps) in enumerate([("[0,0.2]", 2), ("[0.2,1]", 9)]):
        out = tmp_path / str(number)
        cli("captioning", "train", *flags, "--splits.captioned", shares, "--out", out)
        assert [entry["steps"] for entry in read_log(out)] == [11, steps]
        words += Run(out, "captioning").read("vocabulary")["words"]
    assert len(words) == len(set(words)) == 11
    for shares in ("[0.1]", "[0.5,0.5]", "[0,10]"):
        printed = cli(
            "captioning", "train", *flags, f"--splits.captioned={shares}", "--out", out, status=1
        )
        assert "two rising shares" in printed.err


def test_a_pretrained_start_brings_no_word_frequencies_from_its_captions(cli, root, tmp_path):
    flags = ["train", "--config", root / "config.yaml", "--scst.epochs=0"]
    cli("captioning", *flags, "--xe.epochs=0", "--out", tmp_path / "regions")
    flags += ["--pretrain.epochs=0", "--xe.epochs=1", "--xe.lr=1e-9", "--splits.captioned=[0,0.2]"]
    cli("captioning", *flags, "--out", tmp_path / "fresh")
    cli("captioning", *flags, "--init", tmp_path / "regions", "--out", tmp_path / "started")
    regions, fresh, started = (
        Run(tmp_path / name, "captioning").read_weights()
        for name in ("regions", "fresh", "started")
    )
    for name, like in ("decoder.output.bias", fresh), ("encoder.implicit.feature.weight", regions):
        assert started[name].allclose(like[name], atol=1e-6)


def test_a_queue_is_named_along_its_edges_and_its_last_thing_decides_the_verb(tmp_path):
    store, images = synthetic_set(20, tmp_path, "queues")
    for graph, image in zip(store, images, strict=True):
        names, pairs = box_names(graph), graph[EDGE].edge_index.t().tolist()
        after = {names[first]: names[second] for first, second in pairs}
        [thing] = set(names) - set(after.values())
        verb, _, _, *things, _, last = image.captions[0].split()
        for said in things:
            assert said == thing
            thing = after[thing]
        assert (last, verb) == (thing, QUEUED[thing])
    with pytest.raises(InputError):
        synthetic_set(20, tmp_path)


def test_an_ensemble_hears_each_of_its_runs(cli, root, train_on, caption):
    first, (second, _) = root / "run", train_on("--model.decoder", "gru")
    alone, twice, both, swapped = (
        caption("--search.n_best", 2, models=models, key="candidates")[0][0]["score"]
        for models in ([first], [first, first], [first, second], [second, first])
    )
    assert twice == pytest.approx(alone, abs=1e-5)
    assert both == pytest.approx(swapped, abs=1e-5)
    assert both < alone - 0.01
    assert "2 test images" in cli("captioning", "eval", first, second).out


def test_n_best_is_the_same_from_python(root, caption):
    found = caption("--search.beam_size", 4, "--search.n_best", 3, key="candidates")[1]
    texts, scores = ([one[key] for one in found] for key in ("caption", "score"))
    assert (texts[0], len(set(texts)), scores) == (RIGHT[1], 3, sorted(scores, reverse=True))
    captioner = Captioner.load(root / "run", search={"beam_size": 4, "n_best": 3})
    assert [text for text, _ in captioner.candidates(RegionStore(root / "store")[1])] == texts


def test_sampling_and_length_flags(caption):
    hot = ["--search.method", "sample", "--search.temperature", 5]
    assert caption(*hot) == caption(*hot) != caption(*hot, "--search.seed", 1)
    assert caption(*hot) != RIGHT
    assert caption(*hot, "--search.top_k", 1) == caption(*hot, "--search.top_p", 0.01) == RIGHT
    for text in caption("--search.min_words", 5, "--search.repeat_ngram", 1):
        assert sorted(text.split()) == sorted(["a", "thing", *COLOURS])


def test_pycocotools_loads_the_results(cli, root, tmp_path):
    results = tmp_path / "results.json"
    scores = json.loads(cli("captioning", "eval", root / "run", "--results", results, "--json").out)
    assert (scores["mean_length"], scores["bad_endings"]) == (3, 0)
    rows = COCO(root / "coco.json").loadRes(str(results)).dataset["annotations"]
    assert len(rows) == 2
    assert all(row["caption"] == RIGHT[row["image_id"]] for row in rows)


def test_a_users_reward_steers_the_model(root, caption, tmp_path):
    def one_word(captions, references):
        assert all(texts[0] in RIGHT for _, texts in zip(captions, references, strict=True))
        return [-len(text.split()) for text in captions]

    settings = {"init": root / "run", "pretrain.epochs": 0, "xe.epochs": 0}
    settings |= {"scst": {"epochs": 10, "lr": 0.01, "samples": 16, "temperature": 1.5}}
    settings |= {"splits.train": ["train", "val"]}
    train_captioner(root / "run", tmp_path / "short", settings=settings, reward=one_word)
    assert max(len(text.split()) for text in caption(models=[tmp_path / "short"])) == 1
    with pytest.raises(InputError, match="one finite number for each caption"):
        train_captioner(root / "run", tmp_path / "bad", settings=settings, reward=lambda *_: [1])
