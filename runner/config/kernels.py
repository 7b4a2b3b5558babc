"""The `kernels` section."""

from dataclasses import dataclass


@dataclass
class KernelsConfig:
    pass
