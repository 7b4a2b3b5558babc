"""Presents a quantized checkpoint or model as an ordinary state dict, whose weights are dequantized one at a time.

transformers runs only one quantizer in a load. Given such a state dict it needs none to read the weights, and so can
quantize each in another format, or put it in its place, before it asks for the next.
"""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from runner.models.base.layers import is_inside
from runner.models.base.quantization import dequantized_weights, quantized_modules

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
# An FP8 checkpoint may hold its experts in FP4, two values to a byte.
FP8_CHECKPOINT_DTYPES = (*FP8_DTYPES, torch.int8, torch.float4_e2m1fn_x2)
# The scales of inputs, which only matter to a product that is computed in FP8.
ACTIVATION_SCALES = ("activation_scale", "input_scale", "qscale_act")

# Without a quantizer transformers reads in several threads, and each would hold a weight and its temporary tensors.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class DeferredWeight:
    """A weight that is computed when it is indexed, which is how transformers reads a slice of a safetensors file."""

    compute: Callable[[], Tensor]
    device: torch.device  # where the model is to have it

    def __getitem__(self, index: Any) -> Tensor:
        """Compute the weight, and return that part of it."""
        with _ONE_AT_A_TIME, torch.no_grad():
            return self.compute().to(self.device)[index]


StateDict = dict[str, Tensor | DeferredWeight]


def without_quantization(config: Any) -> Any:
    """Return a copy of transformers' `config` that describes the model with ordinary weights."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        if hasattr(part, "quantization_config"):
            del part.quantization_config
    return config


def dequantized_checkpoint(
    stored: dict[str, Tensor], dtype: torch.dtype, device: torch.device, work_device: torch.device
) -> StateDict:
    """Return the tensors of an MXFP4 or FP8 checkpoint as those of an ordinary one, without reading any.

    Each quantized weight will be dequantized to `dtype` on `work_device`, and then moved to `device`.
    """
    state: StateDict = {key: tensor for key, tensor in stored.items() if not key.endswith(ACTIVATION_SCALES)}
    for key, tensor in stored.items():
        if key.endswith("_blocks") and tensor.dtype == torch.uint8:
            name = key.removesuffix("_blocks")
            scale_key = _first_present([f"{name}_scales"], stored)
            dequantize = _dequantize_mxfp4
        elif tensor.dtype in FP8_CHECKPOINT_DTYPES:
            name = key
            scale_key = _first_present(_fp8_scale_keys(key), stored)
            dequantize = _dequantize_fp8
        else:
            continue

        if scale_key is None:
            if tensor.dtype in (*FP8_DTYPES, torch.uint8):
                state[name] = DeferredWeight(partial(_fail_without_scales, key), device)
            continue
        state.pop(key, None)
        state.pop(scale_key, None)
        compute = partial(_dequantize_by_expert, dequantize, tensor, stored[scale_key], dtype, work_device)
        state[name] = DeferredWeight(compute, device)
    return state


def _fp8_scale_keys(key: str) -> list[str]:
    """Return the keys under which FP8 checkpoints store the scales of the weight `key`."""
    keys = [f"{key}_scale_inv", f"{key}_scale"]
    if key.endswith(".weight"):
        layer = key.removesuffix(".weight")
        keys += [f"{layer}.scale", f"{layer}.qscale_weight"]
    return keys


def _first_present(keys: list[str], stored: dict[str, Tensor]) -> str | None:
    """Return the first of the keys that the checkpoint has, or None."""
    return next((key for key in keys if key in stored), None)


def _fail_without_scales(key: str) -> Tensor:
    """Raise ValueError for a quantized weight that the model needs, and whose scales were not found."""
    raise ValueError(f"{key} is quantized, and its scales were not found. Use the model's 16-bit release.")


def _dequantize_by_expert(
    dequantize: Callable[[Tensor, Tensor, torch.dtype], Tensor],
    codes: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Return a matrix or a stack of experts, dequantized on `device`.

    A stack is done one expert at a time, because the temporary tensors are several times as large as the result.
    """
    if codes.ndim == 2:
        return dequantize(codes.to(device), scales.to(device), dtype)
    if scales.numel() == 1:  # one scale for all experts
        scales = scales.flatten().expand(len(codes))

    first = dequantize(codes[0].to(device), scales[0].to(device), dtype)
    stack = first.new_empty(len(codes), *first.shape)
    if stack.is_meta:
        return stack
    stack[0] = first
    for expert in range(1, len(codes)):
        stack[expert] = dequantize(codes[expert].to(device), scales[expert].to(device), dtype)
    return stack


def _dequantize_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return one expert's matrix as [inputs, outputs], from its codes of [outputs, inputs / 32, 16] bytes."""
    return convert_moe_packed_tensors(codes[None], scales[None], dtype=dtype)[0]


def _dequantize_fp8(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a matrix from its FP8 values and the scales of their blocks."""
    if scales.is_floating_point():  # transformers would round the result to their dtype
        scales = scales.float()
    converted: Any = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})
    return converted["weight"].to(dtype)


def dequantized_model(model: Any, device: torch.device) -> StateDict:
    """Return the state dict that a model from bitsandbytes or GPTQ files has with ordinary weights on `device`."""
    with torch.device("meta"):
        plain = type(model)(without_quantization(model.config))

    quantized = quantized_modules(model)
    names = list(quantized)
    state: StateDict = {key: value for key, value in model.state_dict().items() if not is_inside(key, names)}
    for name, layer in quantized.items():
        plain_layer = plain.get_submodule(name)
        if device.type == "meta":
            state[f"{name}.weight"] = plain_layer.weight.detach()
        else:
            compute = partial(_dequantize_layer, layer, plain_layer, model.dtype)
            state[f"{name}.weight"] = DeferredWeight(compute, device)
        if getattr(layer, "bias", None) is not None:
            state[f"{name}.bias"] = layer.bias.detach().to(model.dtype)
    return state


def _dequantize_layer(layer: nn.Module, plain_layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """Return the weight of a quantized linear layer in `dtype`, laid out as that of `plain_layer`."""
    return dequantized_weights(layer, plain_layer)["weight"].to(dtype)
