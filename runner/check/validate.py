"""Runs every rule, and reports all that trip at once."""

import importlib
import pkgutil
from dataclasses import replace

from runner.check import rules
from runner.check.rules.base import RULES
from runner.config.plugins import Plugins
from runner.config.rule import Facts, Problem, Rule
from runner.config.schema import RunConfig
from runner.core.errors import Refusal

for _module in pkgutil.iter_modules(rules.__path__):
    importlib.import_module(f"{rules.__name__}.{_module.name}")


def problems(config: RunConfig, facts: Facts) -> list[tuple[Rule, Problem]]:
    # As instances, the plugins' arguments fall under the rules on ranges and choices like any other key.
    config = replace(config, plugins=Plugins(config.plugins).instances)
    added = [rule for plugin in config.plugins for rule in plugin.rules()]
    return [(rule, problem) for rule in [*RULES.values(), *added] for problem in rule.check(config, facts)]


def findings(config: RunConfig, facts: Facts) -> list[tuple[Rule, str]]:
    return [(rule, f"[{rule.name}] {found.reason}\n  Fix: {found.fix}") for rule, found in problems(config, facts)]


def validate(config: RunConfig, facts: Facts | None = None) -> list[str]:
    """Raises a Refusal that lists every violation. Otherwise returns the warnings."""
    found = findings(config, facts or Facts())
    if violations := [text for rule, text in found if not rule.warns]:
        count = "1 problem" if len(violations) == 1 else f"{len(violations)} problems"
        raise Refusal("\n".join([f"This run cannot work ({count}).", *violations]))
    return [text for _, text in found]
