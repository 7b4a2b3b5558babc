"""Guesses the `data.columns` to offer for a file whose layout is not known.

Users follow an offer as printed, so a column gets a role only where its name speaks for that, never by its position.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.core.group import RowKind
from runner.core.overrides import override
from runner.data.layouts.answer_lists import sample_items, sample_objects
from runner.data.layouts.cells import looks_like_turns
from runner.data.layouts.columns import ROLE_NAMES, WINNER_ROLES, FileColumns
from runner.data.layouts.feedback_names import find_feedback, is_complaint, roles_by_name
from runner.data.layouts.image_columns import filled_image_columns
from runner.data.layouts.judgement import as_label, as_score, split_side_suffix
from runner.data.layouts.layout import ColumnLayout
from runner.data.layouts.numbered_answers import numbered_columns, numbered_judges
from runner.data.layouts.unused_feedback import find_signs
from runner.data.readers.nested import parsed

# Stands in an offer for a column that the user has to name.
PLACEHOLDER = "COLUMN"
OTHER_LAYOUTS = "A column may be a dotted path such as request.prompt, and data.transform reshapes any other rows."

_NEEDED_ROLES = {
    "pairs": ("prompt", "chosen", "rejected"),
    "labels": ("prompt", "completion", "label"),
    "completions": ("prompt", "completion"),
    "text": ("text",),
    "prompts": ("prompt",),
}
_MAX_OFFERS = 6
_MAX_PATH_DEPTH = 3

# For each role, the words of a column's name that suggest it.
_HINTS = {
    "prompt": "q|ask|request|user|human|customer|ticket|source|src|in|inputs?|prompts?|questions?|task",
    "completion": "a|reply|target|tgt|assistant|agent|gpt|bot|summary|out|outputs?|answers?|responses?",
    "chosen": "best|good|better|preferred|win|winning|pos|positive|accepted|chosen|liked",
    "rejected": "worst|bad|worse|dispreferred|lose|loser|losing|neg|negative|rejected|disliked",
    "label": "good|liked|thumbs|helpful|accepted|ok|desirable|feedback",
    "winner": "label|winner|better|best|preferred|preference|choice|vote|pick|chosen|strength|labels|judge?ment",
    "text": "text|content|body|document|article",
}
_NEGATION = re.compile(r"(^|_)(non|not|un|less|least)(_|$)")
_BOOKKEEPING = re.compile(r"(^|_)(id|uuid|url|date|time|source|category|topic|type|lang|language|model|split|meta\w*)$")
# A column with one of these words may hold text that is already formatted, or that is only to be continued.
_PLAIN_PROMPT = re.compile(r"(^|[_.])(prompts?|source|src)(_|$)")
_TEXT_ROLES = ("prompt", "completion", "chosen", "rejected", "text")
# The end of a name such as `ticket_id` or `response_time_(s)`, which holds a fact about a text and not the text.
_FACT_ABOUT_A_TEXT = re.compile(
    r"_(id|uuid|url|number|name|email|date|time|at|ms|seconds|length|count|status|category|type|language|model)"
    r"(_?\(\w+\))?$"
)
_OPPOSITES = {"prompt": "completion", "completion": "prompt", "chosen": "rejected", "rejected": "chosen"}


def suggest_override(columns: FileColumns, kind: RowKind) -> str:
    """Return an override of `data.columns` that may give rows of this kind."""
    guessed = _guess_roles(columns, kind)

    # The prompt keeps the role that it was found under. As a `prompt`, a question would lose its chat template
    # and its `input`. For the same reason, a column that was not found by its name is offered as a question.
    prompt_role = "question"
    if _PLAIN_PROMPT.search(guessed.get("prompt", "")):
        prompt_role = "prompt"
    for role in (*columns.prompt_columns(), "messages"):
        if columns.has_role(role) or role == "question":
            prompt_role = role
            break
    if guessed.get("prompt", "").rpartition(".")[2] in ROLE_NAMES["question"]:
        prompt_role = "question"
    if "prompt" in guessed:
        guessed = {prompt_role: guessed.pop("prompt"), **guessed}

    offer = override("data.columns", guessed)
    if PLACEHOLDER in guessed.values():
        offer += f", with your own name for each {PLACEHOLDER}"
    return offer


def suggest_judgement(columns: FileColumns, layout: ColumnLayout) -> str | None:
    """Return a sentence on how to name what judges the file's answers, or None if that is not what it lacks."""
    if layout.answer_list and layout.answer_list.role is None:
        return _suggest_for_list(columns, layout.answer_list.columns["answers"], layout.answer_list.item_paths)
    spare = [name for name in columns.unassigned if name not in layout.columns.values()]
    if layout.unread_answers:
        return _suggest_for_numbered(columns, layout, spare)
    if layout.form == "completions":
        # unused_feedback.py has found no bad label in these, but one may come later.
        labels = [name for name in spare if "label" in roles_by_name(name) and _may_be_labels(columns.values(name))]
        if labels and "label" not in columns.mapped:
            fixes = " or ".join(override("data.columns.label", name) for name in labels[:_MAX_OFFERS])
            return f"If a column says which answers are good, name it, as in {fixes}."
    if layout.form == "prompts":
        for name in spare:
            items = sample_objects(columns, name)
            if items and any(find_signs(name, items[0])):
                return f"If {name} is a list of answers, write {override('data.columns.answers', name)}."
    return None


def _suggest_for_list(columns: FileColumns, name: str, item_paths: Mapping[str, str]) -> str:
    """Return a sentence on how to name the answer in a list's items, or what judges it."""
    objects = sample_objects(columns, name)
    if objects and "completion" not in item_paths and not looks_like_turns(objects):
        keys = [str(key) for key, value in objects[0].items() if is_prose(str(key), value)] or [PLACEHOLDER]
        fixes = " or ".join(override("data.columns.completion", key) for key in keys[:_MAX_OFFERS])
        return f"Name the key of each item that holds its answer, as in {fixes}."

    signs = [sign for item in objects for key in item for sign in find_signs(str(key), item[key])]
    signs = [sign for sign in signs if not sign.is_one_of_several]
    for other in columns.unassigned:
        if other != name:
            signs += [sign for item in sample_items(columns, other) for sign in find_signs(other, item)]
    offers = list(dict.fromkeys(sign.overrides for sign in signs))[:_MAX_OFFERS]
    if offers:
        sentence = f"Say what judges each answer, with {' or '.join(offers)}."
        if any("rank" in sign.roles for sign in signs):
            sentence += " A rank is an answer's place, lowest first, and not the index of an answer."
        return sentence
    if choice := _suggest_choice(columns, name, item_paths):
        return choice
    return (
        "If a key of each item or a second list judges the answers, name it with data.columns.score, "
        "data.columns.rank or data.columns.label. To train on every answer, give each a row with data.transform."
    )


def _suggest_choice(columns: FileColumns, name: str, item_paths: Mapping[str, str]) -> str | None:
    """Return a sentence on how to read lists of two answers beside the index of the better one, if they are such."""
    lists = [parsed(cell) for cell in columns.values(name)]
    if not all(isinstance(items, list) and len(items) == 2 for items in lists):
        return None
    for other in columns.unassigned:
        if hints_at("winner", other) and {as_score(cell) for cell in columns.values(other)} in ({0}, {1}, {0, 1}):
            paths = [".".join(filter(None, [name, index, item_paths.get("completion")])) for index in "01"]
            roles = zip(WINNER_ROLES, [*paths, other], strict=True)
            offer = " ".join(override(f"data.columns.{role}", path) for role, path in roles)
            return f"If {other} is the index of the better answer, from 0, add {offer} 'data.winner_values=[0,1]'."
    return None


def _suggest_for_numbered(columns: FileColumns, layout: ColumnLayout, spare: Sequence[str]) -> str:
    """Return a sentence on how to name what judges answers such as response_a and response_b."""
    judges = numbered_judges(columns, numbered_columns(columns)[0])
    offers = []
    for stem, names in judges.items():
        signs = [sign for name in names for cell in columns.values(name) for sign in find_signs(stem, cell)]
        offers += [sign.overrides for sign in signs[:1]]
    if len(layout.unread_answers) == 2:
        others = [name for name in spare if name not in layout.unread_answers and not split_side_suffix(name)[1]]
        winners = [name for name in others if hints_at("winner", name) or roles_by_name(name)]
        offers += [_winner_overrides(columns, name, layout.unread_answers) for name in winners]
    if offers:
        return f"Say what judges them, with {' or '.join(offers[:_MAX_OFFERS])}."
    return (
        "Name the column that says which of two is better with data.columns.winner, or add a score for each. "
        f"If one column is always the better, write {suggest_override(columns, 'pairs')}."
    )


def _winner_overrides(columns: FileColumns, name: str, answers: Sequence[str]) -> str:
    """Return the overrides that read a column as the winner of two answers."""
    offer = override("data.columns.winner", name)
    if any((as_score(cell) or 0) < 0 for cell in columns.values(name)):
        offer += f" 'data.winner_values=[negative,positive]' (if a number below 0 favours {min(answers)})"
    return offer


def _may_be_labels(cells: Sequence[Any]) -> bool:
    """True if every cell is a label, as is so where there are none."""
    return all(as_label(cell) is not None for cell in cells)


def _guess_roles(columns: FileColumns, kind: RowKind) -> dict[str, str]:
    """Return the likeliest column for each role that rows of this kind need, with the prompt's first."""
    known = {role: next(iter(columns.candidates(role)), "") for role in _NEEDED_ROLES[kind]}
    if known.get("prompt") == "":
        prompts = list(columns.prompt_columns().values())
        if columns.has_role("messages"):
            prompts.append(columns.column("messages"))
        known["prompt"] = next(iter(prompts), "")
    if known.get("label") == "":
        samples = {name: columns.values(name) for name in columns.unassigned}
        if len(labels := find_feedback(samples, columns.mapped, ["label"])) == 1:
            known["label"] = labels[0][1]

    spare: dict[str, Any] = {}
    taken = {*known.values(), *ROLE_NAMES, *filled_image_columns(columns)}
    for name in columns.found:
        if name not in taken:
            spare.update(_leaves(name, next(iter(columns.values(name)), None)))
    chats = [name for name in spare if _is_whole_chat(spare[name])]
    if len(chats) == 1 and not any(known.values()) and kind != "text":
        return {"messages": chats[0]}
    guessed = guess_columns(known, spare)

    # Failing that, two spare columns and one that sounds like a verdict may be two answers and their winner.
    answers = [name for name in spare if not hints_at("winner", name) and is_prose(name, spare[name])]
    verdicts = [name for name in columns.found if hints_at("winner", name) and name not in known.values()]
    lacks_answer = any(name == PLACEHOLDER for role, name in guessed.items() if role != "prompt")
    if known.get("prompt") and lacks_answer and len(answers) == 2 and len(verdicts) == 1:
        return {"prompt": known["prompt"], "first": answers[0], "second": answers[1], "winner": verdicts[0]}
    if lacks_answer and kind != "text":
        return _guess_scored_sides(columns, guessed["prompt"], answers) or _guess_judged(columns, kind) or guessed
    return guessed


def _guess_scored_sides(columns: FileColumns, prompt: str, texts: Sequence[str]) -> dict[str, str]:
    """Return the roles for two answers of any name with a score for each, as SHP's human_ref_a and score_a, or {}."""
    sides = {name: side for name in texts if (side := split_side_suffix(name)[1])}
    sides = {name: side for name, side in sides.items() if not _BOOKKEEPING.search(split_side_suffix(name)[0])}
    if len(sides) != 2 or "score" not in numbered_judges(columns, sides):
        return {}
    first, second = sorted(sides)
    return {"prompt": prompt, "first": first, "second": second}


def _guess_judged(columns: FileColumns, kind: RowKind) -> dict[str, str]:
    """Return the roles for one answer a row and the one value that judges it, or {} if the file is not like that."""
    if kind not in ("pairs", "labels"):
        return {}
    guessed = _guess_roles(columns, "completions")
    if "completion" not in guessed or PLACEHOLDER in guessed.values():
        return {}
    others = [name for name in columns.found if name not in guessed.values()]
    signs = [sign for name in others for cell in columns.values(name) for sign in find_signs(name, cell)]
    judges = {sign.path: sign for sign in signs if not sign.is_one_of_several and not is_complaint(sign.path)}
    if len(judges) != 1:
        return {}
    (sign,) = judges.values()
    return guessed | {sign.roles[0]: sign.path}


def _is_whole_chat(cell: Any) -> bool:
    """True for a list of several turns that ends with the assistant's."""
    turns = parsed(cell)
    if not isinstance(turns, list) or len(turns) < 2 or not isinstance(turns[-1], dict):
        return False
    return turns[-1].get("role", turns[-1].get("from")) in ("assistant", "gpt")


def _leaves(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Yield a cell with its name or, if it is an object, each value within it with its dotted path."""
    value = parsed(cell)
    if not isinstance(value, dict) or looks_like_turns(value) or path.count(".") == _MAX_PATH_DEPTH:
        yield path, cell
        return
    for key, inner in value.items():
        yield from _leaves(f"{path}.{key}", inner)


def hints_at(role: str, column: str) -> bool:
    """True if a word of the column's name suggests the role. `not_preferred` suggests the opposite one."""
    if role in ("chosen", "rejected") and _NEGATION.search(column):
        return hints_at(_OPPOSITES[role], _NEGATION.sub("_", column))
    last_key = column.rpartition(".")[2].lower()
    # A lone letter is a hint only as the whole name: reply_a is not "the answer".
    words = [word for word in last_key.split("_") if len(word) > 1 or word == last_key]
    if role in _TEXT_ROLES and _FACT_ABOUT_A_TEXT.search(last_key):
        return False
    return any(re.fullmatch(_HINTS.get(role, ""), word) for word in words)


def is_prose(column: str, cell: object) -> bool:
    """True if the cell holds words or turns, and the column is not bookkeeping such as an id or a date."""
    is_text = looks_like_turns(cell) or (isinstance(cell, str) and any(map(str.isalpha, cell)))
    return is_text and _fits("prompt", cell) and not _BOOKKEEPING.search(column.replace(".", "_"))


def _fits(role: str, cell: Any) -> bool:
    """True if a cell could be one of this role. `good_natured`, which holds true or false, is no chosen answer."""
    if role == "label":
        return cell is None or as_label(cell) is not None
    value = parsed(cell)
    if isinstance(value, list):
        return looks_like_turns(value)
    if isinstance(cell, str):
        return cell.strip().casefold() not in ("true", "false")
    is_number = not isinstance(cell, bool) and as_score(cell) is not None
    return cell is None or looks_like_turns(cell) or (is_number and role == "completion")


def guess_columns(known: Mapping[str, str], spare: Mapping[str, Any]) -> dict[str, str]:
    """Return a column for each role, or `PLACEHOLDER` where there is no good guess.

    `known` has each needed role with its column, or with "" if none was found. `spare` has a cell of each column
    without a role.
    """
    columns = dict(known)
    prompt_last = sorted(known, key=lambda role: role == "prompt")
    for role in prompt_last:
        fitting = [name for name in spare if name not in columns.values() and hints_at(role, name)]
        fitting = [name for name in fitting if _fits(role, spare[name])]
        if not columns[role] and len(fitting) == 1:
            columns[role] = fitting[0]

    # One role and one column of text that are both left over belong together.
    missing = [role for role in columns if not columns[role]]
    unused = [name for name in spare if name not in columns.values() and is_prose(name, spare[name])]
    if len(missing) == len(unused) == 1 and missing != ["label"]:
        columns[missing[0]] = unused[0]
    return {role: name or PLACEHOLDER for role, name in columns.items()}
