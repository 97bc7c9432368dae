"""Train a captioner: the same as ``captioning train``."""

import sys

from captioning.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
