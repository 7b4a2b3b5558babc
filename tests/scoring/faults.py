"""Plugins that make a check fail, in whichever process runs them."""

from dataclasses import dataclass

import torch

import runner_kernels.attention.backends as kernels
from runner import Plugin
from runner.engines.packed import layout, setup
from runner.scoring import attention


def stand_in_for_flex(fault=None, from_length=0):
    """SDPA, which has a backward pass on a CPU, with a fault in packs of at least `from_length` tokens."""

    def fail(*_):
        raise RuntimeError("out of resource: shared memory")

    def flex(q, k, v, tree, scale, window, softcap, chunk, sinks):
        out = kernels.segment_attention(q, k, v, tree, scale, window, softcap, 0.0, chunk, sinks)
        found = fault if len(tree) >= from_length else None
        if found == "forward":
            fail()
        if found in ("backward", "nan gradient") and out.requires_grad:
            out.register_hook(fail if found == "backward" else lambda gradient: gradient * torch.nan)
        return out * {"nan": torch.nan, "wrong": 1.2}.get(found, 1.0)

    return flex


@dataclass
class Broken(Plugin):
    """`flex`: FlexAttention is asked for, and fails. `packs`: the model's second layer fails on a pack."""

    flex: str = ""
    packs: str = ""

    def setup(self, config):
        setup.attention_backend = (lambda *_: "flex") if self.flex else layout.attention_backend
        kernels.flex_tree_attention = stand_in_for_flex(self.flex)
        attention.AttentionInterface.register(attention.IMPLEMENTATION, self._attention)

    def _attention(self, module, *args, **options):
        def fail(*_):
            raise attention.CannotPack("it was made to fail")

        out, weights = attention._attention(module, *args, **options)
        if self.packs == "forward" and module.layer_idx == 1:
            fail()
        if self.packs == "backward" and module.layer_idx == 1 and out.requires_grad:
            out.register_hook(fail)
        return out, weights
