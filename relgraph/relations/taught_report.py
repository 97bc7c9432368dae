"""The report of ``relgraph teach`` in words, for the terminal and for a model's card."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from relgraph.errors import printable


def _method(report: Mapping[str, Any]) -> str:
    before = "the default graph" if report["everyday"] else "what --names and --predicates find"
    return (
        f"From the photo alone, on {report['scored_photos']} photos, by cross-validation."
        f"\nBefore is {before}. Scores are in percent."
    )


def _rows(report: Mapping[str, Any]) -> Iterator[list[list[str]]]:
    """Yield a table for the names, and one for any predicates."""

    def row(word: str, values: Mapping[str, Any], unit: str = "") -> list[str]:
        counts = (str(values.get(key, "")) for key in (unit, "photos"))
        scores = (values[when] for when in ("before", "after"))
        return [printable(word), *counts, *("-" if s is None else f"{100 * s:.0f}" for s in scores)]

    yield [
        ["AP at IoU 0.5", "boxes", "photos", "before", "after"],
        *(row(name, values, "boxes") for name, values in report["names"].items()),
        row("mean", report["mean_ap"]),
    ]
    if report["predicates"]:
        yield [
            ["recall of triplets", "triplets", "photos", "before", "after"],
            *(row(word, values, "triplets") for word, values in report["predicates"].items()),
            row("all", report["recall"]),
            row("their precision", report["precision"]),
        ]


def _advice(report: Mapping[str, Any], quote: Callable[[str], str] = str) -> list[str]:
    words = ", ".join(quote(printable(word)) for word in report["need_examples"])
    return [f"These need more examples: {words}."] if words else []


def as_text(report: Mapping[str, Any]) -> str:
    parts = [_method(report)]
    for table in _rows(report):
        lines = ("".join(f"{cell:>9}" for cell in cells) + f"   {word}" for word, *cells in table)
        parts.append("\n".join(lines))
    return "\n\n".join([*parts, *_advice(report)])


def as_markdown(report: Mapping[str, Any]) -> str:
    parts = [_method(report)]
    for head, *rows in _rows(report):
        table = [head, ["---", *["--:"] * 4], *([_escaped(word), *cells] for word, *cells in rows)]
        parts.append("\n".join(f"| {' | '.join(cells)} |" for cells in table))
    return "\n\n".join([*parts, *_advice(report, _escaped)])


def _escaped(word: str) -> str:
    return re.sub(r"[^\w -]|_", lambda sign: f"&#{ord(sign[0])};", word)
