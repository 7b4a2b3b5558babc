"""The entry point of `python -m runner`."""

import sys

from runner.cli.entry import start

sys.exit(start())
