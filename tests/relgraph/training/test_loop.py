import signal
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from relgraph import InputError
from relgraph.runs.folder import Run
from relgraph.runs.tensors import load_tensors
from relgraph.training import Stage, StageConfig, Term, fit


def test_the_best_weights_are_kept(toy, tmp_path):
    seen, run = toy(scores=[1, 3, 2]), Run(tmp_path / "run", "toy")
    torch.testing.assert_close(run.read_weights(), seen.weights[1], rtol=0, atol=0)
    assert [entry["val"]["score"] for entry in run.read_log()] == [1, 3, 2]


def test_without_validation_the_last_weights_are_kept(toy, tmp_path):
    seen = toy(scores=[None] * 3, patience=1)
    torch.testing.assert_close(Run(tmp_path / "run", "toy").read_weights(), seen.weights[2])


def test_each_epoch_takes_every_image_once_in_a_new_order(toy):
    batches = toy().batches
    epochs = [[n for batch in batches[start : start + 4] for n in batch] for start in (0, 4, 8)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_a_stage_starts_from_the_best_weights_of_the_one_before(toy, tmp_path):
    def no_gradient_in_scst(number, loss):
        return loss * (number <= 12)

    seen = toy(stages=("xe", "scst"), scores=[1, 3, 2, 0, 0, 0], on_step=no_gradient_in_scst)
    assert not seen.weights[1]["1.bias"].equal(seen.weights[2]["1.bias"])
    for folder in ("run", "run/stages/xe"):
        kept = load_tensors(tmp_path / folder / "weights.safetensors")
        torch.testing.assert_close(kept, seen.weights[1], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("clip", [0.5, 1e6])
@pytest.mark.parametrize("accumulate", [1, 2, 5])
def test_steps_in_parts_equal_a_plain_loop_over_whole_batches(toy, accumulate, clip):
    settings = {"dropout": 0, "clip": clip, "weight_decay": 0.1, "warmup": 0, "decay": 0.5}
    whole = toy("whole", **settings)
    layer = nn.Linear(4, 2)
    layer.load_state_dict({key[2:]: value for key, value in whole.start.items()})
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, weight_decay=0.1)
    for step, images in enumerate(whole.batches):
        x = torch.cat([whole.rows[n] for n in images])
        adam.zero_grad()
        ((layer(x) - 1).square().sum() / len(x)).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), clip)
        for group in adam.param_groups:
            group["lr"] = 0.1 * 0.5 ** (step // 4)
        adam.step()

    parts = toy("parts", accumulate=accumulate, **settings)
    assert max(map(len, parts.batches)) == {1: 3, 2: 2, 5: 1}[accumulate]
    torch.testing.assert_close(parts.weights[-1], {"1.weight": layer.weight, "1.bias": layer.bias})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "epochs"), [([1, 3, 2, 2, 9, 9], 4), ([1, 0, 2, 0, 3, 0], 6), ([1] * 6, 3)]
)
def test_a_stage_ends_after_patience_epochs_without_a_gain(toy, scores, epochs):
    assert len(toy(scores=scores, epochs=6, patience=2).weights) == epochs
    assert not toy(scores=scores, epochs=6, patience=2).batches


@pytest.mark.parametrize(
    ("settings", "losses", "kept"),
    [
        ({"min_epochs": 2}, [0.1, 0.5, 0.4, 0.45, 0.41], 3),
        ({"min_gain": 0.01}, [0.5, 0.4, 0.395, 0.39], 4),
    ],
)
def test_early_epochs_and_small_gains_do_not_count(tmp_path, caplog, settings, losses, kept):
    config, left = StageConfig(epochs=9, patience=2, **settings), iter(losses)
    with caplog.at_level("INFO"):
        fit([own_stage(Tied(), config=config, validate=lambda: {"loss": next(left)})], tmp_path)
    assert not list(left)
    assert "ends early" in caplog.text and f"the weights of own epoch {kept}" in caplog.text


def test_a_run_that_recorded_no_min_epochs_resumes(tmp_path):
    fit([own_stage(Tied())], tmp_path)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    del config["stages"]["own"]["min_epochs"], config["stages"]["own"]["min_gain"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=r"min_epochs was 0, now 2"):
        fit([own_stage(Tied(), config=StageConfig(min_epochs=2))], tmp_path)
    fit([own_stage(model := Tied())], tmp_path)
    assert model.steps == 0


@pytest.mark.slow
def test_loader_workers_change_nothing(toy):
    alone, helped = toy("alone"), toy("helped", runtime={"workers": 1})
    assert not helped.batches
    torch.testing.assert_close(helped.weights, alone.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("decay", "rates"),
    [(None, [0.5, 1, 1, 0.8536, 0.5, 0.1464]), (0.5, [0.5, 1, 1, 1, 0.5, 0.5])],
)
def test_schedule(decay, rates):
    config = StageConfig(epochs=3, lr=1, warmup=0.34, decay=decay)
    assert [config.rate(step, 2) for step in range(6)] == pytest.approx(rates, abs=1e-4)


class Tied(nn.Module):
    """Two tied layers and a frozen one; the model is its own objective."""

    def __init__(self, stop_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.frozen, self.last = (nn.Linear(3, 3) for _ in range(3))
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.steps, self.stop_at = 0, stop_at

    def forward(self, batch):
        self.steps += 1
        if self.steps == self.stop_at:
            signal.raise_signal(signal.SIGINT)
        found = self.last(self.frozen(self.first(batch["x"])))
        return {"error": Term((found - 5).square().sum(), len(found))}


class Counting(torch.optim.Optimizer):
    """Keeps a plain number among its state, as many published optimisers do."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p -= group["lr"] * p.grad / self.state[p]["count"]


ROWS = torch.linspace(-1, 1, 24).view(8, 3)
OPTIMISERS = {
    "sgd": lambda ps: torch.optim.SGD(
        [{"params": ps[:1], "lr": 0.3}, {"params": ps[1:]}], 0.1, 0.9
    ),
    "fused": lambda ps: torch.optim.SGD(ps, 0.1, fused=True),
    "rmsprop": lambda ps: torch.optim.RMSprop(ps, 0.1, eps=1),
    "own": lambda ps: Counting(ps, 0.1),
}


def own_stage(model, name="own", config=None, **more):
    config = config or StageConfig(epochs=4, batch_size=8, clip=0.5, warmup=0, decay=0.5)
    return Stage(name, config, model, model, 8, lambda numbers: {"x": ROWS[numbers]}, **more)


@pytest.mark.slow
@pytest.mark.parametrize("make", OPTIMISERS.values(), ids=OPTIMISERS)
def test_any_optimiser_is_clipped_and_resumes_with_tied_and_frozen_weights(make, tmp_path):
    plain = Tied()
    optimizer = make([p for p in plain.parameters() if p.requires_grad])
    for _ in range(4):
        optimizer.zero_grad()
        (plain({"x": ROWS})["error"].total / 8).backward()
        assert nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] /= 2
    with pytest.raises(KeyboardInterrupt):
        fit([own_stage(Tied(stop_at=2), optimizer=make)], tmp_path)
    fit([own_stage(model := Tied(), optimizer=make)], str(tmp_path))
    assert model.steps == 2
    assert model.last.weight is model.first.weight
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_stage_thaws_only_what_it_froze_and_the_model_ends_with_the_best_weights(tmp_path):
    model, kept = Tied(), []

    def validate():
        kept.append(model.last.bias.clone())
        return {"loss": torch.tensor(abs(len(kept) - 2.0))}

    first = own_stage(model, "first", frozen=[model.frozen, model.last])
    fit([first, own_stage(model, validate=validate)], tmp_path)
    start = Tied().state_dict()
    assert load_tensors(tmp_path / "stages/first/weights.safetensors")["last.bias"].equal(
        start["last.bias"]
    )
    assert model.frozen.weight.equal(start["frozen.weight"])
    assert not model.frozen.weight.requires_grad
    assert model.last.bias.equal(kept[1])
    assert not kept[1].equal(kept[3])


def test_the_users_own_settings_are_checked_on_resuming(tmp_path):
    @dataclass
    class Own(StageConfig):
        margin: float = 1.0
        sizes: tuple = (1, 2)
        tag: str = "1"
        on: bool = False
        table: dict = field(default_factory=lambda: {"a": [[Path("b")]]})

    for _ in range(2):
        fit([own_stage(Tied(), config=Own(epochs=1))], tmp_path)
    with pytest.raises(InputError, match=r"\(stages.own.margin was 1.0, now 2.5\)"):
        fit([own_stage(Tied(), config=Own(epochs=1, margin=2.5))], tmp_path)


def test_parameters_that_would_not_be_saved_are_refused(tmp_path):
    stage = own_stage(Tied())
    stage.model = stage.model.first
    with pytest.raises(InputError, match="parameters outside its model"):
        fit([stage], tmp_path)


@pytest.mark.parametrize(
    ("monitor", "mode", "epoch"), [("val_loss", None, 1), ("mse", "min", 1), ("recall", None, 2)]
)
def test_the_direction_of_the_monitor(tmp_path, monitor, mode, epoch):
    model, kept = Tied(), []

    def validate():
        kept.append(model.last.bias.clone())
        return {monitor: [2, 1, 4, 3][len(kept) - 1]}

    fit([own_stage(model, validate=validate, monitor=monitor, mode=mode)], tmp_path)
    assert model.last.bias.equal(kept[epoch])


class TwoTerms(Tied):
    def forward(self, batch):
        sizes = self.first(batch["x"]).abs()
        terms = {"size": Term(sizes.sum(), sizes.numel(), 0.5), "shown": Term(sizes.max(), 1, 0)}
        return super().forward(batch) | terms


def test_validation_examples_give_the_objectives_loss_beside_the_scores(tmp_path):
    def train(name, **more):
        config = StageConfig(epochs=2, batch_size=3, lr=0.1)
        options = {"validate": lambda: {"score": 1}, "monitor": "score"} | more
        fit([own_stage(model := TwoTerms(), config=config, **options)], tmp_path / name)
        return model

    held_out = torch.randn(7, 3)
    model = train("run", val_images=7, load_val_batch=lambda numbers: {"x": held_out[numbers]})
    scores, terms = Run(tmp_path / "run", "own").read_log()[-1]["val"], model({"x": held_out})
    error, size = terms["error"].total.item() / 7, terms["size"].total.item() / 21
    assert scores.pop("shown") > 0
    expected = {"error": error, "size": size, "loss": error + size / 2, "score": 1}
    assert scores == pytest.approx(expected)
    torch.testing.assert_close(model.state_dict(), train("plain").state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="val_images needs load_val_batch"):
        train("neither", val_images=7)


def test_a_finished_stage_of_the_users_own_takes_more_epochs(tmp_path):
    for epochs, steps in (2, 2), (5, 3), (5, 0):
        fit([own_stage(model := Tied(), "v1.2", StageConfig(epochs=epochs))], tmp_path)
        assert model.steps == steps
    assert Run(tmp_path, "own").earlier_epochs("v1.2", 5) == [2]


def test_batches_that_are_augmented_at_random_resume_exactly(tmp_path):
    def train(folder, stop_at=None):
        stage = own_stage(Tied(stop_at))
        stage.load_batch = lambda numbers: {"x": ROWS[numbers] + torch.randn(8, 3)}
        fit([stage], tmp_path / folder)
        assert not stage.model.training
        return stage.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        train("broken", stop_at=2)
    for _ in range(2):  # the second time, it has finished
        torch.testing.assert_close(train("broken"), train("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Linear(3, 1), "must return {"), (nn.LazyLinear(1), "lazy layers")]
)
def test_an_objective_that_does_not_fit(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        fit([Stage("own", StageConfig(), model, model, 8, ROWS.__getitem__)], tmp_path)
