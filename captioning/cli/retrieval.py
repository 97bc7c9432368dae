"""``captioning search``, and what ``eval`` prints for a retrieval run."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from captioning.retrieval.find import search_photos
from captioning.retrieval.retriever import DIRECTIONS, KS
from relgraph.cli.console import print_json
from relgraph.errors import InputError
from relgraph.text import printable

log = logging.getLogger(__name__)


def run_search(
    run: str | None, query: str | None, sheet: Path | None, as_json: bool, **options: Any
) -> None:
    photos = options["photos"] or []
    if query is None and photos[1:] and not _exists(photos[-1]) and (not run or _exists(run)):
        query = photos.pop()  # it came after `--photos`, which takes any number of words
    elif query is None:
        run, query = None, run
    if query is None or (not run and _exists(f"{query}/run.json")):
        raise InputError("give a sentence to search by")
    matches = search_photos(query, run=run, sheet=sheet, **options)
    if as_json:
        print_json([match._asdict() for match in matches])
    else:
        for match in matches:
            cells = str(match.image_id), f"{match.score:.3f}", ", ".join(match.concepts)
            print("\t".join(map(printable, cells)).rstrip())
    if not matches:
        log.info("no graph has such a relation")
    elif sheet:
        log.info("wrote %s", sheet)


def _exists(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110  # Path's own fails on a long sentence


def recall_table(scores: Mapping[str, float]) -> str:
    rows = [" " * 13 + "".join(f"{f'R@{k}':>7}" for k in KS)]
    for direction in DIRECTIONS:
        cells = (f"{100 * scores[f'{direction}_R@{k}']:7.1f}" for k in KS)
        rows.append(direction.replace("_", " ") + "".join(cells))
    return "\n".join(rows)
