"""Writes docs/rules.md from the validator's rules."""

from pathlib import Path

import runner.check.validate  # noqa: F401  (importing it registers the rules)
from runner.check.rules.base import RULES

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"

INTRODUCTION = """\
# Rules

A run is checked before any weights load. Every rule that trips is reported at once, with its reason and the override
that fixes it, and the exit status is 2. Rules on the config alone answer before torch is imported. The rest follow once
the machine, the model's `config.json` and the data have been read. `espalier plan` runs the same rules, except
those about the machine that you are on.

`make docs` generates this page from `runner/check/rules/`.

| rule | effect | when |
| --- | --- | --- |
"""


def rules_page() -> str:
    """Return the text of docs/rules.md. A rule's first check describes all of its checks."""
    rows = []
    for name, checks in sorted(RULES.items()):
        effect = "refuses"
        if checks[0].warns:
            effect = "warns"
        rows.append(f"| `{name}` | {effect} | {checks[0].summary} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(rules_page(), encoding="utf-8")
