"""Runs a trained vision tower once for an image whose prompt spans several packs, such as a large group's.

The first of those packs runs the tower, and its graph is kept. Each pack but the last reads a detached copy of the
features, which collects their gradient. The last pack's backward pass takes the sum through the tower. Each of them
would have held that graph anyway, so this needs no more memory.

The tower runs again in every pass without gradients: for sampling, evaluation, a long list's first pass, and KTO's
second pass over prompts. In KTO, each pack runs it for its own rows.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.core.images import TokenizedImage
from runner.core.pack import Pack
from runner.models.vision.encoder import ImageEncoder, ImageFeatures
from runner.scoring.scorer import Scorer


@dataclass(frozen=True)
class _Kept:
    """An image's features between two packs."""

    computed: ImageFeatures  # with the tower's graph
    detached: ImageFeatures  # whose `grad` is that of the packs so far


class CarryingEncoder(ImageEncoder):
    """The encoder of a policy that trains its tower. It can carry an image's features from one pack to the next."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device, dtype)
        self._kept: dict[TokenizedImage, _Kept] = {}
        self._wanted_next: set[TokenizedImage] = set()
        self._is_training = False  # whether the pack in `carrying` runs with gradients

    def features(self, images: Sequence[TokenizedImage]) -> list[ImageFeatures]:
        """Return each image's features. The tower runs only on those that the pack before has not left."""
        missing = [image for image in dict.fromkeys(images) if image not in self._kept]
        found = dict(zip(missing, super().features(missing), strict=True))
        for image in missing:
            # A trained pack's detached tokens run without gradients, and so have no graph to leave.
            if image in self._wanted_next and torch.is_grad_enabled() == self._is_training:
                self._kept[image] = _Kept(found[image], _detach(found[image]))
        for image, kept in self._kept.items():
            found[image] = kept.detached if image in self._wanted_next else kept.computed
        return [found[image] for image in images]

    @contextmanager
    def carrying(self, following: Pack | None) -> Iterator[None]:
        """Keep the features that the `following` pack needs beyond the block, which holds one pack's passes."""
        self._wanted_next = set(following.images if following else ())
        self._is_training = torch.is_grad_enabled()
        try:
            yield
            self._kept = {image: kept for image, kept in self._kept.items() if image in self._wanted_next}
        except BaseException:  # the step may be repeated, as after running out of memory
            self._kept = {}
            raise
        finally:
            self._wanted_next = set()

    def with_carried_gradients(self, values: Tensor) -> Tensor:
        """Return a pack's `values`, whose backward pass now also takes the earlier packs' gradients into the tower.

        It does so for the images that are not carried further, also if this process has not read them in this pack.
        """
        for image, kept in self._kept.items():
            if image in self._wanted_next:
                continue
            for computed, detached in zip(_tensors(kept.computed), _tensors(kept.detached), strict=True):
                if detached.grad is not None:
                    values = values + _zero_with_gradient(computed, detached.grad)
        return values


@contextmanager
def carrying_features(scorer: Scorer, following: Pack | None) -> Iterator[None]:
    """Run one pack's passes in the block. A trained tower's features are kept for the `following` pack, if any."""
    encoder = scorer.images.encoder
    if not isinstance(encoder, CarryingEncoder):
        yield
        return
    with encoder.carrying(following):
        yield


def _tensors(features: ImageFeatures) -> list[Tensor]:
    """Return all tensors of an image's features."""
    return [features.embeddings, *features.deepstack]


def _detach(features: ImageFeatures) -> ImageFeatures:
    """Return the features as leaves of a graph, which collect a gradient where the originals take one."""
    embeddings, *deepstack = (tensor.detach().requires_grad_(tensor.requires_grad) for tensor in _tensors(features))
    return replace(features, embeddings=embeddings, deepstack=deepstack)


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Return a zero whose backward pass gives `tensor` exactly this gradient, which already has the loss's scale."""
    view = tensor.view_as(tensor)
    view.register_hook(lambda _: gradient)
    return view[:0].sum()
