"""The one description of a model to start from, and its identity. Nothing here needs torch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from runner.config.plugins import Plugins
from runner.core.hashing import digest
from runner.models.base.files import config_file, hash_weights, kept_quantization, read_model_config
from runner.specs.model import QuantizationSpec

NOT_QUANTIZED = QuantizationSpec()


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """The quantization that an adapter was trained under, and the dtype that the weights had before it."""

    quantization: QuantizationSpec
    dtype: str


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """Hashes that identify a starting model by what it computes, wherever its files lie.

    The reference cache and `compare` go by all of it. A run stores `files` in inputs.json and resumes only on the same.
    The `changes` follow from its keys and its plugins' files, which a resume compares to name what differs.
    """

    # A hash of the base's weights, or a hub model's commit. With an adapter, "+" and a hash of that follow.
    files: str
    changes: str  # a digest of what is done to those files as they load

    def digest(self) -> str:
        """Return one hash of the whole identity."""
        return digest(asdict(self))


@dataclass(frozen=True, kw_only=True)
class BaseModelSpec:
    """A model as training starts from it, or as it was saved. The fields are in the order in which they apply.

    A new field that changes the model's outputs has to enter `identity`.
    """

    path: str  # a folder or a hub id
    revision: str | None = None
    trust_remote_code: bool = False

    quantization: QuantizationSpec = NOT_QUANTIZED
    dequantized: bool = False  # a model that is stored in 4 or 8 bits gets ordinary weights
    plugins: Plugins | None = field(default=None, compare=False, repr=False)  # they may change the loaded model
    # For full tuning from an adapter that was trained on a quantized base: the base gets the weights that it saw.
    rounded_as: Rounding | None = None

    # `TokenRows` as they are stored: the size of the embedding, and the starting values of the rows that are trained.
    token_rows: bytes | None = field(default=None, repr=False)

    adapter: Path | None = None
    strict_adapter: bool = True  # an adapter with tensors that fit nowhere is refused
    adapter_gets_new_layers: bool = False  # the run names the adapter's layers, instead of taking them from its files

    # Set where the weights are in a checkpoint that is not yet converted. The other fields then describe the model
    # that its run started from, which has the same shape. That serves for planning, and cannot be loaded.
    unconverted_checkpoint: Path | None = None

    @property
    def is_changed_by_plugins(self) -> bool:
        """True if a plugin may change the model as it loads. It sees a vision tower only if the model holds it."""
        return bool(self.plugins and self.plugins.modifies_model)

    def read_config(self) -> dict[str, Any]:
        """Return the model's config.json, with a multimodal model's text settings at the top level."""
        config = read_model_config(self.path, self.revision)
        if self.unconverted_checkpoint and self.dequantized:  # full tuning has left ordinary weights
            config.pop("quantization_config", None)
        return config

    def identity(self) -> ModelIdentity:
        """Return a value that is equal for two specs only if their models give the same outputs on one machine."""
        assert self.unconverted_checkpoint is None, "the identity is that of the converted files"
        return ModelIdentity(files=self._files_identity(), changes=digest(self._load_time_changes()))

    def _files_identity(self) -> str:
        """Return a hash of the base's weights or its hub commit, followed by a hash of the adapter if there is one.

        Run folders store this as `ModelIdentity.files`, so its format must not change.
        """
        folder = config_file(self.path, self.revision).parent
        if Path(self.path).is_dir():
            base = hash_weights(folder)
        else:  # a hub model's folder is named for its commit, and its weights may not be there yet
            base = folder.name
        if self.adapter is None:
            return base
        return f"{base}+{hash_weights(self.adapter)}"

    def _load_time_changes(self) -> dict[str, Any]:
        """Return the settings that modify the model as it loads. One that has no effect on this model is left out."""
        config = self.read_config()
        changes = _quantization_identity(self.quantization)
        if self.trust_remote_code and config.get("auto_map"):
            changes["own_code"] = True
        if self.dequantized and kept_quantization(config):
            changes["dequantized"] = True
        if self.plugins and self.is_changed_by_plugins:
            changes["plugins"] = self.plugins.identity()
        if self.rounded_as:
            changes["rounded_as"] = [_quantization_identity(self.rounded_as.quantization), self.rounded_as.dtype]
        if self.token_rows:
            changes["token_rows"] = xxhash.xxh3_128_hexdigest(self.token_rows)
        if self.adapter and not self.strict_adapter:  # part of the adapter may be passed over
            changes["partial_adapter"] = True
        return changes


def parse_base_identity(files: str) -> str:
    """Return the base's hash or commit from a stored `ModelIdentity.files`, without the adapter's hash."""
    return files.partition("+")[0]


def parse_adapter_identity(files: str) -> str:
    """Return the adapter's hash from a stored `ModelIdentity.files`, or "" if there is no adapter."""
    return files.partition("+")[2]


def _quantization_identity(quantization: QuantizationSpec) -> dict[str, Any]:
    """Return the settings of `quantization` that affect the model's outputs, or {} if it is not applied on load."""
    if not quantization.is_applied_on_load:
        return {}
    settings: dict[str, Any] = {"format": quantization.format}
    if quantization.is_4bit:
        settings["double_quant"] = quantization.double_quant
    else:
        settings["int8_threshold"] = quantization.int8_threshold
    if not quantization.libraries_choose_layers:
        settings["skipped_modules"] = sorted(set(quantization.skipped_modules))
    return settings
