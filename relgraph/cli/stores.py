"""The arguments of the commands that work on stores."""

from pathlib import Path

from relgraph.cli.relations import MODEL_HELP
from relgraph.console import CommandLine


def add_commands(line: CommandLine) -> None:
    add = line.add("label", "stores", "label a store's edges, leaving its features alone")
    add("store", type=Path, metavar="STORE")
    add("--model", metavar="RUN", help=MODEL_HELP)
