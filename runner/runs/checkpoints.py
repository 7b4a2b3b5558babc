"""Writes and reads checkpoints: tensors by name in safetensors files, and a JSON index. Nothing is pickled.

A tensor is whole, or cut along its first dimension into one piece for each process that wrote the checkpoint.

    checkpoints/step-100/
      checkpoint.json              format version, step, checksums, and a rollout that has updates left
      state-*.safetensors          whole tensors: weights/NAME, optimizer/NAME/KEY, loss_scale/KEY
      shard-RANK-*.safetensors     under FSDP, one process's rows of each tensor
      stream.json                  the position and the buffered rows of a stream, if the data is streamed

Under `ddp` the first process writes the checkpoint. Under ZeRO the processes gather each tensor and take turns to
write. Under FSDP each process writes its own rows. The learning rate, the data order, dropout and sampling follow from
`train.seed` and the step, so they need no stored state.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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


class DamagedCheckpoint(Exception):
    """A checkpoint's files are missing, unreadable or not as its index says."""


class Processes(Protocol):
    """The group of processes that write or read a checkpoint together."""

    @property
    def rank(self) -> int:
        """Return this process's index in the group."""

    @property
    def size(self) -> int:
        """Return the number of processes in the group."""

    @property
    def host_group(self) -> Any:
        """Return the torch process group through which they exchange values without a device."""

    def gather(self, value: T) -> list[T]:
        """Return every process's `value`, in rank order, on every process."""


class SingleProcess:
    """A process that writes or reads a checkpoint by itself."""

    rank = 0
    size = 1
    host_group = None

    def gather(self, value: T) -> list[T]:
        """Return a list of this process's value alone."""
        return [value]


SINGLE_PROCESS = SingleProcess()


@dataclass(frozen=True, eq=False)
class Checkpoint(Mapping[str, Tensor]):
    """A verified checkpoint, as a mapping that reads each tensor, unsharded, when it is asked for."""

    path: Path
    step: int
    extra: Any  # the JSON data that was saved with the tensors
    files_by_tensor: dict[str, list[str]]  # in the order of the tensor's pieces

    def __getitem__(self, name: str) -> Tensor:
        """Read the named tensor from disk, and concatenate its pieces if it was saved sharded."""
        pieces = []
        for file in self.files_by_tensor[name]:
            with safe_open(self.path / file, "pt") as shard:
                pieces.append(shard.get_tensor(name))
        if len(pieces) > 1:
            return torch.cat(pieces)
        return pieces[0].clone()  # a view would keep the file mapped after it is pruned

    def __contains__(self, name: object) -> bool:
        """True if the checkpoint has a tensor of this name. No file is read."""
        return name in self.files_by_tensor

    def __iter__(self) -> Iterator[str]:
        """Iterate over the tensors' names."""
        return iter(self.files_by_tensor)

    def __len__(self) -> int:
        """Return the number of tensors."""
        return len(self.files_by_tensor)

    def read_into(self, targets: dict[str, Tensor]) -> None:
        """Load into the sharded `targets` in place, however they were sharded when saved. Every process calls it."""
        with _distributed_checkpoint() as dcp:
            dcp.load(targets, storage_reader=dcp.HuggingFaceStorageReader(str(self.path)))


def write_checkpoint(
    folder: RunFolder,
    step: int,
    tensors: Iterable[tuple[str, Tensor]],
    extra: Any,
    shard_bytes: int = SHARD_BYTES,
    processes: Processes = SINGLE_PROCESS,
) -> Path:
    """Write the checkpoint of a step atomically, and return its folder.

    Every process calls this with the tensors that it is to write, and all with the same sharded ones.
    """
    path = folder.checkpoint(step)
    is_first = processes.rank == 0
    destination: AbstractContextManager[Path] = nullcontext(path)
    if is_first:
        folder.sync_records()  # a checkpoint must not outlive the metrics that lead up to it
        destination = atomic_folder(path)

    with destination as local_path:
        temporary = processes.gather(local_path)[0]  # all write into the first process's temporary folder
        shards_by_rank = processes.gather(_write_local_shards(temporary, tensors, shard_bytes, processes))
        if is_first:
            _write_index(temporary, step, extra, shards_by_rank)
    return path


def prune_checkpoints(folder: RunFolder, keep: int, *protected: int | None) -> None:
    """Delete all checkpoints but the newest `keep` and those of the `protected` steps."""
    for step in folder.checkpoint_steps()[:-keep]:
        if step not in protected:
            remove_folder(folder.checkpoint(step))


def read_checkpoint(path: Path, processes: Processes = SINGLE_PROCESS) -> Checkpoint:
    """Return the checkpoint at `path`, or refuse a damaged one."""
    try:
        return _read_and_verify(path, None, processes)
    except DamagedCheckpoint as error:
        raise Refusal(f"The checkpoint {path} is damaged: {error}. Restore it from a copy, or use another.") from error


def newest_checkpoint(folder: RunFolder, processes: Processes = SINGLE_PROCESS) -> Checkpoint | None:
    """Return the newest undamaged checkpoint, or None if the run has none. Refuse if all are damaged.

    Newer ones that are damaged are renamed, so that they neither count as kept nor get overwritten.
    """
    damaged: dict[Path, DamagedCheckpoint] = {}
    for step in reversed(processes.gather(folder.checkpoint_steps())[0]):
        try:
            checkpoint = _read_and_verify(folder.checkpoint(step), step, processes)
        except DamagedCheckpoint as error:
            damaged[folder.checkpoint(step)] = error
            continue
        if processes.rank == 0:
            _rename_damaged(damaged, step)
        return checkpoint

    if damaged:
        causes = "".join(f"\n  {path.name}: {cause}" for path, cause in damaged.items())
        raise Refusal(
            f"Every checkpoint in {folder.checkpoints} is damaged.{causes}\n"
            "Restore one from a copy, or delete that folder to train again from the start."
        )
    return None


def _write_local_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int, processes: Processes
) -> dict[str, dict[str, Any]]:
    """Write this process's files, of about `limit` bytes each, and return their entries in the index by name."""
    sharded: dict[str, Tensor] = {}

    def unsharded_tensors() -> Iterator[tuple[str, Tensor]]:
        """Yield the plain tensors one at a time, and collect the DTensors in `sharded`."""
        for name, tensor in tensors:
            if isinstance(tensor, DTensor):
                sharded[name] = tensor
            else:
                yield name, tensor

    prefix = "state-"
    if processes.rank:
        prefix = f"state-{processes.rank:05}-"
    files = []
    for number, shard in enumerate(_split_into_shards(unsharded_tensors(), limit)):
        file = folder / f"{prefix}{number:05}.safetensors"
        file.write_bytes(save(shard))
        files.append(file)

    if sharded:
        parts = _split_into_shards(sharded.items(), limit * processes.size)
        numbers = {name: number for number, part in enumerate(parts, 1) for name in part}
        with _distributed_checkpoint() as dcp:
            writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
            dcp.save(sharded, storage_writer=writer, process_group=processes.host_group)
        files += sorted(folder.glob(f"shard-{processes.rank + 1:05}-*.safetensors"))

    entries = {}
    for file in files:
        sync(file)  # the first process cannot do that for another node
        with safe_open(file, "pt") as written:
            entries[file.name] = {"checksum": file_digest(file), "tensors": written.keys(), "rank": processes.rank}
    return entries


def _split_into_shards(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in groups of at most `limit` bytes. A larger tensor gets a group to itself."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    if shard:
        yield shard


def _write_index(folder: Path, step: int, extra: Any, shards_by_rank: list[dict[str, dict[str, Any]]]) -> None:
    """Write the index of all processes' files, in the oldest format that can describe them."""
    shards = {}
    for local_shards in shards_by_rank:
        shards.update(local_shards)
    names = [tensor for shard in shards.values() for tensor in shard["tensors"]]
    version = 1
    if len(set(names)) < len(names):  # a tensor is cut into pieces
        version = FORMAT_VERSION

    # As it will be read back, so that the checksum holds for tuples and numeric keys too.
    index = json.loads(json.dumps({"format_version": version, "step": step, "extra": extra, "shards": shards}))
    (folder / INDEX).write_text(json.dumps(index | {"checksum": _checksum(index)}), encoding="utf-8")


def _read_and_verify(path: Path, step: int | None, processes: Processes) -> Checkpoint:
    """Return the checkpoint, or raise DamagedCheckpoint on every process. It has to be of `step`, if that is given.

    Each process verifies the files that it wrote, or its share of them.
    """
    index = _read_index(path)
    if step not in (None, index["step"]):
        raise DamagedCheckpoint(f"it holds step {index['step']}")
    files_by_tensor: dict[str, list[str]] = defaultdict(list)
    faults = []
    for number, (name, shard) in enumerate(index["shards"].items()):
        for tensor in shard["tensors"]:
            files_by_tensor[tensor].append(name)
        if shard.get("rank", number) % processes.size != processes.rank:
            continue
        if Path(name).name != name or not (path / name).is_file():
            faults.append(f"{name} is missing")
        elif file_digest(path / name) != shard["checksum"]:
            faults.append(f"{name} does not match its checksum")

    for faults_of_rank in processes.gather(faults):
        if faults_of_rank:
            raise DamagedCheckpoint(faults_of_rank[0])
    return Checkpoint(path, index["step"], index["extra"], dict(files_by_tensor))


def _read_index(path: Path) -> dict[str, Any]:
    """Return a checkpoint's index, once its format and its checksum have been checked."""
    if not (path / INDEX).is_file():
        raise DamagedCheckpoint(f"{INDEX} is missing")
    try:
        index = json.loads((path / INDEX).read_bytes())
        is_later = index["format_version"] > FORMAT_VERSION
        checksum = index.pop("checksum", None)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{INDEX} cannot be read") from error
    if is_later:
        raise Refusal(f"{path} was written by a later release. Upgrade Espalier to resume from it.")
    if checksum != _checksum(index):
        raise DamagedCheckpoint(f"{INDEX} does not match its checksum")
    return index


def _rename_damaged(damaged: dict[Path, DamagedCheckpoint], step: int) -> None:
    """Rename the damaged checkpoints, and warn that the run goes back to `step`."""
    for path, cause in damaged.items():
        aside = path.with_name(f"damaged-{path.name}")
        remove_folder(aside)
        path.rename(aside)
        log.warning("%s is damaged: %s. It is now %s, and the run goes back to step %d.", path, cause, aside, step)


def _checksum(index: dict[str, Any]) -> str:
    """Return the checksum of an index's JSON content."""
    return xxhash.xxh3_128_hexdigest(json.dumps(index).encode())


@contextmanager
def _distributed_checkpoint() -> Iterator[Any]:
    """Yield torch.distributed.checkpoint, and unwrap the BaseException in which it raises a process's failure."""
    import torch.distributed.checkpoint as dcp

    try:
        yield dcp
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
