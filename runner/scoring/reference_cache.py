"""Reference log-probs on disk, shared by the jobs of a sweep.

Each process appends fixed-size, checksummed records to a file of its own and reads everyone's. That needs no lock,
which a network filesystem could not be trusted with, and a torn or damaged record is simply a miss.
"""

import logging
import struct
import uuid
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import numpy as np
import xxhash

from runner.core.cache import note_use
from runner.core.hashing import digest
from runner.core.row import Branch, Row
from runner.models.base.spec import BaseModelSpec
from runner.specs.model import AdapterSpec
from runner.specs.training import HardwareSpec

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ENTRY = struct.Struct("<16sf")
CHECKSUM = struct.Struct("<I")
RECORD_SIZE = ENTRY.size + CHECKSUM.size
FEWEST_TO_INDEX, RECORDS_PER_READ, LOW_BITS = 4096, 65536, 2**32 - 1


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


def sequence_key(row: Row, branch: Branch, rope_regime: tuple[int, ...]) -> bytes:
    key = row.prompt.followed_by(branch.ids).key
    return xxhash.xxh3_128_digest(np.array([*rope_regime, len(key), *key, *row.targets(branch)], "<i8").tobytes())


@dataclass(frozen=True)
class _Span:
    """Records that follow each other in one file."""

    path: Path
    first: int
    count: int

    def read(self, start: int, count: int) -> bytes:
        """Whole records only, and none of a file that was pruned meanwhile."""
        try:
            with self.path.open("rb") as file:
                file.seek((self.first + start) * RECORD_SIZE)
                data = file.read(min(count, self.count - start) * RECORD_SIZE)
        except OSError:
            return b""
        return data[: len(data) - len(data) % RECORD_SIZE]


class _Index:
    """Finds records on disk, for 8 bytes of memory each: a key's first 32 bits above its record's number, sorted."""

    def __init__(self, spans: list[_Span]) -> None:
        self._spans, self._starts = spans, [0, *accumulate(span.count for span in spans)]
        self._sorted = np.arange(self._starts[-1], dtype="<u8")
        prefixes = self._sorted.view("<u4")[1::2]
        for span, first in zip(spans, self._starts, strict=False):
            for start in range(0, span.count, RECORDS_PER_READ):
                read = np.frombuffer(span.read(start, RECORDS_PER_READ), "<u4")[:: RECORD_SIZE // 4]
                prefixes[first + start : first + start + len(read)] = read
        self._sorted.sort()

    def candidates(self, key: bytes) -> Iterator[bytes]:
        lowest = int.from_bytes(key[:4], "little") << 32
        bounds = np.array([lowest, lowest | LOW_BITS], "<u8")
        for found in self._sorted[slice(*self._sorted.searchsorted(bounds))].tolist():
            span = bisect_right(self._starts, found & LOW_BITS) - 1
            yield self._spans[span].read((found & LOW_BITS) - self._starts[span], 1)


class ReferenceCache:
    def __init__(self, cache_dir: Path, identity: str) -> None:
        self.folder = cache_dir / f"reference-v{FORMAT_VERSION}" / identity
        self.values: dict[bytes, float] = {}
        self._own: Path | None = self.folder / f"{uuid.uuid4().hex}.logps"
        self._records_seen: dict[Path, int] = {}
        self._indexes: list[_Index] = []
        # Seeding the checksum makes a file copied in from another model's folder all misses.
        self._seed = zlib.crc32(identity.encode())
        note_use(self.folder)

    def fetch(self, keys: Iterable[bytes]) -> None:
        """Puts into `values` each of these that any process has stored."""
        if wanted := [key for key in keys if key not in self.values]:
            self.refresh()
        for key in wanted:
            records = (record for index in self._indexes for record in index.candidates(key))
            while key not in self.values and (record := next(records, None)) is not None:
                self._take(record)

    def refresh(self) -> None:
        """Notes what other processes have added since the last call. A little is read, and much is only indexed."""
        spans = []
        for path in sorted(path for path in self.folder.glob("*.logps") if path != self._own):
            with suppress(OSError):
                seen, count = self._records_seen.get(path, 0), path.stat().st_size // RECORD_SIZE
                if count > seen:
                    spans.append(_Span(path, seen, count - seen))
                    self._records_seen[path] = count
        if sum(span.count for span in spans) >= FEWEST_TO_INDEX:
            self._indexes.append(_Index(spans))
        else:
            for span in spans:
                self._take(span.read(0, span.count))

    def _take(self, records: bytes) -> None:
        for at in range(0, len(records), RECORD_SIZE):
            entry = records[at : at + ENTRY.size]
            if CHECKSUM.unpack_from(records, at + ENTRY.size)[0] == zlib.crc32(entry, self._seed):
                self.values.setdefault(*ENTRY.unpack(entry))

    def add(self, values: Mapping[bytes, float]) -> None:
        self.values.update(values)
        if self._own is None or not values:
            return
        entries = [ENTRY.pack(key, value) for key, value in values.items() if np.isfinite(value)]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._own.open("ab") as file:
                file.write(b"".join(entry + CHECKSUM.pack(zlib.crc32(entry, self._seed)) for entry in entries))
        except OSError as error:
            self._own = None
            log.warning("Reference log-probs are no longer saved for later runs: %s", error)
