"""Reads the keys with which a message or a content part is switched on or off for training.

Every tool has its own name for that key, and tables spell its value in many ways.
"""

from collections.abc import Mapping
from typing import Any

from runner.core.errors import RowError, excerpt

# Each key that acts as a weight, with whether a true value switches training off.
WEIGHT_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "learn", "compute_loss", "calculate_loss"), False),
    "masked": True,
}
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "off"), 0.0),
}
_EMPTY_CELLS = ("", "nan", "none", "null")


def parse_weights(keys: Mapping[str, Any]) -> dict[str, float]:
    """Return the loss weight under each weight key among `keys`. Raise RowError for a value that is no weight."""
    found = {}
    for key, value in _parse_weight_values(keys).items():
        if value < 0:
            raise RowError(f"{key} is {excerpt(keys[key])}, which is neither on nor off. Write 1 or 0")
        is_inverted = WEIGHT_KEYS[key]
        if is_inverted:
            value = float(not value)
        found[key] = value
    return found


def is_training_enabled(keys: Mapping[str, Any]) -> bool:
    """True if no weight key of a message or part excludes it from the loss. Raises RowError for a bad weight."""
    return all(parse_weights(keys).values())


def fractional_weights(keys: Mapping[str, Any]) -> dict[str, float]:
    """Return the weight keys that are set to a positive number other than 1, with their values."""
    return {key: value for key, value in _parse_weight_values(keys).items() if value > 0 and value != 1}


def weight_notes(keys: Mapping[str, Any]) -> list[str]:
    """Return a note for each weight that is neither 0 nor 1."""
    return [
        f"The key {key!r} only switches training on or off, so its value counts as 1 in {{rows}}"
        for key, weight in parse_weights(keys).items()
        if weight not in (0, 1)
    ]


def _parse_weight_values(keys: Mapping[str, Any]) -> dict[str, float]:
    """Parse each non-empty weight key's value, such as "yes" or "0,5", as a float. An unparsable one gives -1."""
    found = {}
    for key in sorted(keys.keys() & WEIGHT_KEYS.keys()):
        spelling = str(keys[key]).strip().casefold()
        if spelling in _WORDS:
            found[key] = _WORDS[spelling]
        elif spelling not in _EMPTY_CELLS:
            try:
                found[key] = float(spelling.replace(",", "."))
            except ValueError:
                found[key] = -1.0
    return found
