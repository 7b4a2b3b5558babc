"""An adapter's files, read for the model that it is to go on."""

import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.import_utils import is_gptqmodel_available
from safetensors import SafetensorError
from torch import Tensor

from runner.core.errors import Refusal
from runner.models.architecture import foreign_parts, lacks_towers, renamed, text_only_names
from runner.models.layers import is_inside, layers_of
from runner.models.targets import outside_text, peft_targets
from runner.models.token_rows import fit_to_adapter, with_own_token_rows

log = logging.getLogger(__name__)

PREFIX = "base_model.model."


@contextmanager
def reading(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError, RuntimeError) as error:
        raise Refusal(f"Cannot load the adapter in {folder}: {error}. Check that it is complete.") from error


def import_gptqmodel_quietly() -> None:
    """peft imports it for any LoRA layer if it is installed. It prints a banner and takes over the root logger."""
    if "gptqmodel" in sys.modules or not is_gptqmodel_available():
        return
    root, environment = logging.getLogger(), set(os.environ)
    level, handlers = root.level, list(root.handlers)
    with redirect_stdout(io.StringIO()):
        importlib.import_module("gptqmodel")
    root.setLevel(level)
    root.handlers[:] = handlers
    for name in os.environ.keys() - environment:
        del os.environ[name]


def _module(key: str) -> str:
    return key.removeprefix(PREFIX).split(".lora_")[0]


class StoredAdapter:
    """One that was trained on a multimodal model's text-only class has other names, which peft would pass over."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.folder = folder
        self._renamings: dict[str, str] = {}
        self._absent = foreign_parts(model) if lacks_towers(model) else []
        with reading(folder):
            self.settings: Any = PeftConfig.from_pretrained(str(folder))
        if (towers := foreign_parts(model)) and not self.settings.is_prompt_learning:
            self._fit_to(model, towers)

    def _fit_to(self, model: Any, towers: list[str]) -> None:
        settings, own_names = self.settings, text_only_names(model)
        modules = {_module(key) for key in self._weights() if ".lora_" in key}
        covers_towers = any(is_inside(name, towers) for name in modules)
        if not covers_towers and not any(is_inside(name, list(own_names)) for name in modules):
            self._renamings = {plain: own for own, plain in own_names.items()}
            modules = {renamed(name, self._renamings) for name in modules}
            adapted = [layer for layer in layers_of(model) if layer.name in modules and not layer.parameter]
            settings.target_modules = peft_targets(model, adapted, [])["target_modules"]
            settings.layers_to_transform = settings.layers_pattern = settings.exclude_modules = None
            settings.target_parameters = [renamed(n, self._renamings) for n in settings.target_parameters or ()] or None
        if not covers_towers and not settings.exclude_modules:
            settings.exclude_modules = outside_text(model)

    @property
    def _key_mapping(self) -> dict[str, str]:
        return {rf"^{re.escape(old)}\.": f"{new}." for old, new in self._renamings.items()}

    def _weights(self) -> dict[str, Tensor]:
        with reading(self.folder):
            return load_peft_weights(str(self.folder), device="cpu", key_mapping=self._key_mapping)

    def put_on(self, model: Any) -> Any:
        if model.get_output_embeddings() is None and self.settings.task_type != "SEQ_CLS":
            self.settings.task_type = None  # a language model's adapter under a new scalar head
        with reading(self.folder):
            import_gptqmodel_quietly()
            fit_to_adapter(model, self.settings, self.folder)
            return PeftModel.from_pretrained(
                model, str(self.folder), config=self.settings, torch_device="cpu", key_mapping=self._key_mapping or None
            )

    def continue_in(self, model: Any) -> None:
        """Loads it into the adapter of `model`. For a model without data, it only checks that it would fit."""
        weights = self._weights()
        stored = {key: value for key, value in weights.items() if not is_inside(_module(key), self._absent)}
        has_data = not next(model.parameters()).is_meta
        if has_data and any(".lora_B." in key and weights[key].any() for key in weights.keys() - stored.keys()):
            log.warning("The adapter in %s also changes the vision or audio tower. That part is left out.", self.folder)
        expected = get_peft_model_state_dict(model, save_embedding_layers=False)
        stored = with_own_token_rows(stored, expected)

        def shapes(weights: dict[str, Tensor]) -> dict[str, Any]:
            return {key: value.shape for key, value in weights.items() if ".score." not in key}

        if shapes(stored) != shapes(expected):
            theirs, ours = ({_module(key) for key in shapes(one)} for one in (stored, expected))
            names = ",".join(sorted({name.rpartition(".")[2] for name in theirs}))
            fix = "Set adapter=none to merge it"
            if theirs != ours:
                fix = f"Set adapter.targets=[{names}], or leave it, adapter.experts and adapter.full_modules unset"
            raise Refusal(f"The adapter in {self.folder} covers other layers or shapes than this run's. {fix}.")
        if has_data:
            set_peft_model_state_dict(model, expected | stored)
