"""What the built-in tasks log as they train, and what of it stays out of an export."""

import json
import sys

import pytest
import torch

import captioning
import relgraph
from relgraph import InputError
from relgraph.runs.folder import Run

pytestmark = pytest.mark.slow

SCENES = {"data": [{"synthetic": 60}], "model.width": 16}


def test_a_captioner_shows_its_loss_and_samples_and_exports_no_sample(tmp_path, caplog):
    run, records = tmp_path / "run", []
    settings = SCENES | {"xe.epochs": 2, "scst.epochs": 1, "runtime.samples": 2}
    with caplog.at_level("INFO"):
        captioning.train_captioner("synthetic", run, settings=settings, callback=records.append)
    log = [record for record in records if record["kind"] == "epoch"]
    assert [entry["stage"] for entry in log] == ["xe", "xe", "scst"]
    assert log[0]["val"]["loss"] > log[1]["val"]["loss"] > 0 and log[2]["val"]["loss"] > 0
    [shown] = {tuple((s["image"], s["reference"]) for s in entry["samples"]) for entry in log}
    assert len(shown) == 2
    last = log[-1]["samples"][0]
    assert f"caption: {last['caption']} | reference: {last['reference']}" in caplog.text

    captioning.train_captioner(run, run, settings={"scst.epochs": 2})
    assert len(Run(run, "captioning").read_log()) == 4
    captioning.export(run, tmp_path / "shared")
    files = [*(tmp_path / "shared").iterdir(), *(run / "stages/xe").iterdir()]
    assert not [file for file in files if last["reference"].encode() in file.read_bytes()]
    assert not {"steps.jsonl", "extended.json"} & {file.name for file in files}
    with pytest.raises(InputError, match=r"nothing to resume; .* --init"):
        captioning.train_captioner(run, tmp_path / "shared", settings={"scst.epochs": 3})


def test_a_retriever_logs_its_validation_loss_and_takes_more_epochs(tmp_path):
    (config := tmp_path / "config.yaml").write_text("task: retrieval\ntext: {min_count: 1}")
    records = []
    for epochs in (1, 2):
        settings = SCENES | {"rank.epochs": epochs}
        captioning.train_retriever(
            config, tmp_path / "run", settings=settings, callback=records.append
        )
    assert [(r["kind"], r["epoch"]) for r in records] == [
        (kind, epoch) for epoch in (1, 2) for kind in ("step", "epoch")
    ]
    assert records[-1]["val"]["loss"] >= records[-1]["val"]["fused"] > 0


def test_a_relation_models_validation_loss_takes_new_classes_and_changes_no_weight(
    relation_file, tmp_path, monkeypatch
):
    (data := tmp_path / "data").mkdir()
    content = json.loads(relation_file.read_text())
    (data / "train.json").write_text(json.dumps(content))
    content["categories"][1]["name"] = "camel"
    for row in content["images"]:
        row["id"] += 1000
    for row in content["annotations"] + content["rel_annotations"]:
        row["image_id"] += 1000
    (data / "val.json").write_text(json.dumps(content))

    def train(name):
        records, settings = [], {"model.width": 8, "xe.epochs": 3}
        relgraph.train_relations(
            "motifs", tmp_path / name, relations=data, settings=settings, callback=records.append
        )
        return records[-1]["val"], Run(tmp_path / name, "relations").read_weights()

    scores, weights = train("run")
    assert scores["loss"] == pytest.approx(scores["predicate"] + scores["background"])
    monkeypatch.setattr("relgraph.training.loop.measure", lambda *_: {})
    plain_scores, plain_weights = train("plain")
    assert plain_scores.items() < scores.items()
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("program", "config"),
    [("captioning", "synthetic"), ("captioning", "cedar_flickr8k"), ("relgraph", "motifs")],
)
def test_a_missing_tracker_is_named_before_any_work(
    cli, relation_file, tmp_path, monkeypatch, program, config
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    data = ["--relations", relation_file] if program == "relgraph" else ["--data=[{synthetic: 9}]"]
    flags = ["--config", config, *data, "--out", tmp_path / "run", "--runtime.wandb", "true"]
    assert "pip install wandb" in cli(program, "train", *flags, status=1).err
    assert not (tmp_path / "run").exists()
