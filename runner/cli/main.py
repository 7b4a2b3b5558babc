"""The verbs of `python -m runner`."""

import argparse
import sys
from collections.abc import Sequence

from runner.cli.compose import compose
from runner.config.validate import validate
from runner.errors import Refusal, RunFailed
from runner.runs.console import logging_to, printable, quiet_libraries

USAGE = """\
python -m runner rl_method=kto adapter=qlora data.path=rows.jsonl     train
python -m runner -m rl_method=dpo,kto,simpo                           sweep
python -m runner plan hardware=8xa100                                 validate and describe, from any machine
python -m runner data data.path=rows.jsonl [--json]                   show how the data is read
"""


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except (Refusal, RunFailed) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt:
        return 130


def _dispatch(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner", usage=USAGE)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("words", nargs="*")
    options = parser.parse_intermixed_args(arguments)
    verb, overrides = ("train", options.words)
    if options.words and options.words[0] in ("plan", "data"):
        verb, overrides = options.words[0], options.words[1:]

    if options.multirun:
        from runner.cli.sweep import sweep

        return sweep(overrides)
    config = compose(overrides)
    validate(config)
    if verb == "plan":
        from runner.launch.plan import plan

        plan(config)
    elif verb == "data":
        with logging_to():
            quiet_libraries()
            from runner.data.show import show

            show(config, as_json=options.json)
    else:
        from runner.launch.run import run

        run(config)
    return 0
