"""Rules on wandb, and on credentials."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from runner.check.rules.base import rule
from runner.check.rules.values import without_effect
from runner.config.credentials import REDACTED, missing_credentials
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import walk

NOT_IN_PROJECT_NAMES = "/\\#?%:"
# Fewer names than those whose values are hidden, because a wrong guess here would refuse a sound run.
CREDENTIAL = re.compile(r"(api_?key|access_key|secret|password|(^|(hub|hf|auth|access|api)_)token)$", re.IGNORECASE)


@rule("wandb-unused")
def wandb_unused(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A `wandb` key is set while `wandb.mode` is `disabled`, or `wandb.timeout` while it is `offline`."""
    wandb = config.wandb
    unused = []
    if wandb.mode == "disabled":
        unused = [field.name for field in dataclasses.fields(wandb)]
    elif wandb.mode == "offline":
        unused = ["timeout"]
    yield from without_effect("wandb.", wandb, unused, f"with wandb.mode={wandb.mode}", "wandb.mode=online")


@rule("wandb-name")
def wandb_name(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`wandb.project` or an entry of `wandb.tags` is a name that wandb would reject."""
    project = config.wandb.project or ""
    if len(project) > 128 or set(project) & set(NOT_IN_PROJECT_NAMES):
        yield Problem(
            f"A wandb project's name has at most 128 characters, and none of {' '.join(NOT_IN_PROJECT_NAMES)}.",
            "change wandb.project; a team's name goes in wandb.entity",
        )
    if not all(1 <= len(tag) <= 64 for tag in config.wandb.tags):
        yield Problem("A wandb tag has 1 to 64 characters.", "change wandb.tags")


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of the nested dicts with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@rule("credential")
def credential(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """An argument of a plugin or trainer holds an API key, token or password. Use an environment variable instead."""
    values = {key: value for key, _, value in walk(config) if key.startswith("plugins.")}
    values |= {f"engine.args.{name}": value for name, value in config.engine.args.items()}
    for key, value in _leaves(values):
        if value and isinstance(value, str) and CREDENTIAL.search(key.rpartition(".")[2]):
            yield Problem(
                f"{key} looks like a credential, which a run folder cannot keep.",
                "remove it, and pass it in an environment variable such as HF_TOKEN",
            )


@rule("redacted")
def redacted(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A value was copied from a run's `config.yaml`, where its login, signature or API key had been removed."""
    for key in missing_credentials(dataclasses.asdict(config)):
        name = re.split(r"\.\d+\b", key)[0]  # a list is overridden as a whole
        yield Problem(
            f"{key} has {REDACTED} in the place of a credential, because a run's config.yaml keeps none.",
            f"add {name}=... to the command, with the whole value as it was first given",
        )
