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


class AdapterNames:
    """The translation for one model, which has no adapter yet. For a text-only model it changes nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._towers = tower_names(model)
        self._parts = [*text_module_names(model), *self._towers]
        self._from_text_only = {plain: own for own, plain in text_only_names(model).items()}
        conversions = get_model_conversion_mapping(model) if self._parts else []
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def own_name(self, name: str) -> str:
        """Return the model's name for a module or a weight. A name that cannot be placed stays as it is."""
        # Some of transformers' patterns end in a dot.
        converted = rename_source_key(f"{name}.", self._renamings, [])[0].removesuffix(".")
        candidates = (name, converted, replace_prefix(name, self._from_text_only))
        return next((each for each in candidates if is_inside(each, self._parts)), name)

    def translate(self, settings: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights under the model's names, and change the names in peft's `settings` to match."""
        if not self._parts:
            return weights
        keys = {key: PREFIX + self.own_name(key.removeprefix(PREFIX)) for key in weights if key.startswith(PREFIX)}
        if all(old == new for old, new in keys.items()):
            return weights
        self._translate_settings(
            settings, {owning_module(old): owning_module(new) for old, new in keys.items() if ".lora_" in old}
        )
        translated = {keys.get(key, key): value for key, value in weights.items()}
        if len(translated) < len(weights):
            raise ValueError("it holds a layer's weights twice, under two names")
        return translated

    def _translate_settings(self, settings: Any, adapted: dict[str, str]) -> None:
        """`adapted` has the stored name and the model's name of each layer with LoRA."""
        for key in ("target_modules", "target_parameters", "modules_to_save"):
            names = getattr(settings, key, None)
            if isinstance(names, list | set):
                setattr(settings, key, type(names)(self._own_target(name) for name in names))
        if isinstance(rows := getattr(settings, "trainable_token_indices", None), dict):
            settings.trainable_token_indices = {self._own_target(name): ids for name, ids in rows.items()}
        for patterns in filter(None, (getattr(settings, key, None) for key in ("rank_pattern", "alpha_pattern"))):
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
                settings.layers_to_transform = settings.layers_pattern = settings.exclude_modules = None

    def _own_target(self, name: str) -> str:
        """peft takes a target as the end of a name. One without a dot, such as `q_proj`, fits either layout."""
        return self.own_name(name) if "." in name else name
