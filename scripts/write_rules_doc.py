"""Writes docs/rules.md from the validator's rules."""

from pathlib import Path

import runner.check.validate  # noqa: F401  (importing it registers the rules)
from runner.check.rules.base import RULES

PAGE = Path(__file__).parent.parent / "docs" / "rules.md"

INTRODUCTION = """\
# Rules

Use this page to look up a rule that an error or a warning names in square brackets, such as `[no-effect]`. To check
a run against the rules without training, put `plan` before its overrides:

```sh
espalier plan data.path=pairs.jsonl
```

## Read a refusal

Espalier checks every run before it loads any weights. It reports the problems that it finds together, each with its
reason and a fix. For example, `adapter=none adapter.r=8` prints:

```text
Error: This run cannot work (1 problem).
[no-effect] adapter.r has no effect with adapter=none.
  Fix: remove it, or set adapter=lora
```

A rule that refuses stops the command with exit status 2. A rule that warns prints its message, and the run continues.

Rules that need only the config are checked first, before torch is imported. The others are checked once Espalier has
inspected the machine, the model's `config.json` and the data. `plan` skips the checks of the current machine's GPUs and
packages, so you can plan a cluster run on a laptop.

## All rules

`make docs` generates this page from the docstrings in `runner/check/rules/`.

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
