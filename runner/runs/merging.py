"""Folds a run's adapter into its base on the CPU, one layer at a time in fp32."""

import math
from dataclasses import replace
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.integrations.bitsandbytes import dequantize_bnb_weight
from transformers.pytorch_utils import Conv1D

from runner.config.hardware import HardwareConfig
from runner.config.schema import AdapterConfig
from runner.errors import Refusal
from runner.models.files import read_model_config
from runner.models.loading import DTYPES
from runner.models.start import read_json
from runner.runs.trained import TrainedRun, with_stored_adapter

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16"}


def own_dtype(path: str, revision: str | None) -> str:
    try:
        config = read_model_config(path, revision)
    except Refusal as error:
        raise Refusal(f"The base model's dtype cannot be looked up; --dtype names one. {error}") from error
    return DTYPE_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "fp32")


def _on_cpu(dtype: str) -> HardwareConfig:
    return HardwareConfig(device="cpu", processes=1, dtype=dtype)


@torch.no_grad()
def merged_model(run: TrainedRun, dtype: str) -> tuple[Any, float]:
    """The model, and the error of rounding it to `dtype` relative to the adapter's change."""
    base, target = run.base, DTYPES[dtype]
    # Loading in the stored dtype loses nothing, and needs half the memory of fp32.
    stored = _on_cpu(own_dtype(base.base, base.revision))
    unquantized = replace(run, config=replace(run.config, adapter=AdapterConfig()))
    model = unquantized.load_base(base, stored, is_trained=not run.has_adapter)
    if getattr(model, "is_quantized", False):
        raise Refusal(
            f"{base.base} is stored quantized, so it cannot take in an adapter. Load the run's final/ with peft."
        )
    change = error = 0.0
    if run.has_adapter:
        quantized = _quantized_layers(run, model)
        _untie_adapted_embeddings(run, model)
        adapted = with_stored_adapter(model, run.folder.final)
        for layer in [module for module in adapted.modules() if isinstance(module, BaseTunerLayer)]:
            inner = layer.float().get_base_layer()
            if inner in quantized:
                inner.weight.data = _dequantized(quantized.pop(inner), inner)
            before = [parameter.clone() for parameter in inner.parameters()]
            layer.merge(safe_merge=True)
            for old, new in zip(before, inner.parameters(), strict=True):
                change += float((new - old).square().sum())
                error += float((new.to(target) - new).square().sum())
            inner.to(target)
        for inner, twin in quantized.items():
            inner.weight.data = _dequantized(twin, inner).to(target)
        model = adapted.merge_and_unload()  # only a scalar head is left to put in place
    model.to(target)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise Refusal(f"Some weights are not finite in {dtype}. Try --dtype fp32.")
    return model, math.sqrt(error / change) if change else 0.0


def _quantized_layers(run: TrainedRun, model: nn.Module) -> dict[Any, Any]:
    """For each layer that training saw quantized, that form of it."""
    if run.config.adapter.base_quantization == "none":
        return {}
    twin = run.load_base(run.base, _on_cpu(run.config.hardware.compute_dtype))
    kinds = ("Linear4bit", "Linear8bitLt")
    return {model.get_submodule(name): layer for name, layer in twin.named_modules() if type(layer).__name__ in kinds}


def _dequantized(quantized: Any, plain: nn.Module) -> Tensor:
    weight = dequantize_bnb_weight(quantized.weight, getattr(quantized, "state", None)).float()
    return weight.T.contiguous() if isinstance(plain, Conv1D) else weight


def _untie_adapted_embeddings(run: TrainedRun, model: Any) -> None:
    """An adapter on the head must not reach the input embeddings that share its weight, nor the reverse."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not embeddings.weight:
        return
    targets = read_json(run.folder.final / "adapter_config.json").get("target_modules") or []
    names = [f".{name}" for name, module in model.named_modules() if module is head or module is embeddings]
    if any(name.endswith(f".{target}") for name in names for target in targets):
        head.weight = nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
