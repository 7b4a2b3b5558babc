"""Gives a pack's images to a model's text decoder, as the model's own forward pass gives it those of one sequence.

That forward pass is not called here. It finds the placeholders on the device, which makes the host wait, and it builds
a mask for every pair of tokens. The probe of images checks that the decoder is given the same either way.

The features replace the embeddings of an image's placeholders. Some families need more, which is found by probing and
never by name:

- Qwen2.5-VL, Qwen3-VL and Qwen3.5 need positions on three axes along each path, from their own `get_rope_index`. Text
  has the same position on each axis, and goes on from an image's largest.
- Qwen3-VL also adds features in its first layers. The host waits for the GPU in each of those layers.
- Gemma 3 attends both ways within an image, in all layers.
- Gemma 4 does so in its sliding layers if `use_bidirectional_attention` is "vision". Its per-layer embeddings are the
  padding token's at an image's placeholders.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.core.errors import Refusal, escaped
from runner.core.hashing import digest
from runner.core.images import TokenizedImage, images_of
from runner.core.pack import Indices, Pack
from runner.models.base.architecture import held_vision
from runner.models.base.loading import plain_model
from runner.models.vision.encoder import ImageEncoder
from runner.models.vision.features import ImageFeatures
from runner.scoring.attention import ImageBlocks
from runner.scoring.decoder import text_decoder
from runner.scoring.images.places import ImagePlaces, block_reach, find_placeholders, rotary_positions
from runner.scoring.layout import ImageLayout
from runner.scoring.upload import to_device


class ModelImages:
    """Knows how one transformers or PEFT model takes images. It loads nothing until it is given one."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.model = plain_model(model)
        self.device = device
        self.encoder = ImageEncoder(model, device, dtype)
        self.layout: ImageLayout | None = None  # None: not probed

    @property
    def placeholder_id(self) -> int:
        """The id of the tokens whose embeddings are an image's features."""
        return int(self.model.config.image_token_id)

    @property
    def counts_on_axes(self) -> bool:
        """True if the model gives an image's tokens positions in time, height and width, as Qwen's do."""
        return hasattr(self.model.base_model, "get_rope_index")

    @property
    def deepstack_layers(self) -> int:
        """The number of the decoder's first layers that add further features of an image, as Qwen3-VL's do."""
        config = self.model.config
        owners = (config, getattr(config, "vision_config", None))
        return max(len(getattr(owner, "deepstack_visual_indexes", None) or ()) for owner in owners)

    def place(self, ids: Indices, images: Sequence[TokenizedImage]) -> tuple[Indices, ImagePlaces | None]:
        """Return the ids that the decoder is given for these tokens of a pack, and the places of their features."""
        if not images:
            return ids, None
        # The placeholder's id may lie outside the vocabulary, and Gemma 4's layers embed the padding id in its place.
        padding_id = self.model.config.get_text_config().pad_token_id or 0
        if not 0 <= padding_id < self.model.config.get_text_config().vocab_size:
            padding_id = 0
        return find_placeholders(ids, images, self.placeholder_id, padding_id)

    def processor_identity(self, image: TokenizedImage) -> str:
        """Return a digest of how the model's processor turns the image into pixels: its settings and its library."""
        return digest(self.encoder.processor(image.max_pixels).pixel_identity)

    # Attention

    def blocks(self, ids: Indices, images: Sequence[TokenizedImage]) -> ImageBlocks | None:
        """Return the blocks among these tokens of a pack, or None if all of their attention is causal."""
        if not images:
            return None
        assert self.layout is not None, "`Scorer.probe_images` comes before the first image"
        if not (self.layout.blocks_in_full_layers or self.layout.blocks_in_sliding_layers):
            return None
        _, places = self.place(ids, images)
        if places is None:
            return None
        return ImageBlocks(torch.from_numpy(block_reach(ids, places)), self.layout)

    # Positions

    def with_rotary_positions(self, pack: Pack) -> Pack:
        """Return a whole pack with this model's `rotary_positions`, in place of any that another model gave it."""
        if not pack.images:
            return pack
        if not self.counts_on_axes:
            return replace(pack, rotary_positions=None)
        return replace(pack, rotary_positions=rotary_positions(pack, self._own_positions))

    def position_offset(self, ids: Sequence[int]) -> int:
        """Return the rotary position of the token that follows `ids`, less their number. It is 0 for most models."""
        images = images_of(ids)
        if not images or not self.counts_on_axes:
            return 0
        return sum(int(self._own_positions(image)[0, -1]) - len(image.ids) for image in images)

    def _own_positions(self, image: TokenizedImage) -> Indices:
        """Ask the model for the positions, [axes, tokens + 1], of an image and of one token of text after it."""
        ids = torch.tensor([[*image.ids, 0]])
        positions, _ = self.model.base_model.get_rope_index(
            ids,
            mm_token_type_ids=(ids == self.placeholder_id).long(),
            image_grid_thw=torch.tensor([self.encoder.grid(image)]),
        )
        return np.asarray(positions[:, 0], np.int64)

    # Features

    def features(self, images: Sequence[TokenizedImage]) -> list[ImageFeatures]:
        """Return the encoder's features of the images. Refuse any that are unlike those which the probe made up."""
        features = self.encoder.features(images)
        for image, own in zip(images, features, strict=True):
            placeholders = image.ids.count(self.placeholder_id)
            if len(own.embeddings) != placeholders:
                raise Refusal(
                    f"The model's processor writes {placeholders} placeholders for the image "
                    f"{escaped(image.file.name)}, and its tower makes {len(own.embeddings)} features. "
                    "Correct its processor_config.json, or use another copy of the model."
                )
            if own.deepstack and len(own.deepstack) != self.deepstack_layers:
                raise Refusal(
                    "The model's tower makes features for layers that its config does not name. Set engine=trl."
                )
        return features

    @contextmanager
    def inserting(self, places: ImagePlaces | None, features: Sequence[ImageFeatures] | None = None) -> Iterator[None]:
        """Put the images' features at `places` in the block's one pass of the model. By default they are the encoder's.

        Every pass goes through here, also one without images, because a trained tower needs a gradient from each.
        """
        with ExitStack() as hooks:
            if places is not None:
                features = features or self.features(places.images)
                self._hook_features(places, features, hooks)
            # This is added to the embeddings and not to the loss, so that the backward pass goes as deep on a process
            # without images as on one with them. FSDP would otherwise reduce their first layers in different orders.
            if torch.is_grad_enabled() and (zero := self.zero_from_trained_tower()) is not None:
                embedding = self.model.get_input_embeddings()
                hooks.enter_context(embedding.register_forward_hook(lambda _, __, output: output + zero))
            yield

    def zero_from_trained_tower(self) -> Tensor | None:
        """Return a zero that depends on every trained weight of the model's tower, or None if it has none.

        With it, DDP and FSDP get the same gradients to combine from a pass without images as from one with them.
        """
        weights = [weight for part in self._held_towers for weight in part.parameters() if weight.requires_grad]
        if not weights:
            return None
        return torch.cat([weight.flatten()[:0] for weight in weights]).sum()

    @cached_property
    def _held_towers(self) -> list[nn.Module]:
        """The tower and projector, if the model was loaded to hold them. FSDP replaces their weights in each pass."""
        options = getattr(self.model, "load_options", None)  # a miniature has none
        if options is None or not options.vision:
            return []
        return list(held_vision(self.model).values())

    def _hook_features(self, places: ImagePlaces, features: Sequence[ImageFeatures], hooks: ExitStack) -> None:
        """Hook the embedding layer, and for deepstack features the decoder, until `hooks` is closed."""
        placeholders = to_device(places.placeholders, self.device)
        embeddings = self._by_placeholder(places, [image.embeddings for image in features])
        deepstack = self.deepstack_arguments(places, features)

        def replace_embeddings(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            """Return the tokens' embeddings, [1, tokens, hidden], with the features at the placeholders."""
            return output.index_copy(1, placeholders, embeddings.to(output.dtype)[None])

        def add_deepstack(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            """Return the decoder's arguments with the deepstack features."""
            return args, kwargs | deepstack

        hooks.enter_context(self.model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if deepstack:
            hooks.enter_context(text_decoder(self.model).register_forward_pre_hook(add_deepstack, with_kwargs=True))

    def deepstack_arguments(self, places: ImagePlaces, features: Sequence[ImageFeatures]) -> dict[str, Any]:
        """Return the decoder's arguments for the features that its first layers add, if the images have any."""
        if not features[0].deepstack:
            return {}
        is_placeholder = np.isin(np.arange(places.length), places.placeholders)
        by_layer = zip(*(image.deepstack for image in features), strict=True)
        return {
            "visual_pos_masks": to_device(is_placeholder, self.device)[None],
            "deepstack_visual_embeds": [self._by_placeholder(places, layer) for layer in by_layer],
        }

    def _by_placeholder(self, places: ImagePlaces, by_image: Sequence[Tensor]) -> Tensor:
        """Return a row for each placeholder, [placeholders, hidden], from one tensor of features for each image."""
        return torch.cat(list(by_image)).index_select(0, to_device(places.feature_rows, self.device))
