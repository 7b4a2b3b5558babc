"""Experts that transformers holds as stacks, run with an adapter or in 4 bits through `runner_kernels.grouped`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from runner.models.experts.gates import find_gate
from runner.models.subclass import computes_like, mix_in
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.grouped import Stack, StackQuantization, grouped_project

Adapters = dict[str, list[tuple[Tensor, Tensor]]]


def stack_names(module: Any) -> tuple[str, ...]:
    """The names of the module's stacked weights, if it holds experts of a known form."""
    if _is_routed(module):
        return ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    return ("gate_up_proj", "down_proj") if computes_like(module, Llama4TextExperts) else ()


def _is_routed(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, with nothing but a known gate between its products."""
    if "has_gate" not in vars(module) or "is_transposed" not in vars(module) or module.has_post_expert_norm:
        return False
    return not module.has_gate or find_gate(module) is not None


def has_inputs_first(experts: Any) -> bool:
    return getattr(experts, "is_transposed", True)


def quantized_stacks(experts: nn.Module) -> dict[str, StackQuantization]:
    """For each stack that is held in 4 bits."""
    return vars(experts).get("quantized_stacks", {})


def dense_stack(experts: nn.Module, name: str) -> Tensor:
    stack, quantization = getattr(experts, name), quantized_stacks(experts).get(name)
    return stack if quantization is None else quantization.dequantize(stack)


def register_quantized_stack(experts: Any, name: str, quantization: StackQuantization) -> None:
    experts.quantized_stacks = quantized_stacks(experts) | {name: quantization}
    _take_over(experts)


def _take_over(experts: nn.Module) -> None:
    mix_in(experts, RoutedExperts if _is_routed(experts) else EveryExpert)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor, adapters: Adapters | None) -> Tensor:
    stack = Stack(getattr(experts, name), has_inputs_first(experts), quantized_stacks(experts).get(name))
    return grouped_project(rows.to(matmul_dtype(rows)), ends, stack, (adapters or {}).get(name, []))


class RoutedExperts(nn.Module):
    """Each token goes through the experts that the router chose for it."""

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters | None = None
    ) -> Tensor:
        owner, order = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(self.num_experts, device=owner.device)
        ends = torch.searchsorted(owner, experts, right=True, out_int32=True)

        def project(name: str, rows: Tensor) -> Tensor:
            out = _project(self, name, rows, ends, adapters)
            return out + getattr(self, f"{name}_bias")[owner].to(out.dtype) if self.has_bias else out

        up, down = stack_names(self)
        inner = project(up, hidden_states[order // top_k_index.shape[-1]])
        rows = project(down, self.gate_form(self, inner) if self.has_gate else self.act_fn(inner))
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
        return (by_token * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)


class EveryExpert(nn.Module):
    """Llama 4's, which are each given all tokens, scaled by the router."""

    def forward(self: Any, hidden_states: Tensor, adapters: Adapters | None = None) -> Tensor:
        count = torch.arange(1, self.num_experts + 1, device=hidden_states.device, dtype=torch.int32)
        ends = count * (len(hidden_states) // self.num_experts)
        gate, up = _project(self, "gate_up_proj", hidden_states, ends, adapters).chunk(2, -1)
        return _project(self, "down_proj", up * self.act_fn(gate), ends, adapters)


class FactoredLora(nn.Module):
    """peft's wrapper of a stack. It hands the adapter to the experts as two factors, where peft would add it in."""

    def forward(self: Any, *args: Any, adapters: Adapters | None = None, **kwargs: Any) -> Tensor:
        names = [] if self.disable_adapters or self.merged else self.active_adapters
        own = [_factors(self, name) for name in names if name in self.lora_A]
        return self.base_layer(*args, adapters=(adapters or {}) | {self.parameter_name: own}, **kwargs)


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor]:
    """[experts, inputs, r] and [experts, r, outputs], from peft's layout."""
    a, b, experts = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.get_base_layer()
    a = a.unflatten(0, (wrapper.num_experts, -1)) * wrapper.scaling[name]
    b = b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # peft takes a stack that does not declare its layout to have the outputs first, and Llama 4's does not.
    return (a.mT, b.mT) if _is_routed(experts) else (b, a)


@contextmanager
def adapting_experts(model: nn.Module) -> Iterator[None]:
    """Around peft's work on `model`. It reads an adapter's size from the stack's shape, so that is put back a while."""
    packed = [(module, name, getattr(module, name)) for module in model.modules() for name in quantized_stacks(module)]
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
        if isinstance(wrapper, ParamWrapper) and stack_names(experts := wrapper.get_base_layer()):
            if wrapper.parameter_name not in stack_names(experts):
                raise ValueError(f"an adapter on the experts' {wrapper.parameter_name} is not supported")
            mix_in(wrapper, FactoredLora)
            _take_over(experts)
