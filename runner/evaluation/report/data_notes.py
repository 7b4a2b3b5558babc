"""The notes that runs have on their data, merged so that each is shown once."""

from collections.abc import Mapping, Sequence

from runner.evaluation.provenance import read_inputs
from runner.runs.folder import RunFolder


def stored_data_notes(folder: RunFolder) -> list[str]:
    """Return a run's notes on its data. A stream's final counts are in its result."""
    result = folder.read_result() or {}
    return list(result.get("data_notes") or read_inputs(folder).get("data_notes", []))


def merge_data_notes(notes_by_run: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the line to show for each distinct note. One that holds for some runs only says for which."""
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
