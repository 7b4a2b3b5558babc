"""Gives experts without an adapter or 4-bit weights our grouped products, through transformers' registration."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from runner.models.experts.self_check import forget_self_checks, uses_triton
from runner.models.experts.stacks import RoutedExperts, quantized_stacks, stack_names
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.grouped import Stack
from runner_kernels.grouped_products import has_torch_kernel

IMPLEMENTATION = "espalier"
DEFAULT_IMPLEMENTATION = "auto"  # transformers' own choice
_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def register_experts_forward(model: Any) -> None:
    """Have the model's experts run through `_experts_forward`, if all are of a known form.

    An implementation that the model's config asks for by name stays.
    """
    forget_self_checks()
    routed = [module for module in model.modules() if "has_gate" in vars(module)]
    if not routed or not all(map(_is_known, routed)):
        return
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)
    by_part = model.get_experts_implementation()
    for part, implementation in by_part.items():
        if implementation == DEFAULT_IMPLEMENTATION:
            by_part[part] = IMPLEMENTATION
    model.set_experts_implementation(by_part)


def _is_known(experts: Any) -> bool:
    """True if `RoutedExperts` computes these experts, and no other library has quantized their weights."""
    names = stack_names(experts)
    dense = [getattr(experts, name) for name in names if name not in quantized_stacks(experts)]
    return bool(names) and all(weight.dtype in _PLAIN_DTYPES for weight in dense)


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run the experts on a grouped kernel, or as transformers does if there is none for them, as on a CPU.

    This serves where PyTorch has the kernel too. transformers multiplies in the weights' dtype and not in autocast's,
    and so would miss that kernel in full tuning, whose weights are in fp32.
    """
    weight = experts.down_proj
    has_kernel = has_torch_kernel(hidden_states.device, matmul_dtype(hidden_states), weight.shape)
    if has_kernel or uses_triton(hidden_states, Stack(weight)):
        return RoutedExperts.forward(experts, hidden_states, top_k_index, top_k_weights)
    return ALL_EXPERTS_FUNCTIONS[DEFAULT_IMPLEMENTATION](experts, hidden_states, top_k_index, top_k_weights)
