"""A run's log as a picture."""

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relgraph.files import buffered
from relgraph.runs.folder import Run
from relgraph.training.stage import Stage

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Entry = Mapping[str, Any]

REDRAW_SECONDS = 30  # drawing takes longer than a tiny epoch


class Curves:
    """Keeps a run's picture up to date."""

    def __init__(self, run: Run, stages: Sequence[Stage]) -> None:
        self.run, self.stages = run, stages
        self.drawn: list[dict[str, Any]] = []
        self.drawn_at = time.monotonic()

    def after_epoch(self) -> None:
        if time.monotonic() - self.drawn_at >= REDRAW_SECONDS:
            self.update()

    def update(self) -> None:
        if (entries := self.run.read_log()) != self.drawn:
            self.draw(entries)
            self.drawn, self.drawn_at = entries, time.monotonic()

    def draw(self, entries: Sequence[Entry]) -> None:
        with buffered(self.run.path / "curves.png") as file:
            plot(entries, self.stages).savefig(file, format="png")


def plot(entries: Sequence[Entry], stages: Sequence[Stage]) -> "Figure":
    """Draw a row for each stage: its losses, the score that picks its weights, and the others."""
    from matplotlib.figure import Figure  # only training should wait for it

    stages = [stage for stage in stages if any(e["stage"] == stage.name for e in entries)]
    figure = Figure((13, 3.6 * len(stages)), dpi=100, layout="constrained")
    for stage, row in zip(stages, figure.subplots(len(stages), 3, squeeze=False), strict=True):
        epochs = [entry for entry in entries if entry["stage"] == stage.name]
        _draw_stage(row, epochs, stage.monitor, stage.seeks_low)
        for axes in row:
            axes.set_xlabel(f"{stage.name} epoch")
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_visible(bool(axes.lines))
            if axes.lines:
                place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
                axes.legend(fontsize="small", frameon=False, **place)
    return figure


def _draw_stage(row: Sequence["Axes"], entries: Sequence[Entry], monitor: str, low: bool) -> None:
    losses, picking, others = row
    scale, unit = (1, "") if low else (100, " \N{MULTIPLICATION SIGN}100")
    terms, scores = (_series(entries, part) for part in ("loss", "val"))
    terms.pop("gradient", None)
    losses.set_title("Losses (dashed: validation)", loc="left")
    picking.set_title(f"Validation {monitor}{unit}", loc="left")
    others.set_title(f"Other validation scores{unit}", loc="left")
    colours = {name: _line(losses, values, name).get_color() for name, values in terms.items()}
    for name, values in scores.items():
        if name == monitor:
            _line(picking, values, name, scale)
            kept = (min if low else max)(reversed(values), key=values.__getitem__)
            label = f"kept: epoch {kept},\n{scale * values[kept]:.4g}"
            picking.plot(kept, scale * values[kept], "*", color="C1", markersize=14, label=label)
        elif name in terms:
            _line(losses, values, "_nolegend_", linestyle="--", color=colours[name])
        elif "loss" in name:
            _line(losses, values, name, linestyle="--")
        elif max(values.values()) <= 1:  # a count or a length would flatten the shares
            _line(others, values, name, scale)


def _series(entries: Sequence[Entry], part: str) -> dict[str, dict[int, float]]:
    """Each name's values by epoch."""
    series: dict[str, dict[int, float]] = {}
    for entry in entries:
        for name, value in entry[part].items():
            series.setdefault(name, {})[entry["epoch"]] = value
    return series


def _line(
    axes: "Axes", values: Mapping[int, float], label: str, scale: int = 1, **style: Any
) -> Any:
    scaled = [scale * value for value in values.values()]
    return axes.plot(list(values), scaled, marker=".", label=label, **style)[0]
