"""The types that every GPU check shares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Outcome = tuple[bool, dict[str, Any]]  # whether the check passed, and its figures


@dataclass(frozen=True)
class Setting:
    """Where the checks run, and at which sizes."""

    device: torch.device
    dtype: torch.dtype
    is_small: bool  # sizes that a CPU computes in seconds, at which times and memory mean nothing
    scratch: Path
    shape: str = "1b"  # of the model that is timed beside TRL


@dataclass(frozen=True)
class Check:
    """One line of the report."""

    name: str
    run: Callable[[], Outcome]
    needs: tuple[str, ...] = ()  # the check is skipped without these packages
