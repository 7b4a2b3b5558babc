"""Translates the names in an adapter's files to those of the multimodal model that it is to go on.

An adapter may have been trained on the model's text-only class, or under a version of transformers that laid the model
out differently. peft would pass over the first, and converts only the LoRA factors of the second.
"""

import re
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from runner.models.adapters.targets import peft_targets
from runner.models.base.architecture import replace_prefix, text_module_names, text_only_names, tower_names
from runner.models.base.layers import is_inside, list_layers

PREFIX = "base_model.model."  # which peft puts before the model's own names
_INSIDE_MODULE = re.compile(r"\.(lora_|base_layer|token_adapter|modules_to_save|original_module|weight$|bias$)")


def owning_module(key: str) -> str:
    """Return the name of the model's module that a tensor of an adapter belongs to."""
    return _INSIDE_MODULE.split(key.removeprefix(PREFIX))[0]


class AdapterNameTranslator:
    """Translates an adapter's module names to those of one multimodal model, which has no adapter yet.

    For a text-only model it changes nothing.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._towers = tower_names(model)
        self._parts = [*text_module_names(model), *self._towers]
        self._from_text_only = {text_only: name for name, text_only in text_only_names(model).items()}
        self._renamings = []
        if self._parts:
            transforms = get_model_conversion_mapping(model)
            self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]

    def _translate_name(self, name: str) -> str:
        """Return the model's name for a stored module or weight, or `name` itself if nothing in the model matches."""
        # Some of transformers' patterns end in a dot.
        converted = rename_source_key(f"{name}.", self._renamings, [])[0].removesuffix(".")
        for candidate in (name, converted, replace_prefix(name, self._from_text_only)):
            if is_inside(candidate, self._parts):
                return candidate
        return name

    def translate(self, settings: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under the model's names, and change the names in peft's `settings` to match."""
        if not self._parts:
            return weights
        keys = {
            key: PREFIX + self._translate_name(key.removeprefix(PREFIX)) for key in weights if key.startswith(PREFIX)
        }
        if all(old == new for old, new in keys.items()):
            return weights

        adapted = {owning_module(old): owning_module(new) for old, new in keys.items() if ".lora_" in old}
        self._translate_settings(settings, adapted)
        translated = {keys.get(key, key): value for key, value in weights.items()}
        if len(translated) < len(weights):
            raise ValueError("it holds a layer's weights twice, under two names")
        return translated

    def _translate_settings(self, settings: Any, adapted: dict[str, str]) -> None:
        """Rename the modules in peft's `settings` in place.

        `adapted` maps each LoRA layer's stored name to the model's.
        """
        for key in ("target_modules", "target_parameters", "modules_to_save"):
            names = getattr(settings, key, None)
            if isinstance(names, list | set):
                setattr(settings, key, type(names)(self._translate_target(name) for name in names))
        rows = getattr(settings, "trainable_token_indices", None)
        if isinstance(rows, dict):
            settings.trainable_token_indices = {self._translate_target(name): ids for name, ids in rows.items()}

        for key in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(settings, key, None)
            if not patterns:
                continue
            stored = dict(patterns)
            for old, new in adapted.items():
                pattern = get_pattern_key(list(stored), old)
                if pattern in stored and get_pattern_key([pattern], new) != pattern:
                    patterns[new] = stored[pattern]

        # A regular expression cannot be translated, so the weights say which layers are meant.
        modules = set(adapted.values())
        if modules and not any(is_inside(name, self._towers) for name in modules):
            layers = [layer for layer in list_layers(self._model) if layer.name in modules and not layer.parameter]
            if len(layers) == len(modules) or getattr(settings, "target_parameters", None):
                settings.target_modules = peft_targets(self._model, layers, [])["target_modules"]
                settings.layers_to_transform = None
                settings.layers_pattern = None
                settings.exclude_modules = None

    def _translate_target(self, name: str) -> str:
        """Return the model's name for a target. One without a dot, such as `q_proj`, fits either layout as it is."""
        if "." in name:
            return self._translate_name(name)
        return name
