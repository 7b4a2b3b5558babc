"""The verbs of `python -m runner`."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from runner.cli.arguments import read_arguments
from runner.cli.compose import compose, with_quoted_paths
from runner.config.schema import RunConfig
from runner.config.storage import to_yaml
from runner.config.validate import validate
from runner.errors import Refusal, RunFailed
from runner.runs.console import logging_to, printable, quiet_libraries

READ_BY_A_SINGLE_RUN = ("hydra.run.dir", "hydra.searchpath")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        verb, options = read_arguments(list(sys.argv[1:] if arguments is None else arguments))
        if "overrides" in options:
            options.overrides = with_quoted_paths(options.overrides)
        return VERBS[verb](options) or 0
    except (Refusal, RunFailed) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt:
        return 130


def _config(overrides: Sequence[str]) -> RunConfig:
    for key in (text.lstrip("+~").partition("=")[0] for text in overrides):
        if key.startswith(("hydra.", "hydra/")) and key not in READ_BY_A_SINGLE_RUN:
            raise Refusal(f"{key} has no effect on a single run. Add -m for a sweep or for SLURM, or remove it.")
    config = compose(overrides)
    validate(config)
    return config


def _train(options: Namespace) -> int | None:
    if options.cfg:
        print(printable(to_yaml(compose(options.overrides))), end="")
        return None
    if options.multirun:
        from runner.cli.sweep import sweep

        return sweep(options.overrides)
    config = _config(options.overrides)
    from runner.launch.run import run

    run(config)
    return None


def _plan(options: Namespace) -> None:
    from runner.launch.plan import plan

    if not options.multirun:
        plan(_config(options.overrides))
        return
    from runner.cli.sweep import combinations_of

    jobs, refused = combinations_of(options.overrides), []
    for name, overrides in jobs:
        print(printable(f"\n{name}"), flush=True)
        try:
            plan(replace(compose(overrides), sweep_metric=None), brief=True)
        except Refusal as error:
            print(printable(str(error)), flush=True)
            refused.append(name)
    if refused:
        raise Refusal(f"{len(refused)} of {len(jobs)} jobs cannot work: {'; '.join(refused)}")


def _data(options: Namespace) -> None:
    config = _config(options.overrides)
    with logging_to():
        quiet_libraries()
        from runner.data.show import show

        show(config, as_json=options.json)


def _compare(options: Namespace) -> None:
    from runner.runs.compare import compare

    folders = [Path(folder).expanduser() for folder in options.folders]
    out = Path(options.out).expanduser() if options.out else folders[0] if len(folders) == 1 else Path()
    settings = {key: getattr(options, key) for key in ("by", "rows", "answers", "data", "rewards", "trust_code")}
    compare(folders, out, **settings)


def _export(options: Namespace) -> None:
    from runner.runs.export import export

    export(Path(options.run), Path(options.out), dtype=options.dtype, trust_code=options.trust_code)


def _generate(options: Namespace) -> None:
    from runner.runs.generate import generate

    keys = ("chat", "system", "max_new_tokens", "temperature", "seed", "trust_code")
    answers = generate(Path(options.run), options.prompts, **{key: getattr(options, key) for key in keys})
    for prompt, answer in zip(options.prompts, answers, strict=True):
        print(printable(answer if len(answers) == 1 else f"> {prompt}\n{answer}\n"))


VERBS: dict[str, Callable[[Namespace], int | None]] = {
    "train": _train,
    "plan": _plan,
    "data": _data,
    "compare": _compare,
    "export": _export,
    "generate": _generate,
}
