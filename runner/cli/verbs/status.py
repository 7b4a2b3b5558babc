"""Show progress and time left of a run, sweep or race."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

USAGE = "status FOLDER"
EXAMPLES = ()


def add_arguments(parser: ArgumentParser) -> None:
    """Add the folder and --json."""
    parser.add_argument("folder", metavar="FOLDER", help="a run's output_dir, or the folder of a sweep or a race")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(options: Namespace) -> None:
    """Print the progress of the jobs in the folder."""
    from runner.sweep.status import status

    status(Path(options.folder), as_json=options.json)
