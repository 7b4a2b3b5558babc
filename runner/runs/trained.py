"""A finished run's model and the one it started from, loaded on whatever this machine has."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from runner.config.hardware import HardwareConfig
from runner.config.schema import AdapterConfig, ModelConfig, RunConfig
from runner.data.tokenizer import load_tokenizer
from runner.errors import Refusal
from runner.launch.machine import detect_machine
from runner.models.files import hash_weights
from runner.models.loading import load_base, settle_padding
from runner.models.memory.estimate import GIB, base_bytes
from runner.models.memory.shape import shape_of
from runner.models.start import Start, find_start, read_json
from runner.plugins import Hooks
from runner.runs.folder import RunFolder
from runner.runs.opening import UNTRUSTED_PLUGINS, open_finished

log = logging.getLogger(__name__)


@dataclass
class TrainedRun:
    folder: RunFolder
    config: RunConfig  # as it was trained
    trust_code: bool

    @classmethod
    def open(cls, path: Path, *, trust_code: bool) -> "TrainedRun":
        folder, config = open_finished(path, trust_code=trust_code)
        if config.plugins and not trust_code:
            log.warning("%s", UNTRUSTED_PLUGINS)
        return cls(folder, config, trust_code)

    @property
    def has_adapter(self) -> bool:
        return (self.folder.final / "adapter_config.json").is_file()

    @property
    def base(self) -> Start:
        """The whole weights under the trained adapter, or the trained weights themselves."""
        if not self.has_adapter:
            return Start(str(self.folder.final), None)
        file = self.folder.final / "adapter_config.json"
        stored = read_json(file)
        base = stored.get("base_model_name_or_path") or self.config.model.path
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise Refusal(
                f"The base model {base} is not on this machine. Copy it there, or correct its path in {file}."
            )
        return self._as_trained(Start(base, stored.get("revision")))

    def _as_trained(self, start: Start) -> Start:
        """An adapter means nothing on other weights: a hub model is held to its commit, and a folder to its hash."""
        if not self.folder.inputs_file.exists():
            return start
        identity = read_json(self.folder.inputs_file).get("model", "").partition("+")[0]
        if not Path(start.base).is_dir():
            return replace(start, revision=identity if re.fullmatch("[0-9a-f]{40}", identity) else start.revision)
        if re.fullmatch("[0-9a-f]{32}", identity) and identity != hash_weights(Path(start.base)):
            raise Refusal(
                f"The weights in {start.base} have changed since {self.folder.path} was trained on them. Put the "
                f"earlier ones back, or delete {self.folder.inputs_file} to use these all the same."
            )
        return start

    @property
    def hardware_here(self) -> HardwareConfig:
        """One device, in the dtype of training if this machine runs that well."""
        here = HardwareConfig().resolved_on(detect_machine())
        dtype = self.config.hardware.compute_dtype
        return replace(here, processes=1, dtype=dtype if dtype in (here.dtypes or []) else "auto")

    def tokenizer(self) -> Any:
        return load_tokenizer(
            ModelConfig(str(self.folder.final), trust_remote_code=self.config.model.trust_remote_code)
        )

    def load_base(self, start: Start, hardware: HardwareConfig, *, is_trained: bool = False) -> Any:
        """Quantized as in training, and changed by the plugins unless the weights already hold their changes."""
        # Only training needs fully tuned weights in fp32.
        adapter = AdapterConfig() if self.config.adapter.name == "none" else self.config.adapter
        config = replace(self.config, adapter=adapter, hardware=hardware)
        _check_room(config, start)
        model = load_base(config, start, torch.device(hardware.device))
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA ignores the cap
        if self.trust_code and not is_trained:
            Hooks(self.config).model_loaded(model)
        if self.config.rl_method.scalar_head:
            settle_padding(model, self.tokenizer())
        return model

    def load_trained(self) -> Any:
        model = self.load_base(self.base, self.hardware_here, is_trained=not self.has_adapter)
        return with_stored_adapter(model, self.folder.final if self.has_adapter else None)

    def load_start(self) -> Any:
        start = self._as_trained(find_start(self.config))
        return with_stored_adapter(self.load_base(start, self.hardware_here), start.adapter)


def _check_room(config: RunConfig, start: Start) -> None:
    """On a login node, the system would kill the process without a word."""
    machine, shape = detect_machine(), shape_of(start, config)
    available = machine.gpu_memory_gib if config.hardware.device == "cuda" else machine.memory_gib
    if shape and (needed := base_bytes(config, shape) / GIB) > available:
        raise Refusal(
            f"{start.base} takes {needed:.0f} GiB in {config.hardware.compute_dtype}, and this machine has {machine}. "
            "Repeat the command on a larger one."
        )


def with_stored_adapter(model: Any, adapter: Path | None) -> Any:
    """Frozen, and in eval mode."""
    if adapter is not None:
        try:
            model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
        except Exception as error:  # safetensors' errors share no base class with peft's
            raise Refusal(f"Cannot load the adapter in {adapter}: {error}. Check that it is complete.") from error
    return model.requires_grad_(False).eval()
