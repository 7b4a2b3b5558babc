"""The weights that a quantized model computes with, as ordinary tensors that an adapter can be merged into."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.bitsandbytes import dequantize_bnb_weight
from transformers.pytorch_utils import Conv1D

from runner.models.base.layers import is_inside
from runner.models.experts.stacks import dense_stack, packings


def quantized_modules(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers and the stacks of experts that are held in 4 or 8 bits, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt") or hasattr(module, "qweight") or packings(module)
    }


def dense_weights(quantized: Any, plain: nn.Module) -> dict[str, Tensor]:
    """Return the quantized module's weights in fp32, named and laid out as its unquantized form `plain` has them."""
    if packings(quantized):
        return {name: dense_stack(quantized, name).float() for name in packings(quantized)}
    if hasattr(quantized, "qweight"):  # GPTQ
        weight = quantized.dequantize_weight().T
    else:
        weight = dequantize_bnb_weight(quantized.weight, getattr(quantized, "state", None))
    return {"weight": (weight.T if isinstance(plain, Conv1D) else weight).float().contiguous()}


@torch.no_grad()
def round_like(model: nn.Module, quantized: nn.Module) -> None:
    """Give `model` the weights of every layer that is quantized in its twin `quantized`."""
    for name, module in quantized_modules(quantized).items():
        plain = model.get_submodule(name)
        for leaf, weight in dense_weights(module, plain).items():
            parameter = getattr(plain, leaf)
            parameter.data = weight.to(parameter)


@torch.no_grad()
def dequantized_state(model: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return the config and the weights, on the CPU, of a quantized model's unquantized form."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    with torch.device("meta"):
        plain = type(model)(config)
    quantized = quantized_modules(model)
    names = list(quantized)
    state = {key: value.cpu() for key, value in model.state_dict().items() if not is_inside(key, names)}
    for name, module in quantized.items():
        weights = dense_weights(module, plain.get_submodule(name))
        if getattr(module, "bias", None) is not None:
            weights["bias"] = module.bias
        state |= {f"{name}.{leaf}": weight.to("cpu", model.dtype) for leaf, weight in weights.items()}
    return config, state
