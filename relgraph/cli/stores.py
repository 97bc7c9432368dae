"""The arguments of the commands that work on stores."""

from pathlib import Path

from relgraph.console import CommandLine
from relgraph.io.features.config import MatchConfig

PATHS = {"type": Path, "nargs": "+", "action": "extend", "default": []}
SKIP = {"action": "store_true", "help": "name each corrupt row and go on without it"}


def add_commands(line: CommandLine) -> None:
    add = line.add("import", "stores", "store other tools' region features", MatchConfig, "regions")
    add("features", type=Path, nargs="+", metavar="FEATURES", help="TSV, HDF5, or .npy/.npz files")
    add("--out", type=Path, required=True, metavar="STORE", help="created, or brought up to date")
    add("--boxes", type=Path, metavar="DIR", help="a .npy per image (default: *_box beside *_att)")
    add("--sizes", metavar="FILE", help="COCO-style files that give the images' sizes", **PATHS)
    add("--photos", metavar="DIR", help="the photos, for their sizes and the detector", **PATHS)
    add(
        "--classes",
        metavar="NAMES|detector",
        help="a file that names the features' class scores, or `detector`, which takes classes "
        "from the boxes that it finds in --photos with the settings below",
    )
    add("--name", help="what to call this kind of features; a run refuses another kind")
    add("--skip-corrupt", **SKIP)

    add = line.add("label", "stores", "label a store's edges, leaving its features alone")
    add("store", type=Path, metavar="STORE")
    add(
        "--model",
        metavar="RUN|spatial",
        help="a run made by `relgraph train`, `coco80`, or `spatial` for edges from geometry "
        "alone (default: the starter model)",
    )
    add("--edges", metavar="PATH", help="your own edges: relation files or graph JSON", **PATHS)
    add("--name", help="what to call your own edges (default: own)")
    add("--skip-corrupt", **SKIP)
