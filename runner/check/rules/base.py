"""The built-in rules, which register themselves here."""

from collections.abc import Callable

from runner.config.rule import Check, Rule

RULES: dict[str, Rule] = {}


def rule(name: str, *, warns: bool = False) -> Callable[[Check], Check]:
    """Register a check. Its docstring says when it trips, and becomes its row in docs/rules.md."""

    def register(check: Check) -> Check:
        RULES[name] = Rule(name, check, warns)
        return check

    return register
