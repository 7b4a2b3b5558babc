"""Talk to a trained model in the terminal."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from runner.cli.flags import ANSWERING, add_answering

USAGE = "chat RUN"
EXAMPLES = ()


def add_arguments(parser: ArgumentParser) -> None:
    add_answering(parser, max_new_tokens=1024)
    parser.add_argument(
        "--tool",
        "--tools",
        dest="tools",
        action="append",
        default=[],
        metavar="TOOL",
        help="FILE.py:FUNCTION, which is called, or FILE.json with schemas, whose results you type; repeatable",
    )


def run(options: Namespace) -> None:
    from runner.inference.chat import chat

    chat(Path(options.run), tools=options.tools, **{key: getattr(options, key) for key in ANSWERING})
