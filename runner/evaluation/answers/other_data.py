"""Works out how to read the file of `compare --data`, for which the user can set no key of `data`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from runner.core.errors import Refusal
from runner.core.group import RowKind
from runner.data.layouts.examples import Example
from runner.data.records import Tally
from runner.data.sources import Source
from runner.evaluation.answers.refusals import FILE_FIX, without_offers
from runner.evaluation.options import ScoringOptions
from runner.models.trained import TrainedModel
from runner.specs.data import SourceSpec, TextSpec
from runner.specs.from_config import source_spec

# The keys of `data` that describe one file's layout, and so may not fit another's. The first are given up first.
LAYOUT_KEYS = ("threshold", "input_separator", "label_values", "winner_values", "columns", "dataset_info", "transform")
TRIAL_ROWS = 512


def other_data_source(run: TrainedModel, options: ScoringOptions) -> tuple[SourceSpec, list[str]]:
    """Return the description of the `--data` file, with as many of the run's keys as fit it, and notes on the others.

    A threshold in `options` replaces the run's own. Refuse a file that cannot be read with the keys or without them.
    """
    assert options.data is not None
    trust_code = options.trust_code
    # The keys of the `data` section say what the file's columns mean. Those of an entry of `data.mix` describe only
    # that entry. `compare` has no key for the file's encoding.
    section = replace(run.saved.settings.data, path=options.data, config=None, revision=None, split=None, mix=[])
    own = replace(source_spec(section.sources[0], section), text=TextSpec(encoding_key=None, unit=section.text_unit))
    if options.threshold is not None:
        own = replace(own, threshold=options.threshold)

    kinds: list[RowKind | None] = [None]
    if run.saved.resolved.data.row_kind == "prompts":  # only its rewards may understand the answers
        kinds.append("prompts")
    causes = []
    for kind in kinds:
        for source, dropped in _with_fewer_keys(own):
            if source.transform and not trust_code:
                continue
            try:
                _try_reading(source, kind, has_template=bool(run.tokenizer.chat_template))
            except Refusal as error:
                causes.append(str(error))
            else:
                return source, _notes_on_dropped_keys(dropped, trust_code=trust_code)

    # The first attempt had the most keys, and the last had none.
    message = without_offers(causes[0], options.data_name)
    plain_message = without_offers(causes[-1], options.data_name)
    if plain_message != message:
        message += f" Without the run's keys: {plain_message}"
    if own.transform and not trust_code:
        raise Refusal(f"{message} The run's data.transform is code. Add --trust-code to run it on this file.")
    if message == causes[0]:
        raise Refusal(message)
    raise Refusal(f"{message} {FILE_FIX}")


def _with_fewer_keys(source: SourceSpec) -> Iterator[tuple[SourceSpec, tuple[str, ...]]]:
    """Yield the source with ever more of its `LAYOUT_KEYS` back at their defaults, and each time those keys."""
    plain = SourceSpec(path=source.path)
    keys = [key for key in LAYOUT_KEYS if getattr(source, key) != getattr(plain, key)]
    for count in range(len(keys) + 1):
        for dropped in combinations(keys, count):
            yield replace(source, **{key: getattr(plain, key) for key in dropped}), dropped


def _try_reading(spec: SourceSpec, kind: RowKind | None, *, has_template: bool) -> None:
    """Refuse a source whose first rows cannot be read, or are all lost to one of its keys."""
    source = Source(spec, kind)
    examples = [example for _, example in islice(source.examples(has_template, Tally()), TRIAL_ROWS)]
    if not any(example.prompt or example.answers for example in examples):
        raise Refusal(f"{source.name} gives no row that can be scored.")
    if spec.threshold is not None and not any(_reaches(example, spec.threshold) for example in examples):
        raise Refusal(f"{source.name} has no score that reaches the run's threshold of {spec.threshold:g}.")


def _reaches(example: Example, threshold: float) -> bool:
    """True if one of the example's answers has a score of at least `threshold`."""
    return any(score >= threshold for score in example.scores)


def _notes_on_dropped_keys(dropped: tuple[str, ...], *, trust_code: bool) -> list[str]:
    """Return a note for each of a run's keys that the file is read without."""
    notes = []
    for key in dropped:
        if key == "transform" and not trust_code:
            notes.append("The file is read without the run's data.transform, which is code. --trust-code runs it.")
        else:
            notes.append(f"The file is read without the run's data.{key}, which does not fit it.")
    return notes
