"""bitsandbytes' quantization as a model loads, extended to stacks of experts, through transformers' registry."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from runner.models.base.layers import is_linear, quantized_layers, stack_sizes
from runner.models.experts.stacks import mark_packed
from runner_kernels.grouped import Packing


class LoadQuantized(BitsAndBytesConfig):
    """`whole` names the modules that are trained whole, and so stay as they are."""

    def __init__(self, whole: list[str] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.whole = list(whole or [])
        self.quant_method = "espalier_4bit" if self.load_in_4bit else "espalier_8bit"

    def plain(self) -> BitsAndBytesConfig:
        plain = copy.copy(self)
        plain.__class__, plain.quant_method = BitsAndBytesConfig, QuantizationMethod.BITS_AND_BYTES
        del plain.whole
        return plain


class _ChosenLayers:
    """To the libraries, the model is one that bitsandbytes has quantized."""

    def __init__(self, quantization_config: LoadQuantized, **kwargs: Any) -> None:
        super().__init__(quantization_config.plain(), **kwargs)  # type: ignore[call-arg]
        self.whole = quantization_config.whole
        self.stacks: set[str] = set()

    def get_modules_to_not_convert(self: Any, model: Any, *args: Any) -> list[str]:
        layers = quantized_layers(model, self.whole)
        self.stacks = {layer.parameter for layer in layers if layer.parameter}
        names = {layer.name for layer in layers}
        # transformers takes these as patterns that begin at the root.
        others = [f"{name}$" for name, m in model.named_modules() if is_linear(m) and name not in names]
        return others + Bnb4BitHfQuantizer.get_modules_to_not_convert(model, *args)


@register_quantizer("espalier_8bit")
class Quantizer8bit(_ChosenLayers, Bnb8BitHfQuantizer):
    pass


@register_quantizer("espalier_4bit")
class Quantizer4bit(_ChosenLayers, Bnb4BitHfQuantizer):
    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.stacks or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeWeights(super().get_quantize_ops(), self.stacks, self.quantization_config)


class _QuantizeWeights(ConversionOps):
    def __init__(self, of_linears: ConversionOps, stacks: set[str], settings: BitsAndBytesConfig) -> None:
        self.of_linears, self.stacks, self.settings = of_linears, stacks, settings

    def convert(self, input_dict: dict[str, Any], *args: Any, model: Any = None, **kwargs: Any) -> dict[str, Any]:
        linears = {name: value for name, value in input_dict.items() if name not in self.stacks}
        converted = self.of_linears.convert(linears, *args, model=model, **kwargs)
        for name in input_dict.keys() - linears.keys():
            stack = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            owner, _, leaf = name.rpartition(".")
            experts = model.get_submodule(owner)
            if stack.shape != getattr(experts, leaf).shape:
                raise ValueError(f"{name} is stored as {tuple(stack.shape)}, not as {stack_sizes(experts, leaf)}")
            scales = torch.bfloat16 if self.settings.bnb_4bit_use_double_quant else torch.float32
            packing = Packing(tuple(stack.shape), stack.dtype, self.settings.bnb_4bit_quant_type, scales)
            mark_packed(experts, leaf, packing)
            converted[name] = nn.Parameter(packing.pack(stack, self.settings.bnb_4bit_quant_storage), False)
        return converted
