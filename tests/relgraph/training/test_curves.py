import pytest
from PIL import Image

from relgraph.training import Stage, curves


def crash_at(step):
    return lambda number, loss: 1 / 0 if number == step else None


def lines(axes):
    return {line.get_label(): line.get_xydata().tolist() for line in axes.lines}


def test_the_plot_shows_the_log_and_the_kept_epoch():
    entries = [
        {"stage": "pretrain", "epoch": 1, "loss": {"mrm": 3}, "val": {"mrm": 4, "loss": 5}},
        {"stage": "pretrain", "epoch": 2, "loss": {"mrm": 2}, "val": {"mrm": 6, "loss": 7}},
        {"stage": "xe", "epoch": 1, "loss": {"xe": 2, "gradient": 90}, "val": {"CIDEr": 1.5}},
        {"stage": "xe", "epoch": 2, "loss": {"xe": 1}, "val": {"CIDEr": 1.5, "Bleu_4": 0.25}},
        {"stage": "xe", "epoch": 3, "loss": {"xe": 1}, "val": {"CIDEr": 1, "mean_length": 9}},
        {"stage": "scst", "epoch": 1, "loss": {"rl": -1}, "val": {}},
    ]
    monitors = {"pretrain": "loss", "xe": "CIDEr", "scst": "CIDEr", "not begun": "loss"}
    stages = [Stage(name, *[None] * 5, monitor=monitor) for name, monitor in monitors.items()]
    figure = curves.plot(entries, stages)
    assert [lines(axes) for axes in figure.axes if axes.get_visible()] == [
        {"mrm": [[1, 3], [2, 2]], "_nolegend_": [[1, 4], [2, 6]]},
        {"loss": [[1, 5], [2, 7]], "kept: epoch 1,\n5": [[1, 5]]},
        {"xe": [[1, 2], [2, 1], [3, 1]]},
        {"CIDEr": [[1, 150], [2, 150], [3, 100]], "kept: epoch 2,\n150": [[2, 150]]},
        {"Bleu_4": [[2, 25]]},
        {"rl": [[1, -1]]},
    ]


def test_a_run_gets_its_picture(toy, tmp_path, draw_curves, monkeypatch):
    monkeypatch.setattr(curves.Curves, "draw", draw_curves)
    toy()
    with Image.open(tmp_path / "run/curves.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(("pause", "expected"), [(0, [1, 2, 2, 3, 4, 5, 6]), (1e9, [2, 3, 6])])
def test_it_is_drawn_on_resuming_after_each_stage_and_at_times_between(
    toy, monkeypatch, pause, expected
):
    drawn = []
    monkeypatch.setattr(curves.Curves, "draw", lambda _, entries: drawn.append(len(entries)))
    monkeypatch.setattr(curves, "REDRAW_SECONDS", pause)
    with pytest.raises(ZeroDivisionError):
        toy(stages=("xe", "scst"), on_step=crash_at(10))
    toy(stages=("xe", "scst"))
    assert drawn == expected
