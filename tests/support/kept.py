"""Measures the tensors that autograd keeps for the backward pass."""

from contextlib import contextmanager

import torch


class Kept:
    """The storages that are saved for a backward pass, without the weights. Views of one storage count once."""

    def __init__(self):
        self.storages = {}
        self.peak = 0

    @property
    def bytes(self):
        return sum(dict(self.storages.values()).values())


class _Saved:
    def __init__(self, kept, tensor):
        self.kept, self.tensor, storage = kept, tensor.detach(), tensor.untyped_storage()
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
        kept.storages[id(self)] = (storage.data_ptr(), 0 if is_weight else storage.nbytes())
        kept.peak = max(kept.peak, kept.bytes)

    def __del__(self):
        del self.kept.storages[id(self)]


@contextmanager
def keeping():
    kept = Kept()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: _Saved(kept, tensor), lambda saved: saved.tensor):
        yield kept
