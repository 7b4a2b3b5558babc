"""Writes a model or an adapter with all that serving it needs: its tokenizer, its template and its stops."""

import copy
import json
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.core.hashing import digest
from runner.models.adapters.attaching import TRAINED
from runner.models.adapters.stored import add_inherited_weights
from runner.models.base.loading import plain_model, with_towers
from runner.models.base.precision import restore_wide_tensors
from runner.models.saving.companions import copy_draft_layers, copy_processor
from runner.models.start import ORIGIN_FILE
from runner.rendering.tokenizer import stop_token_ids
from runner.runs.opening import QUANTIZATION_FILE, QUANTIZATION_KEYS


def save_model(
    folder: Path, model: Any, tokenizer: Any, config: RunConfig, state_dict: dict[str, Any] | None = None
) -> None:
    """`state_dict` holds the gathered weights of a sharded model. A whole model is saved with its towers."""
    start = plain_model(model).loaded_as.start
    if hasattr(model, "peft_config"):
        # peft would save a grown embedding whole, although the adapter has every row that the base lacks.
        model.save_pretrained(folder, state_dict=state_dict, selected_adapters=[TRAINED], save_embedding_layers=False)
        add_inherited_weights(model, folder)
        save_quantization(folder, config)
    else:
        whole = with_towers(model)
        weights = whole.state_dict(keep_vars=True) | (state_dict or {})
        restore_wide_tensors(whole, start, weights)  # towers load in 16 bits, and DeepSpeed rounds frozen weights
        whole.save_pretrained(folder, state_dict=state_dict and {name: each.detach() for name, each in weights.items()})
        if model.get_output_embeddings() is not None:
            copy_draft_layers(start, folder)
        (folder / ORIGIN_FILE).write_text(json.dumps({"origin": digest(config.model.path)}) + "\n", encoding="utf-8")
    copy_processor(start, folder)
    save_tokenizer(folder, tokenizer, getattr(plain_model(model), "generation_config", None))


def save_quantization(folder: Path, config: RunConfig) -> None:
    """Record beside an adapter how its base was quantized, so that it fits that base away from its run too."""
    adapter = config.adapter
    if adapter.base_quantization == "none":
        return
    settings = {key: getattr(adapter, key) for key in QUANTIZATION_KEYS}
    settings |= {"quantization": adapter.base_quantization, "dtype": config.hardware.compute_dtype}
    (folder / QUANTIZATION_FILE).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def save_tokenizer(folder: Path, tokenizer: Any, generation_config: Any) -> None:
    """With the stops, unless the model writes no text and so has no `generation_config`."""
    tokenizer.save_pretrained(folder)
    if generation_config is not None:
        settings = copy.deepcopy(generation_config)
        stops = stop_token_ids(tokenizer, generation_config)
        settings.eos_token_id = stops if len(stops) > 1 else stops[0]
        if tokenizer.pad_token_id is not None:
            settings.pad_token_id = tokenizer.pad_token_id
        settings.to_json_file(folder / "generation_config.json")
