"""Entry point for `python -m fastload`."""

import sys

from fastload.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
