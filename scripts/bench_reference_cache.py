"""Time and memory of opening a reference cache of 5 million records, and of a step's lookups."""

import random
import tempfile
import time
import tracemalloc
from pathlib import Path

from runner.scoring.reference_cache import ReferenceCache

FILES = 50
RECORDS = 100_000  # in each file
STEP = 256  # records that a step looks up


def main() -> None:
    """Fill a cache, and print the cost of its first and of a later lookup."""
    rng = random.Random(0)
    wanted: dict[bytes, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(FILES):
            values = {rng.randbytes(16): -1.5 for _ in range(RECORDS)}
            ReferenceCache(Path(folder), "model").add(values)
            wanted.update(rng.sample(list(values.items()), STEP))

        keys = rng.sample(list(wanted), 2 * STEP)
        cache = ReferenceCache(Path(folder), "model")
        tracemalloc.start()
        for name, part in (("opening, with the first step", keys[:STEP]), ("a later step", keys[STEP:])):
            started = time.perf_counter()
            cache.fetch(part)
            seconds = time.perf_counter() - started
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            print(f"{name}: {seconds:.3f} s, {sum(key in cache.values for key in part)} hits, peak {peak:.0f} MiB")


if __name__ == "__main__":
    main()
