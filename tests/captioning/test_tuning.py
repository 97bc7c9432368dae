"""Going on from a trained captioner; and scoring from Python, with few images."""

import json
import re
import shutil

import pytest
import torch
import yaml

import captioning
import relgraph
from captioning import Captioner
from captioning.config import CrossEntropyConfig
from captioning.runs.trained import TrainedModel
from captioning.training import stages
from captioning.training.tuning import new_words_optimizer
from relgraph import InputError, RegionStore
from relgraph.settings import find_config
from relgraph.training.run import Run

pytestmark = pytest.mark.slow

COLOURS = ("red", "green", "blue")


def write(path, sentences):
    rows = (f"{number:02d}.png,{text}\n" for number, text in sentences.items())
    path.write_text("image,caption\n" + "".join(rows))
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_photos, region_flags):
    """A run that tells three colours apart."""
    root = tmp_path_factory.mktemp("tuning")
    write(root / "all.csv", {n: f"a {COLOURS[n % 3]} photo of the sky" for n in range(30)})
    settings = dict(zip((flag[2:] for flag in region_flags[::2]), region_flags[1::2], strict=True))
    settings |= {"model": {"width": 32, "feedforward": 32}, "graph.labeller": "spatial"}
    settings |= {"xe": {"epochs": 30, "batch_size": 4, "lr": 0.005}}
    data = {"captions": root / "all.csv", "photos": write_photos(root / "photos", 30)}
    captioning.train_captioner(
        "small", root / "run", **data, store=root / "store", settings=settings
    )
    relgraph.extract(root / "photos", root / "store")  # the test photos too
    relgraph.label(root / "store", model="spatial")
    return root


@pytest.fixture
def tune(cli, root, tmp_path):
    """The `few` recipe, on that run."""
    few = yaml.safe_load(find_config("few", "captioning").read_text())
    few |= {"base": str(root / "run"), "init": str(root / "run"), "data": []}
    (tmp_path / "few.yaml").write_text(yaml.safe_dump(few))

    def run(sentences, *flags, out="tuned", status=0):
        data = ["--captions", write(tmp_path / "own.csv", sentences), "--store", root / "store"]
        command = ["train", "--config", tmp_path / "few.yaml", *data, "--out", tmp_path / out]
        return cli("captioning", *command, *flags, status=status).err

    return run


def captions(run, root):
    return Captioner.load(run).caption_many(RegionStore(root / "store"))


SCARLET = {
    n: f"a {'green' if n % 3 else 'scarlet'} photo of the sky" for n in range(21) if n % 3 < 2
}


def test_it_learns_a_new_word_and_keeps_those_that_it_is_not_shown(tune, root, tmp_path):
    printed = tune(SCARLET, "--splits.val_share", 0.3)
    old, new = (Captioner.load(run).words for run in (root / "run", tmp_path / "tuned"))
    assert new == [*old, "scarlet"]
    said = [caption.split()[1] for caption in captions(tmp_path / "tuned", root)]
    assert said == ["scarlet", "green", "blue"] * 10
    before, after = re.search(r"4 held-out images: (.+) before, (.+) after", printed).groups()
    assert float(after) == pytest.approx(
        100 * captioning.evaluate(tmp_path / "tuned", split="val")["CIDEr"], abs=0.051
    )
    assert float(before) < float(after) and "too few for a reliable score" in printed


def test_it_stops_by_itself_but_not_before_min_epochs(tune, tmp_path, monkeypatch):
    losses = iter([0.1, 0.5, 0.4, 0.45, 0.41])
    monkeypatch.setattr(stages, "_validate_captions", lambda *_: {"loss": next(losses)})
    printed = tune(SCARLET, "--xe.min_epochs", 2, "--xe.patience", 2)
    assert "ends early" in printed and "the weights of xe epoch 3" in printed


def test_a_stopped_tuning_resumes_without_its_source(tune, root, tmp_path, monkeypatch):
    source = shutil.copytree(root / "run", tmp_path / "source")
    flags = ["--init", source, "--xe.epochs", 3]
    whole = tune(SCARLET, *flags, out="whole")
    validate, calls = stages._validate_captions, iter(range(9))

    def stop_once(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return validate(*arguments)

    monkeypatch.setattr(stages, "_validate_captions", stop_once)
    tune(SCARLET, *flags, status=130)
    shutil.rmtree(source)
    assert tune(SCARLET, *flags).splitlines()[-2] == whole.splitlines()[-2]
    weights = [Run(tmp_path / name, "captioning").read_weights() for name in ("whole", "tuned")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_that_an_earlier_few_began_resumes_under_that_name(cli, root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "old")
    command = ["train", "--config", "few", "--out", run]
    cli("captioning", *command, *own_data(root), status=1)
    (run / "terms.json").unlink()  # which earlier releases did not write
    assert "has finished 30 of 30" in cli("captioning", *command, *own_data(root)).err


def own_data(root):
    return ["--captions", root / "all.csv", "--photos", root / "photos", "--store", root / "store"]


def test_kept_english_words_do_not_make_another_language_english(tune, root, tmp_path):
    tune(dict.fromkeys(range(6), "a água do mar"), "--xe.epochs", 1, out="other")
    tune(dict.fromkeys(range(6), "a red photo"), "--xe.epochs", 1, out="same")
    kinds = [TrainedModel.load(tmp_path / run).vocabulary.english for run in ("other", "same")]
    assert kinds == [False, True]
    assert set(" ".join(captions(tmp_path / "other", root)).split()) <= {"a", "água", "do", "mar"}


def test_two_photos_leave_none_to_score(tune):
    assert "no image was held out" in tune({0: "a red photo", 1: "a sky"}, "--xe.epochs", 1)


@pytest.mark.parametrize("decoder", ["transformer", "lstm"])
def test_new_rows_move_as_adam_would_move_them_at_their_own_rate(build, decoder):
    part = build(decoder=decoder).decoder
    config = CrossEntropyConfig(lr=0.001, new_words_lr=0.05)
    optimizer = new_words_optimizer(list(part.parameters()), part, config, 8)
    tables = [part.get_parameter(name) for name in part.word_tables]
    halves = [[half.detach().clone().requires_grad_() for half in t.split(8)] for t in tables]
    rates = zip(zip(*halves, strict=True), (0.001, 0.05), strict=True)
    plain = torch.optim.Adam([{"params": list(own), "lr": lr} for own, lr in rates])
    for _ in range(3):
        for table, (old, new) in zip(tables, halves, strict=True):
            table.grad = torch.randn_like(table)
            old.grad, new.grad = table.grad.clone().split(8)
        optimizer.step()
        plain.step()
    torch.testing.assert_close(tables, list(map(torch.cat, halves)), atol=1e-4, rtol=0)


def test_evaluate_and_score_give_what_the_commands_print(cli, root, tmp_path):
    flags = ["--split", "train", "--search.max_words", 2, "--results", tmp_path / "results.json"]
    printed = cli("captioning", "eval", root / "run", *flags, "--json")
    found = captioning.evaluate(root / "run", split="train", search={"max_words": 2})
    assert found == json.loads(printed.out) and found["mean_length"] == 2
    assert found["CIDEr_low"] < found["CIDEr"] < found["CIDEr_high"]
    ends = f"is {100 * found['CIDEr_low']:.1f} to {100 * found['CIDEr_high']:.1f}"
    assert "26 images are too few" in printed.err and ends in printed.err
    rows = json.loads((tmp_path / "results.json").read_text())
    for results in (tmp_path / "results.json", {r["image_id"]: r["caption"] for r in rows}):
        assert captioning.score(results, root / "all.csv").items() <= found.items()
    with pytest.raises(InputError, match="at least one image"):
        captioning.score({}, root / "all.csv")


def test_many_images_get_no_warning(tmp_path, caplog):
    references = write(tmp_path / "many.csv", {n: f"photo number {n}" for n in range(200)})
    found = captioning.score({f"{n:02d}.png": "photo number 1" for n in range(200)}, references)
    assert "CIDEr_low" not in found and not caplog.text


def test_search_settings_hold_for_one_call(root):
    captioner, photo = Captioner.load(root / "run"), root / "photos/00.png"
    assert captioner.caption(photo, search={"max_words": 2}) == "a red"
    assert len(captioner.candidates(photo, search={"n_best": 3})) == 3
    assert captioner.explain(photo, search={"max_words": 2})["caption"] == "a red"
    assert captioner.caption_many([photo]) == ["a red photo of the sky"]
