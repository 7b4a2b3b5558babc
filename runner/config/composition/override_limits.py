"""Refuses an override that would exhaust Hydra's parser, which recurses and is slow on long lists."""

import re

from runner.config.composition.interpolation_limits import check_interpolation_depth
from runner.core.bounded_yaml import MAX_DEPTH
from runner.core.errors import Refusal

# Of one list, mapping or axis on the command line. Longer ones belong in an experiment file.
MAX_ITEMS = 10_000

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)


def check_override_size(text: str) -> None:
    key, _, value = text.partition("=")
    key_shown = key if len(key) <= 60 else f"{key[:57]}..."
    check_interpolation_depth(value, f"The override of {key_shown}")
    structure = _QUOTED.sub("", value)
    # Each step of a dotted key is a level too.
    depth = deepest = key.count(".") + key.count("[")
    for bracket in re.findall(r"[][(){}]", structure):
        depth += 1 if bracket in "[({" else -1
        deepest = max(deepest, depth)
    if deepest > MAX_DEPTH:
        raise Refusal(f"The override of {key_shown} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if structure.count(",") >= MAX_ITEMS:
        raise Refusal(
            f"The override of {key_shown} lists more than {MAX_ITEMS:,} values. Sweep over fewer, or write a long "
            "list in an experiment file."
        )
