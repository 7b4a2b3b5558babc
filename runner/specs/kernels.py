"""Describes which fused kernels a run wants in its model."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelsSpec:
    """The kernels by name. One that is neither required nor switched off is used where it applies and gains."""

    names: tuple[str, ...]  # all of them, in the order in which they are checked and reported
    required: frozenset[str]  # the run is refused if one of these cannot apply
    switched_off: frozenset[str]
