"""Checkpoints on disk: whole tensors by name in safetensors shards, and a JSON index. Nothing is pickled."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from runner.errors import Refusal
from runner.runs.folder import RunFolder, remove_folder, whole_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX = "checkpoint.json"
SHARD_BYTES = 1 << 29  # bounds the memory that saving takes; a larger tensor gets a shard to itself


class Damaged(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Checkpoint(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for."""

    path: Path
    step: int
    extra: Any
    shard_of: dict[str, str]

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self.path / self.shard_of[name], "pt") as shard:
            return shard.get_tensor(name).clone()  # a view would keep the file mapped after it is pruned

    def __contains__(self, name: object) -> bool:
        return name in self.shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.shard_of)

    def __len__(self) -> int:
        return len(self.shard_of)


def write_checkpoint(
    folder: RunFolder, step: int, tensors: Iterable[tuple[str, Tensor]], extra: Any, shard_bytes: int = SHARD_BYTES
) -> Path:
    path = folder.checkpoint(step)
    folder.sync_records()  # a checkpoint must not outlive the metrics that lead up to it
    with whole_folder(path) as temporary:
        shards = {}
        for number, shard in enumerate(_in_shards(tensors, shard_bytes)):
            name, data = f"state-{number:05}.safetensors", save(shard)
            (temporary / name).write_bytes(data)
            shards[name] = {"checksum": xxhash.xxh3_128_hexdigest(data), "tensors": list(shard)}
        # As it will be read back, so that the checksum holds for tuples and numeric keys too.
        index = json.loads(json.dumps({"format_version": FORMAT_VERSION, "step": step, "extra": extra}))
        index["shards"] = shards
        (temporary / INDEX).write_text(json.dumps(index | {"checksum": _checksum(index)}), encoding="utf-8")
    return path


def prune_checkpoints(folder: RunFolder, keep: int) -> None:
    for step in folder.checkpoint_steps()[:-keep]:
        remove_folder(folder.checkpoint(step))


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Sets damaged ones aside, so that they neither count as kept nor get overwritten."""
    damaged: dict[Path, Damaged] = {}
    for step in reversed(folder.checkpoint_steps()):
        try:
            checkpoint = _read(folder.checkpoint(step), step)
        except Damaged as error:
            damaged[folder.checkpoint(step)] = error
            continue
        for path, cause in damaged.items():
            aside = path.with_name(f"damaged-{path.name}")
            remove_folder(aside)
            path.rename(aside)
            log.warning("%s is damaged: %s. It is now %s, and the run goes back to step %d.", path, cause, aside, step)
        return checkpoint
    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise Refusal(
            f"Every checkpoint in {folder.checkpoints} is damaged.{causes}\n"
            "Restore one from a copy, or delete that folder to train again from the start."
        )
    return None


def _in_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _checksum(index: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(index).encode())


def _file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _read(path: Path, step: int) -> Checkpoint:
    if not (path / INDEX).is_file():
        raise Damaged(f"{INDEX} is missing")
    try:
        index = json.loads((path / INDEX).read_bytes())
        is_later, checksum = index["format_version"] > FORMAT_VERSION, index.pop("checksum", None)
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{INDEX} cannot be read") from error
    if is_later:
        raise Refusal(f"{path} was written by a later release. Upgrade Espalier to resume from it.")
    if checksum != _checksum(index):
        raise Damaged(f"{INDEX} does not match its checksum")
    if index["step"] != step:
        raise Damaged(f"it holds step {index['step']}")
    for name, shard in index["shards"].items():
        if Path(name).name != name or not (path / name).is_file():
            raise Damaged(f"{name} is missing")
        if _file_checksum(path / name) != shard["checksum"]:
            raise Damaged(f"{name} does not match its checksum")
    shard_of = {tensor: name for name, shard in index["shards"].items() for tensor in shard["tensors"]}
    return Checkpoint(path, step, index["extra"], shard_of)
