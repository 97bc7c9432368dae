"""The arguments of the commands that train and score relation models."""

from pathlib import Path

from relgraph.console import JSON_FLAG, CommandLine
from relgraph.relations.config import RelationConfig

MODEL_HELP = "a run made by `relgraph train` (default: the starter model)"


def add_commands(line: CommandLine) -> None:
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
