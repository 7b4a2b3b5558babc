"""Divides the scored runs into groups that share held-out rows, and chooses the rows on which a group is ranked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from runner.core.errors import counted
from runner.evaluation.entries import Entry
from runner.evaluation.measures.estimates import MIN_DIFFERING_PROMPTS
from runner.evaluation.measures.scores import RunScores
from runner.specs.data import DataSpec, SourceSpec, TextSpec


@dataclass
class RunGroup:
    """Runs that can be compared with each other. `entries` and `scores` are in the same order."""

    entries: list[Entry]
    scores: list[RunScores]
    row_keys: set[str]  # of the rows that all of them hold out

    def accepts(self, entry: Entry, scores: RunScores) -> bool:
        """True if a run can join the group: it has the same category, unedited data, and half of the rows in common."""
        if _ranking_category(scores) != _ranking_category(self.scores[0]):
            return False
        if any(_data_was_edited_between(entry, other) for other in self.entries):
            return False
        row_keys = set(scores.trained.rows)
        return 2 * len(self.row_keys & row_keys) >= min(len(self.row_keys), len(row_keys))

    @property
    def trained_on_keys(self) -> set[str]:
        """Return the keys of the shared rows that one of the models has been trained on, itself or a related row."""
        return self.row_keys & {key for scores in self.scores for key in scores.trained_on}

    @property
    def keeps_trained_on_rows(self) -> bool:
        """True if leaving out the rows that were trained on would leave too few to show anything."""
        unseen = len(self.row_keys) - len(self.trained_on_keys)
        return unseen < min(MIN_DIFFERING_PROMPTS, len(self.row_keys) / 2)

    @property
    def ranked_keys(self) -> list[str]:
        """Return the sorted keys of the rows that the runs are ranked on."""
        if self.keeps_trained_on_rows:
            return sorted(self.row_keys)
        return sorted(self.row_keys - self.trained_on_keys)

    def describe_trained_on_rows(self) -> list[str]:
        """Return a sentence on the rows that a model has been trained on, or none if there are no such rows."""
        keys = self.trained_on_keys
        if not keys:
            return []
        pairs = zip(self.entries, self.scores, strict=True)
        names = ", ".join(entry.name for entry, scores in pairs if keys.intersection(scores.trained_on))
        fact = f"{len(keys):,} of the {counted(len(self.row_keys), 'row')}, or related ones, are in the training data"
        if self.keeps_trained_on_rows:
            return [
                f"Warning: {fact} of {names}, or of a run before it by init_from. Too few others are left, so all are "
                "scored, and the scores look better than they are. Name unseen rows with --data."
            ]
        return [f"{fact} of {names}, or of a run before it by init_from. They are left out for every model."]


def group_comparable_runs(entries: Sequence[Entry]) -> list[RunGroup]:
    """Put each scored run into the first group that accepts it, or else into a new one."""
    groups: list[RunGroup] = []
    for entry in entries:
        scores = entry.scores
        if scores is None:
            continue
        for group in groups:
            if group.accepts(entry, scores):
                group.entries.append(entry)
                group.scores.append(scores)
                group.row_keys &= set(scores.trained.rows)
                break
        else:
            groups.append(RunGroup([entry], [scores], set(scores.trained.rows)))
    return groups


def notes_on_separate_tables(groups: Sequence[RunGroup]) -> list[list[str]]:
    """Return for each group a note on why it is ranked apart from others of its kind, or none if it is the only one."""
    cause = "The runs had different evaluation data"
    if any(_data_was_edited_between(one.entries[0], other.entries[0]) for one, other in combinations(groups, 2)):
        cause = "The data was edited between these runs"
    elif len({entry.run.data.split.by_exact_prompt for group in groups for entry in group.entries if entry.run}) > 1:
        cause = "The runs had different evaluation data, as an earlier release split some of it"
    note = (
        f"{cause}, so they are ranked apart, and numbers cannot be compared between the tables. "
        "--data FILE scores all on the same rows."
    )
    kinds = [_ranking_category(group.scores[0]) for group in groups]
    return [[note] if kinds.count(kind) > 1 else [] for kind in kinds]


def _ranking_category(scores: RunScores) -> tuple[bool, bool]:
    """Return whether a run is a reward model, and whether it has answers. Runs of each kind are ranked apart."""
    return scores.start is None, bool(scores.questions)


def _data_was_edited_between(one: Entry, other: Entry) -> bool:
    """True if two runs name the same data sources, but the content of those sources differed."""
    if not (one.run and other.run and one.sources and other.sources):
        return False
    return one.sources != other.sources and _sources_without_row_filters(one.run.data) == _sources_without_row_filters(
        other.run.data
    )


def _sources_without_row_filters(data: DataSpec) -> list[SourceSpec]:
    """Return the run's sources without the settings that only choose which of their rows are kept."""
    return [
        replace(
            source,
            max_rows=None,
            skip_bad_rows=False,
            threshold=None,
            reads_feedback=True,
            text=TextSpec(encoding=source.text.encoding),
        )
        for source in data.all_sources
    ]
