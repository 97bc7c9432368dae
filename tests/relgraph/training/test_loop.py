import json
import math
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from relgraph import InputError
from relgraph.training.config import StageConfig
from relgraph.training.loop import Stage, Term, fit, warmup_cosine
from relgraph.training.run import Run, load_tensors


@dataclass
class Config:
    task: str = "toy"
    xe: StageConfig = field(default_factory=lambda: StageConfig(epochs=4, batch_size=3, lr=0.1))


class Objective(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.model, self.scale = nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), scale

    def forward(self, x):
        return {"toy": Term(self.scale * self.model(x).square().sum(), len(x))}


def train(path, scores, scale=1.0):
    """Train until the validation scores run out, and return the weights after each epoch."""
    torch.manual_seed(0)
    objective, x, scores, history = Objective(scale), torch.randn(10, 4), iter(scores), []

    def validate():
        history.append({key: value.clone() for key, value in objective.model.state_dict().items()})
        score = next(scores)
        return {} if score is None else {"score": score}

    config = Config()
    stage = Stage("xe", config.xe, objective.model, objective, 10, x.__getitem__, validate, "score")
    fit(stage, Run.begin(path, config), seed=0)
    return history


def test_the_best_weights_are_kept(tmp_path):
    history = train(tmp_path, [1, 3, 2, 0])
    torch.testing.assert_close(load_tensors(tmp_path / "weights.safetensors"), history[1])
    log = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [entry["val"]["score"] for entry in log] == [1, 3, 2, 0]


def test_without_validation_the_last_weights_are_kept(tmp_path):
    history = train(tmp_path, [None] * 4)
    torch.testing.assert_close(load_tensors(tmp_path / "weights.safetensors"), history[-1])


def test_resuming_repeats_an_unbroken_run(tmp_path):
    unbroken = train(tmp_path / "a", [1, 3, 2, 0])
    with pytest.raises(StopIteration):
        train(tmp_path / "b", [1, 3])
    torch.testing.assert_close(train(tmp_path / "b", [2, 0]), unbroken[2:], rtol=0, atol=0)
    assert len({(tmp_path / run / "weights.safetensors").read_bytes() for run in "ab"}) == 1
    assert train(tmp_path / "b", []) == []


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="not finite"):
        train(tmp_path, [1], scale=math.nan)
    assert not (tmp_path / "weights.safetensors").exists()


def test_settings_may_change_only_until_training_begins(tmp_path):
    Run.begin(tmp_path, Config(xe=StageConfig(epochs=9)))
    train(tmp_path, [0] * 4)
    with pytest.raises(InputError, match=r"xe\.epochs was 4, now 9"):
        Run.begin(tmp_path, Config(xe=StageConfig(epochs=9)))


def test_other_folders_are_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        Run.begin(tmp_path, Config())
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_schedule():
    rates = [warmup_cosine(step, 6, warmup=0.34) for step in range(6)]
    assert rates == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)
