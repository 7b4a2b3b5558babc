"""Finds out how a model takes images, by what its own forward pass hands to its text decoder.

The model's processor prepares a text with two pictures. The forward pass runs on those inputs, with made-up features in
place of the tower's, and a hook notes the decoder's arguments. The model takes packs with images if a pack gives the
decoder the same embeddings, positions, masks and flags. The probe of text has shown that the decoder follows a pack.

No tower is loaded and the decoder runs on a single token, so the cost does not depend on an image's size. The
comparison is exact, so that 16-bit rounding cannot hide a wrong mask or position.

For SmolVLM-256M, the probe takes 0.2 s on one CPU core.
"""

import inspect
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.core.errors import Refusal
from runner.core.images import ImageFile, TokenizedImage
from runner.core.pack import Pack, build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.models.adapters.attaching import virtual_tokens
from runner.models.vision.features import ImageFeatures, as_encoder_outputs
from runner.scoring.attention import MODEL_ERRORS, CannotPack, summarize_error
from runner.scoring.images.places import block_reach
from runner.scoring.images.sequences import forward_arguments, inputs_with_features, inputs_with_pixels, sequence_inputs
from runner.scoring.layout import ImageLayout, Layout
from runner.scoring.pass_runner import PassRunner
from runner_kernels.attention.tree import Tree

log = logging.getLogger(__name__)

# Neither is square, so that swapped axes show.
PICTURE_SIZES = ((128, 64), (56, 112))
# The probe needs only the shapes of the pixels.
CHEAP_PROCESSING = {"resample": 0, "do_rescale": False, "do_normalize": False}
# How the names of the arguments end that have a value for each token.
TOKEN_INPUT_SUFFIXES = ("input_ids", "attention_mask", "type_ids")

DecoderInputs = dict[str, Any]
Flag = bool | int | float | str


@dataclass(frozen=True)
class _Sample:
    """A text with two pictures, as the model's processor gives it and as a row holds it."""

    processed: dict[str, Any]  # those of the processor's outputs that the model takes
    ids: list[int]
    images: list[TokenizedImage]


def layout_for_images(scorer: PassRunner) -> Layout:
    """Return the scorer's layout with its `images` set, and without sharing if that would be wrong for images.

    Call it without gradients, under eager attention. Refuse a model that cannot be given images exactly.
    """
    if virtual_tokens(scorer.model):
        raise Refusal(
            "An adapter with virtual tokens cannot be given images, because peft hands the model embeddings in place "
            "of ids. Set adapter=lora."
        )
    is_lockstep = scorer.all_reduce_max is not int
    if is_lockstep and "cross_attention_mask" in forward_arguments(scorer.plain_model):
        raise Refusal(
            "This model skips its cross-attention layers on a row without images, so the processes that share its "
            "weights or gradients would wait for each other forever. Set hardware.strategy=ddp."
        )
    sample = _make_sample(scorer)
    _check_token_inputs(scorer, sample)

    takes_features = False
    try:
        features, own = _run_on_features(scorer, sample)
        takes_features = True
        if scorer.layout.shared:
            return replace(scorer.layout, images=_compare_with_pack(scorer, sample, features, own))
        reason = scorer.layout.reason
    except CannotPack as error:
        reason = scorer.layout.reason or f"with images, {error}"
    if scorer.context_parallel is not None:  # a stream has met its first image after the run's settings were checked
        raise Refusal(f"This model's rows cannot be split: {reason}. Set hardware.context_parallel=1.")
    images = ImageLayout(takes_features=takes_features)
    return replace(scorer.layout, shared=False, shared_linears=False, reason=reason, detached_pass=None, images=images)


def _make_sample(scorer: PassRunner) -> _Sample:
    """Run the model's processor on a short text with two blank pictures."""
    from PIL import Image

    processor = scorer.images.encoder.processor()
    before, after = processor.frame
    mark = before + processor.image_token + after
    pictures = [Image.new("RGB", size, "grey") for size in PICTURE_SIZES]
    try:
        output = processor.processor(
            text=[f"a{mark}{mark}b c"], images=[pictures], return_tensors="pt", images_kwargs=dict(CHEAP_PROCESSING)
        )
    except MODEL_ERRORS as error:
        raise _cannot_see(scorer, f"its processor fails on a text with two ({summarize_error(error)})") from error

    ids = output["input_ids"][0].tolist()
    images = []
    for width, height in PICTURE_SIZES:
        name = f"probe-{width}x{height}"
        image = processor.tokenize(ImageFile(digest=name, width=width, height=height, path=name, name=name))
        count = len(image.ids)
        start = next((index for index in range(len(ids)) if tuple(ids[index : index + count]) == image.ids), None)
        if start is None:
            raise _cannot_see(scorer, "the tokens that its processor writes for one depend on the rest of the text")
        ids[start : start + count] = image.tokens()
        images.append(image)

    accepted = forward_arguments(scorer.plain_model)
    processed = {name: value for name, value in output.to(scorer.device).items() if name in accepted}
    return _Sample(processed, ids, images)


def _check_token_inputs(scorer: PassRunner, sample: _Sample) -> None:
    """Refuse the model unless we make each argument that depends on the text as its processor does."""
    if getattr(scorer.plain_model.config, "image_token_id", None) is None:
        raise _cannot_see(scorer, "its config names no image token")
    by_token = {
        name: value
        for name, value in sample.processed.items()
        if name.endswith(TOKEN_INPUT_SUFFIXES) and not name.startswith("pixel_")
    }
    pixels = {name: value for name, value in sample.processed.items() if name not in by_token}
    ours = inputs_with_pixels(scorer.images, sample.ids, pixels)
    for name, value in by_token.items():
        if not _are_equal(ours.get(name), value):
            raise _cannot_see(scorer, f"its processor makes `{name}` in a way of its own")


def _cannot_see(scorer: PassRunner, reason: str) -> Refusal:
    """Return the refusal of a model that cannot be given images exactly."""
    return Refusal(
        f"The packed engine cannot give images to this {scorer.plain_model.config.model_type} model: {reason}. "
        "Set engine=trl, or use rows of text alone."
    )


# The model's own forward pass


def _run_on_features(scorer: PassRunner, sample: _Sample) -> tuple[list[ImageFeatures], DecoderInputs]:
    """Return made-up features, and what the decoder is given with them and the processor's other inputs.

    Raise `CannotPack` if the model takes no features, or needs more of the pixels than their grid.
    """
    if "mm_encoder_outputs" not in forward_arguments(scorer.plain_model):
        raise CannotPack("it has to run its tower itself")
    without_pixels = {name: value for name, value in sample.processed.items() if not name.startswith("pixel_")}
    failure = ""
    # Only the tower could tell which of the two forms the model takes, and the other fails before the decoder.
    for is_stacked in (False, True):
        features = _made_up_features(scorer, sample, is_stacked=is_stacked)
        try:
            own = _decoder_inputs(scorer, without_pixels | {"mm_encoder_outputs": as_encoder_outputs(features)})
            ours = _decoder_inputs(scorer, inputs_with_features(scorer.images, sample.ids, features))
        except torch.OutOfMemoryError:
            raise
        except (*MODEL_ERRORS, Refusal) as error:  # a tower that is absent refuses to run
            log.debug("The probe of images failed.", exc_info=True)
            failure = summarize_error(error)
            continue
        if not _are_equal(ours, own):
            raise CannotPack("it needs more of them than their features")
        return features, own
    raise CannotPack(f"its code does not run on their features alone ({failure})")


def _made_up_features(scorer: PassRunner, sample: _Sample, *, is_stacked: bool) -> list[ImageFeatures]:
    """Return random features for the sample's images, without touching the global random state."""
    hidden = scorer.plain_model.config.get_text_config().hidden_size
    generator = torch.Generator().manual_seed(0)
    features = []
    for image in sample.images:
        shape = (1 + scorer.images.deepstack_layers, image.ids.count(scorer.images.placeholder_id), hidden)
        embeddings, *deepstack = torch.randn(shape, generator=generator).to(scorer.device, scorer.dtype)
        features.append(ImageFeatures(embeddings, deepstack, is_stacked))
    return features


def _decoder_inputs(scorer: PassRunner, inputs: dict[str, Any]) -> DecoderInputs:
    """Run the model on `inputs`, and return those arguments of its decoder that are flags or hold tensors, by name."""
    calls = []

    def note_and_shorten(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Note the arguments, and give the decoder one token instead. ZeRO-3 needs each call to run to its end."""
        calls.append(dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | kwargs)
        return (), {"input_ids": torch.zeros(1, 1, dtype=torch.long, device=scorer.device), "use_cache": False}

    model = scorer.plain_model
    if scorer.head is None:
        model = model.base_model  # a classifier would look for the last of many tokens
    with scorer.backbone.register_forward_pre_hook(note_and_shorten, with_kwargs=True):
        model(**inputs, use_cache=False)
    if len(calls) != 1:
        raise CannotPack("it does not call its text decoder once")
    return {name: value for name, value in calls[0].items() if isinstance(value, Flag) or _holds_tensors(value)}


def _holds_tensors(value: Any) -> bool:
    """True for a tensor, and for a list, tuple or dict with one inside."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor)


def _are_equal(first: Any, second: Any) -> bool:
    """True if two arguments are the same. Tensors, also inside containers, are compared by their shapes and values."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[name], second[name]) for name in first)
    if isinstance(first, Flag) and isinstance(second, Flag):
        return first == second
    try:
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_dtype=False)
    except (AssertionError, TypeError):
        return False
    return True


# The comparison with a pack


def _compare_with_pack(
    scorer: PassRunner, sample: _Sample, features: list[ImageFeatures], own: DecoderInputs
) -> ImageLayout:
    """Return how the model attends to images. Raise `CannotPack` unless a pack gives its decoder what `own` holds."""
    own = dict(own)
    pack = build_pack([Row(Prompt(sample.ids), [Branch("probe", [])])])
    _compare_positions(scorer, pack, own.pop("position_ids", None))
    layout = _read_masks(scorer, pack, own.pop("attention_mask", None))

    ids, places = scorer.images.place(pack.ids, pack.images)
    on_device = scorer.upload(ids)[None]
    with scorer.images.inserting(places, features):
        ours = {"inputs_embeds": scorer.plain_model.get_input_embeddings()(on_device)}
    if "inputs_embeds" not in own:
        raise CannotPack("it gives its text decoder no embeddings")
    if "per_layer_inputs" in own and hasattr(scorer.backbone, "get_per_layer_inputs"):
        ours["per_layer_inputs"] = scorer.backbone.get_per_layer_inputs(on_device)  # as the decoder does with ids
    if "deepstack_visual_embeds" in own and places is not None:
        ours |= scorer.images.deepstack_arguments(places, features)

    # A pack is run with the decoder's flags as they are for text.
    with sequence_inputs(scorer.images, [0]) as text:
        ours |= {name: value for name, value in _decoder_inputs(scorer, text).items() if isinstance(value, Flag)}

    for name, value in own.items():
        if not _are_equal(ours.get(name), value):
            raise CannotPack(f"it makes its text decoder's `{name}` in a way of its own")
    return layout


def _compare_positions(scorer: PassRunner, pack: Pack, own: Tensor | None) -> None:
    """Raise `CannotPack` unless the pack's positions are the `own` ones. None means that the decoder counts tokens."""
    if scorer.images.counts_on_axes and scorer.rope.depends_on_length:
        raise CannotPack("its RoPE frequencies depend on their shapes")
    try:
        ours = scorer.images.with_rotary_positions(pack).rotary_positions
    except MODEL_ERRORS as error:
        raise CannotPack(f"it counts their positions in a way of its own ({summarize_error(error)})") from error
    if ours is None:
        ours = pack.positions[None]
    if own is None:
        own = torch.arange(len(pack))
    if not _are_equal(torch.from_numpy(ours), own.cpu().reshape(-1, len(pack))):
        raise CannotPack("it counts their positions in a way of its own")


def _read_masks(scorer: PassRunner, pack: Pack, own: Tensor | dict[str, Tensor | None] | None) -> ImageLayout:
    """Return in which layers the `own` masks let a token see its whole image. Raise `CannotPack` for any other mask.

    A mask of padding that hides nothing, or none, leaves it to the decoder, whose masks are causal.
    """
    _, places = scorer.images.place(pack.ids, pack.images)
    assert places is not None
    causal = Tree(torch.from_numpy(pack.end), torch.from_numpy(pack.positions))
    with_blocks = causal.with_reach(torch.from_numpy(block_reach(pack.ids, places)))
    tokens = torch.arange(len(pack))
    config = scorer.plain_model.config.get_text_config()

    def has_blocks(mask: Tensor | None, layer_type: str) -> bool:
        """True if the additive mask of these layers has the blocks, and False if it is causal."""
        if mask is None or (mask.ndim == 2 and mask.all()):
            return False
        window = config.sliding_window if layer_type == "sliding_attention" else None
        chunk = config.attention_chunk_size if layer_type == "chunked_attention" else None
        if mask.ndim == 4:
            visible = mask.cpu() == 0  # [1, heads or 1, queries, keys]
            if (visible == causal.visible(tokens, tokens, window, chunk)).all():
                return False
            if chunk is None and (visible == with_blocks.visible(tokens, tokens, window)).all():
                return True
        raise CannotPack("its attention mask is neither causal nor open within each image")

    if not isinstance(own, dict):
        is_open = has_blocks(own, "full_attention")
        return ImageLayout(blocks_in_full_layers=is_open, blocks_in_sliding_layers=is_open)
    by_type = {layer_type: has_blocks(mask, layer_type) for layer_type, mask in own.items()}
    return ImageLayout(
        blocks_in_full_layers=by_type.get("full_attention", False),
        blocks_in_sliding_layers=by_type.get("sliding_attention", False),
    )
