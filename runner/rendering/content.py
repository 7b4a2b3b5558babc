"""What a turn says, and whether it is to be trained.

A turn's content is always a string. Where the row gave it more structure, the string carries that along for the
templates that read it.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

from runner.core.errors import RowError
from runner.core.wording import excerpt

# The keys with which other tools switch a turn or a part off, and the truth value that does so.
SWITCHES = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable", "learn", "compute_loss", "calculate_loss"), False),
    "masked": True,
}
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), 1.0),
    **dict.fromkeys(("false", "f", "no", "n", "off"), 0.0),
}


class Parts(str):
    """Text that came as a list of parts."""

    texts: list[str]
    trained: list[bool]
    remarks: tuple[str, ...]  # on what the parts held beside their text
    fractions: dict[str, float]  # the parts' weights that are neither 0 nor 1, by key

    @classmethod
    def of(
        cls,
        texts: list[str],
        trained: list[bool],
        remarks: Iterable[str] = (),
        fractions: Mapping[str, float] | None = None,
    ) -> Self:
        parts = cls("".join(texts))
        parts.texts, parts.trained, parts.remarks = texts, trained, tuple(remarks)
        parts.fractions = dict(fractions or {})
        return parts

    def with_texts(self, texts: list[str]) -> Self:
        return self.of(texts, self.trained, self.remarks, self.fractions)


class Continued(Parts):
    """An answer whose first part ended the prompt. It is one text to the template."""


class Structured(str):
    """A tool's result that came as an object, spelled as JSON."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> Self:
        structured = cls(json.dumps(value, ensure_ascii=False, default=str))
        structured.value = value
        return structured


def _switch_values(keys: Mapping[str, Any]) -> dict[str, float]:
    """Return the number that each switch is set to, however it is typed. It is -1 for a value that is no number."""
    found = {}
    for key in sorted(keys.keys() & SWITCHES.keys()):
        # An empty cell of a table.
        if (spelled := str(keys[key]).strip().casefold()) in ("", "nan", "none", "null"):
            continue
        try:
            found[key] = _WORDS[spelled] if spelled in _WORDS else float(spelled.replace(",", "."))
        except ValueError:
            found[key] = -1.0
    return found


def weights(keys: Mapping[str, Any]) -> dict[str, float]:
    """Return the switches of a turn or part, each as the weight that it gives."""
    found = {}
    for key, value in _switch_values(keys).items():
        if value < 0:
            raise RowError(f"{key} is {excerpt(keys[key])}, which is neither on nor off. Write 1 or 0")
        found[key] = float(not value) if SWITCHES[key] else value
    return found


def fractional_weights(keys: Mapping[str, Any]) -> dict[str, float]:
    """Return the switches that are set to a number other than 0 or 1, which asks for more than on or off."""
    return {key: value for key, value in _switch_values(keys).items() if value > 0 and value != 1}


def is_on(keys: Mapping[str, Any]) -> bool:
    return all(weights(keys).values())


def weight_remarks(keys: Mapping[str, Any]) -> list[str]:
    fractions = (key for key, weight in weights(keys).items() if weight not in (0, 1))
    return [
        f"The key {key!r} only switches training on or off, so its value counts as 1 in {{rows}}" for key in fractions
    ]


def unread_remark(key: str, of: str) -> str:
    return f"The key {excerpt(key)} of {of} is not read, in {{rows}}"
