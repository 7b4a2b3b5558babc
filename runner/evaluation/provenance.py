"""Reads what a run recorded about its data, and tells whether that data has been edited since."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.hashing import digest
from runner.runs.folder import RunFolder
from runner.specs.data import DataSpec, SourceSpec
from runner.specs.rendering import TokenizerSpec


def read_inputs(folder: RunFolder) -> dict[str, Any]:
    """Return the run's inputs.json, or an empty mapping if it has none."""
    if not folder.inputs_file.exists():
        return {}
    return read_json(folder.inputs_file)


def read_identifying_inputs(folder: RunFolder) -> dict[str, Any]:
    """Return the entries of inputs.json that identify the run's data, model and length.

    A race's scores are cached under these. The other entries are left out, because a resume may add them.
    """
    kept = ("format_version", "data", "model", "sources", "steps")
    return {key: value for key, value in read_inputs(folder).items() if key in kept}


def stored_data_notes(folder: RunFolder) -> list[str]:
    """Return a run's notes on its data: from result.json, which has a stream's final counts, or inputs.json."""
    result = folder.read_result() or {}
    return list(result.get("data_notes") or read_inputs(folder).get("data_notes", []))


def merge_data_notes(notes_by_run: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Map each distinct note to the line to print.

    Runs without notes are ignored. A note that only some of the other runs have gets a suffix, which names the first
    of them and, if there are several, counts them.
    """
    runs_by_note: dict[str, list[str]] = {}
    for name, notes in notes_by_run.items():
        for note in dict.fromkeys(notes):
            runs_by_note.setdefault(note, []).append(name)

    total = sum(1 for notes in notes_by_run.values() if notes)
    lines = {}
    for note, names in runs_by_note.items():
        if len(names) == total:
            lines[note] = note
        elif len(names) == 1:
            lines[note] = f"{note} That is for {names[0]}."
        else:
            lines[note] = f"{note} That is for {len(names)} of {total} runs, such as {names[0]}."
    return lines


def sources_digest(specs: Sequence[SourceSpec]) -> str:
    """Return a hash of the sources' content, which is the same for every method and tokenizer."""
    from runner.data.sources import Source

    identities = []
    for spec in specs:
        identities.append([part.identity(quick=spec.streaming) for part in Source(spec, None).parts])
    return digest(identities)


def check_data_is_unchanged(folder: RunFolder, data: DataSpec, tokenizer: TokenizerSpec) -> None:
    """Refuse if the data no longer gives the rows that the run in `folder` was trained on."""
    from runner.data.prepare import prepare
    from runner.rendering.tokenizer import load_tokenizer

    stored = read_inputs(folder)
    if "data" not in stored:
        return

    is_same = stored.get("sources") == sources_digest(data.all_sources)
    if not is_same:
        # Other bytes may give the same rows, and an earlier release stored only the fingerprint.
        is_same = prepare(data, load_tokenizer(tokenizer)).has_fingerprint(stored["data"])

    stored_digests = stored.get("files", {}).get("data", {})
    if not is_same or _stream_was_edited(data.all_sources, stored_digests):
        raise Refusal(
            "Its data has changed since it was trained, so the rows that are held out now may be ones that it has "
            "seen. Put the earlier data back, or name rows that it has not seen with --data."
        )


def _stream_was_edited(specs: Sequence[SourceSpec], stored_digests: dict[str, str]) -> bool:
    """True if a streamed file's content hash has changed. Modification times and commit ids are ignored."""
    from runner.data.sources import Source
    from runner.data.streams.contents import COMMIT, TIME, content_digests

    before = {value for value in stored_digests.values() if not value.startswith((COMMIT, TIME))}
    if not before:
        return False
    now = set(content_digests([Source(spec, None) for spec in specs]).values())
    return not before <= now
