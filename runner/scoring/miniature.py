"""Builds a model's architecture at a size that any machine can run, to learn its layout without its weights."""

import logging
import re
from typing import Any

import torch
from torch import nn

from runner.models.base.architecture import model_class
from runner.models.base.loading import remove_dropout
from runner.scoring.layout import Layout
from runner.scoring.probe import probe
from runner.scoring.scorer import Scorer

log = logging.getLogger(__name__)

VOCABULARY = 128
MAX_PARAMETERS = 60_000_000
MIN_LAYERS = 4
# Heads keep their width, so the settings of rotary positions stay valid. Every other size is capped by its name.
_CAPS = {
    r"vocab": VOCABULARY,
    r"intermediate|ffn_(dim|hidden)|^d_?ff$|dim_ff|_inner$|feed_forward_size|lowrank|ple_embed_dim": 64,
    r"lora_rank$|_input$": 32,
    r"d_state$|state_size$|mamba_chunk_size": 16,
    r"experts$|expert_num$": 4,
    r"^index(er)?_n_heads$": 32,  # with few, many keys would tie for a place in sparse attention
    r"(?<!d_)(?<!dim_)heads?$|query_groups$": 2,
    r"experts_per_tok(en)?$|top_?k_experts$|moe_(top_?)?k$|split_ngram_parts": 2,
    r"n_?groups?$|topk_group$|num_expert_group$|^o_groups$": 1,
}
_SCALES_WITH_HIDDEN = (
    r"hidden_size|d_model|n_embd|emb(ed(ding)?)?_(proj_)?(dim|size)|lru_width|input_size|mamba_(n_heads|d_ssm)"
)
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks", "depth")


def expected_layout(config: Any, *, scalar_head: bool = False, own_code: bool = False) -> Layout | None:
    """Return the layout that the probe finds for a miniature of transformers' `config`, or None if none runs."""
    try:
        with torch.random.fork_rng([]):
            scorer = Scorer(miniature(config, scalar_head=scalar_head, own_code=own_code), torch.device("cpu"))
            probe(scorer)
    except Exception:  # any model's code can fail at sizes that it was not made for
        log.debug("No miniature of %s.", config.model_type, exc_info=True)
        return None
    return scorer.layout


def miniature(config: Any, *, scalar_head: bool = False, own_code: bool = False, towers: bool = False) -> Any:
    """Return a small model of the architecture that transformers' `config` describes, with random fp32 weights."""

    def build(shallow: bool) -> Any:
        """Build the miniature and run it once, which raises if its settings do not fit together."""
        settings = _shrink(config.to_dict(), shallow)
        if scalar_head:
            settings["num_labels"] = 1
        small = type(config).from_dict(settings)
        if scalar_head:
            small.get_text_config().pad_token_id = 0
        cls = model_class(small, scalar_head=scalar_head, own_code=own_code, towers=towers)

        def instantiate() -> Any:
            """Return a new model, from a model class or from one of transformers' Auto classes."""
            if issubclass(cls, nn.Module):
                return cls(small)
            return cls.from_config(small, trust_remote_code=own_code)

        with torch.device("meta"):
            empty = instantiate()
        size = sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))
        if size > MAX_PARAMETERS:
            raise MemoryError(f"it still has {size:,} parameters")

        torch.manual_seed(0)
        model = instantiate().float().eval()
        with torch.no_grad():
            model(input_ids=torch.arange(8)[None], use_cache=False)
        return model

    try:
        model = build(shallow=True)
    except Exception:  # a setting may count on the layers that were cut
        model = build(shallow=False)
    remove_dropout(model)
    return model


def _shrink(settings: dict[str, Any], shallow: bool, widths: tuple[int, int] | None = None) -> dict[str, Any]:
    """Return a config's settings with small sizes, and if `shallow` with few layers.

    `widths` is the enclosing model's hidden size before and after shrinking, for a nested config that has none.
    """
    settings = {key: value for key, value in settings.items() if key not in ("quantization_config", "dtype")}
    widths = _hidden_sizes(settings) or widths
    shrunk = {key: _shrink_value(key, value, shallow, widths) for key, value in settings.items()}
    if widths:
        # Wider than usual, so that a wrong mask or position changes the output by more than rounding.
        _, small_width = widths
        for key in ("initializer_range", "init_std"):
            if settings.get(key):
                shrunk[key] = 0.6 * small_width**-0.5
    if shallow:
        return _keep_first_layers(shrunk)
    return shrunk


def _hidden_sizes(settings: dict[str, Any]) -> tuple[int, int] | None:
    """Return the model's hidden size and the miniature's, which is that of two heads where the heads divide it."""
    text_settings = settings | (settings.get("text_config") or {})
    hidden = _first_size(text_settings, "hidden_size", "d_model", "n_embd", "emb_dim")
    if not hidden:
        return None
    heads = _first_size(
        text_settings, "decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads"
    )
    small = 128
    if heads and hidden % (8 * heads) == 0:
        small = 2 * hidden // heads
    return hidden, min(hidden, small)


def _shrink_value(key: Any, value: Any, shallow: bool, widths: tuple[int, int] | None) -> Any:
    """Return the miniature's value for one config setting. The setting's name decides how it shrinks."""
    if isinstance(value, dict):
        return _shrink(value, shallow, widths)
    if isinstance(value, list):
        return [_shrink_value(key, item, shallow, widths) for item in value]
    if type(value) is not int or not isinstance(key, str):
        return value

    if re.search(r"token_(id|index)$|pad_index$", key):
        return min(value, VOCABULARY - 1)
    if re.search(_SCALES_WITH_HIDDEN, key) and not re.search("ffn|_input$|ple_", key):
        width, small_width = widths or (1, 1)
        return max(value * small_width // width, 1)
    for pattern, cap in _CAPS.items():
        if re.search(pattern, key.removesuffix("_per_layer")):
            return min(value, cap)
    return value


def _first_size(settings: dict[str, Any], *keys: str) -> int | None:
    """Return the value of the first of `keys` that is set to an integer other than 0, or None."""
    return next((settings[key] for key in keys if type(settings.get(key)) is int and settings[key]), None)


def _keep_first_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a model of only the first few layers, enough to include one of each kind."""
    depth = _first_size(settings, *_DEPTH_KEYS)
    if not depth or settings.get("num_kv_shared_layers"):
        return settings

    # A config marks its kinds of layers with a value for each layer, a list of layers' indices, or a first index.
    per_layer = {}
    index_lists = {}
    first_of_each_kind = []
    for key, value in settings.items():
        if isinstance(value, list) and value:
            if len(value) == depth and value != list(range(depth)):
                per_layer[key] = value
                first_of_each_kind += [value.index(kind) for kind in value]
            elif re.search("layer|idxs", key) and all(type(item) is int for item in value):
                index_lists[key] = value
                first_of_each_kind.append(min(value))
        elif type(value) is int and re.search("offset$|k_dense", key):
            first_of_each_kind.append(value)
    kept = min(depth, max(MIN_LAYERS, 1 + max(first_of_each_kind, default=0)))

    shallow = dict(settings)
    for key in _DEPTH_KEYS:
        if settings.get(key) == depth:
            shallow[key] = kept
    for key, values in per_layer.items():
        shallow[key] = values[:kept]
    for key, indices in index_lists.items():
        shallow[key] = [index for index in indices if index < kept]
    if overrides := settings.get("per_layer_config"):
        shallow["per_layer_config"] = {index: value for index, value in overrides.items() if int(index) < kept}
    return shallow
