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
}
STEPS = {"xe": "cross-entropy", "scst": "self-critical", "beam": "beam search"}
COLUMNS = {
    "images_per_second": ("images/s", "{:,.1f}"),
    "peer_images_per_second": ("peer", "{:,.1f}"),
    "ratio": ("ratio", "{:.1f}x"),
    "peak_mb": ("peak MB", "{:,.0f}"),
    "peer_peak_mb": ("peer", "{:,.0f}"),
    "matmul_share": ("of matmul rate", "{:.0%}"),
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
}


def markdown(setting: str, rows: Sequence[Row]) -> str:
    timed = [row for row in rows if row["task"] not in CHECKS]
    notes = [*_means(timed), *_sizes(timed)]
    notes += [CHECKS[row["task"]].format(**row) for row in rows if row["task"] in CHECKS]
    parts = [setting, "\n".join(_table(timed)), "\n".join(f"- {note}" for note in notes)]
    return "\n\n".join(filter(None, parts))


def _table(rows: Sequence[Row]) -> Iterator[str]:
    columns = {key: c for key, c in COLUMNS.items() if any(row.get(key) for row in rows)}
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


def _sizes(rows: Sequence[Row]) -> Iterator[str]:
    sizes = {
        MODELS[row["model"]]: f"{row['parameters'] / 1e6:.1f}M"
        + (f" (peer {row['peer_parameters'] / 1e6:.1f}M)" if row["ratio"] else "")
        for row in rows
        if row["task"] in STEPS
    }
    if sizes:
        yield f"Parameters: {', '.join(f'{name} {size}' for name, size in sizes.items())}."
