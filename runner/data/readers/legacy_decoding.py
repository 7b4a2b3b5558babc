"""Decoding for `data.legacy_decoding`, with which a stored run goes on reading the text that it was trained on."""

from runner.data.readers.decoding import SAMPLE_BYTES
from runner.data.records import Tally

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def legacy_encoding_of(sample: bytes, tally: Tally) -> str:
    """Return a form of Unicode or Windows-1252. Any change to this choice would change a stored run's data."""
    import chardet

    found = chardet.detect(
        sample,
        max_bytes=SAMPLE_BYTES,
        include_encodings=[*_UNICODE, "ascii", "cp1252"],
        no_match_encoding="utf-8",
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    if found == "cp1252":
        tally.warn("text is taken for Windows-1252. For a new run, set data.legacy_decoding=false.")
    return "utf-8" if found in (None, "ascii") else str(found)
