from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from relgraph.runs.folder import Run
from relgraph.training.loop import fit
from relgraph.training.stage import RuntimeConfig, Stage, StageConfig, Term

IMAGES = 10


@dataclass
class Config:
    task: str = "toy"
    xe: StageConfig = field(default_factory=StageConfig)
    scst: StageConfig = field(default_factory=StageConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)


class Objective(nn.Module):
    """Least squares. Image ``n`` has ``n + 1`` rows, as captions have uneven numbers of words."""

    def __init__(self, dropout, on_step):
        super().__init__()
        self.model = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 2))
        self.on_step, self.steps = on_step, 0

    def forward(self, x):
        self.steps += 1
        total = (self.model(x) - 1).square().sum()
        changed = self.on_step(self.steps, total)
        return {"toy": Term(total if changed is None else changed, len(x))}


@pytest.fixture
def toy(train_toy, tmp_path):
    """As ``train_toy``, in ``tmp_path / name``."""
    return lambda name="run", **options: train_toy(tmp_path / name, **options)


@pytest.fixture(scope="session")
def train_toy():
    """Train a linear map in a folder: by default for 3 epochs of 4 steps.

    ``on_step(number, loss)`` may return another loss. ``scores`` are those of validation; without
    them, the score follows from the weights.
    """

    def train(
        folder,
        *,
        scores=None,
        on_step=lambda number, loss: None,
        stages=("xe",),
        dropout=0.5,
        data="the same",
        runtime=None,
        callback=None,
        samples=None,
        **changes,
    ):
        settings = StageConfig(**{"epochs": 3, "batch_size": 3, "lr": 0.1} | changes)
        config = Config(xe=settings, scst=settings, runtime=RuntimeConfig(**runtime or {}))
        torch.manual_seed(0)
        objective, rows = (
            Objective(dropout, on_step),
            [torch.randn(n + 1, 4) for n in range(IMAGES)],
        )
        model, given = objective.model, iter(scores or ())
        seen = SimpleNamespace(weights=[], batches=[], rows=rows, start=copy_of(model))

        def load(images):
            seen.batches.append(list(images))
            return torch.cat([rows[n] for n in images])

        def validate():
            seen.weights.append(copy_of(model))
            score = next(given) if scores else -(model(torch.cat(rows)) - 1).square().mean().item()
            return {} if score is None else {"score": score}

        with Run.begin(folder, config) as run:
            run.record("data", {"train": data, "val": "the same"})
            parts = (settings, model, objective, IMAGES, load, validate, "score")
            stages = [Stage(stage, *parts, samples=samples) for stage in stages]
            fit(stages, run, 0, config.runtime, callback)
        return seen

    return train


def copy_of(model):
    return {key: value.clone() for key, value in model.state_dict().items()}
