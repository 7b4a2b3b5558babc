"""Where training starts: the base model's files, and the adapter that `init_from` puts on top."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.sections.adapter import AdapterConfig
from runner.config.storage import changed_keys
from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.hashing import digest
from runner.core.overrides import override
from runner.models.adapters.settings import OTHER_FORMS_OF_LORA, changes_to_base, check_mergeable, check_usable
from runner.models.base.files import hash_weights
from runner.rendering.tokenizer import has_tokenizer
from runner.runs.folder import RunFolder
from runner.runs.opening import ADAPTER_FILE, SavedModel, open_model

if TYPE_CHECKING:
    from runner.models.vocabulary.token_rows import TokenRows

ORIGIN_FILE = "espalier.json"  # in a whole model that was saved here: a digest of the `model.path` it came from


@dataclass(frozen=True)
class Start:
    base: str
    revision: str | None
    adapter: Path | None = None
    earlier: RunConfig | None = None  # the run that `init_from` names
    tokens: "TokenRows | None" = None  # what `models.tokens` adds, once the tokenizer and the data are known
    # For full tuning, the run that trained the adapter on a quantized base. The base is given that run's weights.
    quantized_as: RunConfig | None = None
    strict: bool = True  # whether an adapter with tensors that fit nowhere is refused
    chooses_layers: bool = False  # whether the run names the adapter's layers, instead of taking them from its files


def as_model(saved: SavedModel, plugins: Plugins | None = None, *, trust_remote_code: bool = False) -> SavedModel:
    """With files that transformers and peft load. A checkpoint gets them when it is first asked."""
    if saved.checkpoint is None:
        return saved
    if not saved.path.is_dir():
        from runner.models.saving.checkpoint import write_as_model

        if saved.settings.model.trust_remote_code and not trust_remote_code:
            raise Refusal(
                f"Opening {saved.checkpoint} runs the model's own code. Set model.trust_remote_code=true, "
                "or open it once with generate --trust-code."
            )
        write_as_model(saved, plugins or Plugins())
    return open_model(saved.checkpoint)


def same_model(first: str, second: str) -> bool:
    return first == second or (Path(first).is_dir() and Path(first).resolve() == Path(second).resolve())


def base_of(saved: SavedModel) -> Start:
    """The files to load for a saved model: an adapter on its base as that was in training, or a whole model."""
    saved = as_model(saved)
    if saved.adapter is None:
        return Start(str(saved.path), None)
    check_usable(saved.adapter, saved.path)
    file = saved.path / ADAPTER_FILE
    base = saved.adapter.get("base_model_name_or_path") or (saved.config and saved.config.model.path)
    if not base:
        raise Refusal(f"{file} names no base model. Set base_model_name_or_path there.")
    if Path(base).is_absolute() and not Path(base).is_dir():
        raise Refusal(f"The base model {base} is not on this machine. Copy it there, or correct its path in {file}.")
    return as_trained(Start(base, saved.adapter.get("revision"), saved.path), saved.run)


def as_trained(start: Start, run: RunFolder | None) -> Start:
    """An adapter means nothing on other weights: a hub model is held to its commit, and a folder to its hash."""
    if run is None or not run.inputs_file.exists():
        return start
    identity = read_json(run.inputs_file).get("model", "").partition("+")[0]
    if not Path(start.base).is_dir():
        return replace(start, revision=identity if re.fullmatch("[0-9a-f]{40}", identity) else start.revision)
    if re.fullmatch("[0-9a-f]{32}", identity) and identity != hash_weights(Path(start.base)):
        raise Refusal(
            f"The weights in {start.base} have changed since {run.path} was trained on them. Put the "
            f"earlier ones back, or delete {run.inputs_file} to use these all the same."
        )
    return start


def _open_earlier(path: str, config: RunConfig) -> SavedModel:
    return as_model(open_model(path, "init_from"), trust_remote_code=config.model.trust_remote_code)


def inherit(config: RunConfig) -> None:
    """Sets the keys that `init_from` decides, where they are at their defaults."""
    if config.init_from is None:
        return
    saved, model, adapter = _open_earlier(config.init_from, config), config.model, config.adapter
    theirs = saved.settings
    if not changed_keys(model, "path") and not (saved.adapter and theirs.model.path == str(saved.path)):
        local = Path(theirs.model.path)
        model.path = str(local.resolve()) if local.is_dir() else theirs.model.path
    if model.revision is None and same_model(model.path, theirs.model.path):
        model.revision = theirs.model.revision

    if model.tokenizer == "auto" and has_tokenizer(saved.path):
        model.tokenizer = str(saved.path)
    elif model.chat_template is None and saved.config:
        model.chat_template = saved.config.model.chat_template
    elif model.chat_template is None and model.tokenizer and (saved.path / "chat_template.jinja").is_file():
        model.chat_template = str(saved.path / "chat_template.jinja")

    if adapter.is_lora and saved.adapter and saved.adapter.get("peft_type") == "LORA":
        shape = {
            "name": "dora" if saved.adapter.get("use_dora") else adapter.name,
            "r": saved.adapter.get("r", adapter.r),
            "alpha": float(saved.adapter.get("lora_alpha", adapter.alpha)),
            # Where these stay unset, the layers are read from the adapter's own files.
            **{key: getattr(theirs.adapter, key) for key in ("targets", "experts", "full_modules")},
        }
        for key in shape.keys() - changed_keys(adapter, *shape):
            setattr(adapter, key, shape[key])
        if not adapter.legacy_start:
            _inherit_quantization(adapter, theirs.adapter)
        if adapter.has_quantized_base and theirs.adapter.has_quantized_base:  # the same layers must be quantized
            adapter.legacy_layers |= theirs.adapter.legacy_layers


def _inherit_quantization(adapter: AdapterConfig, theirs: AdapterConfig) -> None:
    """An adapter has learned to fit the rounded weights that it was trained on, so it goes on with those."""
    if theirs.base_quantization == "none":
        return
    candidate = replace(adapter, quantization=theirs.base_quantization)
    is_open = adapter.quantization == "auto" and not candidate.contradicts_its_name
    if is_open and adapter.base_quantization != theirs.base_quantization:
        adapter.quantization = theirs.base_quantization
    if adapter.base_quantization == theirs.base_quantization:
        for key in ("double_quant", "int8_threshold"):
            if not changed_keys(adapter, key):
                setattr(adapter, key, getattr(theirs, key))


def find_start(config: RunConfig) -> Start:
    if config.init_from is None:
        return Start(config.model.path, config.model.revision)
    saved = _open_earlier(config.init_from, config)
    stored, earlier = saved.adapter, saved.config
    if stored is None:
        if earlier is None and not _comes_from(saved.path, config.model.path):
            raise Refusal(
                f"init_from={config.init_from} is a whole model, and model.path names another. "
                "Give it as model.path, or leave model.path out."
            )
        origin = (earlier or config).model
        _check_origin(config, origin.path, origin.revision, saved.scalar_head)
        return Start(str(saved.path), None, earlier=earlier)

    if saved.settings.adapter.tunes_prompt or config.adapter.tunes_prompt:
        raise Refusal("init_from continues from LoRA-family adapters and whole models only, not with prompt tuning.")
    base, revision = stored.get("base_model_name_or_path") or config.model.path, stored.get("revision")
    first = (earlier.model.path, earlier.model.revision) if earlier else (base, revision or config.model.revision)
    _check_origin(config, *first, saved.scalar_head)
    is_legacy = config.adapter.legacy_start
    if not is_legacy:
        check_usable(stored, saved.path)
        check_mergeable(stored, saved.path)
    if config.adapter.is_lora:
        _check_shape(config, stored)
    theirs = saved.settings
    was_quantized = theirs.adapter.base_quantization != "none" and not is_legacy
    if was_quantized and config.adapter.is_lora:
        _check_quantization(config, theirs.adapter)
    # An adapter trained on top of a fully tuned run has that run's weights as its base.
    if same_model(base, config.model.path) or earlier is None or earlier.init_from is None:
        base, revision = config.model.path, config.model.revision
    start = Start(
        base,
        revision,
        saved.path,
        earlier,
        quantized_as=theirs if was_quantized and config.adapter.trains_base else None,
        strict=not is_legacy,
        chooses_layers=_layer_keys(config.adapter) not in (_layer_keys(AdapterConfig()), _layer_keys(theirs.adapter)),
    )
    return as_trained(start, saved.run)


def _layer_keys(adapter: AdapterConfig) -> tuple[Any, ...]:
    return adapter.target_list, adapter.experts, adapter.full_modules


def _comes_from(folder: Path, path: str) -> bool:
    marker = folder / ORIGIN_FILE
    return same_model(str(folder), path) or (marker.is_file() and read_json(marker).get("origin") == digest(path))


def _check_origin(config: RunConfig, path: str, revision: str | None, has_scalar_head: bool) -> None:
    if not same_model(path, config.model.path) or revision != config.model.revision:
        fix = override("model.path", path)
        if revision != config.model.revision:
            fix += f" {override('model.revision', revision)}"
        raise Refusal(f"init_from={config.init_from} was trained from {path}, not {config.model.path}. Set {fix}.")
    if has_scalar_head and not config.rl_method.scalar_head:
        raise Refusal(
            f"init_from={config.init_from} is a reward model, which cannot write text. "
            f"To train against it, set {override('rl_method.rewards', [config.init_from])} with an online method."
        )


def _check_quantization(config: RunConfig, theirs: AdapterConfig) -> None:
    """Refuse an adapter whose name stands for another width, as `lora8bit` does after `qlora`."""
    adapter = config.adapter
    if adapter.quantization == "auto" and replace(adapter, quantization=theirs.base_quantization).contradicts_its_name:
        raise Refusal(
            f"init_from={config.init_from} was trained on a base in {theirs.base_quantization}, and with "
            f"adapter={adapter.name} it would start as another model. Set adapter={theirs.name} to go on as it was "
            f"trained, or add adapter.quantization={adapter.base_quantization} to change its base all the same."
        )


def _check_shape(config: RunConfig, stored: dict[str, Any]) -> None:
    for key in changes_to_base(stored):
        raise Refusal(
            f"init_from={config.init_from} has {key}={stored[key]}, which changes the base model too. "
            "Set adapter=none to merge it and tune all weights, or export it and give that as model.path."
        )
    other_forms = [stored.get("peft_type")] if stored.get("peft_type") != "LORA" else []
    for form in [*other_forms, *filter(stored.get, OTHER_FORMS_OF_LORA)]:
        raise Refusal(
            f"init_from={config.init_from} is a kind of adapter that is not trained here ({form}). "
            "Set adapter=none to merge it and tune all weights, or export it and give that as model.path."
        )
    adapter, fixes = config.adapter, []
    if bool(stored.get("use_dora")) != adapter.has_magnitudes:
        fixes.append("adapter=dora" if stored.get("use_dora") else "adapter=lora")
    if stored.get("r") != adapter.r:
        fixes.append(f"adapter.r={stored.get('r')}")
    if stored.get("lora_alpha") != adapter.alpha:
        fixes.append(f"adapter.alpha={stored.get('lora_alpha')}")
    if adapter.use_rslora and not stored.get("use_rslora"):
        fixes.append("adapter.use_rslora=false")
    if fixes:
        raise Refusal(
            f"init_from={config.init_from} has another adapter shape than this run. Set {' '.join(fixes)}, "
            "or adapter=none to merge it and tune all weights."
        )
