"""`python -m memtape`."""

import sys

from memtape.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
