"""The benchmark's rows as Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]

MODELS = {
    "updown": "Up-Down",
    "aoanet": "AoANet",
    "transformer": "Transformer",
    "visrelnet": "VisRelNet",
    "duplex": "Up-Down + DUPLEX",
    "gcn_lstm": "GCN-LSTM",
    "m2": "M²",
}
STEPS = {
    "xe": "cross-entropy",
    "scst": "self-critical",
    "beam": "beam search",
    "sample": "sampling",
}
COLUMNS = {
    "images_per_second": ("images/s", "{:,.1f}"),
    "gain": ("against before", "{:.2f}x"),
    "peer_images_per_second": ("peer", "{:,.1f}"),
    "ratio": ("ratio", "{:.1f}x"),
    "stock_ratio": ("without oneDNN", "{:.1f}x"),
    "peak_mb": ("peak MB", "{:,.0f}"),
    "peer_peak_mb": ("peer", "{:,.0f}"),
    "matmul_share": ("of matmul rate", "{:.0%}"),
}
COUNTS = {
    whose + kind: (title or kind, "{:,}")
    for kind in ("operations", "kernels", "synchronisations")
    for whose, title in (("", None), ("before_", "before"), ("peer_", "peer"))
}
CHECKS = {
    "matmul": "A large {precision} product: {gflops:,.0f} GFLOP/s; through `F.linear`, "
    "{plain_gflops:,.0f}.",
    "explicit": "VisRelNet's explicit branch, at {edges} edges an image: {share:.0%} of a "
    "{precision} cross-entropy step.",
    "memory": "VisRelNet with 100 regions and {edges:,} edges an image, at batch {batch} in "
    "{precision}: {peak_mb:,.0f} MB.",
    "loader": "One loader worker: {images_per_second:,.0f} images/s.",
    "extraction": "Extraction in {precision}: {seconds_per_photo:.3f} s a photo.",
    "photo": "From a photo to its graph and caption, on one core in {precision}: "
    "{seconds_per_photo:.2f} s, {share:.0%} of SmolVLM's {vlm_seconds_per_photo:.2f} s.",
}


def markdown(setting: str, rows: Sequence[Row]) -> str:
    timed = [row for row in rows if row["task"] not in CHECKS]
    notes = [*_means(timed), *_sizes(timed)]
    notes += [CHECKS[row["task"]].format(**row) for row in rows if row["task"] in CHECKS]
    counted = [row for row in timed if "operations" in row]
    parts = [[setting], _table(timed, COLUMNS), _table(counted, COUNTS), (f"- {n}" for n in notes)]
    return "\n\n".join(filter(None, map("\n".join, parts)))


def described(row: Row) -> str:
    """One row on its own, to show as soon as it is measured."""
    if row["task"] in CHECKS:
        return CHECKS[row["task"]].format(**row)
    columns = (COLUMNS | COUNTS).items()
    cells = (f"{title} {form.format(row[key])}" for key, (title, form) in columns if row.get(key))
    return f"{row['model']} {row['task']} {row['precision']}: {', '.join(cells)}"


def _table(rows: Sequence[Row], known: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    columns = {key: c for key, c in known.items() if any(row.get(key) for row in rows)}
    if rows:
        yield _line(["model", "task", "precision", *(title for title, _ in columns.values())])
        yield _line(["---"] * 3 + ["--:"] * len(columns))
    for row in rows:
        names = [MODELS.get(row["model"], "CIDEr-D"), STEPS.get(row["task"], "reward")]
        yield _line([*names, row["precision"], *_cells(row, columns)])


def _cells(row: Row, columns: Mapping[str, tuple[str, str]]) -> list[str]:
    return ["" if row.get(k) is None else form.format(row[k]) for k, (_, form) in columns.items()]


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _means(rows: Sequence[Row]) -> Iterator[str]:
    compared = [row for row in rows if row["ratio"] and row["task"] in STEPS]
    for precision in dict.fromkeys(row["precision"] for row in compared):
        ratios = [row["ratio"] for row in compared if row["precision"] == precision]
        yield (
            f"Our {precision} against the peer's fp32, over {len(ratios)} model rows: "
            f"{geometric_mean(ratios):.1f}x in geometric mean, and at least {min(ratios):.1f}x."
        )
    if stock := [row["stock_ratio"] for row in rows if "stock_ratio" in row]:
        yield f"The same in fp32 without oneDNN: {geometric_mean(stock):.1f}x."
    for task, title in STEPS.items():
        if own := [row for row in rows if row["task"] == task and "gain" in row]:
            means = [f"speed {geometric_mean(row['gain'] for row in own):.2f}x"]
            for kind in ("operations", "kernels"):
                if shares := [row[kind] / row[f"before_{kind}"] for row in own if kind in row]:
                    means.append(f"{kind} {geometric_mean(shares):.0%}")
            yield f"Against before, {title} in geometric mean: {', '.join(means)}."


def _sizes(rows: Sequence[Row]) -> Iterator[str]:
    sizes = {
        MODELS[row["model"]]: f"{row['parameters'] / 1e6:.1f}M"
        + (f" (peer {row['peer_parameters'] / 1e6:.1f}M)" if row["ratio"] else "")
        for row in rows
        if row["task"] in STEPS
    }
    if sizes:
        yield f"Parameters: {', '.join(f'{name} {size}' for name, size in sizes.items())}."
