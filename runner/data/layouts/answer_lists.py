"""Finds and reads the several answers that one row may hold, each with its score, rank or label."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from runner.core.errors import RowError, excerpt
from runner.core.overrides import override
from runner.data.layouts.cells import check_encodable, is_blank_cell, looks_like_turns
from runner.data.layouts.columns import ANSWER_STEM, FileColumns
from runner.data.layouts.feedback_names import ROLES_BY_DETAIL, find_feedback, is_read_by_name
from runner.data.layouts.judgement import is_unjudged
from runner.data.layouts.layout import FEEDBACK_ROLES, AnswerList, list_columns
from runner.data.layouts.numbered_answers import find_numbered_answers
from runner.data.readers.nested import lookup, parsed
from runner.data.records import normalize_name

# The pairs of a list grow with the square of its length. This many answers make 32,640.
MAX_ANSWERS = 256

LIST_NAME = re.compile(
    r"(.*_)?(answers|completions|responses|generations|candidates|outputs|samples|solutions|replies|choices|attempts"
    r"|rollouts|trajectories|traces|summaries|(answer|completion|response)_list)"
)
# Where an item has its answer. `completion` wins over the others, and any other two are ambiguous.
_ANSWER_KEYS = (
    *("completion", "response", "answer", "output", "solution", "generation", "reply", "summary"),
    *("messages", "message", "conversations", "conversation", "trajectory", "content", "text", "value", "body"),
)
# Beside a column that holds the answer, these may as well be retrieved passages or the options of a quiz.
_VAGUE_NAME = re.compile(r"(.*_)?(candidates|choices|samples|summaries)")


@dataclass(frozen=True)
class ListedAnswer:
    """One answer of a row's list, as the file has it."""

    cell: Any  # a text, a turn or a list of turns
    judgement: Any  # its score, rank or label
    is_cut_off: bool = False

    @property
    def is_given(self) -> bool:
        """True unless the answer is null, blank or an empty list."""
        return not is_blank_cell(self.cell) and self.cell != []


def find_answer_list(columns: FileColumns, *, prompts_only: bool) -> AnswerList | None:
    """Return where the rows have a list of answers, or None if they have none or another layout comes first.

    The list may be one that nothing judges, which the caller uses only for want of another layout.
    """
    mapped = columns.mapped
    if mapped.get("answers"):
        assigned = _assigned_list(columns)
        if assigned and not prompts_only:
            _check_one_answer_key(columns, assigned)
        return assigned
    assigns_column = normalize_name(mapped.get("completion") or "") in columns.found
    if "answers" in mapped or assigns_column or any(map(mapped.get, ("chosen", "rejected", "winner"))):
        return None

    names = [name for name in columns.unassigned if LIST_NAME.fullmatch(name) or ANSWER_STEM.fullmatch(name)]
    lists = {name: found for name in names if (found := _describe_list(columns, name))}
    if "answers" in lists and lists["answers"].comes_first:
        if not prompts_only:
            _check_one_answer_key(columns, lists["answers"])
        return lists["answers"]
    if columns.has_role("rejected"):
        return None

    judged = [name for name in lists if lists[name].role]
    if any(name in columns.found for name in columns.candidates("completion")):
        judged = [name for name in judged if not _VAGUE_NAME.fullmatch(name)]
        lists = {name: lists[name] for name in judged}
    if len(judged) > 1:
        # Beside `responses` and `scores`, a column such as `correct_answers` may be as long by chance.
        judged = [name for name in judged if "_" not in name] or judged
    if len(judged) > 1 and not prompts_only:
        fixes = " or ".join(override("data.columns.answers", name) for name in judged)
        raise columns.refusal("is ambiguous: more than one column could be the answers", f"Choose with {fixes}.")
    if judged:
        if not prompts_only:
            _check_one_answer_key(columns, lists[judged[0]])
        return lists[judged[0]]
    return find_numbered_answers(columns) or next((lists[name] for name in lists if LIST_NAME.fullmatch(name)), None)


def sample_items(columns: FileColumns, name: str) -> list[Any]:
    """Return the items of all the lists that the first rows have in a column."""
    lists = [_as_items(cell) for cell in columns.values(name)]
    return [item for items in lists if items for item in items[:MAX_ANSWERS]]


def sample_objects(columns: FileColumns, name: str) -> list[dict[str, Any]]:
    """Return those of `sample_items` that are objects."""
    return [item for item in sample_items(columns, name) if isinstance(item, dict)]


def _check_one_answer_key(columns: FileColumns, answers: AnswerList) -> None:
    """Refuse a list whose items could have their answer under two keys, such as `text` and `answer`."""
    if columns.mapped.get("completion") or answers.item_paths.get("completion") in (None, "completion"):
        return
    name = answers.columns["answers"]
    objects = sample_objects(columns, name)
    filled = {normalize_name(str(key)) for item in objects for key, value in item.items() if not is_blank_cell(value)}
    keys = [key for key in _ANSWER_KEYS if key in filled and key not in answers.item_paths.values()]
    if keys:
        choices = [answers.item_paths["completion"], *keys]
        fixes = " or ".join(override("data.columns", {"answers": name, "completion": key}) for key in choices)
        raise columns.refusal(
            "is ambiguous: more than one key of its items could be the answer", f"Choose with {fixes}."
        )


def _assigned_list(columns: FileColumns) -> AnswerList | None:
    """Return the list that `data.columns.answers` names. Return None if there is no such column."""
    name = columns.column("answers")
    if name not in columns.found:
        return None
    found = _describe_list(columns, name)
    if found is None:
        raise columns.refusal(
            f"has no list in the column {excerpt(columns.found[name])}, which data.columns.answers names",
            f"For one answer a row, write {override('data.columns.completion', name)} instead.",
        )
    return found


def _describe_list(columns: FileColumns, name: str) -> AnswerList | None:
    """Return how a column is read as a list of answers, or None if it holds no list."""
    items = sample_items(columns, name)
    if not items:
        return None
    objects = [item for item in items if isinstance(item, dict)]
    samples = defaultdict(list)
    for item in objects:
        for key, value in item.items():
            samples[normalize_name(str(key))].append(value)
    # Under a name such as `completion`, a list is the turns of one answer, or the text that was asked for.
    is_plural = bool(LIST_NAME.fullmatch(name) or columns.mapped.get("answers"))
    if not is_plural and looks_like_turns(items):
        return None

    paths = {}
    if assigned := columns.mapped.get("completion"):
        paths["completion"] = assigned.removeprefix(f"{columns.found[name]}.")
    elif objects and not _is_turn(objects[0]) and (keys := [key for key in _ANSWER_KEYS if key in samples]):
        paths["completion"] = keys[0]
    used = {"answers": name}
    if objects and "completion" not in paths and not _is_turn(objects[0]):
        return AnswerList(columns=used, item_paths=paths)

    for role in FEEDBACK_ROLES:
        if not (path := columns.mapped.get(role)):
            continue
        if any(lookup(item, path) is not None for item in objects) or normalize_name(path) in samples:
            return AnswerList(columns=used, role=role, item_paths=paths | {role: path})
        if _parallel_values(columns, name, normalize_name(path)):
            return AnswerList(columns=used | {role: normalize_name(path)}, role=role, item_paths=paths)
        return AnswerList(columns=used, item_paths=paths)

    inside = find_feedback(samples, columns.mapped, ROLES_BY_DETAIL)
    if not inside and "score" not in columns.mapped and "score" in samples and all(map(is_unjudged, samples["score"])):
        inside = [("score", "score")]  # Later rows may have some.
    if len(inside) == 1 and is_plural:
        role, key = inside[0]
        return AnswerList(columns=used, role=role, item_paths=paths | {role: key})

    # A second list goes by the plural of a name, as in `ratings`, or by the name itself.
    by_singular = {other.removesuffix("s"): other for other in columns.unassigned if other != name}
    judges = filter(is_read_by_name, by_singular)
    parallel = {singular: _parallel_values(columns, name, by_singular[singular]) for singular in judges}
    beside = find_feedback(parallel, columns.mapped, ROLES_BY_DETAIL)
    if len(beside) == 1 and not inside:
        role, singular = beside[0]
        return AnswerList(columns=used | {role: by_singular[singular]}, role=role, item_paths=paths)
    return AnswerList(columns=used, item_paths=paths)


def _parallel_values(columns: FileColumns, answers: str, other: str) -> list[Any]:
    """Return the items of another column's lists, from the first rows in which they are as many as the answers."""
    values = []
    if other in columns.found:
        for row in columns.rows:
            items = _as_items(row.get(columns.found[other]))
            if items and len(items) == len(_as_items(row.get(columns.found[answers])) or []):
                values += items[:MAX_ANSWERS]
    return values


def check_item_paths(columns: FileColumns, answers: AnswerList) -> None:
    """Refuse a `data.columns` that names a key which the items of the list lack."""
    if answers.numbered:
        return
    name = answers.columns["answers"]
    objects = sample_objects(columns, name)
    keys = list(dict.fromkeys(str(key) for item in objects for key in item))
    for role in ("completion", *FEEDBACK_ROLES):
        path = answers.item_paths.get(role) or columns.mapped.get(role)
        if not objects or not path or role == answers.role or normalize_name(path) in columns.found:
            continue
        if all(lookup(item, path) is None for item in objects):
            raise columns.refusal(
                f"has no {excerpt(path)} in the items of {excerpt(columns.found[name])}, "
                f"which data.columns.{role} names",
                f"The items' keys are {list_columns(keys)}. Name one of them.",
            )


def lacks_answer_key(columns: FileColumns, answers: AnswerList) -> bool:
    """True if the items of the list are objects, and it is not known which of their keys holds the answer."""
    if answers.numbered or "completion" in answers.item_paths:
        return False
    objects = sample_objects(columns, answers.columns["answers"])
    return bool(objects) and not looks_like_turns(objects)


def holds_whole_chats(columns: FileColumns, answers: AnswerList) -> bool:
    """True if the answers are lists of turns, so that they may hold their own prompt."""
    if answers.numbered:
        cells = columns.values(answers.columns["answer 1"])
    else:
        cells = [_item_answer(item, answers) for item in sample_items(columns, answers.columns["answers"])]
    return any(isinstance(cell, list) for cell in map(parsed, cells))


def read_answer_list(cells: Mapping[str, Any], answers: AnswerList) -> list[ListedAnswer]:
    """Return each answer of a row, from the row's cells by role. Raises RowError."""
    role = answers.role
    if answers.numbered:
        numbers = range(1, answers.numbered + 1)
        return [ListedAnswer(_as_turns(cells.get(f"answer {n}")), cells.get(f"{role} {n}")) for n in numbers]

    items = _required_items(cells.get("answers"), "answers")
    if len(items) > MAX_ANSWERS:
        raise RowError(f"it has {len(items):,} answers, and the limit is {MAX_ANSWERS}. Keep fewer of them")
    judgements: list[Any] = []
    if role in answers.item_paths:
        judgements = [lookup(item, answers.item_paths[role]) for item in items]
    elif role:
        judgements = _required_items(cells.get(role), f"{role}s")
    if judgements and len(judgements) != len(items):
        raise RowError(f"its answers and {role}s differ in number ({len(items)}, {len(judgements)}). Give each one")
    return [
        ListedAnswer(_item_answer(item, answers), judgement, _is_cut_off(item))
        for item, judgement in zip_longest(items, judgements)
    ]


def _as_turns(cell: Any) -> Any:
    """Return the list of turns that a string spells out, and any other cell as it is."""
    value = parsed(cell)
    if isinstance(value, list) and looks_like_turns(value):
        return value
    return cell


def _is_cut_off(item: Any) -> bool:
    """True if an item says that its answer ended at a token limit, as `generate` and OpenAI's API do."""
    return isinstance(item, dict) and (item.get("cut_off") is True or item.get("finish_reason") == "length")


def _required_items(cell: Any, what: str) -> list[Any]:
    """Return the items of a cell, or none if it is blank. Raise RowError if it is not a list."""
    if is_blank_cell(cell):
        return []
    items = _as_items(cell)
    if items is None:
        raise RowError(f"its {what} are {excerpt(cell)}, which is not a list. Write them as a JSON list")
    if isinstance(cell, str):
        check_encodable(items)
    return items


def _as_items(cell: Any) -> list[Any] | None:
    """Return the items of a list, or None for a cell that is none.

    An object may stand for one: with an item under each model's name, or with a list for each key as `datasets` saves.
    """
    value = parsed(cell)
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and len(value) > 1 and all(isinstance(inner, dict) for inner in value.values()):
        return list(value.values())
    if not isinstance(value, dict) or not all(isinstance(inner, list) for inner in value.values()):
        return None
    if len({len(inner) for inner in value.values()}) != 1:
        return None
    return [dict(zip(value, parts, strict=True)) for parts in zip(*value.values(), strict=True)]


def _item_answer(item: Any, answers: AnswerList) -> Any:
    """Return the answer in an item: a text, a turn, a list of turns, or None."""
    path = answers.item_paths.get("completion")
    if not isinstance(item, dict):
        return item
    if path:
        return lookup(item, path)
    # The item is a turn. With its score left in, it would differ from the same answer with another score.
    judgement = normalize_name(answers.item_paths.get(answers.role or "", "").partition(".")[0])
    return {key: value for key, value in item.items() if normalize_name(str(key)) != judgement}


def _is_turn(item: Mapping[str, Any]) -> bool:
    """True for an item that is itself a turn, and does not merely have a `role` beside a `text`."""
    return looks_like_turns(item) and not {"content", "value", "parts", "tool_calls"}.isdisjoint(item)
