"""A summary as Markdown and JSON, and a picture of each group's scores and trainings."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from captioning.config import Split
from experimenting.plan import Plan
from experimenting.summary import PLATEAU_EPOCHS, PLATEAU_GAIN, summarise
from relgraph.intervals import RESAMPLES
from relgraph.io.outputs import MARK, require_free, write_output

COLUMNS = (
    *("variant", "seeds", "steps", "minutes", "CIDEr-D", "by seed", "against", "difference"),
    *("by seed", "BLEU-4", "ROUGE-L", "words"),
)
LEGEND = f"""Scores are times 100, and means over seeds. Brackets hold 95% intervals from \
{RESAMPLES:,} resamples of the images; they leave out the spread between seeds, which stands \
beside them. A difference is in CIDEr-D, paired by image and seed, and bold if its interval \
excludes 0. **Short** marks a run without a validation plateau: its last {PLATEAU_EPOCHS} epochs \
gained over {100 * PLATEAU_GAIN:g} CIDEr-D, or its last stage had no more epochs than that."""

Rows = Mapping[str, Any]


def require_room(plan: Plan, split: Split, out: Path, overwrite: bool) -> None:
    """Refuse now if the report would replace a file of the user's."""
    names = ["results.json", "results.md", *{f"{row.group}.png" for row in plan.rows.values()}]
    require_free((out / split / name for name in names), [plan.path], overwrite, "report")


def write_report(plan: Plan, split: Split, out: Path, overwrite: bool) -> Path:
    """Report on all that is finished, whichever process did it."""
    folder = out / split
    with FileLock(out / ".report.lock"):
        summary = summarise(plan, split, out)
        as_json = json.dumps(summary, indent=1, ensure_ascii=False) + "\n"
        files: dict[str, str | bytes] = {"results.json": as_json}
        parts = [f"# {_text(plan.path.stem)}: {split} split", LEGEND]
        for group in summary["groups"]:
            name, rows = group["name"], {name: summary["rows"][name] for name in group["rows"]}
            done = {name: row for name, row in rows.items() if row["seeds"]}
            parts += [f"## {_text(name)}", _text(group["about"])]
            if any(plan.rows[row].group == name for row in done):
                files[f"{name}.png"] = plot_group(name, split, done)
                parts += [_table(done), f"![{_text(name)}]({name}.png)"]
            if waiting := [f"`{name}`" for name in rows if name not in done]:
                parts.append(f"Not run yet: {', '.join(waiting)}.")
        files["results.md"] = "\n\n".join(filter(None, parts)) + "\n"
        for name, content in files.items():
            write_output(folder / name, content, "report", overwrite)
    return folder / "results.md"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#]", r"\\\g<0>", " ".join(text.split()))


def _table(rows: Mapping[str, Any]) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS), *(_cells(name, row) for name, row in rows.items())]
    sizes = " or ".join(dict.fromkeys(f"{row['images']:,}" for row in rows.values()))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\nOn {sizes} images."


def _cells(name: str, row: Mapping[str, Any]) -> list[str]:
    scores, done, planned = row["scores"], len(row["seeds"]), len(row["planned_seeds"])
    comparison = ["", "", ""]
    if difference := row["differences"].get("CIDEr"):
        interval, each = _figures(difference, "+.1f")
        clear = difference["low"] > 0 or difference["high"] < 0
        comparison = [f"`{row['baseline']}`", f"**{interval}**" if clear else interval, each]
    return [
        f"`{name}`",
        str(done) if done == planned else f"{done} of {planned}",
        _steps(row),
        f"{fmean(row['seconds']) / 60:.1f}" if all(row["seconds"]) else "unknown",
        *_figures(scores["CIDEr"], ".1f"),
        *comparison,
        *(f"{100 * scores[metric]['value']:.1f}" for metric in ("Bleu_4", "ROUGE_L")),
        f"{row['style']['mean_length']:.1f}",
    ]


def _figures(estimate: Mapping[str, Any], form: str) -> tuple[str, str]:
    """The value with its interval, and each seed's value if there are several."""
    numbers = [estimate["value"], estimate["low"], estimate["high"], *estimate["seeds"]]
    value, low, high, *each = (format(100 * number, form) for number in numbers)
    return f"{value} [{low}, {high}]", ", ".join(each) if len(each) > 1 else ""


def _steps(row: Mapping[str, Any]) -> str:
    """The mean over seeds, which differ only where they stop early."""
    seeds, short = row["steps"], sum(map(bool, row["short"]))
    text = " + ".join(f"{fmean(s[stage] for s in seeds):,.0f} {stage}" for stage in seeds[0])
    mark = ", **short**" + (f" in {short} of {len(seeds)}" if short < len(seeds) else "")
    return (text or "unknown") + mark * bool(short)


def plot_group(name: str, split: str, rows: Rows) -> bytes:
    """A group's plots, as a PNG."""
    sweeps: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    dots = {}
    for label, row in rows.items():
        if (sweep := row["sweep"]) and type(sweep["value"]) in (int, float):
            sweeps[sweep["key"]][sweep["variant"]].append(row)
        else:
            dots[label] = row
    trained = {tuple(row["runs"]): label for label, row in reversed([*rows.items()])}
    curves = {label: row for label, row in rows.items() if label in trained.values()}

    panels = [partial(_sweep, key=key, lines=lines, split=split) for key, lines in sweeps.items()]
    if any(row["differences"] for row in dots.values()) or not sweeps:
        panels.append(partial(_scores, rows=dots, split=split))
    if any(row["differences"] for row in rows.values()):
        panels.append(partial(_differences, rows=rows))
    if len(curves) > 1 and not sweeps and any(row["validation"][0] for row in curves.values()):
        panels.append(partial(_curves, rows=curves))

    height = max(3.2, 1.2 + 0.3 * len(rows))
    figure = Figure(figsize=(5.2 * len(panels), height), layout="constrained")
    figure.suptitle(name)
    for draw, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        draw(axes)
    figure.savefig(file := io.BytesIO(), format="png", dpi=100, metadata={"Software": MARK})
    return file.getvalue()


def _intervals(axes: Axes, estimates: Rows) -> None:
    """One line for each: a dot for the mean, a bar for its interval, and a tick for each seed."""
    for y, one in enumerate(estimates.values()):
        axes.plot([100 * one["low"], 100 * one["high"]], [y, y], color="C0", linewidth=2)
        axes.plot([100 * value for value in one["seeds"]], [y] * len(one["seeds"]), "k|", ms=10)
        axes.plot(100 * one["value"], y, "o", color="C0")
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.set_ylim(len(estimates) - 0.5, -0.5)


def _scores(axes: Axes, rows: Rows, split: str) -> None:
    _intervals(
        axes,
        {name + " (short)" * any(r["short"]): r["scores"]["CIDEr"] for name, r in rows.items()},
    )
    axes.set_xlabel(f"{split} CIDEr-D; ticks are seeds")


def _differences(axes: Axes, rows: Rows) -> None:
    paired = {name: row for name, row in rows.items() if row["differences"]}
    _intervals(
        axes,
        {f"{name} vs {r['baseline']}": r["differences"]["CIDEr"] for name, r in paired.items()},
    )
    axes.axvline(0, color="grey", linewidth=1)
    axes.set_xlabel("paired difference")


def _sweep(axes: Axes, key: str, lines: Mapping[str, Sequence[Any]], split: str) -> None:
    for name, rows in lines.items():
        rows = sorted(rows, key=lambda row: row["sweep"]["value"])
        x = [row["sweep"]["value"] for row in rows]
        value, low, high = (
            [100 * row["scores"]["CIDEr"][part] for row in rows]
            for part in ("value", "low", "high")
        )
        [line] = axes.plot(x, value, "o-", label=name)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.set_xticks(sorted({row["sweep"]["value"] for rows in lines.values() for row in rows}))
    axes.set(xlabel=key, ylabel=f"{split} CIDEr-D")
    axes.legend(fontsize="small")


def _curves(axes: Axes, rows: Rows) -> None:
    for number, (name, row) in enumerate(rows.items()):
        for seed, curve in enumerate(filter(None, row["validation"])):
            steps, scores = zip(*curve, strict=True)
            style, label = f"C{number % 10}.-" + "-" * (number > 9), None if seed else name
            depth = 2 + 1 / len(curve)  # a run's curve lies over those of runs that continue it
            axes.plot(steps, [100 * s for s in scores], style, label=label, lw=1, zorder=depth)
    axes.set(xlabel="training steps", ylabel="validation CIDEr-D")
    axes.legend(fontsize="small")
