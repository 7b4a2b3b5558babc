"""Rank runs, and write report.html and summary.csv."""

from argparse import ArgumentParser, Namespace

from runner.cli.flags import add_trust_code
from runner.core.rankings import DEFAULT_ROWS, RANKINGS
from runner.evaluation.options import DEFAULT_ANSWERS

USAGE = "compare FOLDER ..."
EXAMPLES = ("compare RUN RUN",)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the runs, and the flags that say how they are scored."""
    add = parser.add_argument
    add("folders", nargs="+", metavar="FOLDER", help="a run, a folder of runs, a checkpoint, an export or an adapter")
    add("--out", metavar="DIR", help="where to write (default: the one FOLDER, or else the working folder)")
    add("--by", choices=RANKINGS, help="the measure to rank by (default: the first of these that the data has)")
    add("--rows", type=int, default=DEFAULT_ROWS, help="held-out rows to score at most (%(default)s)")
    add("--answers", type=int, default=DEFAULT_ANSWERS, help="prompts to show answers to (%(default)s)")
    add("--data", metavar="PATH", help="score on these rows instead of each run's held-out ones")
    add("--url", dest="urls", action="append", metavar="URL", help="a run's data URL with its credentials; repeatable")
    add("--reward", dest="rewards", action="append", metavar="REWARD", help="as in rl_method.rewards; repeatable")
    add("--tasks", action="append", metavar="NAMES", help="lm-eval benchmarks or task files, separated by commas")
    add("--task-limit", type=int, metavar="N", help="examples of each benchmark at most (default: all)")
    add("--retain", metavar="PATH", help="prompts to measure forgetting on (default: each run's retain.path)")
    add("--retain-limit", type=float, metavar="KL", help="the forgetting that flags a run (default: its retain.limit)")
    add("--allow-flagged", action="store_true", help="let a run win although it has damaged its model")
    add_trust_code(parser)


def run(options: Namespace) -> None:
    """Score and rank the runs, and write the report."""
    from runner.evaluation.comparison import compare_folders

    # The arguments have the names of its keywords.
    compare_folders(**vars(options))
