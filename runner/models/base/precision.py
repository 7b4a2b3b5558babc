"""Which dtype each tensor of a model is stored in, and how to change a model's dtype without narrowing the wide ones.

A 16-bit checkpoint often holds a few tensors in fp32, such as a router's bias or a state-space layer's `A_log`.
transformers rounds some of these as it loads the model, and `model.to(dtype)` rounds all of them.
"""

import copy
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights
from torch import Tensor, nn
from transformers.integrations.bitsandbytes import dequantize_bnb_weight

from runner.models.base.files import DEQUANTIZED, TORCH_NAMES, read_model_config, stored_quantization
from runner.models.base.layers import is_4bit_linear, is_8bit_linear
from runner.models.base.loading import DTYPES, META, plain_model
from runner.models.base.spec import BaseModelSpec
from runner.models.base.tensors import StoredTensor, names_in_model, stored_tensors

CONFIG_DTYPES = {name: dtype for dtype, name in TORCH_NAMES.items()}
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


def _commonest_dtype(tensors: list[StoredTensor]) -> str:
    """Return the dtype that the most elements have."""
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]


def stored_dtype(path: str, revision: str | None) -> str:
    """Return the dtype of most of a model's weights: bf16, fp16 or fp32.

    The weight files are read first, because config.json can be wrong.
    """
    config = read_model_config(path, revision)
    quantization = stored_quantization(config)
    if not quantization:
        tensors = stored_tensors(path, revision)
        if tensors:
            return _commonest_dtype(tensors)

    declared = str(config.get("dtype") or config.get("torch_dtype"))
    if declared in CONFIG_DTYPES:
        return CONFIG_DTYPES[declared]
    if quantization in DEQUANTIZED:
        return "bf16"
    return "fp32"


def _wide_tensors(model: Any, start: BaseModelSpec) -> dict[str, StoredTensor]:
    """Return the tensors that a 16-bit checkpoint holds in another dtype, by the names that they have in `model`."""
    tensors = stored_tensors(start.path, start.revision)
    if len({tensor.dtype for tensor in tensors}) < 2:
        return {}
    main_dtype = stored_dtype(start.path, start.revision)
    if main_dtype == "fp32":
        return {}

    wide = {tensor.key: tensor for tensor in tensors if tensor.dtype != main_dtype}
    names = [PEFT_WRAPPERS.sub("", name) for name in model.state_dict()]
    return {name: wide[key] for key, name in names_in_model(model, names, wide).items()}


@torch.no_grad()
def restore_wide_tensors(model: Any, start: BaseModelSpec, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Reload in fp32, in place, the tensors that the 16-bit checkpoint of `start` stores in another dtype.

    Nothing is reloaded from a checkpoint that is mostly fp32. A tensor that training or a plugin has changed is left
    alone. For a sharded model, pass `tensors`, which are then updated instead of the model's own.
    """
    model = plain_model(model)
    wide = _wide_tensors(model, start)
    for name, tensor in (tensors or model.state_dict(keep_vars=True)).items():
        source = wide.get(PEFT_WRAPPERS.sub("", name))
        if source is None:
            continue
        stored = source.read().to(tensor.device)
        if any(torch.equal(stored.to(dtype).float(), tensor.float()) for dtype in SIXTEEN_BITS):
            tensor.data = stored.float()


def restore_full_modules(model: Any, adapter: Path) -> None:
    """Reload in fp32, in place, the fully trained modules of `adapter`, which peft rounds to the base's dtype."""
    copies = {
        name.replace(".modules_to_save.default.", "."): weight
        for name, weight in model.named_parameters()
        if ".modules_to_save." in name and weight.dtype in SIXTEEN_BITS
    }
    if not copies:
        return
    stored = load_peft_weights(str(adapter), device="cpu")
    for name in copies.keys() & stored.keys():
        copies[name].data = stored[name].float()


def kept_in_fp32(model: Any, dtype: str, origin: BaseModelSpec) -> set[str]:
    """Return the names of the tensors of `model` that stay in fp32 when the others are cast to `dtype`.

    They are those that the checkpoint `origin` stores wider than its others, and those that transformers itself keeps
    in fp32. `model` has no adapter.
    """
    if dtype == "fp32":
        return set()
    empty = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict={name: tensor.to(META) for name, tensor in model.state_dict().items()},
        dtype=DTYPES[dtype],
        device_map={"": META},
        use_kernels=False,
        ignore_mismatched_sizes=True,  # a plugin may have changed a layer
    )
    by_transformers = {name for name, tensor in empty.state_dict().items() if tensor.dtype == torch.float32}
    return (by_transformers | _wide_tensors(model, origin).keys()) & model.state_dict().keys()


def cast_model(model: Any, dtype: str, kept: set[str]) -> None:
    """Cast the model like `model.to(dtype)`, except that the tensors named in `kept` get fp32."""
    tensors = model.state_dict(keep_vars=True)
    wide = {id(tensors[name]) for name in kept if name in tensors}  # a tied weight has two names
    for tensor in tensors.values():
        if not tensor.is_floating_point():
            continue
        if id(tensor) in wide:
            tensor.data = tensor.data.float()
        else:
            tensor.data = tensor.data.to(DTYPES[dtype])

    for name in model.config.sub_configs:  # a server may take its dtype from the text model's config
        sub_config = getattr(model.config, name, None)
        if sub_config is not None:
            sub_config.dtype = DTYPES[dtype]


def compute_in_fp32(model: nn.Module) -> None:
    """Change the model in place to compute in fp32. To save memory, each block is upcast only while it runs."""
    blocks = _outermost_blocks(model)
    in_blocks = {id(weight) for block in blocks for weight in block.parameters()}
    for weight in _half_precision_parameters(model):
        if id(weight) not in in_blocks:
            weight.data = weight.data.float()
    for block in blocks:
        _upcast_during_forward(block)

    linears: list[Any] = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for layer in linears:
        is_4bit = is_4bit_linear(layer)
        if is_4bit:
            layer.compute_dtype = torch.float32
        if is_8bit_linear(layer) or (is_4bit and layer.weight.quant_state.dtype != torch.float32):
            layer.register_forward_hook(_multiply_dequantized)


def _outermost_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the members of each `ModuleList` that is not nested in another, such as the decoder's layers."""
    blocks: list[nn.Module] = []
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    nested: set[nn.Module] = set()
    for module_list in lists:
        for block in module_list:
            nested.update(block.modules())
    for module_list in lists:
        if module_list not in nested:
            blocks.extend(module_list)
    return blocks


def _half_precision_parameters(module: nn.Module) -> list[Tensor]:
    """Return the module's unquantized 16-bit parameters.

    Those of bitsandbytes are a subclass, and may hold quantized codes in a float dtype.
    """
    return [weight for weight in module.parameters() if type(weight) is nn.Parameter and weight.dtype in SIXTEEN_BITS]


def _upcast_during_forward(block: nn.Module) -> None:
    """Register hooks that upcast the block's weights to fp32 before each forward pass, and restore them after it."""
    weights = [(weight, weight.data) for weight in _half_precision_parameters(block)]

    def upcast(*_: Any) -> None:
        """Replace each weight by a copy in fp32."""
        for weight, narrow in weights:
            weight.data = narrow.float()

    def restore(*_: Any) -> None:
        """Restore the original 16-bit weights."""
        for weight, narrow in weights:
            weight.data = narrow

    block.register_forward_pre_hook(upcast)
    block.register_forward_hook(restore)


def _multiply_dequantized(layer: Any, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    """Recompute a quantized layer's output in fp32 from its dequantized weight. It is a forward hook.

    Without it, an 8-bit layer quantizes its inputs as well. A 4-bit layer that computes in fp32 skips rounding its
    dequantized weight to 16 bits, and so uses another weight than training did.
    """
    bias = layer.bias
    if bias is not None:
        bias = bias.float()
    weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return nn.functional.linear(inputs[0].float(), weight.float(), bias)
