"""Train a relation model: the same as ``relgraph train``."""

import sys

from relgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
