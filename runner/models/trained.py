"""A saved model, and the one that its run started from, loaded frozen on whatever this machine has."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from runner.config.plugins import Plugins
from runner.config.schema import RunConfig
from runner.config.sections.adapter import AdapterConfig
from runner.config.sections.hardware import HardwareConfig
from runner.core.errors import Refusal
from runner.core.machine import GIB, detect_machine
from runner.models.adapters.attaching import with_merged_adapter, with_saved_adapter
from runner.models.base.loading import DTYPES, ModelSpec, load_base, quantization_config
from runner.models.shape import UnknownShape, shape_of
from runner.models.start import Start, as_model, as_trained, base_of, find_start
from runner.models.vocabulary.embeddings import adapter_tables
from runner.models.vocabulary.tokens import as_it_started
from runner.rendering.tokenizer import has_tokenizer, load_tokenizer
from runner.runs.opening import SavedModel, open_finished
from runner.specs.rendering import TokenizerSpec

log = logging.getLogger(__name__)


@dataclass
class TrainedModel:
    saved: SavedModel
    plugins: Plugins = field(default_factory=Plugins)  # those that the user has let run
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.saved = as_model(self.saved, self.plugins, trust_remote_code=self.trust_remote_code)

    @classmethod
    def open(cls, path: Path, *, trust_code: bool) -> "TrainedModel":
        """`path` is a run, a checkpoint, an export or an adapter."""
        saved, config = open_finished(path, trust_code=trust_code)
        plugins = Plugins(config.plugins if trust_code else ())
        plugins.setup(config)
        return cls(saved, plugins, config.model.trust_remote_code if saved.config else trust_code)

    @property
    def config(self) -> RunConfig:
        """As it was trained. A model from elsewhere has the defaults."""
        return self.saved.settings

    @property
    def hardware_here(self) -> HardwareConfig:
        """One device, in the dtype of training if this machine runs that well."""
        here = HardwareConfig().resolved_on(detect_machine())
        dtype = self.config.hardware.compute_dtype
        return replace(here, processes=1, dtype=dtype if dtype in (here.dtypes or []) else "auto")

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter that was saved without one has its base's, under the template beside it if there is one."""
        path, template = self.saved.path, self.saved.path / "chat_template.jinja"
        if self.saved.adapter is None or has_tokenizer(path):
            model = TokenizerSpec(model_path=str(path), separate_path=str(path))
        else:
            start = base_of(self.saved)
            model = TokenizerSpec(
                model_path=start.base,
                revision=start.revision,
                chat_template=str(template) if template.is_file() else None,
            )
        return load_tokenizer(replace(model, adds_template_tokens=False, trust_remote_code=self.trust_remote_code))

    def load(self, device: torch.device | None = None, dtype: str | None = None) -> Any:
        start = base_of(self.saved)
        return with_saved_adapter(self.load_base(start, device, dtype), start.adapter)

    def load_start(self, device: torch.device | None = None, dtype: str | None = None) -> Any:
        """The model that its run started from, or the base of an adapter from elsewhere."""
        if self.saved.config is None:
            return self._load_bare_base(device, dtype)
        start = as_it_started(as_trained(find_start(self.config), self.saved.run), self.saved.run)
        model = self.load_base(start, device, dtype)
        if start.tokens is None:
            return with_saved_adapter(model, start.adapter, strict=start.strict)
        adapter = start.adapter
        if adapter and adapter_tables(adapter):  # these have the earlier size, and would hide the rows
            model, adapter = with_merged_adapter(model, adapter, strict=start.strict), None
        start.tokens.put_into(model)
        return with_saved_adapter(model, adapter, strict=start.strict)

    def _load_bare_base(self, device: torch.device | None, dtype: str | None) -> Any:
        if self.saved.adapter is None:
            raise Refusal(f"{self.saved.path} does not say which model it started from. Name its run folder instead.")
        model = self.load_base(base_of(self.saved), device, dtype)
        if len(self.tokenizer) > len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(self.tokenizer))
        return with_saved_adapter(model, None)

    def load_base(
        self, start: Start, device: torch.device | None = None, dtype: str | None = None, *, quantized: bool = True
    ) -> Any:
        """Quantized as in training, or else dequantized. The device and the dtype default to `hardware_here`."""
        here, adapter = self.hardware_here, self.config.adapter if quantized else AdapterConfig()
        device, dtype = device or torch.device(here.device), dtype or here.compute_dtype
        spec = ModelSpec(
            start,
            DTYPES[dtype],
            self.saved.scalar_head,
            quantization_config(adapter, DTYPES[dtype]),
            trust_remote_code=self.trust_remote_code,
            seed=self.config.train.seed,
            dense=not quantized or (adapter.trains_base and start.adapter is not None),
        )
        _check_room(spec, adapter, device, dtype)
        holds_their_changes = start.base == str(self.saved.path) and self.config.plugins
        return load_base(spec, device, None if holds_their_changes else self.plugins, self.tokenizer)


def _check_room(spec: ModelSpec, adapter: AdapterConfig, device: torch.device, dtype: str) -> None:
    """On a login node, the system would kill the process without a word."""
    try:
        shape = shape_of(spec.start, spec.trust_remote_code)
    except UnknownShape as error:
        log.warning("%s", error)
        return
    machine = detect_machine()
    available = machine.gpu_memory_gib if device.type == "cuda" else machine.memory_gib
    if (needed := shape.weight_bytes(adapter, spec.dtype.itemsize, spec.scalar_head) / GIB) > available:
        raise Refusal(
            f"{spec.start.base} takes {needed:.0f} GiB in {dtype}, and this machine has {machine}. "
            "Repeat the command on a larger one."
        )
