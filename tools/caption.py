"""Caption photos: the same as ``captioning caption``."""

import sys

from captioning.cli import main

if __name__ == "__main__":
    sys.exit(main(["caption", *sys.argv[1:]]))
