"""Folds a run's adapter into its base on the CPU, one layer at a time in fp32."""

import math
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from runner.core.errors import Refusal
from runner.models.adapters import merging, with_mergeable_adapter
from runner.models.dequantizing import dense_weights, quantized_modules
from runner.models.files import DEQUANTIZED, read_model_config, stored_quantization
from runner.models.loading import CPU, DTYPES
from runner.models.start import base_of
from runner.models.trained import TrainedModel

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def own_dtype(path: str, revision: str | None) -> str:
    try:
        config = read_model_config(path, revision)
    except Refusal as error:
        raise Refusal(f"The base model's dtype cannot be looked up; --dtype names one. {error}") from error
    unnamed = "bf16" if stored_quantization(config) in DEQUANTIZED else "fp32"
    return DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), unnamed)


@torch.no_grad()
def merged_model(trained: TrainedModel, dtype: str) -> tuple[Any, float]:
    """The model, and the error of rounding it to `dtype` relative to the adapter's change."""
    base, target = base_of(trained.saved), DTYPES[dtype]
    # Loading in the stored dtype loses nothing, and needs half the memory of fp32.
    model = trained.load_base(base, CPU, own_dtype(base.base, base.revision), quantized=False)
    if getattr(model, "is_quantized", False):
        raise Refusal(
            f"{base.base} is stored in a quantized format that cannot take in an adapter. Add --format adapter."
        )
    change = error = 0.0
    if base.adapter:
        quantized = _quantized_layers(trained, model)
        adapted = with_mergeable_adapter(model, base.adapter)
        wrappers: dict[Any, list[Any]] = {}  # a module of experts has one for each stack
        for layer in (module for module in adapted.modules() if isinstance(module, BaseTunerLayer)):
            wrappers.setdefault(layer.get_base_layer(), []).append(layer)
        for inner, layers in wrappers.items():
            layers[0].float()
            if inner in quantized:
                _round_as(quantized.pop(inner), inner)
            before = [parameter.clone() for parameter in inner.parameters()]
            for layer in layers:
                with merging(base.adapter):
                    layer.merge(safe_merge=True)
            if isinstance(layers[0], TrainableTokensLayer):  # a new token's row was noise, so its change means nothing
                before = []
            for old, new in zip(before, inner.parameters(), strict=False):
                change += float((new - old).square().sum())
                error += float((new.to(target) - new).square().sum())
            inner.to(target)
        for inner, twin in quantized.items():
            _round_as(twin, inner)
            inner.to(target)
        model = adapted.merge_and_unload()  # only the modules that were trained whole are left to put in place
    model.to(target)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise Refusal(f"Some weights are not finite in {dtype}. Try --dtype fp32.")
    return model, math.sqrt(error / change) if change else 0.0


def _quantized_layers(trained: TrainedModel, model: nn.Module) -> dict[Any, Any]:
    """For each layer that training saw quantized, that form of it."""
    if trained.config.adapter.base_quantization == "none":
        return {}
    twin = trained.load_base(base_of(trained.saved), CPU, trained.config.hardware.compute_dtype)
    return {model.get_submodule(name): layer for name, layer in quantized_modules(twin).items()}


def _round_as(quantized: Any, plain: Any) -> None:
    """Gives `plain` the weights that `quantized` computes with, in fp32."""
    for name, weight in dense_weights(quantized, plain).items():
        getattr(plain, name).data = weight
