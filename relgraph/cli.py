"""The ``relgraph`` command line."""

from collections.abc import Sequence
from pathlib import Path

from relgraph.console import JSON_FLAG, CommandLine
from relgraph.regions.config import DetectorConfig, RegionConfig
from relgraph.relations.config import RelationConfig

MODEL_HELP = "a run made by `relgraph train` (default: the starter model)"


def main(argv: Sequence[str] | None = None) -> int:
    line = CommandLine("relgraph", "Scene graphs from photos.")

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

    add = line.add("label", "photos", "label a store's edges, leaving its features alone")
    add("store", type=Path, metavar="STORE")
    add("--model", metavar="RUN", help=MODEL_HELP)

    add = line.add_train("relations", "train a relation model, or resume it", RelationConfig)
    add("--relations", nargs="+", action="extend", metavar="PATH", help="relation files or folders")

    add = line.add("eval", "relations", "score a relation model beside the frequency baseline")
    add("run", nargs="?", metavar="RUN", help=MODEL_HELP)
    add(
        "--relations",
        type=Path,
        required=True,
        metavar="PATH",
        help="a file, or a folder's test split",
    )
    add("--json", **JSON_FLAG)

    return line.run(argv)
