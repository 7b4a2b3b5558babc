"""Which class a checkpoint loads as, and what a multimodal one holds beside its text model.

A multimodal model keeps its own class and so its weights' names. Its towers are left out, and put back to save it.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from runner.core.errors import Refusal

TEXT_ONLY_PREFIX = "model"  # where a text-only class keeps its decoder


class AbsentTower(nn.Module):
    """Holds the place of a vision or audio tower, or of its projector."""

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise Refusal("This model runs its vision or audio tower even on plain text, which is not supported.")


def model_class(
    config: Any, *, scalar_head: bool, own_code: bool, towers: bool = False, libraries_choose: bool = False
) -> Any:
    """Return the class to load it with. If `libraries_choose`, transformers takes a text-only class for some."""
    auto = AutoModelForSequenceClassification if scalar_head else AutoModelForCausalLM
    if own_code and auto.__name__ in getattr(config, "auto_map", {}):
        return auto
    if libraries_choose and type(config) in _mapping(scalar_head):
        return auto
    if scalar_head:
        config_class: Any = type(config)
        cls = _mapping(True).get(config_class, None) or _classifier(config_class)
    else:
        cls = _multimodal_class(config)
    if cls is None:
        return auto
    return _text_model(cls, towers) if config.get_text_config() is not config else cls


def _mapping(scalar_head: bool) -> Any:
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if scalar_head else MODEL_FOR_CAUSAL_LM_MAPPING


def _multimodal_class(config: Any) -> Any:
    if "text_config" not in config.sub_configs or config.is_encoder_decoder:
        return None
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if causal and causal.config_class is not type(config) and causal.__name__ in (config.architectures or ()):
        return None  # saved as text-only, under the outer config
    mappings: tuple[Any, ...] = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING)
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


@cache
def _classifier(config_class: Any) -> Any:
    """For an architecture that transformers has none for: the same head that it gives the others."""
    backbone: Any = MODEL_MAPPING.get(config_class, None)
    if not hasattr(backbone, "can_generate"):  # none, or several to choose from
        return None
    if backbone.can_generate():
        raise Refusal(f"transformers has no form of {config_class.model_type} that a reward model's head can go on.")
    family = next(cls for cls in backbone.__mro__ if cls.__name__.endswith("PreTrainedModel"))
    members = {"config_class": config_class, "__module__": backbone.__module__, "lacks_plain_class": True}
    name = backbone.__name__.removesuffix("Model") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), members)


@cache
def _text_model(cls: Any, towers: bool) -> Any:
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        cls.__init__(self, config, *args, **kwargs)
        for name in [] if towers else tower_names(self):
            if not _embeds_tokens(self.get_submodule(name)):
                self.set_submodule(name, AbsentTower())

    def base_model(self: Any) -> Any:
        """Llama 4 names none, and would be run with its head where only its hidden states are wanted."""
        return getattr(self, self.base_model_prefix, None) or _decoder(self)[1] or self

    # The name and the module stay, because transformers finds the renamings of a checkpoint's weights by them.
    members = {"__init__": __init__, "base_model": property(base_model), "__module__": cls.__module__}
    return type(cls.__name__, (cls,), members | {"config_class": cls.config_class})


def _embeds_tokens(part: nn.Module) -> bool:
    """Gemma 3n looks every token up in its image and audio embedders too."""
    return not isinstance(part, PreTrainedModel) and any(isinstance(child, nn.Embedding) for child in part.children())


def _decoder(model: Any) -> tuple[str, Any]:
    """The innermost model that is built from the text config."""
    text = model.config.get_text_config()
    found = [
        (name, module)
        for name, module in (model.named_modules() if text is not model.config else ())
        if isinstance(module, PreTrainedModel) and module.config is text
    ]
    return found[-1] if found else ("", None)


def text_module_names(model: Any) -> list[str]:
    """The names of a multimodal model's decoder and head. Empty for a text-only model."""
    decoder, head = _decoder(model)[0], model.get_output_embeddings() or getattr(model, "score", None)
    return [decoder, *(name for name, module in model.named_modules() if module is head)] if decoder else []


def tower_names(model: Any) -> list[str]:
    """The names of the modules that are not the text model's: towers, projectors and their placeholders."""
    text = text_module_names(model)
    holders = {name.rsplit(".", depth)[0] for name in text for depth in range(1, name.count(".") + 1)} | {""}
    return [
        name
        for name, module in (model.named_modules() if text else ())
        if name.rpartition(".")[0] in holders and name not in (*holders, *text)
        if isinstance(module, AbsentTower) or next(module.parameters(), None) is not None
    ]


def lacks_towers(model: nn.Module) -> bool:
    return any(isinstance(module, AbsentTower) for module in model.modules())


def text_only_names(model: Any) -> dict[str, str]:
    """For a multimodal model's decoder and head, the name that each has in a text-only model."""
    decoder, *heads = text_module_names(model) or [TEXT_ONLY_PREFIX]
    names = {decoder: TEXT_ONLY_PREFIX} | {head: head.rpartition(".")[2] for head in heads}
    return {own: plain for own, plain in names.items() if own != plain}


def replace_prefix(name: str, prefixes: dict[str, str]) -> str:
    return next((new + name[len(old) :] for old, new in prefixes.items() if f"{name}.".startswith(f"{old}.")), name)


def empty_model(
    config: Any,
    *,
    scalar_head: bool = False,
    own_code: bool = False,
    towers: bool = False,
    libraries_choose: bool = False,
) -> Any:
    """As `load_base` builds it, without weights."""
    cls = model_class(
        config, scalar_head=scalar_head, own_code=own_code, towers=towers, libraries_choose=libraries_choose
    )
    config = copy.deepcopy(config)
    if scalar_head:
        config.num_labels = 1
    with torch.device("meta"):
        return cls(config) if issubclass(cls, nn.Module) else cls.from_config(config, trust_remote_code=own_code)
