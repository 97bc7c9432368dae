"""The arguments of the commands that read photos or draw graphs."""

from argparse import SUPPRESS, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any

from relgraph.cli.relations import MODEL_HELP
from relgraph.console import JSON_FLAG, CommandLine
from relgraph.regions.config import DetectorSettings, RegionSettings

FORMATS = ("json", "graphml", "dot", "png", "svg", "pdf")
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
COUNT: dict[str, Any] = {"metavar": "N|all"}


def add_commands(line: CommandLine) -> None:
    add = line.add(
        "graph", "photos", "print, save and draw photos' scene graphs", DetectorSettings, "regions"
    )
    add("photos", nargs="+", metavar="PHOTO|DIR")
    add("--model", metavar="RUN", help=MODEL_HELP)
    _add_output(add, "json png")
    add("--top", type=_count, default=6, **COUNT, help="relations to print and draw (default: 6)")
    _add_regions(add)
    add("--json", **JSON_FLAG)

    add = line.add("draw", "photos", "draw or export graph files, stored graphs or annotations")
    add("sources", nargs="+", type=Path, metavar="GRAPH|STORE|ANNOTATIONS")
    add("--id", dest="ids", **SEVERAL, metavar="ID", help="images to draw, by id or file name")
    add("--photos", **SEVERAL, metavar="PHOTO|DIR", help="without these, boxes are drawn on grey")
    _add_output(add, "png")
    add(
        "--top",
        type=_count,
        default=SUPPRESS,
        **COUNT,
        help="relations to print and draw (default: all of an annotation file's, else 6)",
    )
    add("--limit", type=_count, default=20, **COUNT, help="images, without --id (default: 20)")
    add("--edges", default="auto", metavar="NAME", help="which of a store's sets of edges")
    add(
        "--split",
        choices=("train", "val", "test"),
        help="of annotations that have splits (default: all)",
    )

    add = line.add(
        "extract", "photos", "store photos' boxes and features", RegionSettings, "regions"
    )
    add("photos", nargs="+", metavar="PHOTOS")
    add("--out", type=Path, required=True, metavar="STORE", help="created, or brought up to date")
    _add_regions(add)


def _add_output(add: Callable[..., object], default: str) -> None:
    add("--out", type=Path, default="graphs", metavar="DIR", help="for the files (default: graphs)")
    add(
        "--min-score",
        type=float,
        metavar="SCORE",
        help="print and draw no relation that scores less (default: 0.12, but for the strongest)",
    )
    add(
        "--format",
        dest="formats",
        type=str.lower,
        choices=FORMATS,
        **SEVERAL,
        metavar="FORMAT",
        help=f"any of {', '.join(FORMATS)} (default: {default})",
    )


def _add_regions(add: Callable[..., object]) -> None:
    add("--names", metavar="A,B,C|FILE", help="look for these names only")
    add("--boxes", type=Path, **SEVERAL, metavar="FILE", help="your own boxes, as COCO instances")
    add(
        "--precision",
        default="auto",
        choices=("auto", "fp32", "bf16"),
        help="of the detector and backbone (default: bf16 where the hardware has it)",
    )


def _count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise ArgumentTypeError(f"must be 0 or more, or all, not {text}")
    return None if text == "all" else int(text)
