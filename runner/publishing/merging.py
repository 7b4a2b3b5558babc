"""Folds a run's adapter into its base on the CPU, one layer at a time in fp32."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from runner.core.errors import Refusal
from runner.models.adapters.attaching import refusing_merge_errors, with_mergeable_adapter
from runner.models.base.loading import CPU, DTYPES
from runner.models.base.precision import cast_model, kept_in_fp32, restore_wide_tensors, stored_dtype
from runner.models.base.quantization import dense_weights, quantized_modules
from runner.models.base.spec import NOT_QUANTIZED, BaseModelSpec
from runner.models.saving.writing import with_towers
from runner.models.trained import TrainedModel


@torch.no_grad()
def merged_model(trained: TrainedModel, dtype: str) -> Any:
    """Return the whole trained model in `dtype`, but for the tensors that it keeps in fp32."""
    base = trained.files()
    # peft rounds the modules that were trained whole to the dtype of the base, so an exact export loads it in fp32.
    loaded_in = "fp32" if dtype == "fp32" else stored_dtype(base.path, base.revision)
    model = trained.load_base(replace(base, quantization=NOT_QUANTIZED, dequantized=True), CPU, loaded_in)
    if getattr(model, "is_quantized", False):
        raise Refusal(
            f"{base.path} is stored in a quantized format that cannot take in an adapter. Add --format adapter."
        )
    restore_wide_tensors(model, base)
    if base.adapter:
        model = _with_adapter_merged(trained, model, base.adapter, DTYPES[dtype])
    model = with_towers(model)
    restore_wide_tensors(model, base)  # now those of the towers

    # A fully tuned run has everything in fp32, so its own base says which tensors have to be.
    origin = trained.policy.source
    stored_as = base if origin.path == base.path else BaseModelSpec(path=origin.path, revision=origin.revision)
    cast_model(model, dtype, kept_in_fp32(model, dtype, stored_as))
    return model


def _with_adapter_merged(trained: TrainedModel, model: Any, adapter: Path, target: torch.dtype) -> Any:
    quantized = _quantized_layers(trained, model)
    adapted = with_mergeable_adapter(model, adapter)
    wrappers: dict[Any, list[Any]] = {inner: [] for inner in quantized}  # a module of experts has one for each stack
    for layer in adapted.modules():
        if isinstance(layer, BaseTunerLayer):
            wrappers.setdefault(layer.get_base_layer(), []).append(layer)
    for inner, layers in wrappers.items():
        narrow = [name for name, weight in inner.named_parameters() if weight.dtype != torch.float32]
        (layers[0] if layers else inner).float()
        if inner in quantized:
            _round_as(quantized.pop(inner), inner)
        with refusing_merge_errors(adapter):
            for layer in layers:
                layer.merge(safe_merge=True)
        for weight in map(inner.get_parameter, narrow):  # at once, so that only one layer is ever in fp32
            weight.data = weight.data.to(target)
    return adapted.merge_and_unload()  # only the modules that were trained whole are left to put in place


def _quantized_layers(trained: TrainedModel, model: nn.Module) -> dict[Any, Any]:
    """For each layer that training saw quantized, that form of it."""
    if not trained.policy.quantization.is_applied_on_load:
        return {}
    twin = trained.load_base(trained.files(), CPU, trained.policy.compute_dtype)
    return {model.get_submodule(name): layer for name, layer in quantized_modules(twin).items()}


def _round_as(quantized: Any, plain: Any) -> None:
    """Gives `plain` the weights that `quantized` computes with, in fp32."""
    for name, weight in dense_weights(quantized, plain).items():
        getattr(plain, name).data = weight
