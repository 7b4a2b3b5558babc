"""Describes how packs are given to a model. It imports no torch, so that a plan can hold a layout."""

from dataclasses import dataclass

from runner.core.pack_parts import SplitPack


@dataclass(frozen=True)
class DetachedPass:
    """Says when a pack's detached tokens are worth a pass of their own, which spares them the backward pass."""

    min_tokens: int
    mixer_share: float  # of the model's arithmetic. Mixers go over the context once more in that pass

    def pays_for(self, split: SplitPack) -> bool:
        """True if the two passes of `split` cost less than one pass over its pack."""
        return len(split.detached) >= self.min_tokens + self.mixer_share * len(split.context)


@dataclass(frozen=True)
class Layout:
    """How much of a shared prompt's work a model can share. The default is the fastest; `probe` chooses."""

    shared: bool = True  # the whole model takes packs. Otherwise it is given plain sequences, for its own attention
    reason: str | None = None  # why the model takes no packs
    plain_head: bool = True  # `LanguageHead` gives the model's logits. Otherwise the model computes them itself
    shared_linears: bool = False  # given plain sequences, its linear layers still compute a shared token once
    trunks: bool = False  # its mixers can continue from the state at a shared prompt's end
    loops: bool = False  # it runs its last layer more than once, so all of that layer's output is read
    detached_pass: DetachedPass | None = None  # None: detached tokens are computed with the trained ones

    @property
    def takes_trees(self) -> bool:
        """True if packs should be built with shared prompts, and not with a copy for each branch."""
        return self.shared or self.shared_linears

    def __str__(self) -> str:
        """Describe the layout for the user."""
        if self.shared:
            return "shared prompts"
        if self.shared_linears:
            return f"shared prompts in the linear layers, and one sequence at a time in attention: {self.reason}"
        return f"one sequence at a time: {self.reason}"
