"""Experts that transformers holds as stacks, run with an adapter or in 4 bits through `runner_kernels.grouped`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from runner.models.experts.gates import find_gate
from runner.models.experts.self_check import uses_triton
from runner.models.subclass import computes_like, mix_in
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.grouped import Stack, StackQuantization, grouped_project

# For each stack's name, the two LoRA factors of each active adapter.
Adapters = dict[str, list[tuple[Tensor, Tensor]]]


def stack_names(module: Any) -> tuple[str, ...]:
    """Return the names of the module's stacked weights, or () if it does not hold a known kind of experts."""
    if _is_routed_experts(module):
        if module.has_gate:
            return "gate_up_proj", "down_proj"
        return "up_proj", "down_proj"
    if computes_like(module, Llama4TextExperts):
        return "gate_up_proj", "down_proj"
    return ()


def _is_routed_experts(module: nn.Module) -> bool:
    """True if the module follows transformers' interface for experts, with a known gate or none, and no output norm."""
    if "has_gate" not in vars(module) or "is_transposed" not in vars(module) or module.has_post_expert_norm:
        return False
    return not module.has_gate or find_gate(module) is not None


def has_inputs_first(experts: Any) -> bool:
    """True if the stacks are [experts, inputs, outputs], and False if they are [experts, outputs, inputs]."""
    return getattr(experts, "is_transposed", True)


def quantized_stacks(experts: nn.Module) -> dict[str, StackQuantization]:
    """Return how each stack that is held in 4 bits was quantized, by the stack's name."""
    return vars(experts).get("quantized_stacks", {})


def dense_stack(experts: nn.Module, name: str) -> Tensor:
    """Return the stacked weight `name`, dequantized if it is held in 4 bits."""
    stack = getattr(experts, name)
    quantization = quantized_stacks(experts).get(name)
    if quantization is None:
        return stack
    return quantization.dequantize(stack)


def register_quantized_stack(experts: Any, name: str, quantization: StackQuantization) -> None:
    """Record that the stack `name` is held in 4 bits, and give the experts a forward pass that can read it."""
    experts.quantized_stacks = quantized_stacks(experts) | {name: quantization}
    _use_grouped_kernel(experts)


def _use_grouped_kernel(experts: nn.Module) -> None:
    """Replace the experts' `forward` with one on the grouped kernel, which takes adapters and 4-bit stacks."""
    if _is_routed_experts(experts):
        mix_in(experts, RoutedExperts)
    else:
        mix_in(experts, DenseExperts)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor, adapters: Adapters | None) -> Tensor:
    """Multiply each row by its expert's weight in the stack `name`, with its bias and the adapters on it.

    `rows` is sorted by expert, and `ends` [experts] says where each expert's rows end.
    """
    bias = None
    if getattr(experts, "has_bias", False):
        bias = getattr(experts, f"{name}_bias")
    stack = Stack(getattr(experts, name), has_inputs_first(experts), quantized_stacks(experts).get(name), bias)
    factors = (adapters or {}).get(name, [])
    return grouped_project(rows.to(matmul_dtype(rows)), ends, stack, factors, use_triton=uses_triton(rows, stack))


class RoutedExperts(nn.Module):
    """Sends each token through the experts that the router chose for it."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters | None = None
    ) -> Tensor:
        """Return [tokens, hidden]: the weighted sum over each token's experts, which are given as [tokens, k]."""
        # There is one row for each token and chosen expert, and the rows are sorted by expert.
        row_experts, order = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=row_experts.device)
        ends = torch.searchsorted(row_experts, experts, right=True, out_int32=True)

        up, down = stack_names(self)
        inner = _project(self, up, hidden_states[order // top_k_index.shape[-1]], ends, adapters)
        activated = self.gate_form(self, inner) if self.has_gate else self.act_fn(inner)
        rows = _project(self, down, activated, ends, adapters)

        # Unlike index_copy_, index_put_ does not keep `rows` for the backward pass.
        by_token = torch.empty_like(rows).index_put_((order,), rows).unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


class DenseExperts(nn.Module):
    """Runs Llama 4's experts, each of which is given all tokens, scaled by the router."""

    def forward(self: Any, hidden_states: Tensor, adapters: Adapters | None = None) -> Tensor:
        """Return [experts * tokens, hidden], for an input of that shape which holds each expert's tokens in turn."""
        count = torch.arange(1, self.num_experts + 1, device=hidden_states.device, dtype=torch.int32)
        ends = count * (len(hidden_states) // self.num_experts)
        gate, up = _project(self, "gate_up_proj", hidden_states, ends, adapters).chunk(2, -1)
        return _project(self, "down_proj", up * self.act_fn(gate), ends, adapters)


class FactoredLora(nn.Module):
    """A mixin for peft's wrapper of a stack, which passes the LoRA factors to the experts.

    peft itself would add their product to the whole stack.
    """

    def forward(self: Any, *args: Any, adapters: Adapters | None = None, **kwargs: Any) -> Tensor:
        """Call the wrapped experts, with this stack's factors added to `adapters`."""
        factors = []
        if not (self.disable_adapters or self.merged):
            factors = [_lora_factors(self, name) for name in self.active_adapters if name in self.lora_A]
        adapters = (adapters or {}) | {self.parameter_name: factors}
        return self.base_layer(*args, adapters=adapters, **kwargs)


def _lora_factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor]:
    """Return the scaled factors of the adapter `name` as [experts, inputs, r] and [experts, r, outputs]."""
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1)) * wrapper.scaling[name]
    b = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if _is_routed_experts(wrapper.get_base_layer()):
        return a.mT, b.mT
    # peft takes a stack that does not declare its layout to have the outputs first, and Llama 4's does not.
    return b, a


@contextmanager
def adapting_experts(model: nn.Module) -> Iterator[None]:
    """Let peft add an adapter to `model` inside the block, and then run the adapted stacks with `FactoredLora`.

    peft reads an adapter's size from the stack's shape, so 4-bit stacks get a stand-in of their true shape meanwhile.
    """
    packed = []
    for module in model.modules():
        packed += [(module, name, getattr(module, name)) for name in quantized_stacks(module)]
    for module, name, weight in packed:
        quantization = quantized_stacks(module)[name]
        stand_in = torch.zeros((), dtype=quantization.dtype, device=weight.device).expand(quantization.shape)
        setattr(module, name, nn.Parameter(stand_in, requires_grad=False))
    try:
        yield
    finally:
        for module, name, weight in packed:
            setattr(module, name, weight)

    for wrapper in model.modules():
        if not isinstance(wrapper, ParamWrapper):
            continue
        experts = wrapper.get_base_layer()
        names = stack_names(experts)
        if not names:
            continue
        if wrapper.parameter_name not in names:
            raise ValueError(f"an adapter on the experts' {wrapper.parameter_name} is not supported")
        mix_in(wrapper, FactoredLora)
        _use_grouped_kernel(experts)
