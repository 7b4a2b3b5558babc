"""`-m`: a Hydra sweep whose whole grid is validated first."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from runner.cli.compose import CONF, compose, parse, register_schemas, with_open_mappings
from runner.config.validate import validate
from runner.errors import Refusal, RunFailed
from runner.launch.run import run


def expand(overrides: Sequence[str]) -> list[list[str]]:
    axes = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [text]
        for text, override in zip(overrides, parse(overrides), strict=True)
    ]
    return [list(combination) for combination in itertools.product(*axes)]


def sweep(overrides: Sequence[str]) -> int:
    problems = []
    for job in expand(overrides):
        try:
            validate(compose(job))
        except Refusal as error:
            problems.append(f"{' '.join(job)}\n{error}")
    if problems:
        raise Refusal("\n\n".join(problems))

    failures = []

    def task(_: DictConfig) -> Any:
        runtime = HydraConfig.get()
        config = compose(list(runtime.overrides.task))
        config.output_dir = runtime.runtime.output_dir
        try:
            run(config, isolated=True)
        except (Refusal, RunFailed) as error:
            print(error, file=sys.stderr)
            failures.append(config.output_dir)

    register_schemas()
    sys.argv = [sys.argv[0], "--multirun", *with_open_mappings(overrides)]
    hydra.main(str(CONF), "config", version_base="1.3")(task)()
    return 1 if failures else 0
