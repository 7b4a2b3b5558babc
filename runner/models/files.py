"""A model's files, on disk or on the hub, without loading the model."""

import functools
import json
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, HFValidationError

from runner.errors import Refusal

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".py")


class HubUnreachable(Refusal):
    """The model may well exist: this machine cannot see it."""


def config_file(path: str, revision: str | None) -> Path:
    folder = Path(path)
    if folder.is_dir():
        if (folder / "config.json").is_file():
            return folder / "config.json"
        if (folder / "adapter_config.json").is_file() or (folder / "final").is_dir():
            raise Refusal(f"{path} holds a run or an adapter, not a model. To continue from it, set init_from={path}.")
        raise Refusal(f"model.path={path} has no config.json. Point it at a folder that save_pretrained wrote.")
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


def read_model_config(path: str, revision: str | None) -> dict[str, Any]:
    """The model's config.json, with a multimodal model's text settings at the top level."""
    file = config_file(path, revision)
    try:
        config = json.loads(file.read_text(encoding="utf-8"))
    except ValueError as error:
        raise Refusal(f"{file} is not valid JSON: {error}") from error
    return config | (config.get("text_config") or {})


def hash_weights(folder: Path) -> str:
    """By content, because neither a path nor a modification time tells a changed model from the old one."""
    files = sorted((path.name, path.stat()) for path in folder.iterdir() if path.is_file())
    return _hash_once(folder, tuple((name, stat.st_size, stat.st_ctime_ns) for name, stat in files))


@functools.cache
def _hash_once(folder: Path, state_of_files: tuple[object, ...]) -> str:
    """A sweep asks many times, and a large model takes a while to read."""
    digest = xxhash.xxh3_128()
    for file in sorted(folder.iterdir()):
        if file.is_file() and (file.suffix in WEIGHT_SUFFIXES or file.name in ("config.json", "adapter_config.json")):
            digest.update(f"{file.name}:{file.stat().st_size}".encode())
            with file.open("rb") as stream:
                while block := stream.read(1 << 22):
                    digest.update(block)
    return digest.hexdigest()
