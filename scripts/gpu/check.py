"""What a check is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Outcome = tuple[bool, dict[str, Any]]  # whether it passed, and its figures


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype
    is_small: bool  # sizes that a CPU computes in seconds, at which times and memory mean nothing
    scratch: Path


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Outcome]
    needs: tuple[str, ...] = ()  # packages
