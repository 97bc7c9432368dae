"""Store photos' regions: the same as ``relgraph extract``."""

import sys

from relgraph.cli import main

if __name__ == "__main__":
    sys.exit(main(["extract", *sys.argv[1:]]))
