"""Which layers a run adapts and which weights it trains, for training and for `plan` alike."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from runner.core.errors import Refusal, did_you_mean
from runner.models.base.architecture import replace_prefix, text_only_names, tower_names
from runner.models.base.layers import Layer, find_full_modules, is_inside, list_layers, matches_target
from runner.specs.model import AdapterSpec

# The layers that a stack of experts stands for, by their names in the checkpoints: a list for each of its parts.
STACKED_AS = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3")), "down_proj": (("w2",),)}


def choose_layers(model: Any, adapter: AdapterSpec) -> tuple[list[Layer], list[str]]:
    """The layers that get LoRA, and the names of the modules that are trained whole."""
    whole = find_full_modules(model, adapter.full_modules)
    layers = [layer for layer in list_layers(model) if not is_inside(layer.name, whole)]
    experts = [layer for layer in layers if layer.role == "expert"]
    if adapter.experts and not experts:
        raise Refusal("adapter.experts=true, and the model has no experts that an adapter can go on. Remove that key.")
    if adapter.targets is None:
        chosen = [layer for layer in layers if layer.role in ("linear", "expert") and _may_adapt(layer, adapter)]
    else:
        chosen = _named(text_only_names(model), layers, adapter) + (experts if adapter.experts else [])
    if not chosen:
        raise Refusal("adapter.full_modules leaves no layer for the adapter. Set adapter=none and adapter.unfreeze.")
    return list(dict.fromkeys(chosen)), whole


def peft_targets(model: Any, chosen: list[Layer], whole: list[str]) -> dict[str, Any]:
    """LoraConfig's arguments for them, by the shortest names that mean the same to plain peft on the whole model."""
    modules = {layer.name for layer in chosen if layer.parameter is None}
    parameters = {layer.parameter for layer in chosen if layer.parameter}
    # peft takes a module's name to mean the stack that once had a layer of that name, too.
    stacked = [name for layer in list_layers(model) if layer.parameter for name in _names_of(layer)]
    other_modules = {name for name, _ in model.named_modules()}.union(stacked) - modules
    other_parameters = {name for name, _ in model.named_parameters()} - parameters
    whole_names = _shortest_suffixes(whole, other_modules - set(whole), 1)
    return {
        "modules_to_save": whole_names or None,
        "target_modules": _shortest_suffixes(modules, other_modules, 1),  # for None, peft would choose some
        "target_parameters": _shortest_suffixes(parameters, other_parameters, 2) or None,
        "exclude_modules": tower_pattern(model),
    }


def tower_pattern(model: Any) -> str | None:
    """A pattern for the modules of the towers."""
    parts = "|".join(map(re.escape, tower_names(model)))
    return rf"({parts})(\..*)?" if parts else None


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _shortest_suffixes(names: Iterable[str], others: Iterable[str], least: int) -> list[str]:
    taken = {suffix for name in others for suffix in _suffixes(name)}
    return sorted({next((s for s in _suffixes(name)[least - 1 :] if s not in taken), name) for name in names})


def _names_of(layer: Layer) -> list[str]:
    owner, _, leaf = layer.name.rpartition(".")
    former = [name for part in STACKED_AS.get(leaf, ()) for name in part] if layer.parameter else []
    return [layer.name, *filter(None, [layer.parameter]), *(f"{owner}.{name}" for name in former)]


def _may_adapt(layer: Layer, adapter: AdapterSpec) -> bool:
    if layer.role == "expert" and adapter.experts is False:
        return False
    return layer.parameter is None or adapter.fits_stacks


def _named(plain: dict[str, str], layers: list[Layer], adapter: AdapterSpec) -> list[Layer]:
    chosen: list[Layer] = []
    for target in adapter.targets or ():
        # A broad pattern, such as a whole block's, is not meant to reach a router or the embeddings.
        words = re.findall(r"\w+", target)
        matched = [
            layer
            for layer in layers
            if any(matches_target(plain, target, name) for name in _names_of(layer))
            and (layer.role in ("linear", "expert") or layer.name.rpartition(".")[2] in words)
        ]
        usable = [layer for layer in matched if _may_adapt(layer, adapter)]
        _refuse_target(target, matched, usable, layers, adapter)
        chosen += usable
    for layer in chosen if not adapter.experts else []:
        _refuse_half_a_stack(plain, layer, adapter.targets or ())
    return chosen


def _refuse_target(
    target: str, matched: list[Layer], usable: list[Layer], layers: list[Layer], adapter: AdapterSpec
) -> None:
    if not matched:
        leaves = sorted({_suffixes(layer.name)[bool(layer.parameter and layer.role == "expert")] for layer in layers})
        whole = " outside adapter.full_modules" if adapter.full_modules else ""
        raise Refusal(
            f"adapter.targets names {target}, and the model has no such layer{whole}.{did_you_mean(target, leaves)} "
            f"Its layers are {', '.join(leaves)}."
        )
    if not usable and adapter.experts is False and matched[0].role == "expert":
        raise Refusal(f"adapter.targets names {target}, which only the experts have. Remove it, or adapter.experts.")
    if not usable:
        raise Refusal(
            f"adapter.targets names {target}, which takes plain LoRA only. "
            "Remove it, or set adapter=lora adapter.dropout=0."
        )
    for layer in (layer for layer in usable if layer.role == "scanned"):
        raise Refusal(
            f"adapter.targets names {target}, and the model's scan reads the weight of {layer.name} directly, so an "
            "adapter there would do nothing. Remove it, or name the other layers by a longer path."
        )


def _refuse_half_a_stack(plain: dict[str, str], layer: Layer, targets: Sequence[str]) -> None:
    def is_named(name: str) -> bool:
        return any(matches_target(plain, target, name) for target in targets)

    owner, _, leaf = layer.name.rpartition(".")
    if layer.parameter is None or is_named(layer.name):
        return
    for part in STACKED_AS.get(leaf, ()):
        if not any(is_named(f"{owner}.{name}") for name in part):
            raise Refusal(
                f"The experts hold gate_proj and up_proj as one weight, {leaf}, and adapter.targets names half of it. "
                f"Add {part[0]}, or set adapter.experts=false."
            )


def freeze(model: Any, adapter: AdapterSpec) -> None:
    """For full tuning. A new scalar head trains unless `adapter.freeze` names it."""
    parameters, plain = dict(model.named_parameters(remove_duplicate=False)), text_only_names(model)

    def matching(key: str, patterns: Sequence[str]) -> set[int]:
        found: set[int] = set()
        for pattern in patterns:
            names = [n for n in parameters if re.search(pattern, n) or re.search(pattern, replace_prefix(n, plain))]
            if not names:
                example = list(parameters)[len(parameters) // 2]
                raise Refusal(f"adapter.{key} has {pattern}, which matches no weight. Their names are like {example}.")
            found.update(id(parameters[name]) for name in names)
        return found

    frozen, unfrozen = matching("freeze", adapter.freeze), matching("unfreeze", adapter.unfreeze)
    for name, parameter in parameters.items():
        is_left_out = adapter.unfreeze and id(parameter) not in unfrozen and not name.startswith("score.")
        if is_left_out or id(parameter) in frozen:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise Refusal("adapter.freeze leaves nothing to train. Narrow its patterns.")
