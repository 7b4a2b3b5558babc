"""Decides `adapter.vision`: whether the other tool would train any weight of the vision tower or the projector.

Both tools keep the tower in the model. So full tuning trains it, and peft adapts whichever of its layers a target
happens to name, as `q_proj` does in Gemma 3 and does not in Qwen3.5.
"""

import re
from contextlib import suppress
from typing import Any

from runner.config.sections.model import AdapterConfig, ModelConfig
from runner.core.console import quiet_libraries
from runner.migrate.known_models import known_settings
from runner.migrate.translation import KeyReader

FIXED_SIZE_MODEL_TYPES = ("gemma3", "gemma3n")  # which scale every image to one size, and so take no data.max_pixels
# The start of a pattern that stays inside the language model, whatever the tower's layers are called.
_TEXT_ONLY_PATTERN = re.compile(r"[(^]*(model\\?\.)?\(?(language_model|text_model|lm_head|embed_tokens)")


def vision_settings(model: ModelConfig) -> Any:
    """Return transformers' config of a vision-language model, or None for another model or one that is not known.

    If the model's files are not here, it has the defaults of the architecture that the name tells, which name the
    layers alike.
    """
    quiet_libraries()
    from transformers import AutoConfig

    with suppress(OSError, ValueError):
        settings = AutoConfig.from_pretrained(
            model.path, revision=model.revision, local_files_only=True, trust_remote_code=False
        )
        if getattr(settings, "vision_config", None) is None:
            return None
        return settings
    model_type = known_settings(model.path).get("model_type")
    if model_type is None:
        return None
    settings = AutoConfig.for_model(model_type)
    if settings.vision_config is None:  # Gemma 4 has a tower only if it is given one
        settings = AutoConfig.for_model(model_type, vision_config={})
    return settings


def trains_tower(adapter: AdapterConfig, settings: Any) -> bool:
    """True if the adapter's keys reach the tower or the projector in the other tool.

    `settings` is the result of `vision_settings`. Without it, they do unless they plainly keep to the language model.
    """
    if adapter.trains_base:
        patterns = list(adapter.unfreeze)
        reaches_everything = not patterns
    else:
        patterns = [*(adapter.target_list or ()), *adapter.full_modules]
        reaches_everything = adapter.target_list is None
    if reaches_everything:
        return True

    names = _tower_names(settings, of_weights=adapter.trains_base)
    if names is None:
        return not all(_keeps_to_text(pattern) for pattern in patterns)
    with suppress(re.error):  # a rule reports it
        if adapter.trains_base:
            return any(re.search(pattern, name) for pattern in patterns for name in names)

        from runner.models.base.layers import matches_target

        return any(matches_target({}, pattern, name) for pattern in patterns for name in names)
    return False


def translate_vision(keys: KeyReader, key: str, settings: Any) -> None:
    """Set `adapter.vision` for a run on images, and note under the peer's `key` if the tower is trained."""
    translation = keys.translation
    if not trains_tower(translation.config.adapter, settings):
        return
    translation.config.adapter.vision = True
    verb = "trains"
    if settings is None:
        verb = "may train"
    keys.note(
        key,
        f"{translation.peer} {verb} weights of the vision tower or the projector with this config, so adapter.vision "
        "is true. With false they are frozen, and each image is computed only once.",
    )


def _keeps_to_text(pattern: str) -> bool:
    """True if every alternative of a pattern, outside its inner groups, starts in the language model."""
    alternatives = re.split(r"\|(?=\^?model\\?\.)", pattern)
    return all(_TEXT_ONLY_PATTERN.match(alternative) for alternative in alternatives)


def _tower_names(settings: Any, *, of_weights: bool) -> list[str] | None:
    """Return the names of the modules, or of the weights, in the tower and the projector. None if they are unknown."""
    if settings is None:
        return None
    from runner.models.base.architecture import empty_model, vision_names
    from runner.models.base.layers import is_inside

    try:
        model = empty_model(settings, vision=True)
    except Exception:  # any model's code can fail here: Gemma 3n's needs timm, and not all defaults make a model
        return None
    towers = vision_names(model)
    named = model.named_modules()
    if of_weights:
        named = model.named_parameters()
    return [name for name, _ in named if is_inside(name, towers)]
