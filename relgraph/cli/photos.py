"""The arguments of the commands that read photos."""

from pathlib import Path

from relgraph.cli.relations import MODEL_HELP
from relgraph.console import JSON_FLAG, CommandLine
from relgraph.regions.config import DetectorConfig, RegionConfig


def add_commands(line: CommandLine) -> None:
    add = line.add(
        "graph", "photos", "print, save and draw photos' scene graphs", DetectorConfig, "regions"
    )
    add("photos", nargs="+", metavar="PHOTO|DIR")
    add("--model", metavar="RUN", help=MODEL_HELP)
    add(
        "--out",
        type=Path,
        default="graphs",
        metavar="DIR",
        help="for JSON and PNG (default: graphs)",
    )
    add("--top", type=int, default=6, metavar="N", help="relations to print and draw (default: 6)")
    add("--json", **JSON_FLAG)

    add = line.add("extract", "photos", "store photos' boxes and features", RegionConfig, "regions")
    add("photos", nargs="+", metavar="PHOTOS")
    add("--out", type=Path, required=True, metavar="STORE", help="created, or brought up to date")
