"""Checkpoints on disk: tensors by name in safetensors files, and a JSON index. Nothing is pickled.

A tensor is whole, or cut along its first dimension into one piece for each process that wrote the checkpoint.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from torch.distributed.tensor import DTensor

from runner.core.errors import Refusal
from runner.core.files import atomic_folder, remove_folder, sync
from runner.core.hashing import file_digest
from runner.runs.folder import RunFolder

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 2  # 1 has whole tensors only, and is still written where no tensor is cut
INDEX = "checkpoint.json"
SHARD_BYTES = 1 << 29  # bounds the memory that saving takes; a larger tensor gets a shard to itself


class Damaged(Exception):
    pass


class Processes(Protocol):
    """Those that write or read a checkpoint together."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def gather(self, value: T) -> list[T]: ...


class OneProcess:
    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        return [value]


ALONE = OneProcess()


@dataclass(frozen=True, eq=False)
class Checkpoint(Mapping[str, Tensor]):
    """Reads each tensor, whole, when it is asked for."""

    path: Path
    step: int
    extra: Any
    files_of: dict[str, list[str]]  # in the order of the tensor's pieces

    def __getitem__(self, name: str) -> Tensor:
        pieces = []
        for file in self.files_of[name]:
            with safe_open(self.path / file, "pt") as shard:
                pieces.append(shard.get_tensor(name))
        # A copy, because a view would keep the file mapped after it is pruned.
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0].clone()

    def __contains__(self, name: object) -> bool:
        return name in self.files_of

    def __iter__(self) -> Iterator[str]:
        return iter(self.files_of)

    def __len__(self) -> int:
        return len(self.files_of)

    def read_into(self, targets: dict[str, Tensor]) -> None:
        """Fills sharded tensors, however they were cut when saved. Every process calls it, and reads its own rows."""
        with _as_ordinary_errors() as dcp:
            dcp.load(targets, storage_reader=dcp.HuggingFaceStorageReader(str(self.path)))


def write_checkpoint(
    folder: RunFolder,
    step: int,
    tensors: Iterable[tuple[str, Tensor]],
    extra: Any,
    shard_bytes: int = SHARD_BYTES,
    processes: Processes = ALONE,
) -> Path:
    """Every process calls it with the tensors that it is to write, and all with the same sharded ones."""
    path, is_first = folder.checkpoint(step), processes.rank == 0
    if is_first:
        folder.sync_records()  # a checkpoint must not outlive the metrics that lead up to it
    with atomic_folder(path) if is_first else nullcontext(path) as own:
        temporary = processes.gather(own)[0]
        written = processes.gather(_write_own(temporary, tensors, shard_bytes, processes))
        if is_first:
            shards = {name: shard for theirs in written for name, shard in theirs.items()}
            names = [tensor for shard in shards.values() for tensor in shard["tensors"]]
            version = FORMAT_VERSION if len(set(names)) < len(names) else 1
            # As it will be read back, so that the checksum holds for tuples and numeric keys too.
            index = json.loads(json.dumps({"format_version": version, "step": step, "extra": extra, "shards": shards}))
            (temporary / INDEX).write_text(json.dumps(index | {"checksum": _checksum(index)}), encoding="utf-8")
    return path


def _write_own(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int, processes: Processes
) -> dict[str, dict[str, Any]]:
    """This process's files, each with its entry in the index."""
    sharded: dict[str, Tensor] = {}

    def whole_ones() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            if isinstance(tensor, DTensor):
                sharded[name] = tensor
            else:
                yield name, tensor

    files = []
    for number, shard in enumerate(_in_shards(whole_ones(), limit)):
        files.append(folder / f"state-{f'{processes.rank:05}-' if processes.rank else ''}{number:05}.safetensors")
        files[-1].write_bytes(save(shard))
    if sharded:
        parts = _in_shards(sharded.items(), limit * processes.size)
        numbers = {name: number for number, part in enumerate(parts, 1) for name in part}
        with _as_ordinary_errors() as dcp:
            dcp.save(sharded, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True))
        files += sorted(folder.glob(f"shard-{processes.rank + 1:05}-*.safetensors"))
    entries = {}
    for file in files:
        sync(file)  # the first process cannot do that for another node
        with safe_open(file, "pt") as written:
            entries[file.name] = {"checksum": file_digest(file), "tensors": written.keys(), "rank": processes.rank}
    return entries


@contextmanager
def _as_ordinary_errors() -> Iterator[Any]:
    """Yields torch.distributed.checkpoint, which wraps the first failure of any process in a BaseException."""
    import torch.distributed.checkpoint as dcp

    try:
        yield dcp
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def prune_checkpoints(folder: RunFolder, keep: int, best: int | None = None) -> None:
    for step in folder.checkpoint_steps()[:-keep]:
        if step != best:
            remove_folder(folder.checkpoint(step))


def read_checkpoint(path: Path, processes: Processes = ALONE) -> Checkpoint:
    try:
        return _read(path, None, processes)
    except Damaged as error:
        raise Refusal(f"The checkpoint {path} is damaged: {error}. Restore it from a copy, or use another.") from error


def newest_checkpoint(folder: RunFolder, processes: Processes = ALONE) -> Checkpoint | None:
    """Sets damaged ones aside, so that they neither count as kept nor get overwritten."""
    damaged: dict[Path, Damaged] = {}
    for step in reversed(processes.gather(folder.checkpoint_steps())[0]):
        try:
            checkpoint = _read(folder.checkpoint(step), step, processes)
        except Damaged as error:
            damaged[folder.checkpoint(step)] = error
            continue
        for path, cause in damaged.items() if processes.rank == 0 else ():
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
    if shard:
        yield shard


def _checksum(index: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(index).encode())


def _read(path: Path, step: int | None, processes: Processes) -> Checkpoint:
    """Each process verifies the files that it wrote, or its share of them."""
    index = _read_index(path)
    if step not in (None, index["step"]):
        raise Damaged(f"it holds step {index['step']}")
    files_of: dict[str, list[str]] = defaultdict(list)
    faults = []
    for number, (name, shard) in enumerate(index["shards"].items()):
        for tensor in shard["tensors"]:
            files_of[tensor].append(name)
        if shard.get("rank", number) % processes.size != processes.rank:
            continue
        if Path(name).name != name or not (path / name).is_file():
            faults.append(f"{name} is missing")
        elif file_digest(path / name) != shard["checksum"]:
            faults.append(f"{name} does not match its checksum")
    for fault in (fault for theirs in processes.gather(faults) for fault in theirs):
        raise Damaged(fault)
    return Checkpoint(path, index["step"], index["extra"], dict(files_of))


def _read_index(path: Path) -> dict[str, Any]:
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
    return index
