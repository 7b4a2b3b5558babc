"""Reads what a run recorded about its data, and tells whether that data has been edited since."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from runner.core.cache import default_cache_dir
from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.core.hashing import digest
from runner.runs.folder import RunFolder
from runner.specs.data import DataSpec, SourceSpec
from runner.specs.rendering import TokenizerSpec

if TYPE_CHECKING:
    from runner.data.base import PreparedData

MAX_NAMED_IMAGES = 5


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


def stored_data_notes(folder: RunFolder) -> list[str] | None:
    """Return a run's notes on its data: from result.json, which has a stream's final counts, or inputs.json.

    Return None if they are unknown, because the run failed before it read its data or an earlier release trained it.
    """
    result = folder.read_result() or {}
    return result.get("data_notes") or read_inputs(folder).get("data_notes")


def merge_data_notes(notes_by_run: Mapping[str, Sequence[str] | None]) -> dict[str, str]:
    """Map each distinct note to the line to print.

    A note that only some of the runs have gets a suffix, which names the first of them and, if there are several,
    counts them. A run whose notes are None, and so unknown, is not counted.
    """
    runs_by_note: dict[str, list[str]] = {}
    for name, notes in notes_by_run.items():
        for note in dict.fromkeys(notes or ()):
            runs_by_note.setdefault(note, []).append(name)

    total = sum(notes is not None for notes in notes_by_run.values())
    lines = {}
    for note, names in runs_by_note.items():
        if len(names) == total:
            lines[note] = note
        elif len(names) == 1:
            lines[note] = f"{note} This applies to {names[0]}."
        else:
            lines[note] = f"{note} This applies to {len(names)} of {total} runs, such as {names[0]}."
    return lines


def readable_data(data: DataSpec, *, trust_code: bool) -> DataSpec:
    """Return a run's data with a cache folder of this machine. Refuse if reading it would run untrusted code."""
    if not trust_code and data.has_transform:
        raise Refusal(
            "Its rows come from data.transform, which is code that the run names. Add --trust-code to run it."
        )
    data = data.with_trust(trust_code)
    if not data.cache_dir.is_dir():  # the run's was on another machine
        return replace(data, cache_dir=default_cache_dir())
    return data


def sources_digest(specs: Sequence[SourceSpec]) -> str:
    """Return a hash of the sources' content, which is the same for every method and tokenizer."""
    from runner.data.sources import Source

    identities = []
    for spec in specs:
        identities.append([part.identity(quick=spec.streaming) for part in Source(spec, None).parts])
    return digest(identities)


def changed_image_lines(folder: RunFolder, data: "PreparedData") -> list[str]:
    """Return a line for each of the first few images that have changed or gone since the run in `folder` read them."""
    lines: list[str] = []
    for line in data.changed_images(folder.images_file):
        if line in lines:
            continue
        if len(lines) == MAX_NAMED_IMAGES:
            return [*lines, "more images differ"]
        lines.append(line)
    return lines


def check_data_is_unchanged(folder: RunFolder, data: DataSpec, tokenizer: TokenizerSpec) -> None:
    """Refuse if the data no longer gives the rows that the run in `folder` was trained on."""
    from runner.data.prepare import prepare
    from runner.rendering.tokenizer import load_tokenizer

    stored = read_inputs(folder)
    if "data" not in stored:
        return

    # The same bytes give other rows once the code of a transform has been edited, or an image replaced.
    follows_bytes = not data.has_transform and not folder.images_file.exists()
    is_same = follows_bytes and stored.get("sources") == sources_digest(data.all_sources)
    changed_images = []
    if not is_same:
        # Other bytes may give the same rows, and an earlier release stored only the fingerprint.
        prepared = prepare(data, load_tokenizer(tokenizer))
        is_same = prepared.has_fingerprint(stored["data"])
        if data.streaming or not is_same:
            changed_images = changed_image_lines(folder, prepared)

    stored_digests = stored.get("files", {}).get("data", {})
    if not is_same or changed_images or _stream_was_edited(data.all_sources, stored_digests):
        cause = ""
        if changed_images:
            cause = f" ({changed_images[0]})"
        raise Refusal(
            f"Its data has changed since it was trained{cause}, so the rows that are held out now may be ones that it "
            "has seen. Put the earlier data back, or name rows that it has not seen with --data."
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
