"""The command line of ``tools/experiments.py``."""

from collections.abc import Sequence
from pathlib import Path

from relgraph.console import CommandLine


def main(argv: Sequence[str]) -> int:
    line = CommandLine("captioning", "")
    summary = "Train and score a file's variants, and compare them; see docs/experiments.md."
    add = line.add("experiments", "experiments", summary)
    line.parsers["experiments"].prog = "tools/experiments.py"
    add("file", type=Path, metavar="FILE", help="the groups and variants, in YAML")
    add("--out", type=Path, required=True, metavar="DIR", help="for runs, scores and reports")
    add("--only", nargs="+", default=[], metavar="NAME", help="run these groups or variants")
    add("--seeds", type=int, metavar="N", help="run each variant's first N seeds")
    add("--split", choices=("val", "test"), default="test", help="the images to score")
    add("--report", action="store_true", help="run nothing, and report on what is finished")
    return line.run(["experiments", *argv])
