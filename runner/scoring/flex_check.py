"""Tries each FlexAttention kernel on random inputs before a model's pass depends on it."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from runner.scoring.attention import AttentionLayer
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.flex import MAX_HEAD_WIDTH, bucket
from runner_kernels.attention.tree import Tree, attention_reference
from runner_kernels.dispatch import matmul_dtype
from runner_kernels.tolerance import rounding_tolerance

log = logging.getLogger(__name__)

# A prompt with two completions. It spans blocks that are wholly visible, partly visible and hidden.
PROMPT, FIRST, SECOND = 150, 130, 120


class FlexCheck:
    """Chooses FlexAttention for the calls whose kernel compiled and was right, and SDPA for the others.

    A trial touches neither the model nor the random state, so its failure cannot break off a pass of a sharded model.
    A choice never changes, because checkpointing must repeat a pass as it was.
    """

    def __init__(self) -> None:
        self._choices: dict[Hashable, str] = {}
        self._given_up: set[Hashable] = set()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> str:
        length, width = bucket(query.shape[2]), max(query.shape[3], value.shape[3])
        heads = (query.shape[1], key.shape[1], query.shape[3], value.shape[3], matmul_dtype(value))
        kind = (*heads, layer.scale, layer.softcap, layer.sinks is None)
        gradients = [x.requires_grad for x in (query, key, value)] if torch.is_grad_enabled() else []
        kernel = (kind, length, *gradients)
        if kernel not in self._choices:
            if kind in self._given_up:
                pass
            elif width > MAX_HEAD_WIDTH:
                log.info("Heads of %d are too wide for FlexAttention, so their layers use per-segment SDPA.", width)
                self._given_up.add(kind)
            elif problem := _problem(query, key, value, layer, length):
                log.warning(
                    "FlexAttention failed its check here (%s). Using per-segment SDPA, which is slower.", problem
                )
                self._given_up.add(kind)
            self._choices[kernel] = "sdpa" if kind in self._given_up else "flex"
        return self._choices[kernel]

    @property
    def is_used(self) -> bool:
        return "flex" in self._choices.values()


def _problem(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer, length: int) -> str | None:
    purpose = "with" if torch.is_grad_enabled() else "without"
    log.info("Compiling FlexAttention for packs of up to %d tokens, %s gradients.", length, purpose)
    dtype = matmul_dtype(value)
    try:
        # Checkpointing would count what the trial saves as the layer's.
        with saved_tensors_hooks(Tensor.detach, lambda x: x), torch.autocast(query.device.type, enabled=False):
            error = _error((query, key, value), layer, length, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # the compiler's errors have no common class
        return f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    if error <= rounding_tolerance("kernel", query.device, dtype):
        return None
    return f"it is off by {error:.2%}"


def _error(like: tuple[Tensor, ...], layer: AttentionLayer, length: int, dtype: torch.dtype) -> float:
    """The largest relative error of the output and the gradients, against the definition in fp32. It may be NaN."""
    tokens, device, generator = PROMPT + FIRST + SECOND, like[0].device, torch.Generator().manual_seed(0)
    end = torch.tensor([tokens] * PROMPT + [PROMPT + FIRST] * FIRST + [tokens] * SECOND)
    tree = Tree(end, torch.cat([torch.arange(PROMPT + FIRST), PROMPT + torch.arange(SECOND)]))

    def random(*shape: int, spread: float = 1.0) -> Tensor:
        return (spread * torch.randn(shape, generator=generator)).to(device, dtype).float()

    spreads = (like[0].shape[3] ** -0.5 / layer.scale, 1.0, 1.0)  # scores of about 1, whatever the scale
    inputs = [
        random(1, x.shape[1], tokens, x.shape[3], spread=spread).requires_grad_(x.requires_grad)
        for x, spread in zip(like, spreads, strict=True)
    ]
    sinks = None if layer.sinks is None else random(like[0].shape[1]) + 4
    settings: dict[str, Any] = layer.settings | {"sinks": sinks}
    q, k, v = (F.pad(x.to(dtype), (0, 0, 0, length - tokens)) for x in inputs)
    actual = [tree_attention(q, k, v, tree.padded(length), backend="flex", **settings)[:, :tokens].float()]
    q, k, v = inputs
    expected = [attention_reference(q, k, v, tree, **settings)]
    if expected[0].requires_grad:
        upstream, wanted = random(*expected[0].shape), [x for x in inputs if x.requires_grad]
        for results in (actual, expected):
            results += torch.autograd.grad(results[0], wanted, upstream)
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).detach().max())
