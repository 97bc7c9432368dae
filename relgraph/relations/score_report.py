"""The text in which ``relgraph score`` prints its result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relgraph.errors import harmless, quoted_list

TITLES = {"graph_constraint": "graph constraint", "no_constraint": "no constraint"}
MOST_LISTED = 8
CELL = 23  # characters


def score_lines(result: Mapping[str, Any], per_predicate: bool) -> Iterator[str]:
    split = "" if result["split"] == "all" else f" of the {result['split']} split"
    counts = f"{result['triples']} true triples in {result['images']} images{split}"
    yield f"{counts}, with {len(result['per_predicate'])} predicates"
    yield f"\n{'':8}" + "".join(f"{title:>{CELL}}" for title in TITLES.values())
    for key in (key for key in result["graph_constraint"] if not key.endswith(("_low", "_high"))):
        yield f"{key:8}" + "".join(f"{_cell(result[name], key):>{CELL}}" for name in TITLES)
    yield "In percent, with 95% intervals.\n"
    yield from map(harmless, _remarks(result))
    if per_predicate:
        yield from _predicate_table(result["per_predicate"])


def _cell(row: Mapping[str, float], key: str) -> str:
    value, low, high = (100 * row[key + ending] for ending in ("", "_low", "_high"))
    return f"{value:.1f} ({low:4.1f} to {high:4.1f})"


def _listed(names: Sequence[str]) -> str:
    return quoted_list(list(names), MOST_LISTED)


def _remarks(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"True triples that are repeats, and count again: {result['repeated_triples']}"
    if (unseen := result.get("zero_shot_triples")) is None:
        yield "Zero-shot recall needs the training triples: give --train"
    else:
        yield f"True triples that training lacks, for zero-shot recall (zR): {unseen}"
    if ids := result["without_prediction"]:
        yield f"Images without a prediction, which count as missed: {len(ids)} ({_listed(ids)})"
    if ids := result["without_truth"]:
        yield f"Predicted images that the truth lacks: {len(ids)} ({_listed(ids)})"
    for side in ("truth", "predictions"):
        for kind in ("classes", "predicates"):
            if names := result[f"only_in_{side}"][kind]:
                yield f"{kind.title()} only in the {side}: {len(names)} ({_listed(names)})"
    if lost := result["only_in_truth"]["triples"]:
        yield f"True triples with a name that the predictions lack, which count as missed: {lost}"


def _predicate_table(rows: Mapping[str, Any]) -> Iterator[str]:
    width = max(map(len, rows))
    *_, at_largest_k = next(iter(rows.values()))["graph_constraint"]
    yield f"\n{at_largest_k} of each predicate"
    yield f"{'':{width}}{'triples':>9}" + "".join(f"{title:>18}" for title in TITLES.values())
    for name, row in rows.items():
        cells = "".join(f"{100 * row[key][at_largest_k]:18.1f}" for key in TITLES)
        yield f"{harmless(name):{width}}{row['triples']:9}{cells}"
