"""Translates Axolotl's keys for training on images.

With a `processor_type`, Axolotl tokenizes in a collator of its own, which limits and masks rows otherwise than it does
for text.
"""

import math
import re
from typing import Any

from runner.migrate.towers import FIXED_SIZE_MODEL_TYPES, translate_vision, vision_settings
from runner.migrate.translation import KeyReader

# The chat templates, and the models, in which that collator finds the assistant's turns. Otherwise it trains on all.
MASKED_MODEL_TYPES = ("cohere_compass", "muse_glimmer", "paddleocr_vl")
MASKED_TEMPLATES = (
    *("gemma3", "gemma3n", "gemma4", "gemma4_unified", "llama3_2_vision", "llama4"),
    *("mistral_v7_tekken", "paddleocr_vl", "pixtral", "qwen2_vl", "qwen3_5"),
)
# The packages that the image processor or the tower of a model needs, for which it could not be tried with images.
EXTRA_PACKAGES = {"gemma3n": "timm and torchvision", "lfm2_vl": "torchvision", "llama4": "torchvision"}
IMAGE_KEYS = ("image_size", "image_resize_algorithm", "processor_kwargs", "processor_config", "role_boundaries")
_OTHER_MEDIA = re.compile(r"audio|speech|video|voxtral|whisper", re.IGNORECASE)
_ONLY_IMAGES = "Only text and images are trained on, and a row with audio or video is refused."


def translate_images(keys: KeyReader) -> None:
    """Translate the keys for images. The data and the adapter must have been translated."""
    if not keys.values.get("processor_type"):
        for key in (*IMAGE_KEYS, "freeze_mm_modules"):
            keys.record_not_needed(key, "Axolotl reads no images without a processor_type")
        return

    settings = vision_settings(keys.translation.config.model)
    model_type = getattr(settings, "model_type", None)
    if model_type in EXTRA_PACKAGES:
        keys.note("base_model", f"Its images need {EXTRA_PACKAGES[model_type]}, and have not been tested here.")
    _translate_processor(keys)
    _translate_image_size(keys, model_type)
    _translate_length(keys)
    if keys.translation.config.rl_method.name == "sft":
        _translate_trained_turns(keys, model_type)
    if keys.take("freeze_mm_modules", False, bool):
        keys.record_not_needed("freeze_mm_modules", "the tower and the projector are frozen unless adapter.vision=true")
    else:
        translate_vision(keys, "freeze_mm_modules", settings)


def _translate_processor(keys: KeyReader) -> None:
    """Account for the choice of a processor, and record as lost what tells of audio or video."""
    config = keys.translation.config
    if _OTHER_MEDIA.search(keys.take("processor_type", "", str)):
        keys.record_lost("processor_type", _ONLY_IMAGES)
        return
    keys.note(
        "processor_type",
        "The model's own processor is used. Every image of an `images` column is trained on, where Axolotl takes the "
        "first.",
    )
    keys.record_lost_unless("processor_config", (config.model.path,), "The processor comes from model.path.")
    # A config does not say what its rows hold, but their name may.
    for source in config.data.sources:
        if word := _OTHER_MEDIA.search(_name_of(source.path)):
            keys.translation.lost.append(f"datasets: The name of {source.path} says {word[0]}. {_ONLY_IMAGES}")


def _name_of(path: str) -> str:
    """Return the name of a hub data set or of a file, without the folders that a file lies in."""
    if path.startswith("hf://"):
        return path
    return path.rstrip("/").rpartition("/")[2]


def _translate_image_size(keys: KeyReader, model_type: str | None) -> None:
    """Set `data.max_pixels`, from the processor's own limit or in the place of `image_size`."""
    data = keys.translation.config.data
    arguments = keys.section("processor_kwargs")
    arguments.copy_to("max_pixels", "data.max_pixels")
    arguments.finish()

    sides = keys.take("image_size", [], list[int])
    if not sides:
        keys.record_not_needed("image_resize_algorithm", "Axolotl reads it with image_size only")
        return
    if keys.take("image_resize_algorithm"):
        keys.record_lost("image_resize_algorithm", "The model's processor resizes, with its own filter.")
    if model_type in FIXED_SIZE_MODEL_TYPES:
        keys.record_lost("image_size", "The model's processor scales each image straight to its one size.")
        return

    reshaping = "stretched to that size"
    if len(sides) == 1:
        sides *= 2
        reshaping = "enlarged, or padded to a black square"
    area = math.prod(sides)
    data.max_pixels = min(area, data.max_pixels or area)
    keys.record_lost(
        "image_size",
        f"data.max_pixels={data.max_pixels} stands in for it: a larger image is scaled down, and none is {reshaping}.",
    )


def _translate_length(keys: KeyReader) -> None:
    """Keep every row, as Axolotl does when it leaves the rows to its collator."""
    config = keys.translation.config
    is_unlimited = keys.values.get("skip_prepare_dataset") and not keys.values.get("excess_length_strategy")
    if is_unlimited and config.rl_method.row_kind != "text":
        config.data.overlong = "error"
        keys.note(
            "sequence_len",
            "Axolotl neither drops nor cuts rows with images. Here a longer row refuses the run, so that none is "
            "lost: raise data.max_length then.",
        )


def _translate_trained_turns(keys: KeyReader, model_type: str | None) -> None:
    """Train the tokens that Axolotl's collator trains."""
    data = keys.translation.config.data
    data.mask_answer_prefix = False  # it trains all that follows the turn's header
    finds_answers = keys.values.get("chat_template") in MASKED_TEMPLATES or model_type in MASKED_MODEL_TYPES
    boundaries = keys.take("role_boundaries", [], list[dict[str, Any]])
    if any(entry.get("include_start") or entry.get("include_end") is False for entry in boundaries):
        keys.record_lost("role_boundaries", "A turn is trained without its header, and with the token that ends it.")
    elif boundaries:
        keys.record_not_needed("role_boundaries", "the turns are found from the chat template")
    elif not finds_answers and not data.train_on_prompts:
        data.train_on_prompts = True
        keys.note(
            "train_on_inputs",
            "With images and this chat template, Axolotl cannot find the answers, and trains on all turns. So does "
            "the experiment. data.train_on_prompts=false trains the answers only.",
        )
