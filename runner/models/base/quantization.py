"""Quantizes a model as it loads, and gives back the weights that a quantized model computes with.

bitsandbytes' quantization is extended to stacks of experts through transformers' registry.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, GPTQConfig
from transformers.core_model_loading import ConversionOps
from transformers.integrations.bitsandbytes import Bnb4bitDeserialize, dequantize_bnb_weight
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from runner.models.base.layers import (
    is_8bit_linear,
    is_bitsandbytes_linear,
    is_gptq_linear,
    is_linear,
    quantized_layers,
    stack_sizes,
)
from runner.models.base.pieces import SMALLEST_PIECE, Pieces, release_freed_memory
from runner.models.experts.stacks import dense_stack, quantized_stacks, register_quantized_stack
from runner.specs.model import QuantizationSpec
from runner_kernels.grouped import StackQuantization
from runner_kernels.quantize import quantize_blocks

SCALES_PER_BLOCK = 256  # in bitsandbytes' double quantization


def quantization_config(
    quantization: QuantizationSpec,
    dtype: torch.dtype,
    storage: torch.dtype = torch.uint8,
    work_device: torch.device | None = None,
) -> BitsAndBytesConfig | GPTQConfig | None:
    """Return transformers' quantization config for `quantization`, or None if it needs none.

    `dtype` is the compute dtype of 4-bit layers, and `storage` the dtype that holds their packed weights. Each weight
    is quantized on `work_device`, which by default is the device that it is loaded on.
    """
    if quantization.needs_gptq_base:
        return GPTQConfig(bits=4, backend="auto_trainable")  # all but the backend comes from the checkpoint
    if not quantization.is_applied_on_load:
        return None
    skipped = None
    if not quantization.libraries_choose_layers:
        skipped = list(quantization.skipped_modules)
    if quantization.is_4bit:
        return SelectiveBnbConfig(
            skipped,
            work_device,
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization.format,
            bnb_4bit_use_double_quant=quantization.double_quant,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_quant_storage=storage,
        )
    return SelectiveBnbConfig(skipped, work_device, load_in_8bit=True, llm_int8_threshold=quantization.int8_threshold)


class SelectiveBnbConfig(BitsAndBytesConfig):
    """A `BitsAndBytesConfig` that selects this module's quantizers.

    `full_modules` stay unquantized, to be trained. With None, transformers chooses the layers, and so no stack.
    """

    def __init__(
        self, full_modules: list[str] | None = None, work_device: torch.device | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.full_modules = full_modules
        self.work_device = work_device and str(work_device)  # a config has to be JSON
        self.quant_method = "espalier_4bit" if self.load_in_4bit else "espalier_8bit"

    def to_bnb_config(self) -> BitsAndBytesConfig:
        """Return a copy as a plain `BitsAndBytesConfig`, which selects transformers' own quantizers."""
        plain = copy.copy(self)
        plain.__class__ = BitsAndBytesConfig
        plain.quant_method = QuantizationMethod.BITS_AND_BYTES
        del plain.full_modules, plain.work_device
        return plain


class _LayerChoiceMixin:
    """Makes a quantizer convert exactly `quantized_layers`. To the libraries it is an ordinary bitsandbytes model."""

    def __init__(self, quantization_config: SelectiveBnbConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config.to_bnb_config(), **kwargs)  # type: ignore[call-arg]
        self.full_modules = quantization_config.full_modules
        self.work_device = quantization_config.work_device and torch.device(quantization_config.work_device)
        self.stacks: set[str] = set()

    def get_modules_to_not_convert(self: Any, model: Any, *args: Any) -> list[str]:
        """Return patterns for the layers that stay unquantized, and record the stacks and the pieces to quantize."""
        self.pieces = Pieces.for_model(model.parameters(), self.work_device)
        if self.full_modules is None:
            return Bnb4BitHfQuantizer.get_modules_to_not_convert(model, *args)
        layers = quantized_layers(model, self.full_modules)
        self.stacks = {layer.parameter for layer in layers if layer.parameter}
        names = {layer.name for layer in layers}
        # transformers takes these as patterns that begin at the root.
        others = [f"{name}$" for name, module in model.named_modules() if is_linear(module) and name not in names]
        return others + Bnb4BitHfQuantizer.get_modules_to_not_convert(model, *args)

    def get_quantize_ops(self: Any) -> ConversionOps:
        """Return the loading step that quantizes the linear layers and any stacks of experts."""
        quantize_whole = super().get_quantize_ops()  # type: ignore[misc]
        return _QuantizeWeights(quantize_whole, self.stacks, self.quantization_config, self.pieces)


@register_quantizer("espalier_8bit")
class Quantizer8bit(_LayerChoiceMixin, Bnb8BitHfQuantizer):
    """Quantizes the chosen linear layers to 8 bits."""


@register_quantizer("espalier_4bit")
class Quantizer4bit(_LayerChoiceMixin, Bnb4BitHfQuantizer):
    """Quantizes the chosen linear layers and stacks of experts to 4 bits."""

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """True for a chosen stack of experts, and for any weight that transformers itself would quantize."""
        return param_name in self.stacks or super().param_needs_quantization(model, param_name, **kwargs)


class _QuantizeWeights(ConversionOps):
    """The step of loading that quantizes the linear layers and the named `stacks`.

    transformers' own step, `quantize_whole`, is left the 8-bit weights and those that have no data.
    """

    def __init__(
        self, quantize_whole: ConversionOps, stacks: set[str], settings: BitsAndBytesConfig, pieces: Pieces
    ) -> None:
        self.quantize_whole = quantize_whole
        self.stacks = stacks
        self.settings = settings
        self.pieces = pieces

    def convert(self, input_dict: dict[str, Any], *args: Any, model: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Quantize each tensor in `input_dict` on the work device, and return them by name on the device they had."""
        converted = {}
        for name in list(input_dict):
            weight = input_dict.pop(name)  # so that it is freed here, before transformers reads the next
            if isinstance(weight, list):
                weight = weight[0]
            leaves_holes = weight.numel() > SMALLEST_PIECE and not weight.is_meta
            if leaves_holes:  # those of dequantizing it, or of joining its experts
                release_freed_memory()
            converted[name] = self._quantize(model, name, weight)
            del weight
            if leaves_holes:
                release_freed_memory()
        return converted

    def _quantize(self, model: Any, name: str, weight: Tensor) -> Tensor:
        """Return the quantized parameter `name`, on the device of its `weight`."""
        if name in self.stacks:
            return self._quantize_stack(model, name, weight)
        if self.settings.load_in_4bit and not weight.is_meta:
            return self._quantize_linear(model, name, weight)
        whole = {name: weight.to(self.pieces.device or weight.device)}
        quantized = self.quantize_whole.convert(whole, model=model)[name]
        if quantized.device != weight.device:
            quantized = quantized.to(weight.device)  # bitsandbytes' parameters take their scales along
        return quantized

    def _quantize_linear(self, model: Any, name: str, weight: Tensor) -> Tensor:
        """Return the 4-bit parameter that bitsandbytes makes of a linear layer's weight, but computed in pieces."""
        from bitsandbytes.functional import QuantState, get_4bit_type, quantize_blockwise

        layer = model.get_submodule(name.rpartition(".")[0])
        if issubclass(layer.source_cls, Conv1D):
            weight = weight.T
        kind = self.settings.bnb_4bit_quant_type
        block = layer.weight.blocksize
        codes, scales = quantize_blocks(weight, kind, block, self.pieces.size, self.pieces.device)

        offset = None
        state_of_scales = None
        if self.settings.bnb_4bit_use_double_quant:
            scales = scales.to(self.pieces.device or weight.device)
            offset = scales.mean()
            scales, state_of_scales = quantize_blockwise(scales - offset, blocksize=SCALES_PER_BLOCK)
        values = get_4bit_type(kind, weight.device)
        state = QuantState(scales, weight.shape, values, block, kind, weight.dtype, offset, state_of_scales)

        # From here on it is loaded like a weight that was stored in 4 bits.
        stored = state.as_dict() | {"weight": codes.view(self.settings.bnb_4bit_quant_storage).view(-1, 1)}
        return Bnb4bitDeserialize(None).convert(stored, model=model, full_layer_name=name)["weight"]

    def _quantize_stack(self, model: Any, name: str, stack: Tensor) -> Tensor:
        """Return the stack quantized to 4 bits, and register its quantization on the module that owns it."""
        owner, _, leaf = name.rpartition(".")
        experts = model.get_submodule(owner)
        if stack.shape != getattr(experts, leaf).shape:
            raise ValueError(f"{name} is stored as {tuple(stack.shape)}, not as {stack_sizes(experts, leaf)}")

        settings = self.settings
        scale_dtype = torch.bfloat16 if settings.bnb_4bit_use_double_quant else torch.float32
        quantization = StackQuantization(tuple(stack.shape), stack.dtype, settings.bnb_4bit_quant_type, scale_dtype)
        register_quantized_stack(experts, leaf, quantization)
        stored = quantization.quantize(stack, settings.bnb_4bit_quant_storage, self.pieces.size, self.pieces.device)
        return nn.Parameter(stored, requires_grad=False)


def pack_meta_4bit_weights(model: nn.Module) -> None:
    """Give the 4-bit weights on the meta device the packed shape of real ones. bitsandbytes leaves them unpacked."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "quant_storage")]
    for layer in layers:
        from bitsandbytes.functional import quantize_4bit
        from bitsandbytes.nn import Params4bit

        packed, state = quantize_4bit(layer.weight.data, quant_type="nf4", quant_storage=layer.quant_storage)
        layer.weight = Params4bit(packed, False, state, quant_storage=layer.quant_storage, bnb_quantized=True)


def disable_eval_shortcuts(model: nn.Module) -> None:
    """Make bitsandbytes' layers compute the same in eval mode as in training, as the reference and evaluation need.

    On a CPU in eval mode, a 4-bit layer may repack its weight into a form with no backward pass, and an 8-bit one
    rounds its input too.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        elif is_8bit_linear(module):
            module.register_forward_pre_hook(_stay_in_training_mode)


def _stay_in_training_mode(module: nn.Module, inputs: Any) -> None:
    """Put the module in training mode, as a hook before its forward pass."""
    module.train()


def quantized_modules(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers and the stacks of experts that are held in 4 or 8 bits, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if is_bitsandbytes_linear(module) or is_gptq_linear(module) or quantized_stacks(module)
    }


def dequantized_weights(quantized: Any, plain: nn.Module) -> dict[str, Tensor]:
    """Return the dequantized fp32 weights of the module `quantized`, named and laid out as in the module `plain`."""
    if quantized_stacks(quantized):
        return {name: dense_stack(quantized, name).float() for name in quantized_stacks(quantized)}
    if is_gptq_linear(quantized):
        weight = quantized.dequantize_weight().T
    else:
        weight = dequantize_bnb_weight(quantized.weight, getattr(quantized, "state", None))
    if isinstance(plain, Conv1D):
        weight = weight.T
    return {"weight": weight.float().contiguous()}


@torch.no_grad()
def copy_dequantized_weights(model: nn.Module, quantized: nn.Module) -> None:
    """Overwrite weights of `model` with the dequantized ones of `quantized`, a quantized copy of the same model."""
    for name, module in quantized_modules(quantized).items():
        plain = model.get_submodule(name)
        for leaf, weight in dequantized_weights(module, plain).items():
            parameter = getattr(plain, leaf)
            parameter.data = weight.to(parameter)
