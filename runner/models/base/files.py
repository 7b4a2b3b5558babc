"""A model's files, on disk or on the hub, without loading the model."""

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub.errors import GatedRepoError, HFValidationError

from runner.core.errors import Refusal
from runner.core.overrides import override

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".py")
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# Formats for serving, which have no backward pass. Such weights are turned into ordinary ones as they load.
DEQUANTIZED = ("mxfp4", "fp8")
# Formats that an adapter trains on as they are, and that are dequantized for it to be merged.
PACKED_FORMATS = ("bitsandbytes", "gptq")
TORCH_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}  # as config.json and vLLM write the dtypes
ORIGIN_FILE = "espalier.json"  # in a whole model that was saved here: a digest of the `model.path` it came from


class HubUnreachable(Refusal):
    """A refusal of a hub model that this machine cannot fetch, although it may well exist."""


def same_model(first: str, second: str) -> bool:
    """True if `first` and `second` are the same hub id, or paths of the same folder."""
    return first == second or (Path(first).is_dir() and Path(first).resolve() == Path(second).resolve())


def holds_run_or_adapter(folder: Path) -> bool:
    """True if a folder is for `init_from`, and cannot be a `model.path`."""
    if (folder / "config.json").is_file():
        return False
    return (folder / "adapter_config.json").is_file() or (folder / "final").is_dir()


def config_file(path: str, revision: str | None) -> Path:
    """Return the path of a model's config.json, downloading it for a hub model. Refuse if it cannot be had."""
    folder = Path(path)
    if folder.is_dir():
        if (folder / "config.json").is_file():
            return folder / "config.json"
        if holds_run_or_adapter(folder):
            fix = f"set {override('init_from', path)} and leave model.path out"
            raise Refusal(f"{path} holds a run or an adapter, not a model. To continue from it, {fix}.")
        raise Refusal(f"model.path={path} has no config.json. Point it at a folder that save_pretrained wrote.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(path, "config.json", revision=revision))
    except HFValidationError as error:
        raise Refusal(f"model.path={path} is neither a folder nor a hub id such as owner/name.") from error
    except GatedRepoError as error:
        advice = "Accept its licence on huggingface.co and run `hf auth login`."
        raise HubUnreachable(f"{path} is gated. {advice}") from error
    except Exception as error:  # the hub client's errors share no base class with those of its transport
        raise HubUnreachable(
            f"model.path={path} is not a folder, and could not be fetched from the hub ({type(error).__name__}). "
            "Check its spelling, model.revision, your login and your connection."
        ) from error


def fetch_file(path: str, name: str, revision: str | None) -> Path:
    """Return the path of one of a model's files, which is downloaded for a hub model. Raises OSError without it."""
    from transformers.utils import cached_file

    return Path(cached_file(path, name, revision=revision) or name)


def read_model_config(path: str, revision: str | None) -> dict[str, Any]:
    """Return the model's config.json, with a multimodal model's text settings at the top level."""
    file = config_file(path, revision)
    try:
        config = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise Refusal(f"{file} is not valid JSON: {error}") from error
    return config | (config.get("text_config") or {})


def stored_quantization(config: dict[str, Any] | None) -> str | None:
    """Return the quantization method that a config.json names, or None if it has none."""
    stored = (config or {}).get("quantization_config")
    if not stored:
        return None
    return stored.get("quant_method", "bitsandbytes")


def kept_quantization(config: dict[str, Any] | None) -> str | None:
    """Return the quantization method that a config.json names, or None if it names none or loading dequantizes it."""
    method = stored_quantization(config)
    if method in DEQUANTIZED:
        return None
    return method


def weight_files(folder: Path) -> list[Path]:
    """Return the weight, code and config files in the folder of a model or an adapter, sorted."""
    files = sorted(path for path in folder.glob("*") if path.is_file())
    return [
        file for file in files if file.suffix in WEIGHT_SUFFIXES or file.name in ("config.json", "adapter_config.json")
    ]


def weight_file_stats(folder: Path) -> tuple[object, ...]:
    """Return the name, size and change time of each weight file, without reading any.

    The result changes whenever the weights do, and sometimes when they do not.
    """
    stats = []
    for file in weight_files(folder):
        stat = file.stat()
        stats.append((file.name, stat.st_size, stat.st_ctime_ns))
    return tuple(stats)


def hash_weights(folder: Path) -> str:
    """Return a hash of the content of `weight_files(folder)`. Unlike a path or a time, it identifies the model."""
    return _cached_hash(folder, weight_file_stats(folder))


def remote_code_hint(path: str, revision: str | None) -> str:
    """Return advice to append to an error if the model's config.json names code of its own, and otherwise ""."""
    with suppress(Refusal):
        if read_model_config(path, revision).get("auto_map"):
            return " Set model.trust_remote_code=true if you trust it."
    return ""


@functools.cache
def _cached_hash(folder: Path, file_stats: tuple[object, ...]) -> str:
    """Hash the weight files, once for each value of `file_stats`. A sweep asks often, and reading is slow."""
    digest = xxhash.xxh3_128()
    for file in weight_files(folder):
        digest.update(f"{file.name}:{file.stat().st_size}".encode())
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()
