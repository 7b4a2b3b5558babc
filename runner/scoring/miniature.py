"""A model's code and settings at a size that any machine can run, to learn its layout without its weights."""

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
MOST_PARAMETERS = 60_000_000
FEWEST_LAYERS = 4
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
_FOLLOWS_HIDDEN = (
    r"hidden_size|d_model|n_embd|emb(ed(ding)?)?_(proj_)?(dim|size)|lru_width|input_size|mamba_(n_heads|d_ssm)"
)
_DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")


def expected_layout(config: Any, *, scalar_head: bool = False, own_code: bool = False) -> Layout | None:
    """What the probe finds for a miniature of the model that transformers' `config` describes, if one can be made."""
    try:
        with torch.random.fork_rng([]):
            scorer = Scorer(miniature(config, scalar_head=scalar_head, own_code=own_code), torch.device("cpu"))
            probe(scorer)
    except Exception:  # any model's code can fail at sizes that it was not made for
        log.debug("No miniature of %s.", config.model_type, exc_info=True)
        return None
    return scorer.layout


def miniature(config: Any, *, scalar_head: bool = False, own_code: bool = False, towers: bool = False) -> Any:
    """With random weights, in fp32."""

    def build(shallow: bool) -> Any:
        settings = _shrink(config.to_dict(), shallow)
        small = type(config).from_dict(settings | ({"num_labels": 1} if scalar_head else {}))
        if scalar_head:
            small.get_text_config().pad_token_id = 0
        cls = model_class(small, scalar_head=scalar_head, own_code=own_code, towers=towers)

        def new() -> Any:
            return cls(small) if issubclass(cls, nn.Module) else cls.from_config(small, trust_remote_code=own_code)

        with torch.device("meta"):
            empty = new()
        if (size := sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))) > MOST_PARAMETERS:
            raise MemoryError(f"it still has {size:,} parameters")
        torch.manual_seed(0)
        model = new().float().eval()
        with torch.no_grad():
            model(input_ids=torch.arange(8)[None], use_cache=False)
        return model

    try:
        model = build(shallow=True)
    except Exception:  # a setting may count on the layers that were cut
        model = build(shallow=False)
    remove_dropout(model)
    return model


def _shrink(settings: dict[str, Any], shallow: bool, like: tuple[int, int] | None = None) -> dict[str, Any]:
    """`like` is the enclosing model's width, before and after."""
    settings = {key: value for key, value in settings.items() if key not in ("quantization_config", "dtype")}
    own = settings | (settings.get("text_config") or {})
    hidden = _first(own, "hidden_size", "d_model", "n_embd", "emb_dim")
    heads = _first(own, "decoder_attention_heads", "num_attention_heads", "n_head", "n_heads", "num_heads")
    if hidden:
        like = hidden, min(hidden, 2 * hidden // heads if heads and hidden % (8 * heads) == 0 else 128)
    before, after = like or (1, 1)

    def small(key: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return _shrink(value, shallow, like)
        if isinstance(value, list):
            return [small(key, each) for each in value]
        if type(value) is not int or not isinstance(key, str):
            return value
        if re.search(r"token_(id|index)$|pad_index$", key):
            return min(value, VOCABULARY - 1)
        if re.search(_FOLLOWS_HIDDEN, key) and not re.search("ffn|_input$|ple_", key):
            return max(value * after // before, 1)
        return next(
            (min(value, cap) for pattern, cap in _CAPS.items() if re.search(pattern, key.removesuffix("_per_layer"))),
            value,
        )

    shrunk = {key: small(key, value) for key, value in settings.items()}
    # Wider than usual, so that a wrong mask or position changes the output by more than rounding.
    shrunk |= {key: 0.6 * after**-0.5 for key in ("initializer_range", "init_std") if settings.get(key) and like}
    return _fewer_layers(shrunk) if shallow else shrunk


def _first(settings: dict[str, Any], *keys: str) -> int | None:
    return next((settings[key] for key in keys if type(settings.get(key)) is int and settings[key]), None)


def _fewer_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """The first few, as long as they include one of each kind."""
    depth = _first(settings, *_DEPTH, "depth")
    if not depth or settings.get("num_kv_shared_layers"):
        return settings
    lists = {key: value for key, value in settings.items() if isinstance(value, list) and value}
    per_layer = {key: value for key, value in lists.items() if len(value) == depth and value != list(range(depth))}
    indices = {key: value for key, value in lists.items() if key not in per_layer and re.search("layer|idxs", key)}
    indices = {key: value for key, value in indices.items() if all(type(each) is int for each in value)}
    firsts = [kinds.index(kind) for kinds in per_layer.values() for kind in kinds]
    firsts += [min(value) for value in indices.values()]
    firsts += [value for key, value in settings.items() if type(value) is int and re.search("offset$|k_dense", key)]
    kept = min(depth, max(FEWEST_LAYERS, 1 + max(firsts, default=0)))
    overrides = settings.get("per_layer_config")
    return (
        settings
        | {key: kept for key in (*_DEPTH, "depth") if settings.get(key) == depth}
        | {key: value[:kept] for key, value in per_layer.items()}
        | {key: [index for index in value if index < kept] for key, value in indices.items()}
        | ({"per_layer_config": {at: own for at, own in overrides.items() if int(at) < kept}} if overrides else {})
    )
