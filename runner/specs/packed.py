"""What the packed engine needs to know, beside the model and the data."""

from dataclasses import dataclass

# Attention runs on FlexAttention where that is the faster on the process's GPU, and on SDPA elsewhere.
FASTEST_ATTENTION = "fastest"


@dataclass(frozen=True, kw_only=True)
class RecomputeSpec:
    """Gradient checkpointing: the layers that compute their activations again in the backward pass."""

    enabled: bool = False
    layers: int | None = None  # how many of them; None: all
    reentrant: bool = False

    @property
    def is_reentrant(self) -> bool:
        """True if layers are recomputed, and in a backward pass nested inside the main one."""
        return self.enabled and self.reentrant

    @property
    def is_partial(self) -> bool:
        """True if checkpointing is on for a number of layers, so that recomputing all could save more memory."""
        return self.enabled and self.layers is not None


@dataclass(frozen=True, kw_only=True)
class PackedSpec:
    """How the packed engine divides a step into passes, and what it computes in them."""

    pack_tokens: int | None  # the most tokens in a pack; None: this run builds no packs
    held_tokens: int  # of the packs that keep their activations until the step's statistic is known
    shrinks_packs: bool  # a step that runs out of GPU memory is repeated in smaller packs

    attention: str  # sdpa, flex or FASTEST_ATTENTION
    router_aux_loss_coef: float  # the weight of the loss that balances a mixture's experts
    precompute_reference: bool  # the reference scores the whole run first, and is then freed
