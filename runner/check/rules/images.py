"""Rules on images in the data, and on the keys `adapter.vision` and `data.max_pixels`."""

from collections.abc import Iterator

from runner.check.rules.base import Fact, rule
from runner.check.rules.trl import VLLM_OFF, on_trl
from runner.check.rules.values import without_effect
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.engines.trl.recipes import nearest_recipe

A_MODEL_THAT_SEES = "a vision-language model, such as model=smolvlm-256m"


def _image_keys(config: RunConfig) -> dict[str, str]:
    """Return the keys for images that are set, each with the override that unsets it."""
    keys = {}
    if config.adapter.vision:
        keys["adapter.vision"] = "adapter.vision=false"
    # A run that continues another inherits its limit, and saves it with the processor even if it trains on text.
    if changed_keys(config.data, "max_pixels") and config.init_from is None:
        keys["data.max_pixels"] = "data.max_pixels=null"
    return keys


@rule("model-without-vision", needs=Fact.MODEL)
def image_keys_without_vision(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The model has no vision tower, but the data has images or an image key is set."""
    if facts.model and not facts.model.get("vision_config"):
        for key, unset in _image_keys(config).items():
            reason = f"{config.model.path} has no vision tower, so {key} has no effect."
            yield Problem(reason, f"{unset}, or {A_MODEL_THAT_SEES}", ignored_key=key)


@rule("model-without-vision", needs=Fact.MEMORY)
def images_without_tower(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The data has images, and the model has a processor for them but no tower."""
    if facts.has_images and facts.has_tower is False:
        yield Problem(
            f"The data has images, and {config.model.path} has no vision tower.",
            f"{A_MODEL_THAT_SEES}, or rows of text alone",
        )


@rule("image-key-without-images", needs=Fact.DATA)
def image_key_without_images(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.vision` or `data.max_pixels` is set, and no row has an image."""
    if facts.has_images is False and not config.data.streaming:
        for key, unset in _image_keys(config).items():
            yield Problem(
                f"No row has an image, so {key} has no effect.",
                f"{unset}, or data.columns.images=COLUMN if the images are in a column of another name",
                ignored_key=key,
            )


@rule("stream-starts-without-images", needs=Fact.DATA, warns=True)
def stream_starts_without_images(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.vision` or `data.max_pixels` is set, and the first rows of a stream have no image."""
    if facts.has_images is False and config.data.streaming:
        for key, unset in _image_keys(config).items():
            yield Problem(
                f"The stream's first rows have no image, so {key} may have no effect. The estimates count no images.",
                f"{unset}, if the later rows have none either",
            )


@rule("max-pixels-of-a-fixed-size", needs=Fact.DATA)
def max_pixels_of_a_fixed_size(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.max_pixels` is set for a model that scales every image to one size, as Gemma 3 does."""
    if facts.has_fixed_image_size and config.data.max_pixels is not None:
        yield Problem(
            f"{config.model.path} scales every image to one size, so data.max_pixels has no effect.",
            "data.max_pixels=null",
            ignored_key="data.max_pixels",
        )


@rule("max-pixels-too-small", needs=Fact.DATA, warns=True)
def max_pixels_too_small(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`data.max_pixels` is below the smallest size that the model's processor makes."""
    least = facts.least_image_pixels
    limit = config.data.max_pixels
    if least and limit is not None and limit < least and not facts.has_fixed_image_size:
        yield Problem(
            f"The processor of {config.model.path} cannot go below {least:,} pixels, so images may keep that many "
            f"under data.max_pixels={limit}.",
            f"data.max_pixels={least}, which counts width x height",
        )


@rule("images-with-legacy-layers", needs=Fact.DATA)
def images_with_legacy_layers(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.legacy_layers` is set with images in the data, or with `adapter.vision`."""
    if config.adapter.legacy_layers and (facts.has_images or config.adapter.vision):
        yield Problem(
            "With adapter.legacy_layers, transformers may load the model as a class that takes no images.",
            "adapter.legacy_layers=false",
        )


@rule("images-with-prompt-tuning")
def vision_with_prompt_tuning(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Prompt tuning is asked for with images in the data, or with `adapter.vision`."""
    if config.adapter.tunes_prompt:
        yield from without_effect("adapter.", config.adapter, ["vision"], "with adapter=prompt_tuning", "adapter=lora")


@rule("images-with-prompt-tuning", needs=Fact.DATA)
def images_with_prompt_tuning(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The data has images, and the adapter is prompt tuning."""
    if facts.has_images and config.adapter.tunes_prompt:
        yield Problem(
            "Prompt tuning hands the model embeddings in place of ids, so the model cannot place the data's images.",
            "adapter=lora",
        )


@rule("images-with-vllm", needs=Fact.DATA)
def images_with_vllm(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The data has images, and vLLM is set to sample the completions. This applies to both engines."""
    if not facts.has_images:
        return
    if config.rollout.backend == "vllm":
        reason = "vLLM is sent token ids, which cannot carry an image, so it would answer without seeing it."
        fix = "rollout.backend=native"
        if others := changed_keys(config.rollout, "url", "gpus", "ahead"):
            fix += f", without {' and '.join(f'rollout.{name}' for name in others)}"
        yield Problem(reason, fix)
    if config.engine.vllm.mode != "none":
        reason = "vLLM would process the images by its own settings, and so may not see what training does."
        yield Problem(reason, VLLM_OFF)


@rule("images-on-trl", needs=Fact.DATA)
@on_trl
def images_on_trl(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The data has images, and the TRL engine cannot train on them with this method, with FlashAttention on
    this model, or with ZeRO-3 when some rows have no image.
    """
    if not facts.has_images:
        return
    recipe = nearest_recipe(config.rl_method)
    if recipe is not None and not recipe.family.takes_images:
        yield Problem(f"TRL's trainer for rl_method={config.rl_method.name} takes no images.", "engine=packed")
    if config.hardware.strategy == "zero3" and not facts.has_images_in_every_row:
        yield Problem(
            "ZeRO-3 gathers the tower's weights on all processes at once, so a process whose rows have no image would "
            "stall the others.",
            "hardware.strategy=fsdp or engine=packed",
        )
    if config.model.attention == "flash" and _sees_images_both_ways(facts):
        yield Problem(
            f"The tokens of an image attend to each other in {config.model.path}, which FlashAttention would drop.",
            "model.attention=sdpa",
        )


def _sees_images_both_ways(facts: Facts) -> bool:
    """True if the model lets a token see the later tokens of its own image, as Gemma 3 and some of Gemma 4 do."""
    model = facts.model or {}
    return model.get("model_type") in ("gemma3", "gemma3_text") or model.get("use_bidirectional_attention") == "vision"


@rule("sharded-cross-attention", needs=Fact.DATA)
def sharded_cross_attention(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The data has images, and a sharded strategy is used with a cross-attention model such as Llama 3.2 Vision."""
    is_sharded = config.engine.name == "packed" and config.hardware.strategy != "ddp"
    if facts.has_images and is_sharded and (facts.model or {}).get("cross_attention_layers"):
        yield Problem(
            f"{config.model.path} skips its cross-attention layers on a row without images, so the processes that "
            "share its weights or gradients would wait for each other forever.",
            "hardware.strategy=ddp",
        )


@rule("trained-tower-across-processes", needs=Fact.PROCESSES)
def trained_tower_across_processes(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """`adapter.vision=true` is used with DeepSpeed, or with reentrant checkpointing on more than one process."""
    if not config.adapter.vision:
        return
    if config.hardware.strategy.startswith("zero"):
        yield Problem(
            "DeepSpeed reduces gradients in the order in which they arrive, which for the tower differs between "
            "processes with and without images.",
            "hardware.strategy=fsdp or adapter.vision=false",
        )
    if config.train.gradient_checkpointing and config.train.use_reentrant and config.hardware.world_size > 1:
        yield Problem(
            "Reentrant checkpointing would hand each of the tower's gradients to the other processes once for every "
            "image.",
            "train.use_reentrant=false",
        )
