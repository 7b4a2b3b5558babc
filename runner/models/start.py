"""Finds the files behind the start of a run and behind a saved model. It reads no tensor, and writes nothing."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from runner.config.plugins import Plugins
from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.models.adapters.settings import check_usable
from runner.models.base.files import hash_weights, same_model
from runner.models.base.spec import BaseModelSpec, Rounding, parse_adapter_identity, parse_base_identity
from runner.rendering.tokenizer import has_tokenizer
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE, SavedModel, open_model
from runner.specs.model import AdapterSpec, PolicySpec

log = logging.getLogger(__name__)

DEFAULT_LAYERS = (None, None, ())  # an adapter's targets, experts and full_modules where no key names them


def find_start(policy: PolicySpec, plugins: Plugins | None = None) -> BaseModelSpec:
    """Return the spec of the model that a run starts from, without its token rows, which depend on the data.

    `runner.check.init_from` refuses a start that does not fit the run.
    """
    source = policy.source
    start = BaseModelSpec(
        path=source.path,
        revision=source.revision,
        trust_remote_code=source.trust_remote_code,
        quantization=policy.quantization,
        dequantized=policy.adapter.trains_base,
        plugins=plugins,
    )
    if source.init_from is None:
        return start
    saved = open_model(source.init_from, "init_from")
    if saved.is_unconverted:
        return replace(
            saved_model_spec(saved), trust_remote_code=source.trust_remote_code, quantization=policy.quantization
        )
    if saved.adapter is None:
        return replace(start, path=str(saved.path), revision=None)

    # An adapter trained on top of a fully tuned run has that run's weights as its base.
    earlier = saved.policy
    adapter_base = saved.adapter.get("base_model_name_or_path")
    if adapter_base and earlier.source.init_from is not None and not same_model(adapter_base, source.path):
        start = replace(start, path=adapter_base, revision=saved.adapter.get("revision"))

    rounded_as = None
    if policy.adapter.trains_base and earlier.quantization.is_applied_on_load and source.continues_exactly:
        rounded_as = Rounding(quantization=earlier.quantization, dtype=earlier.compute_dtype)
    start = replace(
        start,
        rounded_as=rounded_as,
        adapter=saved.path,
        strict_adapter=source.continues_exactly,
        adapter_gets_new_layers=_layer_settings(policy.adapter)
        not in (DEFAULT_LAYERS, _layer_settings(earlier.adapter)),
    )
    return pin_to_run(start, saved.run)


def _layer_settings(adapter: AdapterSpec) -> tuple[object, ...]:
    """Return the settings that choose an adapter's layers."""
    return adapter.targets, adapter.experts, adapter.full_modules


def find_run_start(saved: SavedModel, plugins: Plugins | None = None) -> BaseModelSpec:
    """Return the spec of the model that the run of `saved` started from, with that run's token rows."""
    start = pin_to_run(find_start(saved.policy, plugins), saved.run)
    if saved.run is None or start.unconverted_checkpoint:
        return start
    if start.adapter and saved.run.inputs_file.exists():
        adapter_hash = parse_adapter_identity(read_json(saved.run.inputs_file).get("model", ""))
        start = replace(start, adapter=_find_adapter(start.adapter, adapter_hash, saved.run))
    return replace(start, token_rows=saved.run.read_token_rows())


def saved_model_spec(saved: SavedModel) -> BaseModelSpec:
    """Return the spec of a saved model: a full model, or an adapter on the base that it was trained on.

    Refuse an adapter that cannot be used, or whose base is missing or has changed.
    """
    if saved.is_unconverted:
        start = find_run_start(saved)
        return replace(start, adapter=None, rounded_as=None, unconverted_checkpoint=saved.checkpoint)
    if saved.adapter is None:
        return BaseModelSpec(path=str(saved.path))

    check_usable(saved.adapter, saved.path)
    file = saved.path / ADAPTER_FILE
    base = saved.adapter.get("base_model_name_or_path")
    if not base and saved.run:
        base = saved.policy.source.path
    if not base:
        raise Refusal(f"{file} names no base model. Set base_model_name_or_path there.")
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise Refusal(f"The base model {base} is not on this machine. Copy it there, or correct its path in {file}.")
    found = BaseModelSpec(
        path=base, revision=saved.adapter.get("revision"), quantization=saved.policy.quantization, adapter=saved.path
    )
    return pin_to_run(found, saved.run)


def pin_to_run(base: BaseModelSpec, run: RunFolder | None) -> BaseModelSpec:
    """Return `base` pinned to the weights that `run` was trained on, since an adapter means nothing on others.

    A hub model gets that commit, and a folder whose hash has changed is refused, unless its run has kept
    those weights.
    """
    if run is None or not run.inputs_file.exists() or base.unconverted_checkpoint:
        return base
    stored = parse_base_identity(read_json(run.inputs_file).get("model", ""))
    if not Path(base.path).is_dir():
        if re.fullmatch("[0-9a-f]{40}", stored):
            return replace(base, revision=stored)
        return base
    if re.fullmatch("[0-9a-f]{32}", stored) and stored != hash_weights(Path(base.path)):
        if earlier := _earlier_final(Path(base.path), stored):
            return replace(base, path=str(earlier))
        raise Refusal(
            f"The weights in {base.path} have changed since {run.path} was trained on them. Put the "
            f"earlier ones back, or delete {run.inputs_file} to use these all the same."
        )
    return base


def _find_adapter(adapter: Path, weights_hash: str, run: RunFolder) -> Path:
    """Return the folder of the adapter with this hash that `run` started from, or warn if only `adapter` is left.

    It is not refused, because the hash also covers the base model's path, which has to be edited after a move.
    """
    if not weights_hash or hash_weights(adapter) == weights_hash:
        return adapter
    if earlier := _earlier_final(adapter, weights_hash):
        return earlier
    log.warning("%s has changed since %s started from it, so results for that start may be off.", adapter, run.path)
    return adapter


def _earlier_final(final: Path, weights_hash: str) -> Path | None:
    """Return the copy with these weights that a run has kept of its `final` folder when it was made longer, or None."""
    run = RunFolder(final.parent)
    if final != run.final:
        return None
    copies = (run.earlier_run(length).final for length in run.earlier_lengths())
    return next((copy for copy in copies if hash_weights(copy) == weights_hash), None)


def check_code_is_trusted(saved: SavedModel, trust_remote_code: bool) -> None:
    """Refuse a checkpoint whose conversion would run code that the user has not allowed."""
    if saved.is_unconverted and saved.policy.source.trust_remote_code and not trust_remote_code:
        raise Refusal(
            f"Opening {saved.checkpoint} runs the model's own code. Set model.trust_remote_code=true, "
            "or open it once with generate --trust-code."
        )


def find_tokenizer_folder(saved: SavedModel) -> Path | None:
    """Return the folder in which the checkpoint's run has saved its tokenizer, or None if it has saved none."""
    assert saved.run is not None
    for folder in (saved.run.final, saved.run.start):
        if has_tokenizer(folder):
            return folder
    return None
