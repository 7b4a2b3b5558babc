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

Gate = Callable[[Any, Tensor], Tensor]
# From near zero to far past any clamp, so that two forms that differ anywhere differ here.
_SIZES = (0.1, 0.7, 2.0, 5.0, 13.0, 110.0, 1e4)
_PAIRS = 2  # the fewest at which interleaved halves differ from concatenated ones


def _halves(experts: Any, inner: Tensor) -> tuple[Tensor, ...]:
    return inner.chunk(2, -1) if experts.is_concatenated else (inner[..., ::2], inner[..., 1::2])


def _setting(experts: Any, name: str) -> float:
    return getattr(experts, name if hasattr(experts, name) else f"swiglu_{name}")


def _clamped(experts: Any, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    limit = _setting(experts, "limit")
    return gate.clamp(max=limit), up.clamp(-limit, limit)


def _plain(experts: Any, inner: Tensor) -> Tensor:
    gate, up = _halves(experts, inner)
    return experts.act_fn(gate) * up


def _clamped_before(experts: Any, inner: Tensor) -> Tensor:
    gate, up = _clamped(experts, *_halves(experts, inner))
    return getattr(experts, "act_fn", nn.functional.silu)(gate) * up


def _clamped_after(experts: Any, inner: Tensor) -> Tensor:
    gate, up = _halves(experts, inner)
    return torch.mul(*_clamped(experts, experts.act_fn(gate), up))


def _clamped_and_shifted(experts: Any, inner: Tensor) -> Tensor:
    gate, up = _clamped(experts, *_halves(experts, inner))
    return (up + 1) * (gate * torch.sigmoid(gate * _setting(experts, "alpha")))


def _of_both_halves(experts: Any, inner: Tensor) -> Tensor:
    return experts.act_fn(*_halves(experts, inner))


_FORMS = (_plain, _clamped_before, _clamped_after, _clamped_and_shifted, _of_both_halves)


def find_gate(experts: Any) -> Gate | None:
    """For experts that follow transformers' interface and have a gate. None if it has no known form."""
    if "gate_form" not in vars(experts):
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            experts.gate_form = _matching_form(experts)
    return experts.gate_form


def _matching_form(experts: Any) -> Gate | None:
    values = torch.tensor([sign * size for size in _SIZES for sign in (1, -1)], dtype=torch.float32)
    inner = torch.cartesian_prod(*[values] * 2)
    inner = torch.cat([inner, inner.roll(len(values) + 1, 0)], -1)
    try:
        expected = _own_gate(experts, inner)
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


def _own_gate(experts: Any, inner: Tensor) -> Tensor:
    """`forward` of a copy whose first expert has identities for its products, which leaves only the gate."""
    up, down = (torch.eye(2 * _PAIRS, width, dtype=inner.dtype)[None] for width in (2 * _PAIRS, _PAIRS))
    bias = inner.new_zeros(1, 2 * _PAIRS)
    stand_in = copy.copy(experts)
    # The copy shares its table of parameters with the original, and plain attributes are found before those.
    vars(stand_in).update(
        gate_up_proj=up,
        down_proj=down.mT if experts.is_transposed else down,
        gate_up_proj_bias=bias,
        down_proj_bias=bias,
    )
    eager = inspect.unwrap(original_class(experts).forward)  # type: ignore[attr-defined]
    first = torch.zeros(len(inner), 1, dtype=torch.long)
    return eager(stand_in, inner, first, inner.new_ones(len(inner), 1))[:, :_PAIRS]
