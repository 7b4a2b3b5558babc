"""What a run's images add to its memory and its arithmetic, beyond their tokens in the rows.

The processor gives the sizes of the smallest and the largest image, and the others are interpolated by their tokens.
A stream's images are those of its first rows. If only the projector is trained, a trained tower is counted anyway.

The arithmetic assumes an empty cache, and leaves out the tower's kernel launches on a GPU:

- A frozen tower runs once for each distinct image, and in every epoch for those that the cache has no room for.
- A trained tower runs forward and backward for each prompt in every epoch, and once for each image in the reference.
- On the TRL engine, the tower runs for each answer in every epoch, in the policy and in the reference.

`CPU_IMAGE_RUNTIME` in estimate.py is fitted to the peaks of the first two of these runs with LoRA on a CPU:

    DPO on SmolVLM-256M, one tile an image                              2,123 MiB
    SFT on a two-layer copy of it, 17 tiles an image                    2,009 MiB
    the same with `adapter.vision`, whose estimate is a fifth higher    3,203 MiB
"""

from dataclasses import dataclass, replace

from runner.check.memory.layers import bytes_per_value, residual_bytes_per_value
from runner.check.memory.tower import COLOURS, ImageSize, TowerShape
from runner.config.schema import RunConfig
from runner.data.base import PreparedData
from runner.data.images import ImageSummary
from runner.methods.online import OnlineMethod
from runner.models.base.spec import BaseModelSpec
from runner.models.vision.cache import DISK_BYTES, MEMORY_BYTES
from runner.rendering.images import load_image_processor

PIXEL_BYTES = 4 * COLOURS


@dataclass(frozen=True)
class ImageLoad:
    """A run's images, with the tower that they pass through."""

    tower: TowerShape
    start: BaseModelSpec
    summary: ImageSummary
    largest: ImageSize
    mean: ImageSize  # over the distinct images
    token_share: float  # of a pack's tokens that belong to images, at most
    is_stream: bool  # the summary then covers its first rows only

    @classmethod
    def from_data(cls, tower: TowerShape, start: BaseModelSpec, data: PreparedData, *, is_stream: bool) -> "ImageLoad":
        """Return the load of data that has images."""
        summary = data.images
        assert summary is not None
        processor = load_image_processor(
            start.path, start.revision, start.trust_remote_code, summary.largest.max_pixels
        )
        smallest = tower.image_size(summary.smallest, processor)
        largest = smallest
        if len(summary.largest.ids) > smallest.tokens:
            largest = tower.image_size(summary.largest, processor)
        mean = smallest.towards(largest, summary.distinct_tokens / summary.distinct)

        token_share = 1.0
        if data.train_tokens:
            token_share = max(summary.tokens / data.train_tokens, summary.most_tokens_in_a_row / data.longest_row)
        return cls(tower, start, summary, largest, mean, token_share, is_stream)

    def under_limit(self, max_pixels: int) -> "ImageLoad":
        """Return the load with another `data.max_pixels`, at most. Refuse a limit that the processor cannot apply."""
        start = self.start
        processor = load_image_processor(start.path, start.revision, start.trust_remote_code, max_pixels)
        largest = self.tower.image_size(processor.tokenize(self.summary.largest.file), processor)
        most_tokens = min(self.summary.most_tokens_in_a_row, self.summary.most_in_a_row * int(largest.tokens))
        return replace(
            self,
            summary=replace(self.summary, most_tokens_in_a_row=most_tokens),
            largest=largest,
            mean=min(self.mean, largest, key=lambda size: size.patches),
        )

    def repeats_for_each_answer(self, config: RunConfig) -> bool:
        """True if every sequence passes through the tower: on TRL, and in a model that takes only pixels."""
        return config.engine.name == "trl" or not self.tower.has_features

    # Memory

    def feature_bytes(self, config: RunConfig) -> float:
        """Return the bytes of all distinct images' features, or 0 if the run caches none."""
        if not runs_frozen_tower(config) or self.repeats_for_each_answer(config):
            return 0
        return self.summary.distinct * self.mean.features * self.tower.feature_values * bytes_per_value(config)

    def cache_bytes(self, config: RunConfig) -> float:
        """Return the bytes of the features that one process keeps on the host."""
        if self.is_stream and self.feature_bytes(config):
            return MEMORY_BYTES
        return min(self.feature_bytes(config), MEMORY_BYTES)

    def working_bytes(self, config: RunConfig, tokens: float) -> float:
        """Return the bytes that the tower needs while it runs without gradients, for a pass of so many tokens.

        The packed engine gives it one image at a time, and TRL all those of a pass.
        """
        patches = self.largest.patches
        if config.engine.name == "trl":
            patches = self._patches_in_pass(tokens)
        return patches * (self.tower.widest * bytes_per_value(config) + self._pixel_bytes)

    def kept_bytes(self, config: RunConfig, tokens: float) -> float:
        """Return the bytes that a trained tower keeps for the backward pass of so many tokens, or else 0."""
        if not config.adapter.vision:
            return 0
        tower = self.tower
        values = tower.layer_values
        if bytes_per_value(config) == 2 or config.adapter.dropout:  # each linear layer then has a copy of its input
            values += tower.input_values
        layer = values * bytes_per_value(config)
        patches = self._patches_in_pass(tokens)
        # The embeddings and the projector keep their inputs too.
        around = patches * (self._pixel_bytes + 4 * tower.hidden * bytes_per_value(config))
        if not config.train.gradient_checkpointing:
            return around + patches * tower.layers * layer

        recomputed_at_once = patches if config.engine.name == "trl" else self.largest.patches
        inputs = patches * tower.layers * tower.hidden * residual_bytes_per_value(config)
        return around + inputs + recomputed_at_once * layer

    @property
    def _pixel_bytes(self) -> float:
        """The bytes of one patch's pixels."""
        return PIXEL_BYTES * self.tower.patch_edge**2

    def _patches_in_pass(self, tokens: float) -> float:
        """Return the patches of the images in a pass of so many tokens."""
        image_tokens = max(tokens * self.token_share, min(tokens, self.summary.most_tokens_in_a_row))
        patches_per_token = max(size.patches / size.tokens for size in (self.mean, self.largest))
        return image_tokens * patches_per_token

    # Arithmetic

    def run_flops(self, config: RunConfig, rows: float) -> float:
        """Return the tower's FLOPs in training on so many rows, over all epochs, with an empty cache at the start."""
        uses = rows * self.summary.uses / max(self.summary.rows, 1)
        forward = self.tower.forward_flops(self.mean)
        updates = config.rl_method.updates_per_batch
        if self.repeats_for_each_answer(config):
            return uses * self._unshared_flops(config)
        flops = 0.0
        if runs_frozen_tower(config):
            flops += self.frozen_passes(config, uses) * forward
        if config.adapter.vision:
            flops += uses * updates * self._training_flops(config)
        return flops

    def frozen_passes(self, config: RunConfig, uses: float) -> float:
        """Return how often a frozen tower runs for so many uses of images: once for each that the cache can hold."""
        if self.is_stream:
            return uses
        distinct = min(self.summary.distinct, self.summary.uses, uses)
        uncached_share = max(1 - DISK_BYTES / self.feature_bytes(config), 0)
        return distinct + (uses - distinct) * uncached_share

    def _training_flops(self, config: RunConfig) -> float:
        """Return the FLOPs of one image in a pass of the policy with gradients."""
        forward = self.tower.forward_flops(self.mean)
        if not config.adapter.vision:
            return forward
        products = self.tower.product_flops(self.mean)
        backward = (1 + config.adapter.trains_base) * products + 2 * self.tower.attention_flops(self.mean)
        return (1 + config.train.gradient_checkpointing) * forward + backward

    def _unshared_flops(self, config: RunConfig) -> float:
        """Return the FLOPs for a row's image if the tower runs for each answer, in the policy and the reference."""
        method = config.rl_method
        trained = 1  # sequences
        detached = 0
        if isinstance(method, OnlineMethod):
            trained = method.num_generations
        elif method.row_kind == "pairs":
            trained = 2
        elif method.has_statistic:  # KTO's mismatched completion
            detached = 1
        forward_only = detached + method.uses_reference * (trained + detached)
        forward = self.tower.forward_flops(self.mean)
        return trained * method.updates_per_batch * self._training_flops(config) + forward_only * forward


def runs_frozen_tower(config: RunConfig) -> bool:
    """True if images pass through a frozen tower apart from the policy: always, or only for the reference."""
    return config.engine.name == "packed" and (not config.adapter.vision or config.rl_method.uses_reference)
