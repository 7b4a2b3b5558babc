"""Gives experts without an adapter or 4-bit weights our grouped products, through transformers' registration."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from runner.models.experts.self_check import forget_self_checks, uses_triton
from runner.models.experts.stacks import RoutedExperts, stack_names
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.grouped import Stack
from runner_kernels.grouped_products import has_torch_kernel

IMPLEMENTATION = "espalier"
DEFAULT_IMPLEMENTATION = "auto"  # transformers' own choice


def register_experts_forward(model: Any) -> None:
    """Have the model's experts run through `_experts_forward`, unless its config asks for another implementation."""
    current = model.get_experts_implementation()
    if DEFAULT_IMPLEMENTATION not in current.values():
        return
    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)
    wanted = dict(current)
    for part, implementation in current.items():
        if implementation == DEFAULT_IMPLEMENTATION:
            wanted[part] = IMPLEMENTATION
    model.set_experts_implementation(wanted)
    forget_self_checks()


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run the experts on a grouped kernel, or as transformers does if there is none for them, as on a CPU.

    This serves where PyTorch has the kernel too. transformers multiplies in the weights' dtype and not in autocast's,
    and so would miss that kernel in full tuning, whose weights are in fp32.
    """
    if _has_grouped_kernel(experts, hidden_states):
        return RoutedExperts.forward(experts, hidden_states, top_k_index, top_k_weights)
    return ALL_EXPERTS_FUNCTIONS[DEFAULT_IMPLEMENTATION](experts, hidden_states, top_k_index, top_k_weights)


def _has_grouped_kernel(experts: Any, rows: Tensor) -> bool:
    """True if these experts are of a known form, and PyTorch or Triton has a kernel for their products."""
    weight = experts.down_proj
    has_kernel = has_torch_kernel(rows.device, matmul_dtype(rows), weight.shape) or uses_triton(rows, Stack(weight))
    return has_kernel and bool(stack_names(experts))
