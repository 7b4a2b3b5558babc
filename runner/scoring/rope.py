"""Handles dynamic and long RoPE, which choose their frequencies from the largest position in their input.

In a pack that is the longest sequence's, so only sequences that get the same frequencies may share a pack.

A row is not split between regimes: its longest sequence decides for all of its completions.
"""

from typing import Any

import torch
from torch import nn


class RopeRegimes:
    """Tells which sequence lengths get the same rotary frequencies in a model."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        by_layer_type: dict[Any, Any] = getattr(config, "rope_parameters", None) or {}
        if "rope_type" in by_layer_type:  # one setting for all layers
            by_layer_type = {None: by_layer_type}

        self._long_limits: list[int] = []  # beyond each, long RoPE switches to its second set of frequencies
        self._dynamic_limits: dict[str | None, int] = {}  # beyond each, every length has other frequencies
        for layer_type, rope in by_layer_type.items():
            if rope and rope["rope_type"] == "longrope":
                self._long_limits.append(rope["original_max_position_embeddings"])
            elif rope and "dynamic" in rope["rope_type"]:
                self._dynamic_limits[layer_type] = config.max_position_embeddings
        self._rotary_modules: list[nn.Module] = [module for module in model.modules() if hasattr(module, "rope_type")]

    def __call__(self, length: int) -> tuple[int, ...]:
        """Return a key that is equal for two sequence lengths exactly when they get the same frequencies."""
        is_long = [length > limit for limit in self._long_limits]
        scaled_to = [max(length, limit) for limit in self._dynamic_limits.values()]
        return (*is_long, *scaled_to)

    @property
    def depends_on_length(self) -> bool:
        """True if some sequence lengths get other frequencies than others."""
        return bool(self._long_limits or self._dynamic_limits)

    def reset(self, device: torch.device) -> None:
        """Reset dynamic RoPE to its original frequencies, by running each rotary module on one position.

        It otherwise keeps the frequencies of the longest input so far.
        """
        for layer_type in self._dynamic_limits:
            position = torch.zeros(1, 1, dtype=torch.long, device=device)
            for module in self._rotary_modules:
                if layer_type:
                    module(position.float(), position, layer_type)
                else:
                    module(position.float(), position)
