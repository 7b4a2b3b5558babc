"""The gate between an expert's two products.

transformers has no public name for it, so known forms are tried against the experts' own `forward`.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.models.subclass import original_class

# Takes the experts and the first product's output [rows, 2 * width], and returns the second's input [rows, width].
Gate = Callable[[Any, Tensor], Tensor]
# From near zero to far past any clamp, so that two forms that differ anywhere differ here.
_MAGNITUDES = (0.1, 0.7, 2.0, 5.0, 13.0, 110.0, 1e4)
_PAIRS = 2  # the fewest at which interleaved halves differ from concatenated ones


def _split_halves(experts: Any, inner: Tensor) -> tuple[Tensor, ...]:
    """Return the gate's half and the up projection's half, which are concatenated or interleaved."""
    if experts.is_concatenated:
        return inner.chunk(2, -1)
    return inner[..., ::2], inner[..., 1::2]


def _gate_setting(experts: Any, name: str) -> float:
    """Return the experts' attribute `name`, or else `swiglu_<name>`, as some models call it."""
    if hasattr(experts, name):
        return getattr(experts, name)
    return getattr(experts, f"swiglu_{name}")


def _clamp_halves(experts: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return `gate` clamped from above and `up` clamped from both sides, at the experts' `limit`."""
    limit = _gate_setting(experts, "limit")
    return gate.clamp(max=limit), up.clamp(-limit, limit)


def _plain_gate(experts: Any, inner: Tensor) -> Tensor:
    """Return act(gate) * up."""
    gate, up = _split_halves(experts, inner)
    return experts.act_fn(gate) * up


def _gate_clamped_before_activation(experts: Any, inner: Tensor) -> Tensor:
    """Return act(gate) * up, with both halves clamped before the activation."""
    gate, up = _clamp_halves(experts, *_split_halves(experts, inner))
    return getattr(experts, "act_fn", nn.functional.silu)(gate) * up


def _gate_clamped_after_activation(experts: Any, inner: Tensor) -> Tensor:
    """Return act(gate) * up, with both factors clamped after the activation."""
    gate, up = _split_halves(experts, inner)
    return torch.mul(*_clamp_halves(experts, experts.act_fn(gate), up))


def _gpt_oss_gate(experts: Any, inner: Tensor) -> Tensor:
    """Return gpt-oss's gate: (up + 1) * gate * sigmoid(alpha * gate), with both halves clamped."""
    gate, up = _clamp_halves(experts, *_split_halves(experts, inner))
    return (up + 1) * (gate * torch.sigmoid(gate * _gate_setting(experts, "alpha")))


def _two_input_gate(experts: Any, inner: Tensor) -> Tensor:
    """Return act(gate, up)."""
    return experts.act_fn(*_split_halves(experts, inner))


_FORMS = (_plain_gate, _gate_clamped_before_activation, _gate_clamped_after_activation, _gpt_oss_gate, _two_input_gate)


def find_gate(experts: Any) -> Gate | None:
    """Return the gating function of experts that follow transformers' interface, or None if it is no known one.

    The result is cached on the module, as `gate_form`.
    """
    if "gate_form" not in vars(experts):
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            experts.gate_form = _find_matching_gate(experts)
    return experts.gate_form


def _find_matching_gate(experts: Any) -> Gate | None:
    """Return the first known gating function that agrees with the experts' own on a grid of inputs, or None."""
    values = torch.tensor([sign * size for size in _MAGNITUDES for sign in (1, -1)], dtype=torch.float32)
    inner = torch.cartesian_prod(values, values)
    inner = torch.cat([inner, inner.roll(len(values) + 1, 0)], -1)
    try:
        expected = _run_original_gate(experts, inner)
    except RuntimeError:  # it needs its real widths, or has weights besides the stacks
        return None
    for form in _FORMS:
        try:
            found = form(experts, inner)
        except (AttributeError, TypeError, RuntimeError):  # it needs a setting or an activation that these lack
            continue
        if torch.allclose(found, expected, rtol=1e-6, atol=1e-9):
            return form
    return None


def _run_original_gate(experts: Any, inner: Tensor) -> Tensor:
    """Return what the experts' own gate computes from `inner`, by running a copy with identity matrices as weights."""
    up = torch.eye(2 * _PAIRS, dtype=inner.dtype)[None]
    down = torch.eye(2 * _PAIRS, _PAIRS, dtype=inner.dtype)[None]
    if experts.is_transposed:
        down = down.mT
    bias = inner.new_zeros(1, 2 * _PAIRS)
    stand_in = copy.copy(experts)
    # The copy shares its table of parameters with the original, and plain attributes are found before those.
    vars(stand_in).update(
        gate_up_proj=up,
        down_proj=down,
        gate_up_proj_bias=bias,
        down_proj_bias=bias,
    )
    eager = inspect.unwrap(original_class(experts).forward)  # type: ignore[attr-defined]
    first = torch.zeros(len(inner), 1, dtype=torch.long)
    return eager(stand_in, inner, first, inner.new_ones(len(inner), 1))[:, :_PAIRS]
