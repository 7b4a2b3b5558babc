"""Dynamic and long RoPE choose their frequencies from the largest position in the pack."""

from typing import Any

import torch
from torch import nn


class RopeRegimes:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        parameters = getattr(config, "rope_parameters", None) or {}
        per_layer_type = {None: parameters} if "rope_type" in parameters else parameters
        self._long: list[int] = []
        self._dynamic: dict[str | None, int] = {}
        for layer_type, rope in per_layer_type.items():
            if rope and rope["rope_type"] == "longrope":
                self._long.append(rope["original_max_position_embeddings"])
            elif rope and "dynamic" in rope["rope_type"]:
                self._dynamic[layer_type] = config.max_position_embeddings
        self._rotary: list[nn.Module] = [module for module in model.modules() if hasattr(module, "rope_type")]

    def __call__(self, length: int) -> tuple[int, ...]:
        """Equal for two sequence lengths exactly when they get the same frequencies."""
        return (*(length > limit for limit in self._long), *(max(length, limit) for limit in self._dynamic.values()))

    def forget(self, device: torch.device) -> None:
        """Dynamic RoPE keeps the frequencies of the longest input so far, until it sees a short one."""
        for layer_type in self._dynamic:
            first = torch.zeros(1, 1, dtype=torch.long, device=device)
            for module in self._rotary:
                module(first.float(), first, *([layer_type] if layer_type else []))
