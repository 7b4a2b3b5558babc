"""Encoded rows in the shape that a method wants, within the length limit."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from runner.config.sections.data import DataConfig
from runner.core.errors import Refusal, RowError
from runner.core.group import Completion, Group, RowKind
from runner.core.prompt import Prompt
from runner.data.encode import Encoded
from runner.data.overlong import LengthCount, describe_limit
from runner.data.records import Tally
from runner.data.sources import Source
from runner.data.trees import trees, turns_apart
from runner.data.windows import windows

# Each turn's branch holds its own copy of the history, so a chat's size grows with the square of its turns.
MAX_TOKENS_IN_OWN_CONTEXTS = 2**24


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
            sides.append(Group(group.prompt.followed_by(side.ids[:lead]), [alone]))
        return sides if kind == "labels" else sides[:1]
    if row.form == "labels" and kind == "completions":
        (only,) = group.completions
        return [Group(group.prompt, [replace(only, label=None)])] if only.label else []
    return [group]


def longest_sequence(group: Group) -> int:
    return len(group.prompt) + max((len(completion.ids) for completion in group.completions), default=0)


def cut_prompt(group: Group, length: int, bos_id: int | None) -> Group:
    """Keep the prompt's end, and its BOS where there is room for more than that."""
    ids = group.prompt.ids
    if len(ids) <= length:
        return group
    kept = ids[-length:]
    if ids[0] == bos_id and length > 1 and kept[1] != bos_id:
        kept[0] = bos_id
    return replace(group, prompt=Prompt(kept))


def truncate(group: Group, max_length: int, bos_id: int | None) -> Group | None:
    """Cut answers at their end, after taking from the prompt's start if they would get under a quarter of the room.

    None if what is left teaches nothing.
    """
    longest = longest_sequence(group) - len(group.prompt)
    group = cut_prompt(group, max_length - min(longest, max(max_length // 4, 1)), bos_id)
    room = max_length - len(group.prompt)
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
        overlong = "drop" if data.overlong == "auto" else data.overlong  # they keep the same rows
        return [self.kind, self.reserved_tokens, data.max_length, data.max_prompt_length, overlong, data.overlap]

    def fit(self, row: Encoded, source: Source, tally: Tally, lengths: LengthCount | None = None) -> Iterator[Group]:
        """For the kind "text", one group for each window, still to be packed into bins.

        The row is counted in `lengths`, if the length limit applies to it.
        """
        if row.group is None:
            return
        if self.kind == "text":
            parts = windows(row.group.completions[0].ids, self.data.max_length, self.data.overlap)
            if len(parts) > 1:
                tally.add("Split {rows} longer than data.max_length into windows", row.place)
            yield from (Group(Prompt([]), [part]) for part in parts)
            return
        try:
            yield from self._fitted(row, source, tally, lengths or LengthCount())
        except RowError as error:
            source.reject(row.place, error, tally)

    def _fitted(self, row: Encoded, source: Source, tally: Tally, lengths: LengthCount) -> list[Group]:
        is_apart = bool(row.turns) and self.kind == "completions" and self.data.history != "final"
        fitted: list[Group] = []
        dropped_lengths: list[int] = []
        answers = tokens = 0
        unit = "{answers}" if is_apart else "{rows}"
        for group in turns_apart(row.turns) if is_apart else shape(row, self.kind):
            answers += 1
            group = self._within_prompt_limit(group, row, tally, unit)
            kept = self._within_limit(group, row, source, tally, unit)
            if kept is None:
                dropped_lengths.append(longest_sequence(group) + self.reserved_tokens)
            elif is_apart:
                tokens += kept.stored_tokens
                _check_tokens_in_own_contexts(tokens)
                fitted.append(replace(kept, prompt=Prompt(list(kept.prompt.ids))))
            else:
                fitted.append(kept)
        if not answers:
            tally.add("Dropped {rows} labelled undesirable, which this method would imitate", row.place)
            return []
        if fitted and not is_apart:
            self._check_nothing_is_lost(row)
        lengths.add(max(dropped_lengths, default=None))
        return self._as_trees(fitted, row, tally) if is_apart and fitted else fitted

    def _check_nothing_is_lost(self, row: Encoded) -> None:
        """Only SFT's loss is a sum over turns, so any other method cannot give each its own context."""
        used = row.loses[:1] if self.kind == "completions" else row.loses
        if self.data.history == "auto" and any(used):
            raise RowError(
                "the chat template drops the reasoning of a trained turn once later turns follow. "
                "This method scores an answer as one sequence. Make each turn a row of its own, "
                "or train it without that reasoning with data.history=final"
            )

    def _as_trees(self, turns: list[Group], row: Encoded, tally: Tally) -> list[Group]:
        # By default no row is larger than data.max_length, which memory and train.pack_tokens were planned for.
        limit, bound = self.data.max_length, "data.max_length"
        if self.data.history == "per_turn":
            limit, bound = 2 * limit - 1, f"twice {bound}"
        else:
            tally.add(
                "Each turn of {rows} is trained in its own context, as the chat template drops earlier reasoning",
                row.place,
            )
        if len(grown := trees(turns, limit)) > 1:
            tally.add(f"Spread the turns of {{rows}} over several rows, each within {bound}", row.place)
        return grown

    def _within_prompt_limit(self, group: Group, row: Encoded, tally: Tally, rows: str) -> Group:
        limit = self.data.max_prompt_length
        if limit is None or len(group.prompt) <= limit:
            return group
        tally.add(f"Cut the prompt's start in {rows}, to data.max_prompt_length={limit}", row.place)
        return cut_prompt(group, limit, self.bos_id)

    def _within_limit(self, group: Group, row: Encoded, source: Source, tally: Tally, rows: str) -> Group | None:
        data, limit = self.data, self.data.max_length - self.reserved_tokens
        if (length := longest_sequence(group)) <= limit:
            return group
        bound = describe_limit(data, self.reserved_tokens)
        if data.overlong == "error" or limit < 1:
            raise Refusal(
                f"{source.describe(row.place)}: it has {length:,} tokens, more than {bound}. "
                f"Set data.max_length={length + self.reserved_tokens}, or data.overlong=drop or truncate."
            )
        if data.overlong != "truncate":
            tally.add(f"Dropped {rows} longer than {bound}; data.overlong=truncate would cut them", row.place)
            return None
        if cut := truncate(group, limit, self.bos_id):
            tally.add(f"Cut {rows} to {bound}", row.place)
        else:
            tally.add(f"Dropped {rows} with nothing left to learn once cut to {bound}", row.place)
        return cut


def _check_tokens_in_own_contexts(tokens: int) -> None:
    if tokens > MAX_TOKENS_IN_OWN_CONTEXTS:
        raise RowError(
            f"its turns, each with its own context, have over {MAX_TOKENS_IN_OWN_CONTEXTS:,} tokens together. "
            "Split it into shorter chats, or render it once with data.history=final"
        )
