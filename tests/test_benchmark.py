"""That the benchmark runs and reports. Nothing here judges a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from captioning.models.gcn_lstm import spatial_edges

pytestmark = pytest.mark.slow

TOOLS = Path(__file__).parents[1] / "tools"


def benchmark(*arguments):
    command = [sys.executable, TOOLS / "benchmark.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=600)


def test_json_has_a_row_for_each_task():
    few = ["--batch=1", "--repeats=1", "--precision=fp32", "--device=cpu"]
    done = benchmark("--json", "--model=updown", "--task", "xe", "beam", *few)
    assert done.returncode == 0, done.stderr
    _, *rows = json.loads(done.stdout)
    assert [(row["model"], row["task"], row["precision"], row["ratio"]) for row in rows] == [
        ("updown", "xe", "fp32", None),
        ("updown", "beam", "fp32", None),
    ]
    assert [row["synchronisations"] for row in rows] == [0, 5]
    assert all(row["parameters"] > 4e7 and row["matmul_share"] > 0 for row in rows)


def test_the_table_gives_the_geometric_mean_of_the_model_rows(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from benchmarking.report import markdown

    sizes = {"precision": "fp32", "parameters": 2e6, "peer_parameters": 3e6}
    rows = [
        {"model": model, "task": task, "ratio": ratio, **sizes}
        for model, task, ratio in [
            ("updown", "xe", 2),
            ("aoanet", "beam", 8),
            ("cider", "reward", 99),
        ]
    ]
    text = markdown("A machine.", rows)
    assert "| AoANet | beam search | fp32 | 8.0x |" in text
    assert "over 2 model rows: 4.0x in geometric mean, and at least 2.0x" in text
    assert "Up-Down 2.0M (peer 3.0M)" in text


def test_a_batch_gets_its_spatial_edges_without_a_wait(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from benchmarking.counter import counting

    boxes = torch.tensor([[[0.0, 0, 9, 9], [1, 1, 5, 5], [1, 2, 5, 6]]])
    with counting() as counts:
        *_, real = spatial_edges(boxes, torch.tensor([[False, True, True]]))
    assert (real.sum(), counts.synchronisations) == (2, 0)


def test_the_counter_tells_views_kernels_and_waits_apart(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from benchmarking.counter import counting

    x = torch.arange(6)
    with counting() as counts:
        y = x.view(2, 3) + 1  # a view and a kernel
        y[y > 2]  # two kernels, and a wait for the size
        x[x]  # a kernel
        y.cpu().nonzero().tolist()  # one wait; the rest is the host's work
    assert (counts.kernels, counts.synchronisations) == (4, 2)
    assert counts.operations == 5
