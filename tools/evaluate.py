"""Score a captioner on a split: the same as ``captioning eval``."""

import sys

from captioning.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
