"""The reward of scripts/bench.py."""

from typing import Any


def alternating(completions: list[Any]) -> list[float]:
    """Gives every completion an advantage, so that the packed engine cannot leave any out."""
    return [float(index % 2) for index in range(len(completions))]
