"""Reference log-probs on disk, shared by the jobs of a sweep.

Each process appends fixed-size, checksummed records to a file of its own and reads everyone's. That needs no lock,
which a network filesystem could not be trusted with, and a torn or damaged record is simply a miss.
"""

import json
import logging
import struct
import uuid
import zlib
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash

from runner.config.schema import RunConfig
from runner.methods.base import Branch, Row
from runner.models.files import config_file, hash_weights
from runner.models.start import Start

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ENTRY = struct.Struct("<16sf")
CHECKSUM = struct.Struct("<I")
RECORD_SIZE = ENTRY.size + CHECKSUM.size


def reference_identity(config: RunConfig, start: Start, plugins: object = None) -> str:
    """A hash of all that decides the reference's log-probs, other than the tokens."""
    adapter = config.adapter
    identity = {
        "weights": hash_weights(config_file(start.base, start.revision).parent),
        "adapter": start.adapter and hash_weights(start.adapter),
        "device": config.hardware.device,
        "dtype": config.hardware.compute_dtype,
        # Below fp32, full tuning and sharding decide which weights are rounded before they are used.
        "rounding": config.hardware.compute_dtype != "fp32" and [adapter.name == "none", config.hardware.strategy],
        "plugins": plugins,
        "quantization": [adapter.base_quantization, adapter.double_quant, adapter.int8_threshold],
        "libraries": [version("transformers"), version("bitsandbytes")],
    }
    return xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())


def sequence_key(row: Row, branch: Branch, rope_regime: tuple[int, ...]) -> bytes:
    ids = row.prompt_ids + branch.ids
    return xxhash.xxh3_128_digest(np.array([*rope_regime, len(ids), *ids, *row.targets(branch)], "<i8").tobytes())


class ReferenceCache:
    def __init__(self, cache_dir: Path, identity: str) -> None:
        self.folder = cache_dir / f"reference-v{FORMAT_VERSION}" / identity
        self.values: dict[bytes, float] = {}
        self._own: Path | None = self.folder / f"{uuid.uuid4().hex}.logps"
        self._bytes_read: dict[Path, int] = {}
        # Seeding the checksum makes a file copied in from another model's folder all misses.
        self._seed = zlib.crc32(identity.encode())

    def refresh(self) -> None:
        """Read what other processes have added since the last call."""
        for path in sorted(self.folder.glob("*.logps")):
            if path == self._own:
                continue
            done = self._bytes_read.get(path, 0)
            try:
                with path.open("rb") as file:
                    file.seek(done)
                    data = file.read()
            except OSError:
                continue
            whole = len(data) - len(data) % RECORD_SIZE
            self._bytes_read[path] = done + whole
            for at in range(0, whole, RECORD_SIZE):
                entry = data[at : at + ENTRY.size]
                if CHECKSUM.unpack_from(data, at + ENTRY.size)[0] == zlib.crc32(entry, self._seed):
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
