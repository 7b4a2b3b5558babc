"""Show the size of the cache, and prune it."""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from runner.config.schema import RunConfig
from runner.core.cache import KINDS, NEVER_PRUNED, CacheEntry, entries, prune
from runner.core.console import printable
from runner.core.errors import Refusal

USAGE = "cache [FOLDER]"
EXAMPLES = ()
MIB = 2**20
DAY_SECONDS = 86400


def add_arguments(parser: ArgumentParser) -> None:
    """Add the cache's folder, and the limits to prune it to."""
    add = parser.add_argument
    add("folder", nargs="?", metavar="FOLDER", help="a run's cache_dir (default: ~/.cache/espalier)")
    add("--older-than", type=float, metavar="DAYS", help="remove what no run has used for this long")
    add("--keep-gib", type=float, metavar="GIB", help="remove the least recently used until this much is left")


def run(options: Namespace) -> None:
    """Prune the cache to the limits that are given, and print what it still holds."""
    cache_dir = options.folder
    if cache_dir:
        cache_dir = cache_dir.removeprefix("cache_dir=")
    root = RunConfig(cache_dir=cache_dir).cache_path
    if options.folder and not root.is_dir():
        raise Refusal(f"{root} is not a folder. Give the cache_dir of a run, or nothing for the default.")
    days = _checked_limit("--older-than", options.older_than)
    gib = _checked_limit("--keep-gib", options.keep_gib)

    try:
        found = entries(root)
        removed = prune(found, unused_since=time.time() - days * DAY_SECONDS, keep_bytes=gib * 1024 * MIB)
    except OSError as error:
        raise Refusal(f"The cache in {root} cannot be read or changed: {error}.") from None

    kept = list(set(found) - set(removed))
    print(printable(str(root)))
    for kind in KINDS:
        print(f"  {kind:<11}{_describe_size([entry for entry in kept if entry.kind == kind])}")
    if options.older_than is not None or options.keep_gib is not None:
        print(f"Removed {_describe_size(removed)}.")
        if any(entry.kind == NEVER_PRUNED for entry in kept):
            print("A judge's verdicts are kept. To be rid of them, delete the judge-* folder.")


def _checked_limit(flag: str, value: float | None) -> float:
    """Return the value of a limit flag, or infinity if it was not given. Refuse a negative value or NaN."""
    if value is None:
        return math.inf
    if not value >= 0:
        raise Refusal(f"{flag} takes a number of 0 or more, not {value:g}.")
    return value


def _describe_size(kept: Sequence[CacheEntry]) -> str:
    """Return the size and the number of these entries, in words."""
    noun = "entry" if len(kept) == 1 else "entries"
    return f"{sum(entry.size for entry in kept) / MIB:,.1f} MiB in {len(kept)} {noun}"
