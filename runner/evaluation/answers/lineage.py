"""Finds the data that a model has been trained on: that of its run, and of the runs before it by `init_from`."""

from collections.abc import Iterator

from runner.core.errors import Refusal
from runner.evaluation.provenance import check_data_is_unchanged, readable_data
from runner.runs.opening import SavedModel, open_model
from runner.specs.data import DataSpec


def training_data(saved: SavedModel, *, with_own: bool, trust_code: bool) -> tuple[list[DataSpec], list[str]]:
    """Return the data of the runs that `saved` goes on from, and `with_own` that of its own run too.

    Also return a note for each run whose training rows can no longer be told.
    """
    specs = []
    notes = []
    try:
        for model in _lineage(saved):
            if model is saved and not with_own:
                continue
            assert model.run is not None
            try:
                data = readable_data(model.resolved.data, trust_code=trust_code)
                check_data_is_unchanged(model.run, data, model.policy.vocabulary.tokenizer)
            except Refusal as error:
                notes.append(unchecked_note(model.run.path.name, error))
            else:
                specs.append(data)
                if data.streaming:
                    notes.append(
                        f"Only the first rows of {model.run.path.name}'s stream were checked for the scored rows."
                    )
    except Refusal as error:
        notes.append(unchecked_note("an earlier run", error))
    return specs, notes


def unchecked_note(run_name: str, error: Refusal) -> str:
    """Return the note for rows that could not be checked against a run's training rows, because of `error`."""
    cause = str(error).partition(". ")[0].removesuffix(".")
    if "--trust-code" in str(error):
        cause += "; --trust-code runs it"
    return f"The scored rows may be among those that {run_name} was trained on, which could not be checked. {cause}."


def _lineage(saved: SavedModel) -> Iterator[SavedModel]:
    """Yield a run's model, and then each run's that the one before started from. Refuse one that cannot be opened."""
    visited = set()
    while saved.run and saved.run.path not in visited:
        visited.add(saved.run.path)
        yield saved
        init_from = saved.policy.source.init_from
        if not init_from:
            return
        saved = open_model(init_from)
