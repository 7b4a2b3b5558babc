"""Translates LLaMA-Factory's keys for training on images."""

from runner.migrate.llamafactory.registry import Dataset
from runner.migrate.towers import FIXED_SIZE_MODEL_TYPES, trains_tower, vision_settings
from runner.migrate.translation import KeyReader

DEFAULT_MAX_PIXELS = 768 * 768
_IMAGE_KEYS = ("image_max_pixels", "image_min_pixels", "image_do_pan_and_scan", "crop_to_patches")
_FREEZE_KEYS = ("freeze_vision_tower", "freeze_multi_modal_projector")
_OTHER_MEDIA_KEYS = "video_max_pixels video_min_pixels video_fps video_maxlen use_audio_in_video audio_sampling_rate"


def translate_images(keys: KeyReader, datasets: list[Dataset]) -> None:
    """Translate the size of images, and which parts of the model are frozen. The adapter must have been translated."""
    config = keys.translation.config
    for key in _OTHER_MEDIA_KEYS.split():
        keys.record_not_needed(key, "no video or audio is read")
    if keys.take("freeze_language_model", False, bool):
        keys.record_lost("freeze_language_model", "It is trained. In full tuning, adapter.freeze can name its weights.")
    if not any(dataset.has("images") for dataset in datasets):
        for key in (*_IMAGE_KEYS, *_FREEZE_KEYS):
            keys.record_not_needed(key, "the data has no images")
        return

    settings = vision_settings(config.model)
    max_pixels = keys.take("image_max_pixels", DEFAULT_MAX_PIXELS, int)
    if getattr(settings, "model_type", None) in FIXED_SIZE_MODEL_TYPES:
        keys.record_not_needed("image_max_pixels", "the model's processor scales each image to its one size")
    else:
        config.data.max_pixels = max_pixels
    keys.record_lost_unless("image_min_pixels", (32 * 32,), "Only the model's processor enlarges an image.")

    trains = {key: not keys.take(key, True, bool) for key in _FREEZE_KEYS}
    if not any(trains.values()) or not trains_tower(config.adapter, settings):
        return
    if config.adapter.name != "none" and not trains["freeze_vision_tower"]:
        # LLaMA-Factory's LoRA reaches the projector only if a target names it.
        keys.record_lost_unless("freeze_multi_modal_projector", (True,), "adapter.full_modules can name the projector.")
        return
    config.adapter.vision = True
    if not all(trains.values()):
        trained = next(key for key in trains if trains[key])
        keys.record_lost(trained, "adapter.vision=true trains the tower and the projector together.")
