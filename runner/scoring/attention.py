"""The packed engine's attention, entered through transformers' attention and mask registries."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, logging
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import bidirectional_mask_function, eager_mask

from runner.models.subclass import original_class
from runner_kernels.attention.backends import tree_attention
from runner_kernels.attention.tree import Tree, first_visible

IMPLEMENTATION = "espalier"
# The model's own eager attention, with its scores in fp32. In 16 bits, large keys round their differences away.
EAGER_IN_FP32 = "espalier_fp32"


class CannotPack(Exception):
    """The model has a feature that a pack cannot express."""


@dataclass(frozen=True)
class AttentionLayer:
    """What one layer's attention asks for."""

    module: nn.Module
    scale: float
    window: int | None
    softcap: float | None
    dropout: float
    chunk: int | None = None  # a token sees only those in its own run of this many positions
    sinks: Tensor | None = None  # for each query head, one more score in the softmax, which has no value

    def first_visible(self, positions: Any) -> Any:
        return first_visible(positions, self.window, self.chunk)

    @property
    def settings(self) -> dict[str, Any]:
        """As the kernels take them, dropout aside."""
        return {name: getattr(self, name) for name in ("scale", "window", "softcap", "chunk", "sinks")}


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim]."""


class ChooseBackend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> str: ...


@dataclass(frozen=True)
class PackAttention:
    tree: Tree
    choose: ChooseBackend
    partly_read: Mapping[nn.Module, Tree] = field(default_factory=dict)  # the same tree, with what is read there

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        backend, tree = self.choose(query, key, value, layer), self.partly_read.get(layer.module, self.tree)
        return tree_attention(query, key, value, tree, dropout=layer.dropout, backend=backend, **layer.settings)


def with_temperature_by_position(attend: Attend, positions: Tensor) -> Attend:
    """Llama 4 sharpens the queries of far tokens, and takes a token's index in the row for its position."""

    def corrected(query: Tensor, key: Tensor, value: Tensor, layer: AttentionLayer) -> Tensor:
        module: Any = layer.module
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            wanted, applied = (
                1 + module.attn_scale * ((places + 1) // module.floor_scale).float().log1p()
                for places in (positions, torch.arange(positions.shape[1], device=positions.device))
            )
            query = (query * (wanted / applied)[:, None, :, None]).to(query.dtype)
        return attend(query, key, value, layer)

    return corrected


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. The model decides through its masks which layers slide, so we ask there."""

    size: int | None
    chunk: int | None = None

    def __getitem__(self, index: Any) -> "Window":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part in (slice(None), slice(0, None)) for part in parts):
            raise CannotPack("it edits its attention masks")
        return self


def _mask(
    *, config: Any, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Window:
    if use_vmap or mask_function is bidirectional_mask_function or not getattr(config, "is_causal", True):
        raise CannotPack("its attention mask is not plainly causal")
    if local_size is None or local_size != getattr(config, "attention_chunk_size", None):
        return Window(local_size)
    if local_size == getattr(config, "sliding_window", None):
        raise CannotPack("its windows and its chunks are of one size, and cannot be told apart")
    return Window(None, local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_ids: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise CannotPack("its layers do not pass arguments on to their attention")
    if not isinstance(attention_mask, Window):
        raise CannotPack("it builds its own attention masks")
    # A selection of keys, say, would pass the probe on its few tokens and be wrong on many.
    if unknown := [name for name, option in options.items() if isinstance(option, Tensor)]:
        raise CannotPack(f"its attention also depends on `{unknown[0]}`")
    scale, sinks = scaling or query.shape[-1] ** -0.5, sinks if s_aux is None else s_aux
    layer = AttentionLayer(module, scale, attention_mask.size, softcap, dropout, attention_mask.chunk, sinks)
    # Under autocast, norms and rotary embeddings hand over queries and keys in fp32.
    return attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


def _eager_in_fp32(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    # transformers keeps each model's eager attention under this name, beside the model.
    eager = getattr(sys.modules[original_class(module).__module__], "eager_attention_forward", sdpa_attention_forward)
    with torch.autocast(query.device.type, enabled=False):
        output, weights = eager(module, query.float(), key.float(), value.float(), *args, **options)
    return output.to(value.dtype), weights


def set_attention(model: Any, name: str | None) -> None:
    """None: the fastest of the model's own that is right. A model that cannot switch keeps what it has."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would say so at each switch, and the probe says it once
    try:
        is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)  # SDPA ignores the cap
        model.set_attn_implementation(name or ("eager" if is_capped else "sdpa"))
    except ValueError:  # it lacks SDPA
        model.set_attn_implementation(name or "eager")
    finally:
        logging.set_verbosity(verbosity)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
AttentionInterface.register(EAGER_IN_FP32, _eager_in_fp32)
AttentionMaskInterface.register(EAGER_IN_FP32, eager_mask)
