"""A model's embedding and head as its files hold them, which every process can read whatever it has loaded."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.core.files import read_json
from runner.runs.opening import ADAPTER_FILE

EMBEDDING, HEAD = "embedding", "head"
# The layers' names. An adapter's file has peft's wrappers between them and the weight.
_LAYER = re.compile(
    r"(?:^|\.)(?:(?P<embedding>embed_tokens|wte|embed_in|(?:word_|tok_)?embeddings?)|(?P<head>lm_head|embed_out|output))"
    r"(?:\.(?:token_adapter|base_layer))*\.(?P<kind>weight|trainable_tokens_delta)$"
)
_MODEL_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)

Tables = dict[str, Tensor]  # by EMBEDDING and HEAD


def table_role(key: str) -> str | None:
    """EMBEDDING or HEAD, for the name of one of their weights. Those inside numbered layers are something else."""
    match = _LAYER.search(key)
    if match is None or re.search(r"\.\d+\.|vision|visual|audio|mtp", key):
        return None
    return EMBEDDING if match[EMBEDDING] else HEAD


def model_tables(path: str, revision: str | None) -> Tables:
    """Mapped, not read. Without a head where that is tied, and empty where the files cannot be had or understood."""
    from transformers.utils import cached_file

    def fetch(name: str) -> Path:
        return Path(cached_file(path, name, revision=revision) or name)

    for name in _MODEL_FILES:
        with suppress(OSError):  # loading the model says what is wrong with its files
            files = [fetch(name)]
            if name.endswith(".json"):
                shards = {shard for key, shard in read_json(files[0])["weight_map"].items() if table_role(key)}
                files = [fetch(shard) for shard in sorted(shards)]
            tables = _by_role(files, ".weight")
            return tables if EMBEDDING in tables else {}
    return {}


def adapter_tables(folder: Path) -> Tables:
    """Those that it stores whole: because it trains them, or because their size changed."""
    return _by_role(_adapter_files(folder), ".weight")


def adapter_rows(folder: Path) -> dict[str, dict[int, Tensor]]:
    """The single rows that it has trained, by role and token."""
    settings = read_json(folder / ADAPTER_FILE)
    indices = settings.get("trainable_token_indices") or settings.get("token_indices") or {}  # with LoRA, or alone
    ids = {table_role(f"{name}.weight"): each for name, each in indices.items()} if isinstance(indices, dict) else None
    return {
        role: dict(zip(indices if ids is None else ids[role], rows, strict=True))
        for role, rows in _by_role(_adapter_files(folder), ".trainable_tokens_delta").items()
    }


def _adapter_files(folder: Path) -> list[Path]:
    return [file for name in ("adapter_model.safetensors", "adapter_model.bin") if (file := folder / name).is_file()][
        :1
    ]


def _by_role(files: list[Path], suffix: str) -> Tables:
    tables: Tables = {}
    for file in files:
        for key, tensor in _tensors(file):
            if key.endswith(suffix) and tensor.ndim == 2 and tensor.is_floating_point():
                tables.setdefault(str(table_role(key)), tensor)
    return tables


def _tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    # Loading the model or the adapter says that the file is damaged.
    with suppress(SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError, pickle.UnpicklingError):
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            entries = stored.items() if isinstance(stored, dict) else ()
            yield from ((key, tensor) for key, tensor in entries if isinstance(tensor, Tensor) and table_role(str(key)))
            return
        with safe_open(file, "pt") as opened:
            yield from ((key, opened.get_tensor(key)) for key in opened.keys() if table_role(key))  # noqa: SIM118
