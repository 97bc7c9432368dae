"""The ``relgraph`` command line."""

from collections.abc import Sequence

from relgraph.cli import photos, relations, stores
from relgraph.console import CommandLine


def main(argv: Sequence[str] | None = None) -> int:
    line = CommandLine("relgraph", "Scene graphs from photos.")
    for group in (photos, stores, relations):
        group.add_commands(line)
    return line.run(argv)
