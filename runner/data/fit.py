"""Encoded rows in the shape that a method wants, within the length limit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from runner.config.data import DataConfig
from runner.core.errors import Refusal
from runner.core.group import Completion, Group, RowKind
from runner.data.encode import Encoded
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.trees import trees, turns_apart
from runner.data.windows import windows


def shape(row: Encoded, kind: RowKind) -> list[Group]:
    group = row.group
    assert group is not None
    if kind == "prompts":
        return [replace(group, extras=json.loads(row.extras))]
    if row.form == "pairs" and kind != "pairs":
        sides = []
        for side, lead, label in zip(group.completions, row.leads, (True, False), strict=True):
            alone = Completion(
                side.ids[lead:], label if kind == "labels" else None, side.trained and side.trained[lead:]
            )
            sides.append(Group(group.prompt_ids + side.ids[:lead], [alone]))
        return sides if kind == "labels" else sides[:1]
    if row.form == "labels" and kind == "completions":
        (only,) = group.completions
        return [Group(group.prompt_ids, [replace(only, label=None)])] if only.label else []
    return [group]


def longest_sequence(group: Group) -> int:
    return len(group.prompt_ids) + max((len(completion.ids) for completion in group.completions), default=0)


def cut_prompt(group: Group, length: int, bos_id: int | None) -> Group:
    """Keep the prompt's end, and its BOS where there is room for more than that."""
    ids = group.prompt_ids
    if len(ids) <= length:
        return group
    kept = ids[-length:]
    if ids[0] == bos_id and length > 1 and kept[1] != bos_id:
        kept[0] = bos_id
    return replace(group, prompt_ids=kept)


def truncate(group: Group, max_length: int, bos_id: int | None) -> Group | None:
    """Cut answers at their end, after taking from the prompt's start if they would get under a quarter of the room.

    None if what is left teaches nothing.
    """
    longest = longest_sequence(group) - len(group.prompt_ids)
    group = cut_prompt(group, max_length - min(longest, max(max_length // 4, 1)), bos_id)
    room = max_length - len(group.prompt_ids)
    completions = []
    for completion in group.completions:
        ids, trained = completion.ids[:room], completion.trained and completion.trained[:room]
        while trained and not trained[-1]:
            del ids[-1], trained[-1]
        completions.append(Completion(ids, completion.label, trained if trained and not all(trained) else None))
    is_tie = len(completions) == 2 and completions[0].ids == completions[1].ids
    return None if is_tie or not all(c.ids for c in completions) else replace(group, completions=completions)


@dataclass(frozen=True)
class Fitter:
    data: DataConfig
    kind: RowKind
    reserved_tokens: int
    bos_id: int | None

    @property
    def settings(self) -> list[object]:
        data = self.data
        return [self.kind, self.reserved_tokens, data.max_length, data.max_prompt_length, data.overlong, data.overlap]

    def fit(self, row: Encoded, source: Source, tally: Tally) -> Iterator[Group]:
        """For the kind "text", one group for each window, still to be packed into bins."""
        if row.group is None:
            return
        if self.kind == "text":
            parts = windows(row.group.completions[0].ids, self.data.max_length, self.data.overlap)
            if len(parts) > 1:
                tally.add("Split {rows} longer than data.max_length into windows", row.place)
            yield from (Group([], [part]) for part in parts)
            return
        is_per_turn = self.data.history == "per_turn"
        if not (groups := turns_apart(row.group, row.leads) if is_per_turn else shape(row, self.kind)):
            tally.add("Dropped {rows} labelled undesirable, which this method would imitate", row.place)
        fitted = [each for group in groups if (each := self._within_limit(group, row, source, tally))]
        if is_per_turn and len(fitted := trees(fitted, 2 * self.data.max_length - 1)) > 1:
            tally.add("Spread the turns of {rows} over several rows, each within twice data.max_length", row.place)
        yield from fitted

    def _within_limit(self, group: Group, row: Encoded, source: Source, tally: Tally) -> Group | None:
        data, limit = self.data, self.data.max_length - self.reserved_tokens
        rows = "{answers}" if data.history == "per_turn" else "{rows}"
        if data.max_prompt_length is not None and len(group.prompt_ids) > data.max_prompt_length:
            tally.add(
                f"Cut the prompt's start in {rows}, to data.max_prompt_length={data.max_prompt_length}", row.place
            )
            group = cut_prompt(group, data.max_prompt_length, self.bos_id)
        if (length := longest_sequence(group)) <= limit:
            return group
        bound = f"data.max_length={data.max_length}"
        bound += f" less the {self.reserved_tokens} tokens kept for sampling" if self.reserved_tokens else ""
        if data.overlong == "error" or limit < 1:
            raise Refusal(
                f"{source.describe(row.place)}: it has {length:,} tokens, more than {bound}. "
                f"Set data.max_length={length + self.reserved_tokens}, or data.overlong=drop or truncate."
            )
        if data.overlong == "drop":
            tally.add(f"Dropped {rows} longer than {bound}; data.overlong=truncate would cut them", row.place)
            return None
        if cut := truncate(group, limit, self.bos_id):
            tally.add(f"Cut {rows} to {bound}", row.place)
        else:
            tally.add(f"Dropped {rows} with nothing left to learn once cut to {bound}", row.place)
        return cut
