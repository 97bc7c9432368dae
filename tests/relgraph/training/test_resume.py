import json
import math
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

from relgraph import InputError
from relgraph.runs.folder import Run
from relgraph.runs.tensors import load_tensors, read_position

BOTH = ("xe", "scst")
EVERY_STEP = {"checkpoint_seconds": 0}


class Stopped(Exception):
    pass


def stop(*_):
    raise Stopped


def at(step, action):
    return lambda number, loss: action(loss) if number == step else None


def outcome(folder):
    log = [entry | {"seconds": 0} for entry in Run(folder, "toy").read_log()]
    files = [*folder.rglob("*.safetensors"), *folder.rglob("steps.jsonl")]
    return log, {file.relative_to(folder): file.read_bytes() for file in files}


def place(folder):
    position = read_position(folder / "checkpoint.safetensors")
    return position.stage, position.epoch, position.step


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.fixture(scope="module")
def unbroken(train_toy, tmp_path_factory):
    """What a run of both stages saw, and its ``outcome``."""
    seen = train_toy(folder := tmp_path_factory.mktemp("unbroken"), stages=BOTH)
    seen.outcome = outcome(folder)
    return seen


@pytest.mark.parametrize("runtime", [None, EVERY_STEP])
@pytest.mark.parametrize("step", [1, 3, 5, 12, 13, 19])
def test_a_crash_costs_only_the_steps_since_the_last_checkpoint(
    toy, unbroken, tmp_path, step, runtime
):
    with pytest.raises(Stopped):
        toy(stages=BOTH, runtime=runtime, on_step=at(step, stop))
    saved = step - 1 if runtime else (step - 1) // 4 * 4
    assert toy(stages=BOTH).batches == unbroken.batches[saved:]
    assert outcome(tmp_path / "run") == unbroken.outcome


def test_a_crash_in_validation_costs_no_step_and_forgets_no_score(toy, tmp_path):
    toy("unbroken", scores=[3, 1, 2, 9], epochs=4, patience=2)
    with pytest.raises(StopIteration):
        toy(scores=[3, 1], epochs=4, patience=2)
    assert not toy(scores=[2, 9], epochs=4, patience=2).batches
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("step", "saved"), [(6, ("xe", 1, 2)), (16, ("scst", 0, 4))])
def test_a_signal_takes_effect_after_a_checkpoint(toy, unbroken, tmp_path, number, step, saved):
    with handled_by(number, stop):
        with pytest.raises(Stopped):
            toy(stages=BOTH, on_step=at(step, lambda _: signal.raise_signal(number)))
        assert signal.getsignal(number) is stop
    assert place(tmp_path / "run") == saved
    assert toy(stages=BOTH).batches == unbroken.batches[step:]
    assert outcome(tmp_path / "run") == unbroken.outcome


def test_a_second_ctrl_c_does_not_wait(toy, tmp_path):
    def twice(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        toy(on_step=at(6, twice))
    assert place(tmp_path / "run") == ("xe", 1, 0)


@pytest.mark.parametrize(
    ("room", "message"),
    [
        (200, r"checkpoint\.safetensors: .*last good copy is kept"),
        (20, r"steps\.jsonl: .*last checkpoint is kept"),  # which leaves half a line
    ],
)
def test_a_full_disk_leaves_the_last_good_checkpoint(toy, tmp_path, room, message):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(_):
        size = (tmp_path / "run/steps.jsonl").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + room, limits[1]))

    try:
        with pytest.raises(InputError, match=message):
            toy(runtime=EVERY_STEP, on_step=at(7, fill))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert place(tmp_path / "run") == ("xe", 1, 2)
    assert not list((tmp_path / "run").glob("*.tmp"))
    toy(), toy("unbroken")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda loss: loss * math.nan, "the loss toy"),
        (lambda loss: loss + math.inf, "the loss toy"),
        (lambda loss: (loss - loss.detach()).sqrt(), "the gradient"),
    ],
)
def test_what_is_not_finite_stops_the_run_and_spoils_nothing(toy, tmp_path, fault, named):
    with pytest.raises(InputError, match=f"{named} is not finite in epoch 2"):
        toy(runtime=EVERY_STEP, on_step=at(7, fault))
    assert place(tmp_path / "run") == ("xe", 1, 2)
    for file in ("checkpoint", "weights"):
        tensors = load_tensors(tmp_path / "run" / f"{file}.safetensors")
        assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_a_score_that_is_not_finite_never_picks_the_weights(toy, tmp_path):
    with pytest.raises(InputError, match="validation score is not finite"):
        toy(scores=[math.inf])
    assert not (tmp_path / "run" / "weights.safetensors").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 9, "lr": 0.2}, r"xe\.epochs was 3, now 9; xe\.lr was 0\.1, now 0\.2"),
        ({"data": "other"}, r"data has changed.*data\.json: see train\)"),
    ],
)
def test_a_change_is_named_once_training_has_begun(toy, tmp_path, change, message):
    with pytest.raises(Stopped):
        toy(**change, on_step=at(1, stop))
    toy()
    before = {file: file.read_bytes() for file in (tmp_path / "run").glob("[!.]*")}
    with pytest.raises(InputError, match=message):
        toy(**change)
    assert {file: file.read_bytes() for file in before} == before
    assert not toy(runtime={"precision": "fp32"}).batches


def steps_of(folder):
    return list(map(json.loads, (folder / "steps.jsonl").read_text().splitlines()))


def test_more_epochs_follow_the_longer_runs_cosine_after_a_warmup(toy, tmp_path):
    toy("long", epochs=8, warmup=0.25), toy(warmup=0.25)
    before, long = steps_of(tmp_path / "run"), [s["lr"] for s in steps_of(tmp_path / "long")]
    assert len(toy(epochs=8, warmup=0.25).batches) == 20
    steps = steps_of(tmp_path / "run")
    assert steps[:12] == before and [s["step"] for s in steps] == list(range(1, 33))
    shares = [step["lr"] / rate for step, rate in zip(steps[12:], long[12:], strict=True)]
    assert shares == pytest.approx([0.2, 0.4, 0.6, 0.8] + [1] * 16)
    assert not toy(epochs=8, warmup=0.25).batches


def test_with_decay_added_epochs_go_on_as_if_planned(toy, tmp_path):
    for name, epochs in ("run", 2), ("run", 5), ("long", 5):
        toy(name, epochs=epochs, decay=0.5, warmup=0)
    (log, files), (long_log, long_files) = (outcome(tmp_path / n) for n in ("run", "long"))
    assert log == long_log
    assert files[Path("weights.safetensors")] == long_files[Path("weights.safetensors")]


@pytest.mark.parametrize(("stopped", "step"), [(3, 7), (5, 1), (5, 3), (7, 6)])
def test_added_epochs_resume_exactly_whenever_they_were_added(toy, tmp_path, stopped, step):
    for epochs in (3, 5, 7):
        toy("unbroken", epochs=epochs, warmup=0.3)
        with pytest.raises(Stopped) if epochs == stopped else nullcontext():
            crash = at(step if epochs == stopped else None, stop)
            toy(epochs=epochs, warmup=0.3, runtime=EVERY_STEP, on_step=crash)
    toy(epochs=7, warmup=0.3)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_a_kill_before_the_config_has_the_added_epochs_leaves_no_trace(toy, tmp_path, monkeypatch):
    toy(), toy("unbroken"), toy("unbroken", epochs=6)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Run, "save_config", stop)
        toy(epochs=5)
    toy(), toy(epochs=6)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_added_epochs_replace_the_best_weights_only_by_better_ones(toy, tmp_path):
    best, run = toy(scores=[1, 5, 2]).weights[1], Run(tmp_path / "run", "toy")
    toy(epochs=5, scores=[4, 3])
    torch.testing.assert_close(run.read_weights(), best, rtol=0, atol=0)
    best = toy(epochs=7, scores=[6, 0]).weights[0]
    torch.testing.assert_close(run.read_weights(), best, rtol=0, atol=0)


def test_more_epochs_renew_the_patience_once(toy):
    assert len(toy(epochs=9, patience=2, scores=[3, 1, 1]).weights) == 3
    assert len(toy(epochs=10, patience=2, scores=[2, 2, 2]).weights) == 2
    assert not toy(epochs=10, patience=2).batches


def test_a_stage_in_progress_and_one_to_come_can_both_get_more_epochs(toy, tmp_path):
    with pytest.raises(Stopped):
        toy(stages=BOTH, on_step=at(6, stop))
    toy(stages=BOTH, epochs=4), toy("long", stages=BOTH, epochs=4)
    rates, planned = ([s["lr"] for s in steps_of(tmp_path / name)] for name in ("run", "long"))
    assert rates[12:] == planned[12:] and rates[11] < planned[11]


@pytest.mark.parametrize(
    ("epochs", "message"),
    [
        (2, r"xe\.epochs was 3, now 2, and can only be raised"),
        (4, r"but scst has already begun; raise scst\.epochs instead, or .*stages.xe"),
        (0, "other settings"),
    ],
)
def test_epochs_that_cannot_change_are_refused(toy, tmp_path, epochs, message):
    toy(stages=BOTH)
    before = {file: file.read_bytes() for file in (tmp_path / "run").glob("?*.*")}
    with pytest.raises(InputError, match=message):
        toy(stages=BOTH, epochs=epochs)
    assert {file: file.read_bytes() for file in (tmp_path / "run").glob("?*.*")} == before


def test_two_runs_cannot_write_one_folder(toy, tmp_path):
    refusals = []

    def second_run(_):
        with pytest.raises(InputError, match="another process is training this run") as refusal:
            toy(dropout=0)
        refusals.append(refusal)

    toy(dropout=0, on_step=at(6, second_run)), toy("alone", dropout=0)
    assert refusals
    assert outcome(tmp_path / "run") == outcome(tmp_path / "alone")


def test_other_folders_are_left_alone(toy, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        toy(".")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is damaged"),
        (lambda file: file.unlink(), "has weights but nothing to resume"),
    ],
)
def test_without_a_sound_checkpoint_the_weights_are_not_trained_over(
    toy, tmp_path, damage, message
):
    toy()
    weights = (tmp_path / "run" / "weights.safetensors").read_bytes()
    damage(tmp_path / "run" / "checkpoint.safetensors")
    with pytest.raises(InputError, match=message):
        toy()
    assert (tmp_path / "run" / "weights.safetensors").read_bytes() == weights
