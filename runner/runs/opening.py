"""Opens what training saved, for every reader, without running any code that it names."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.schema import RunConfig
from runner.config.sections.model import AdapterConfig, ModelConfig
from runner.config.storage import convert
from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.methods.reward import Reward
from runner.methods.sft import SFT
from runner.runs.folder import RunFolder, is_finished
from runner.specs.from_config import resolved_run
from runner.specs.model import PolicySpec
from runner.specs.run import ResolvedRun

log = logging.getLogger(__name__)

ADAPTER_FILE = "adapter_config.json"
# Beside an adapter that was trained on a quantized base: these keys of its `adapter` section, and its run's dtype.
QUANTIZATION_FILE = "espalier-adapter.json"
QUANTIZATION_KEYS = ("quantization", "double_quant", "int8_threshold", "full_modules", "legacy_layers")
CHECKPOINT_MODEL = "model"  # in a checkpoint, the folder that holds its weights as final/ would
UNTRUSTED_PLUGINS = "The run's plugins are not imported. If one of them changed the model, add --trust-code."


@dataclass(frozen=True)
class SavedModel:
    """A whole model or an adapter, with the run that trained it where that is at hand."""

    path: Path
    adapter: dict[str, Any] | None  # its adapter_config.json
    run: RunFolder | None
    config: RunConfig | None
    checkpoint: Path | None = None  # where the weights come from, if not from final/
    # True for a checkpoint that `models.saving.checkpoint.convert_checkpoint` has not yet written to `path`.
    is_unconverted: bool = False

    @cached_property
    def resolved(self) -> ResolvedRun:
        """Return the `ResolvedRun` that trained the model, or one of defaults for a model from elsewhere.

        Its data's transforms do not run. `TrainedModel.data` lets them, if the user trusts the run's code.
        """
        run = resolved_run(self.settings)
        return replace(run, data=run.data.with_trust(False))

    @property
    def policy(self) -> PolicySpec:
        """Return the `PolicySpec` of the model as it was trained."""
        return self.resolved.policy

    @property
    def scalar_head(self) -> bool:
        """True if the model gives a score, as a reward model does, instead of the next token."""
        if self.config is not None:
            return self.config.rl_method.scalar_head
        if self.adapter is not None:
            return self.adapter.get("task_type") == "SEQ_CLS"
        file = self.path / "config.json"  # a hub model's is not at hand
        return file.is_file() and "ForSequenceClassification" in str(read_json(file).get("architectures"))

    @property
    def settings(self) -> RunConfig:
        """Return the run's config, or else the defaults with the model, adapter and head that the files name."""
        if self.config is not None:
            return self.config
        stored = self.adapter or {}
        base_path = stored.get("base_model_name_or_path") or str(self.path)
        config = RunConfig(
            model=ModelConfig(path=base_path, revision=stored.get("revision")),
            adapter=AdapterConfig(name=_adapter_name(stored)),
            rl_method=Reward() if self.scalar_head else SFT(),
        )
        if stored and (self.path / QUANTIZATION_FILE).is_file():
            _apply_stored_quantization(self.path / QUANTIZATION_FILE, config)
        return config


def open_model(given: str | Path, key: str | None = None) -> SavedModel:
    """Open a run folder, its final/, a checkpoint, or a folder that `export`, transformers or peft saved.

    `key` names it in a refusal.
    """
    path = Path(given).expanduser().resolve()
    named = str(path)
    if key:
        named = f"{key}={given}"
    if checkpoint := checkpoint_at(path):
        return _open_checkpoint(checkpoint, named)

    run = RunFolder(path)
    if path.name == "final" and RunFolder(path.parent).config_file.is_file():
        run = RunFolder(path.parent)
    if run.config_file.is_file():
        saved = _open_final(run, named)
    else:
        saved = SavedModel(path, _read_adapter_config(path), None, None)

    if saved.adapter is None and not (saved.path / "config.json").is_file():
        kind = "neither a run folder" if key else "not a run folder,"
        raise Refusal(f"{named} is {kind} nor a model's or a PEFT adapter's. {_hint_for_other_folder(path)}")
    return saved


def open_trusted_model(path: Path, *, trust_code: bool) -> SavedModel:
    """Open a model as `open_model` does, but refuse one that needs remote code unless `trust_code` is set."""
    saved = open_model(path)
    if saved.settings.model.trust_remote_code and not trust_code:
        raise Refusal(f"{path} needs the model's own code (model.trust_remote_code). Add --trust-code to run it.")
    return saved


def check_loads_without_plugins(saved: SavedModel) -> None:
    """Refuse an adapter that cannot load without its run's plugins, because one of them changed its base.

    A fully tuned model holds such changes in its weights.
    """
    run = saved.run
    if run is None or saved.policy.adapter.trains_base or not run.inputs_file.exists():
        return
    if read_json(run.inputs_file).get("plugins_change_model"):
        raise Refusal(
            f"A plugin of {run.path} changes the base model, and the adapter was trained on top of that change. "
            "Add --trust-code to import it."
        )


def open_classifier(path: str) -> SavedModel:
    """Return a `SavedModel` for a sequence classifier that no run trained. `path` may be a hub id; no file is read."""
    settings = RunConfig(model=ModelConfig(path=path), adapter=AdapterConfig(name="none"), rl_method=Reward())
    return SavedModel(Path(path), None, None, settings)


def checkpoint_at(path: Path) -> Path | None:
    """Return the `checkpoints/step-N` folder if `path` is one or its model/, or else None. It need not exist."""
    if path.name == CHECKPOINT_MODEL:
        path = path.parent
    if path.parent.name == "checkpoints" and re.fullmatch(r"step-\d+", path.name):
        return path
    return None


def _open_final(run: RunFolder, named: str) -> SavedModel:
    """Return the `SavedModel` for a run's final/, or refuse a run without one. `named` names the run in a refusal."""
    if (lengths := run.earlier_lengths()) and not is_finished(run):  # its config and metrics are ahead of its final/
        log.warning("%s has not finished its further steps, so its model of %d steps is used.", named, lengths[-1])
        run = run.earlier_run(lengths[-1])
    config = run.read_config()
    if not run.final.is_dir():
        message = f"{named} has no final/: that run did not finish. Repeat its command to finish it."
        if steps := run.checkpoint_steps():
            message += f" Or name its checkpoint {run.checkpoint(steps[-1])}."
        raise Refusal(message)
    if not any(run.final.glob("*.safetensors")):
        raise Refusal(f"{run.final} has no weights. Copy the whole run folder.")
    return SavedModel(run.final, _read_adapter_config(run.final), run, config)


def _open_checkpoint(path: Path, named: str) -> SavedModel:
    """Return the `SavedModel` for a checkpoint without reading weights, or refuse if it or its config is missing."""
    run = RunFolder(path.parents[1])
    if not run.config_file.is_file():
        raise Refusal(f"{named} is a checkpoint without its run's config.yaml. Copy the whole run folder.")
    if not path.is_dir():
        kept = ", ".join(run.checkpoint(step).name for step in run.checkpoint_steps()) or "none"
        raise Refusal(f"{named} does not exist. The run has kept these checkpoints: {kept}.")
    model = path / CHECKPOINT_MODEL
    config = run.read_config()
    if model.is_dir():
        return SavedModel(model, _read_adapter_config(model), run, config, path)
    return SavedModel(model, _expected_adapter_config(config), run, config, path, is_unconverted=True)


def _hint_for_other_folder(path: Path) -> str:
    """Return what to name instead of a folder that holds no model."""
    if (path / "checkpoint.json").is_file():
        return "A checkpoint opens in its run folder only, as checkpoints/step-N. Put it back there."
    files_inside = [*path.glob("*/config.yaml"), *path.glob("*/checkpoint.json")]
    if files_inside:
        return f"Name one of the runs in it, such as {min(file.parent for file in files_inside)}."
    return "Name a run's output_dir."


def _expected_adapter_config(config: RunConfig) -> dict[str, Any] | None:
    """Return the type and shape of a run's adapter under the keys of adapter_config.json, or None for full tuning."""
    adapter = config.adapter
    if adapter.trains_base:
        return None
    if adapter.tunes_prompt:
        return {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": adapter.virtual_tokens}
    use_rslora = adapter.use_rslora
    if config.init_from is not None:  # a continued adapter keeps its scale, whatever the run's key says
        with suppress(Refusal):
            earlier = open_model(config.init_from).adapter or {}
            use_rslora = earlier.get("use_rslora", use_rslora)
    return {
        "peft_type": "LORA",
        "r": adapter.r,
        "lora_alpha": adapter.alpha,
        "use_dora": adapter.has_magnitudes,
        "use_rslora": use_rslora,
    }


def _adapter_name(adapter_config: dict[str, Any]) -> str:
    """Return the `adapter.name` for the contents of an adapter_config.json, which are empty for a whole model."""
    if not adapter_config:
        return "none"
    if adapter_config.get("num_virtual_tokens"):
        return "prompt_tuning"
    if adapter_config.get("use_dora"):
        return "dora"
    return "lora"


def _apply_stored_quantization(file: Path, config: RunConfig) -> None:
    """Set `config.adapter` and the dtype from the file that records the base's quantization, or refuse the file."""
    stored = _read_json_object(file)
    fix = "Correct it, or delete it to use the base unquantized."
    values = {key: stored[key] for key in QUANTIZATION_KEYS if key in stored}
    try:
        config.adapter = convert({"name": config.adapter.name} | values, AdapterConfig, "adapter")
    except Refusal as error:
        raise Refusal(f"{file} is not valid: {error} {fix}") from error
    config.hardware.dtype = stored.get("dtype", "fp32")
    if config.adapter.quantization not in ("none", "nf4", "fp4", "int8"):
        raise Refusal(f"{file} is not valid: its quantization is none of nf4, fp4 and int8. {fix}")
    if config.hardware.dtype not in ("fp32", "bf16", "fp16"):
        raise Refusal(f"{file} is not valid: its dtype is none of fp32, bf16 and fp16. {fix}")


def _read_adapter_config(folder: Path) -> dict[str, Any] | None:
    """Return the contents of the folder's adapter_config.json, or None if it has none."""
    file = folder / ADAPTER_FILE
    if not file.is_file():
        return None
    return _read_json_object(file)


def _read_json_object(file: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or refuse a file that holds something else."""
    settings: Any = read_json(file)
    if not isinstance(settings, dict):
        raise Refusal(f"{file} does not hold a JSON object. Copy it again.")
    return settings
