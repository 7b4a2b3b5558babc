"""What an adapter's `adapter_config.json` allows: to be opened, to be merged, or to go on training as an adapter."""

from pathlib import Path
from typing import Any

from runner.core.errors import Refusal

# Values of peft's `init_lora_weights` that only choose the adapter's first values, which its file then replaces.
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Those that also rewrite the base's weights, by a computation on the weights alone that peft repeats as it loads.
REPEATABLE_INITS = ("pissa", "olora", "loftq")
# Settings that give LoRA weights of other shapes, or further ones.
OTHER_FORMS_OF_LORA = ("use_bdlora", "velora_config", "monteclora_config")


def lora_init_method(settings: dict[str, Any]) -> Any:
    """Return the `init_lora_weights` setting, lowercased because peft ignores its case, or False if it is unset."""
    init = settings.get("init_lora_weights") or False
    if isinstance(init, str):
        return init.lower()
    return init


def check_usable(settings: dict[str, Any], folder: Path) -> None:
    """Refuse an adapter that cannot compute here as in training: activated LoRA, or an unrepeatable initialization."""
    if lora_init_method(settings) not in (*PLAIN_INITS, *REPEATABLE_INITS):
        raise Refusal(
            f"The adapter in {folder} has init_lora_weights={settings['init_lora_weights']}. That changed its base "
            "by random numbers or by data, and cannot be repeated. Save it as plain LoRA where it was trained, with "
            "peft's path_initial_model_for_weight_conversion. If its base_model_name_or_path is the changed base "
            "already, set init_lora_weights to true in its adapter_config.json."
        )
    if settings.get("alora_invocation_tokens"):
        raise Refusal(
            f"The adapter in {folder} is an activated LoRA (alora_invocation_tokens), which switches itself on in the "
            "middle of a sequence. That is not supported. Load it with peft instead."
        )


def check_mergeable(settings: dict[str, Any], folder: Path) -> None:
    """Refuse an adapter with `layer_replication`, which peft would merge wrongly without an error."""
    if settings.get("layer_replication"):
        raise Refusal(
            f"The adapter in {folder} has layer_replication. The repeated layers share their weights, so it can be "
            "neither merged nor trained further. Use it as an adapter, with generate, chat or export --format adapter."
        )


def changes_to_base(settings: dict[str, Any]) -> list[str]:
    """Return the names of the adapter's settings that modify its base model too.

    An adapter with any of them has to be merged before training goes on.
    """
    changes = {
        "init_lora_weights": lora_init_method(settings) not in PLAIN_INITS,
        "bias": settings.get("bias", "none") != "none",
        "kasa_config": settings.get("kasa_config") is not None,
    }
    return [key for key, is_changed in changes.items() if is_changed]
