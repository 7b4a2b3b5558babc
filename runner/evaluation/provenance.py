"""Tells whether the data that a run was trained on has been edited since."""

from collections.abc import Sequence
from typing import Any

from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.hashing import digest
from runner.runs.folder import RunFolder
from runner.specs.data import DataSpec, SourceSpec
from runner.specs.rendering import TokenizerSpec


def sources_digest(specs: Sequence[SourceSpec]) -> str:
    """Of the files' content, and so the same for every method and tokenizer."""
    from runner.data.sources import Source

    return digest([[part.identity(quick=s.streaming) for part in Source(s, None).parts] for s in specs])


def read_inputs(folder: RunFolder) -> dict[str, Any]:
    return read_json(folder.inputs_file) if folder.inputs_file.exists() else {}


def stored_inputs(folder: RunFolder) -> dict[str, Any]:
    """Return the part of inputs.json that a race's scores are kept under. A resume may add the other keys."""
    kept = ("format_version", "data", "model", "sources", "steps")
    return {key: value for key, value in read_inputs(folder).items() if key in kept}


def check_data_is_unchanged(folder: RunFolder, data: DataSpec, tokenizer: TokenizerSpec) -> None:
    """Refuse if the data no longer gives the rows that the run in `folder` was trained on."""
    from runner.data.prepare import prepare
    from runner.rendering.tokenizer import load_tokenizer

    stored = read_inputs(folder)
    if "data" not in stored:
        return
    is_same = stored.get("sources") == sources_digest(data.all_sources)
    # Other bytes may give the same rows, and an earlier release stored only the fingerprint.
    is_same = is_same or prepare(data, load_tokenizer(tokenizer)).has_fingerprint(stored["data"])
    if not is_same or _stream_was_edited(data.all_sources, stored.get("files", {}).get("data", {})):
        raise Refusal(
            "Its data has changed since it was trained, so the rows that are held out now may be ones that it has "
            "seen. Put the earlier data back, or name rows that it has not seen with --data."
        )


def _stream_was_edited(specs: Sequence[SourceSpec], stored: dict[str, str]) -> bool:
    """Only marks of the content count, as a new time or commit need not mean other rows."""
    from runner.data.sources import Source
    from runner.data.streams.contents import COMMIT, TIME, content_digests

    if not (before := {mark for mark in stored.values() if not mark.startswith((COMMIT, TIME))}):
        return False
    return not before <= set(content_digests([Source(spec, None) for spec in specs]).values())
