"""The log of steps, the callback, samples and trackers."""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from relgraph import InputError
from relgraph.runs.folder import Run
from relgraph.training import StageConfig, loop

BOARD = {"tensorboard": True}


def crash_at(step):
    return lambda number, loss: 1 / 0 if number == step else None


def samples(count):
    return [{"image": n, "said": f"word {n}"} for n in range(count)]


def steps_of(tmp_path, name="run"):
    return list(map(json.loads, (tmp_path / name / "steps.jsonl").read_text().splitlines()))


def test_each_step_is_logged_with_its_own_loss_and_rate(toy, tmp_path):
    totals = []
    seen = toy(on_step=lambda _, loss: totals.append(loss.item()))
    steps, config = steps_of(tmp_path), StageConfig(epochs=3, lr=0.1)
    assert [(s["epoch"], s["step"]) for s in steps] == [(n // 4 + 1, n + 1) for n in range(12)]
    assert [s["lr"] for s in steps] == [config.rate(n, 4) for n in range(12)]
    rows = [sum(n + 1 for n in batch) for batch in seen.batches]
    assert [s["loss"]["toy"] * n for s, n in zip(steps, rows, strict=True)] == pytest.approx(totals)


def test_on_a_gpu_steps_are_read_several_at_a_time(toy, tmp_path, monkeypatch):
    class AsIfElsewhere(str):
        type = "cuda"

    class Trainer(loop.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.device = AsIfElsewhere("cpu")

    toy("cpu", batch_size=1, epochs=2)
    monkeypatch.setattr(loop, "Trainer", Trainer)
    monkeypatch.setattr(loop, "autocast", lambda *_: torch.no_grad())
    monkeypatch.setattr(loop, "CHECK_EVERY", 4)
    loader = loop.Loader
    monkeypatch.setattr(loop, "Loader", lambda stage, *_: loader(stage, 0, torch.device("cpu")))
    monkeypatch.setattr("relgraph.training.trainer.autocast", lambda *_: torch.enable_grad())
    logged = []
    toy(batch_size=1, epochs=2, on_step=lambda *_: logged.append(len(steps_of(tmp_path))))
    assert sorted(set(logged)) == [0, 1, 5, 9, 10, 13, 17]
    assert steps_of(tmp_path) == steps_of(tmp_path, "cpu")


def test_the_callback_gets_the_logs_lines_and_cannot_disturb_the_random_draws(toy, tmp_path):
    records = []
    toy(callback=lambda record: (records.append(record), torch.rand(9)), samples=samples)
    assert [record.pop("kind") for record in records] == (["step"] * 4 + ["epoch"]) * 3
    assert records[4::5] == Run(tmp_path / "run", "toy").read_log()
    assert records[4]["samples"][2] == {"image": "2", "said": "word 2"}
    toy("plain", runtime={"samples": 0}, samples=lambda _: 1 / 0)
    assert [record for record in records if "step" in record] == steps_of(tmp_path, "plain")


def test_samples_must_have_names(toy):
    with pytest.raises(InputError, match="samples must return a list of"):
        toy(samples=lambda _: ["a word"])


def test_a_linked_log_of_steps_is_not_written_through(toy, tmp_path):
    toy()
    (log := tmp_path / "run/steps.jsonl").rename(other := tmp_path / "other.jsonl")
    log.symlink_to(other)
    toy(epochs=4)
    assert (len(steps_of(tmp_path)), other.read_text().count("\n")) == (16, 12)


@pytest.mark.slow
@pytest.mark.parametrize("at_first", [None, BOARD])
def test_tensorboard_gets_everything_once_across_a_resume(toy, tmp_path, at_first):
    with pytest.raises(ZeroDivisionError):
        toy(stages=("xe", "scst"), runtime=at_first, on_step=crash_at(10))
    assert (tmp_path / "run/tensorboard").exists() == bool(at_first)
    toy(stages=("xe", "scst"), runtime=BOARD, samples=samples)
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), purge_orphaned_data=False).Reload()
    log = Run(tmp_path / "run", "toy").read_log()
    for tag, entries, part, name in (
        ("xe_loss/toy", log[:3], "loss", "toy"),
        ("scst_val/score", log[3:], "val", "score"),
    ):
        expected = [(entry["epoch"], pytest.approx(entry[part][name])) for entry in entries]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    rates = [(s["step"], pytest.approx(s["lr"])) for s in steps_of(tmp_path)[:12]]
    assert [(event.step, event.value) for event in events.Scalars("xe_step/lr")] == rates
    [*_, text] = events.Tensors("scst_samples/text_summary")
    assert (text.step, b"said: word 2" in text.tensor_proto.string_val[0]) == (3, True)
    assert not (tmp_path / "run/stages/xe/tensorboard").exists()


@pytest.mark.parametrize(
    ("name", "module"),
    [("tensorboard", "torch.utils.tensorboard"), ("wandb", "wandb"), ("mlflow", "mlflow")],
)
def test_a_missing_tracker_is_named_before_the_first_step(toy, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"runtime.{name} needs .*pip install {name}"):
        toy(runtime={name: True}, on_step=crash_at(1))


def fake_wandb(service):
    def init(id, **_):
        service.begin(id)
        return SimpleNamespace(log=log, define_metric=define, finish=service.end)

    def log(values, step):
        for name, value in values.items():
            if name in axes:
                service.add(name, values[axes[name]], value)
            elif name == "xe_samples":
                service.add(name, value["data"][0][0], value["data"][0][-1])

    def define(name, step_metric):
        axes[name] = step_metric

    axes, config = {}, SimpleNamespace(update=lambda values, **_: service.note(values))
    return SimpleNamespace(init=init, config=config, Table=dict)


def fake_mlflow(service):
    def start_run(run_id, **_):
        service.begin(run_id or f"run {len(service.runs)}")
        return get_run(service.id)

    def get_run(run_id):
        if run_id not in service.runs:
            raise LookupError(run_id)
        return SimpleNamespace(info=SimpleNamespace(run_id=run_id, lifecycle_stage="active"))

    def log_metrics(values, step, **_):
        for name, value in values.items():
            service.add(name, step, value)

    def log_dict(content, file):
        service.add(file.split("/")[0], int(file[-8:-5]), content["samples"][0]["said"])

    mlflow = MagicMock(start_run=start_run, get_run=get_run, log_metrics=log_metrics)
    mlflow.log_dict, mlflow.log_params, mlflow.end_run = log_dict, service.note, service.end
    mlflow.MlflowException, limits = LookupError, mlflow.utils.validation
    limits.MAX_PARAM_VAL_LENGTH = limits.MAX_PARAMS_TAGS_PER_BATCH = 100
    return mlflow


class Service:
    """What a tracker's server has been told. It stands behind Accelerate's real trackers."""

    def __init__(self, name):
        self.name, self.on = name, {name: True}
        self.runs, self.settings, self.id, self.down = {}, {}, None, False
        self.note = self.settings.update

    def begin(self, id):
        self.require_up()
        self.id, self.series = id, self.runs.setdefault(id, defaultdict(list))

    def add(self, name, number, value):
        self.require_up()
        self.series[name].append((number, value))

    def end(self):
        self.id = None

    def require_up(self):
        if self.down:
            raise ConnectionError("no answer")


@pytest.fixture(params=[("wandb", fake_wandb), ("mlflow", fake_mlflow)], ids=lambda p: p[0])
def service(request, monkeypatch):
    name, fake = request.param
    service = Service(name)
    monkeypatch.setitem(sys.modules, name, fake(service))
    return service


def assert_has_everything_once(service, tmp_path):
    steps, log = steps_of(tmp_path), Run(tmp_path / "run", "toy").read_log()
    assert service.series["xe_step/lr"] == [(s["step"], s["lr"]) for s in steps]
    assert service.series["xe_step/toy"] == [(s["step"], s["loss"]["toy"]) for s in steps]
    assert service.series["xe_val/score"] == [(e["epoch"], e["val"]["score"]) for e in log]
    assert service.id is None


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_resumed_run_continues_its_trackers_run(toy, tmp_path, service, from_the_start):
    with pytest.raises(ZeroDivisionError):
        toy(runtime=service.on if from_the_start else None, on_step=crash_at(8), samples=samples)
    assert len(service.runs) == from_the_start
    toy(runtime=service.on, samples=samples)
    toy(epochs=4, samples=samples)
    toy(epochs=5, runtime=service.on, samples=samples)
    assert len(service.runs) == 1 and service.settings["xe.lr"] == 0.1
    assert service.series["xe_samples"] == [(epoch, "word 0") for epoch in range(1, 6)]
    assert_has_everything_once(service, tmp_path)


def test_a_run_that_starts_again_gets_a_new_trackers_run(toy, tmp_path, service):
    with pytest.raises(ZeroDivisionError):
        toy(runtime=service.on, on_step=crash_at(3), lr=0.5)
    toy(runtime=service.on)
    assert len(service.runs) == 2
    assert_has_everything_once(service, tmp_path)


def test_a_tracker_that_fails_ends_no_training_and_catches_up(toy, tmp_path, service, caplog):
    toy(runtime=service.on, on_step=lambda number, _: setattr(service, "down", number > 5))
    assert caplog.text.count("gets no more of this run") == 1
    assert (len(service.series["xe_step/lr"]), len(steps_of(tmp_path))) == (5, 12)
    with pytest.raises(InputError, match=f"runtime.{service.name}: cannot start: no answer"):
        toy(runtime=service.on)
    service.down = False
    toy(runtime=service.on)
    assert_has_everything_once(service, tmp_path)


@pytest.mark.parametrize("service", [("mlflow", fake_mlflow)], indirect=True)
def test_another_mlflow_store_gets_the_whole_run(toy, tmp_path, service):
    toy(runtime=service.on)
    service.runs.clear()
    toy(runtime=service.on)
    assert_has_everything_once(service, tmp_path)
