"""The packed engine's attention, entered through transformers' attention and mask registries."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from runner_kernels.attention import Tree, tree_attention

IMPLEMENTATION = "espalier"


class CannotPack(Exception):
    """The model's attention has a feature that a pack cannot express."""


@dataclass(frozen=True)
class Layer:
    """What one layer's attention asks for."""

    module: nn.Module
    scale: float
    window: int | None
    softcap: float | None
    dropout: float


class Attend(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim]."""


@dataclass(frozen=True)
class PackAttention:
    tree: Tree
    backend: str

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        return tree_attention(
            query,
            key,
            value,
            self.tree,
            scale=layer.scale,
            window=layer.window,
            softcap=layer.softcap,
            dropout=layer.dropout,
            backend=self.backend,
        )


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. The model decides through its masks which layers slide, so we ask there."""

    size: int | None


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    if use_vmap or not getattr(config, "is_causal", True):
        raise CannotPack("its attention mask is not plainly causal")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise CannotPack("it attends in fixed chunks")
    return Window(local_size)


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
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None or not isinstance(attention_mask, Window):
        raise CannotPack("it builds its own attention masks")
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise CannotPack("its attention has sinks or a position bias")
    layer = Layer(module, scaling or query.shape[-1] ** -0.5, attention_mask.size, softcap, dropout)
    # Under autocast, norms and rotary embeddings hand over queries and keys in fp32.
    return attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
