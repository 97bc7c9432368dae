"""Train and compare the variants in an experiment file; see ``docs/experiments.md``."""

import sys

from captioning.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
