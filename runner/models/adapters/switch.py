"""Runs a PEFT model as it was before training, at little cost for each switch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from runner.models.adapters.attaching import REFERENCE, TRAINED


class AdapterSwitch:
    """Finds the adapter's layers once. peft's `disable_adapter` and `eval()` walk the whole model on every call."""

    def __init__(self, root: nn.Module, model: Any) -> None:
        self._modules = list(root.modules())
        self._layers: list[Any] = [m for m in self._modules if isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper)]
        self._has_copy = REFERENCE in model.peft_config

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """In eval mode, with the adapter off or its frozen copy in its place."""
        modes = [module.training for module in self._modules]
        for layer in self._layers:
            layer.set_adapter(REFERENCE, inference_mode=True) if self._has_copy else layer.enable_adapters(False)
        self._set_modes([False] * len(modes))
        try:
            yield
        finally:
            for layer in self._layers:
                layer.set_adapter(TRAINED) if self._has_copy else layer.enable_adapters(True)
            self._set_modes(modes)

    def _set_modes(self, modes: list[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            vars(module)["training"] = mode  # nn.Module's __setattr__ would take most of the time
