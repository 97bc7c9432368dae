"""The arguments of the commands that train and score relation models."""

from pathlib import Path

from relgraph.console import JSON_FLAG, CommandLine
from relgraph.regions.config import DetectorSettings
from relgraph.relations.config import RelationConfig

MODEL_HELP = "a run made by `relgraph train`, or `coco80` (default: the starter model)"
SKIP_FLAG = {"action": "store_true", "help": "warn of corrupt records and leave them out"}


def add_commands(line: CommandLine) -> None:
    add = line.add_train("relations", "train a relation model, or resume it", RelationConfig)
    add("--relations", nargs="+", action="extend", metavar="PATH", help="relation files or folders")
    add("--skip-corrupt", "--skip_corrupt", **SKIP_FLAG)

    summary = "score a relation model beside the frequency baseline"
    add = line.add("eval", "relations", summary, DetectorSettings, "regions")
    add("run", nargs="?", metavar="RUN", help=MODEL_HELP)
    add(
        "--relations",
        type=Path,
        required=True,
        metavar="PATH",
        help="a file, or a folder's test split",
    )
    add("--photos", type=Path, metavar="DIR", help="for SGDet, and for a model trained on photos")
    add("--no-sgdet", dest="sgdet", action="store_false", help="do not run the detector on them")
    add("--exclude", metavar="FILE", help="a list of images to leave out")
    add("--k", type=int, nargs="+", default=[20, 50, 100], help="for R@K (default: 20 50 100)")
    add("--balance", type=float, metavar="POWER", help="instead of the run's predict.balance")
    add("--batch-size", type=int, default=32, metavar="N", help="images at a time (default: 32)")
    add("--per-predicate", action="store_true", help="also print each predicate's recall")
    add("--skip-corrupt", "--skip_corrupt", **SKIP_FLAG)
    add("--json", **JSON_FLAG)
