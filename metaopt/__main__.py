"""`python -m metaopt`, which is also what `torchrun -m metaopt` runs."""

import sys

from metaopt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
