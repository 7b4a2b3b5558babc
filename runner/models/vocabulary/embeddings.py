"""A model's embedding and head as its files hold them, which every process can read whatever it has loaded."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.core.files import read_json
from runner.models.base.files import fetch_file
from runner.runs.opening import ADAPTER_FILE

# The two tables, which have a row for each token.
EMBEDDING = "embedding"
HEAD = "head"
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
    """Return EMBEDDING or HEAD if the tensor name `key` is a weight of that layer, and None for any other name."""
    match = _LAYER.search(key)
    if match is None or re.search(r"\.\d+\.|vision|visual|audio|mtp", key):  # a namesake in a layer or a tower
        return None
    if match[EMBEDDING]:
        return EMBEDDING
    return HEAD


def model_tables(path: str, revision: str | None) -> Tables:
    """Return a model's embedding and head matrices by role, memory-mapped from its files.

    A tied head is left out. The result is empty if the files cannot be had or understood.
    """
    for name in _MODEL_FILES:
        with suppress(OSError):  # loading the model says what is wrong with its files
            files = [fetch_file(path, name, revision)]
            if name.endswith(".json"):
                shards = {shard for key, shard in read_json(files[0])["weight_map"].items() if table_role(key)}
                files = [fetch_file(path, shard, revision) for shard in sorted(shards)]
            tables = _read_tables(files, ".weight")
            if EMBEDDING not in tables:
                return {}
            return tables
    return {}


def adapter_tables(folder: Path) -> Tables:
    """Return, by role, the full embedding and head matrices in an adapter's file.

    It holds them only if it trains them or has resized them.
    """
    return _read_tables(_adapter_files(folder), ".weight")


def adapter_rows(folder: Path) -> dict[str, dict[int, Tensor]]:
    """Return the token rows that an adapter has trained, by role (EMBEDDING or HEAD) and then by token id."""
    settings = read_json(folder / ADAPTER_FILE)
    indices = settings.get("trainable_token_indices") or settings.get("token_indices") or {}  # with LoRA, or alone
    ids_by_role: dict[str | None, Any] = {EMBEDDING: indices, HEAD: indices}
    if isinstance(indices, dict):  # each layer has a list of its own
        ids_by_role = {table_role(f"{name}.weight"): ids for name, ids in indices.items()}
    trained = _read_tables(_adapter_files(folder), ".trainable_tokens_delta")
    return {role: dict(zip(ids_by_role[role], rows, strict=True)) for role, rows in trained.items()}


def _adapter_files(folder: Path) -> list[Path]:
    """Return the adapter's file of weights as a list of one, or an empty list if it has none."""
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
    return []


def _read_tables(files: list[Path], suffix: str) -> Tables:
    """Return, for the embedding and for the head, the first matrix in `files` whose name ends in `suffix`."""
    tables: Tables = {}
    for file in files:
        for key, tensor in _table_tensors(file):
            if key.endswith(suffix) and tensor.ndim == 2 and tensor.is_floating_point():
                tables.setdefault(str(table_role(key)), tensor)
    return tables


def _table_tensors(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the value of each tensor in the file that belongs to the embedding or the head."""
    # Loading the model or the adapter says that the file is damaged.
    with suppress(SafetensorError, RuntimeError, OSError, EOFError, LookupError, ValueError, pickle.UnpicklingError):
        if file.suffix == ".bin":
            stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            if isinstance(stored, dict):
                for key, tensor in stored.items():
                    if isinstance(tensor, Tensor) and table_role(str(key)):
                        yield key, tensor
            return
        with safe_open(file, "pt") as opened:
            yield from ((key, opened.get_tensor(key)) for key in opened.keys() if table_role(key))  # noqa: SIM118
