"""Show the size of the cache, and prune it."""

import math
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from runner.config.schema import RunConfig
from runner.core.cache import KINDS, NEVER_PRUNED, Entry, entries, prune
from runner.core.console import printable
from runner.core.errors import Refusal

USAGE = "cache [FOLDER]"
EXAMPLES = ()
MIB, DAY = 2**20, 86400


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", metavar="FOLDER", help="a run's cache_dir (default: ~/.cache/espalier)")
    add("--older-than", type=float, metavar="DAYS", help="remove what no run has used for this long")
    add("--keep-gib", type=float, metavar="GIB", help="remove the least recently used until this much is left")


def run(options: Namespace) -> None:
    root = RunConfig(cache_dir=options.folder and options.folder.removeprefix("cache_dir=")).cache_path
    if options.folder and not root.is_dir():
        raise Refusal(f"{root} is not a folder. Give the cache_dir of a run, or nothing for the default.")
    limits = {"--older-than": options.older_than, "--keep-gib": options.keep_gib}
    for flag, value in limits.items():
        if value is not None and not value >= 0:
            raise Refusal(f"{flag} takes a number of 0 or more, not {value:g}.")
    days, gib = (math.inf if value is None else value for value in limits.values())
    try:
        found = entries(root)
        removed = prune(found, unused_since=time.time() - days * DAY, keep_bytes=gib * 1024 * MIB)
    except OSError as error:
        raise Refusal(f"The cache in {root} cannot be read or changed: {error}.") from None
    held = list(set(found) - set(removed))
    print(printable(str(root)))
    for kind in KINDS:
        print(f"  {kind:<11}{_amount([entry for entry in held if entry.kind == kind])}")
    if any(value is not None for value in limits.values()):
        print(f"Removed {_amount(removed)}.")
        if any(entry.kind == NEVER_PRUNED for entry in held):
            print("A judge's verdicts are kept. To be rid of them, delete the judge-* folder.")


def _amount(held: Sequence[Entry]) -> str:
    return f"{sum(entry.size for entry in held) / MIB:,.1f} MiB in {len(held)} entr{'y' if len(held) == 1 else 'ies'}"
