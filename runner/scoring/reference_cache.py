"""Keeps the reference's log-probs on disk, where the jobs of a sweep share them.

Each process appends fixed-size, checksummed records to a file of its own and reads everyone's. That needs no lock,
which a network filesystem could not be trusted with, and a torn or damaged record is simply a miss.

The files are `reference-v1/IDENTITY/*.logps`. A record has 24 bytes: a 128-bit hash of the sequence, its log-prob in
fp32, and a CRC-32. A value that was computed in another pack agrees with a new one up to rounding.

A value is reused only if all of these are the same:

- the contents of the model's weights, config and code, any starting adapter, and any plugins that change the model;
- the device type, dtype and quantization, and the versions of transformers and bitsandbytes;
- the sequence's tokens, which of them are scored, and any RoPE frequencies that depend on its length;
- the contents of its images, and the processor's settings.
"""

import logging
import struct
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import numpy as np
import xxhash

from runner.core.cache import touch_entry
from runner.core.hashing import digest
from runner.core.images import TokenizedImage
from runner.core.row import Branch, Row
from runner.models.base.spec import BaseModelSpec
from runner.specs.model import AdapterSpec
from runner.specs.training import HardwareSpec

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ENTRY = struct.Struct("<16sf")  # a sequence's key and its log-prob
CHECKSUM = struct.Struct("<I")
RECORD_SIZE = ENTRY.size + CHECKSUM.size
MIN_RECORDS_TO_INDEX = 4096  # fewer new records than this are simply read into memory
RECORDS_PER_READ = 65536
LOW_BITS = 2**32 - 1


def reference_identity(start: BaseModelSpec, adapter: AdapterSpec, hardware: HardwareSpec) -> str:
    """Return a hash of what decides the reference's log-probs beside the tokens: the model and its arithmetic."""
    identity: dict[str, object] = {
        "model": start.identity().digest(),
        "device": hardware.device,
        "dtype": hardware.compute_dtype,
        "libraries": [version("transformers"), version("bitsandbytes")],
    }
    if hardware.compute_dtype != "fp32":  # full tuning and sharding then decide which weights are rounded before use
        identity["rounding"] = [adapter.trains_base, hardware.strategy]
    return digest(identity)


def sequence_key(
    row: Row,
    branch: Branch,
    rope_regime: tuple[int, ...],
    processor_identity: Callable[[TokenizedImage], str] = lambda image: "",
) -> bytes:
    """Return the 16-byte key of a branch's log-prob: a hash of its tokens, its targets and its RoPE regime.

    An image's tokens stand for its file's content. `processor_identity` adds how the file becomes a tower's pixels.
    """
    sequence = row.prompt.followed_by(branch.ids)
    key = sequence.key
    numbers = np.array([*rope_regime, len(key), *key, *row.targets(branch)], "<i8").tobytes()
    return xxhash.xxh3_128_digest(numbers + "".join(map(processor_identity, sequence.images)).encode())


@dataclass(frozen=True)
class _Span:
    """Records that follow each other in one file."""

    path: Path
    first: int
    count: int

    def read(self, start: int, count: int) -> bytes:
        """Return up to `count` whole records from the span's `start`, or none if the file was pruned meanwhile."""
        try:
            with self.path.open("rb") as file:
                file.seek((self.first + start) * RECORD_SIZE)
                data = file.read(min(count, self.count - start) * RECORD_SIZE)
        except OSError:
            return b""
        return data[: len(data) - len(data) % RECORD_SIZE]


class _Index:
    """An index from keys to records on disk, at 8 bytes of memory each.

    It is a sorted array of 64-bit numbers: a key's first 32 bits, followed by its record's number.
    """

    def __init__(self, spans: list[_Span]) -> None:
        self._spans = spans
        # Records are numbered through all spans. These are the numbers of each span's first, and then the total.
        self._starts = [0, *accumulate(span.count for span in spans)]
        self._sorted = np.arange(self._starts[-1], dtype="<u8")
        high_halves = self._sorted.view("<u4")[1::2]  # a view, through which the keys' prefixes are written
        for span, first in zip(spans, self._starts, strict=False):
            for start in range(0, span.count, RECORDS_PER_READ):
                words = np.frombuffer(span.read(start, RECORDS_PER_READ), "<u4")
                prefixes = words[:: RECORD_SIZE // 4]
                high_halves[first + start : first + start + len(prefixes)] = prefixes
        self._sorted.sort()

    def candidates(self, key: bytes) -> Iterator[bytes]:
        """Yield the records whose key has the same first 32 bits as `key`."""
        lowest = int.from_bytes(key[:4], "little") << 32
        begin, end = self._sorted.searchsorted(np.array([lowest, lowest | LOW_BITS], "<u8"))
        for entry in self._sorted[begin:end].tolist():
            number = entry & LOW_BITS
            span_index = bisect_right(self._starts, number) - 1
            yield self._spans[span_index].read(number - self._starts[span_index], 1)


class ReferenceCache:
    """The log-probs of one reference model by `sequence_key`. `values` holds those that are in memory."""

    def __init__(self, cache_dir: Path, identity: str) -> None:
        self.folder = cache_dir / f"reference-v{FORMAT_VERSION}" / identity
        self.values: dict[bytes, float] = {}
        self._output_file: Path | None = self.folder / f"{uuid.uuid4().hex}.logps"
        self._records_seen: dict[Path, int] = {}
        self._indexes: list[_Index] = []
        # Seeding the checksum makes a file copied in from another model's folder all misses.
        self._seed = zlib.crc32(identity.encode())
        touch_entry(self.folder)

    def fetch(self, keys: Iterable[bytes]) -> None:
        """Load into `values` each of these keys that any process has stored."""
        missing = [key for key in keys if key not in self.values]
        if missing:
            self.refresh()
        for key in missing:
            self._load_from_indexes(key)

    def _load_from_indexes(self, key: bytes) -> None:
        """Load the key's log-prob into `values`, if an indexed record has it."""
        if key in self.values:
            return
        for index in self._indexes:
            for record in index.candidates(key):
                self._load_records(record)
                if key in self.values:
                    return

    def refresh(self) -> None:
        """Load the records that other processes have added since the last call, or index them if they are many."""
        spans = []
        for path in sorted(path for path in self.folder.glob("*.logps") if path != self._output_file):
            with suppress(OSError):
                seen = self._records_seen.get(path, 0)
                count = path.stat().st_size // RECORD_SIZE
                if count > seen:
                    spans.append(_Span(path, seen, count - seen))
                    self._records_seen[path] = count
        if sum(span.count for span in spans) >= MIN_RECORDS_TO_INDEX:
            self._indexes.append(_Index(spans))
        else:
            for span in spans:
                self._load_records(span.read(0, span.count))

    def _load_records(self, records: bytes) -> None:
        """Put the records whose checksum is right into `values`."""
        for offset in range(0, len(records), RECORD_SIZE):
            entry = records[offset : offset + ENTRY.size]
            (checksum,) = CHECKSUM.unpack_from(records, offset + ENTRY.size)
            if checksum == zlib.crc32(entry, self._seed):
                key, value = ENTRY.unpack(entry)
                self.values.setdefault(key, value)

    def add(self, values: Mapping[bytes, float]) -> None:
        """Add log-probs to `values`, and append the finite ones to this process's file while it can be written."""
        self.values.update(values)
        if self._output_file is None or not values:
            return
        entries = [ENTRY.pack(key, value) for key, value in values.items() if np.isfinite(value)]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._output_file.open("ab") as file:
                file.write(b"".join(entry + CHECKSUM.pack(zlib.crc32(entry, self._seed)) for entry in entries))
        except OSError as error:
            self._output_file = None
            log.warning("Reference log-probs are no longer saved for later runs: %s", error)
