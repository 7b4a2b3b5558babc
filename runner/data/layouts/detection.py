"""Detects a file's layout: which column plays which role, and what kind of rows that makes.

A role is a meaning that a column can have, such as `prompt` or `chosen`. It is found by the column's name, unless the
user's `data.columns` assigns it. Where two readings are possible, the file is refused with the overrides that choose.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.core.errors import Refusal, did_you_mean, excerpt
from runner.core.group import RowKind
from runner.core.overrides import override
from runner.data.layouts.judgement import split_side_suffix
from runner.data.layouts.suggestion import PLACEHOLDER, guess_columns, hints_at, is_prose
from runner.data.layouts.turns import MEDIA
from runner.data.records import normalize_name
from runner.methods.registry import METHODS

# The names that each role is found under. A role's own name wins over the others; two others are ambiguous.
ROLE_NAMES = {
    "prompt": ("prompt",),
    "question": ("question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "non_preferred_output", "rejected_messages"),
    "completion": ("completion", "answer", "response", "output", "solution"),
    "label": ("label", "kto_tag"),
    "margin": ("margin",),
    "text": ("text",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
# Two answers are found by their names' ends, as in output_1 and output_2, beside one of these.
_WINNER_NAMES = ("winner", "preference", "preferred", "better", "better_response_id", "choice", "vote", "label")
_ANSWER_STEM = re.compile(
    r"(.*_)?(output|response|answer|completion|reply|conversation|text|summary|option|candidate|generation)"
)
_RANKED_ROLES = ("first", "second", "winner")
_CONTEXT_ROLES = ("system", "history", "tools", "chat_template_kwargs")

# The row kinds that a file's richest form can be turned into.
_SERVES: dict[RowKind, tuple[RowKind, ...]] = {
    "pairs": ("pairs", "labels", "completions", "prompts"),
    "labels": ("labels", "completions", "prompts"),
    "completions": ("completions", "prompts"),
    "text": ("text", "completions"),
    "prompts": ("prompts",),
}
_NEEDED_ROLES = {
    "pairs": ("prompt", "chosen", "rejected"),
    "labels": ("prompt", "completion", "label"),
    "completions": ("prompt", "completion"),
    "text": ("text",),
    "prompts": ("prompt",),
}
_FORM_TITLES = {
    "pairs": "preference pairs",
    "labels": "labelled completions",
    "completions": "prompts with completions",
    "text": "raw text",
    "prompts": "prompts only",
}

# The user's `data.columns`: the column of a role, or None to keep any column from having that role.
RoleMap = Mapping[str, str | None]


@dataclass(frozen=True)
class ColumnLayout:
    """What a file's rows hold, and in which columns."""

    form: RowKind
    columns: dict[str, str]  # role -> normalized name; a row may lack those that only give context
    found: dict[str, str]  # normalized name -> the file's spelling
    media: tuple[str, ...] = ()  # the columns that a row must not fill
    warning: str | None = None

    @property
    def title(self) -> str:
        """Return what messages call this kind of file, such as "preference pairs"."""
        if self.form == "completions" and "messages" in self.columns:
            return "conversations"
        return _FORM_TITLES[self.form]

    def __str__(self) -> str:
        present = {role: name for role, name in self.columns.items() if name in self.found}
        used = []
        for role, name in present.items():
            if name == role:
                used.append(role)
            else:
                used.append(f"{role} from {excerpt(self.found[name])}")
        text = f"{self.title} ({', '.join(used)})"

        others = [spelled for name, spelled in self.found.items() if name not in present.values()]
        if others:
            text += f"; other columns: {_list_columns(others)}"
        return text


class UnfitColumns(Refusal):
    """The file can be read, but its columns do not give the rows that were asked for."""


class UnfitMethod(UnfitColumns):
    """The file has a known column layout, but the chosen method cannot train on it."""

    cause = ""  # the message without its advice to choose such a method


def detect(file: str, rows: Sequence[Mapping[str, Any]], mapped: RoleMap, kind: RowKind | None) -> ColumnLayout:
    """Return the column layout of a file that starts with these rows.

    Raise UnfitColumns if it is unknown or ambiguous, and UnfitMethod if it cannot give rows of `kind` (None: any).
    """
    found = {}
    for row in rows:
        for column in row:
            found[normalize_name(column)] = column
    detector = _Detector(file, found, mapped, kind, rows)
    layout = detector.detect_layout()

    if kind is not None and kind not in _SERVES[layout.form]:
        cause = detector.describe(f"holds {layout.title}, but this method needs {_FORM_TITLES[kind]}")
        methods = ", ".join(_methods_served_by(layout.form))
        fix = (
            f"It can serve rl_method={methods}. If the columns go by other names, write {detector.suggest_override()}."
        )
        refusal = UnfitMethod(f"{cause} {fix}")
        refusal.cause = cause
        raise refusal

    for role, name in mapped.items():
        if name and normalize_name(name) not in (*layout.columns.values(), *layout.media):
            raise detector.refusal(
                f"holds {layout.title}, a layout with no use for data.columns.{role}",
                "Remove that key, or set the roles that are not meant to null.",
            )
    return layout


def known_column_names(mapped: RoleMap) -> set[str]:
    """Return every normalized column name that can have a role. Readers recognise a table's header by them."""
    names = _assigned_columns(mapped)
    for role_names in ROLE_NAMES.values():
        names.update(role_names)
    return names


@dataclass
class _Detector:
    """Works out the layout of one file from its column names, the user's `data.columns` and its first rows."""

    file: str
    found: dict[str, str]  # normalized name -> the file's spelling
    mapped: RoleMap
    kind: RowKind | None  # what the method needs
    rows: Sequence[Mapping[str, Any]]  # the file's first

    def detect_layout(self) -> ColumnLayout:
        """Return the file's layout, or raise UnfitColumns."""
        self._check_assigned_columns_exist()
        target = self._target_role()
        columns = self._prompt_columns()
        if target == "text" or (target == "messages" and self.kind != "prompts" and _are_documents(self.rows)):
            return ColumnLayout("text", {"text": self._column_for_role(target)}, self.found)

        # ms-swift puts a rejected answer beside a row that is laid out for SFT, whose answer is then the chosen one.
        if target == "chosen" and not self._has_role("chosen") and "chosen" not in self.mapped:
            for role in ("completion", "messages"):
                if self._has_role(role):
                    mapped = {**self.mapped, "chosen": self._column_for_role(role), role: None}
                    return replace(self, mapped=mapped).detect_layout()

        if self._has_role("messages") and (target == "messages" or not columns or self.mapped.get("messages")):
            columns = {"messages": self._column_for_role("messages")}
        form, answer_roles = self._form_and_roles(target, has_prompt=bool(columns))
        for role in (*answer_roles, *_CONTEXT_ROLES):
            if self._has_role(role):
                columns[role] = self._column_for_role(role)

        # An optional column may first appear far down a JSON file, so its role is kept open under its own name.
        optional = list(_CONTEXT_ROLES)
        if "question" in columns:
            optional.append("input")
        optional += [role for role in answer_roles if role in ("margin", "label")]
        taken = {*columns.values(), *self.mapped}
        columns |= {role: role for role in optional if role not in columns and role not in taken}

        if "images" in self.mapped:
            media = self._candidate_columns("images")
        else:
            media = [name for name in MEDIA if name not in columns.values()]
        return ColumnLayout(form, columns, self.found, tuple(media), self._unread_winner_warning(columns))

    def _check_assigned_columns_exist(self) -> None:
        """Refuse a `data.columns` that names a column which the file lacks."""
        for role, name in self.mapped.items():
            if name and normalize_name(name) not in self.found:
                hint = did_you_mean(name, self.found.values()).strip() or "Name one of them."
                raise self.refusal(f"has no column {excerpt(name)}, which data.columns.{role} names", hint)

    def _candidate_columns(self, role: str) -> list[str]:
        """Return the normalized names of the columns that could play a role."""
        if role in self.mapped:
            assigned = self.mapped[role]
            if not assigned:
                return []
            return [normalize_name(assigned)]

        taken = _assigned_columns(self.mapped)
        free = [name for name in self.found if name not in taken]
        if role == "first":
            return [first for first, _ in _answer_pairs(free)]
        if role == "second":
            return [second for _, second in _answer_pairs(free)]
        if role == "winner":
            names = [name for name in _WINNER_NAMES if name in free]
        else:
            names = [name for name in ROLE_NAMES[role] if name in free]
        if role in names and role != "question":
            return [role]
        return names

    def _has_role(self, role: str) -> bool:
        """True if any column could play the role."""
        return bool(self._candidate_columns(role))

    def _column_for_role(self, role: str) -> str:
        """Return the column of a role that the file has. Refuse if several could play it."""
        candidates = self._candidate_columns(role)
        if len(candidates) > 1:
            fixes = " or ".join(override(f"data.columns.{role}", name) for name in candidates)
            raise self.refusal(f"is ambiguous: more than one column could be the {role}", f"Choose with {fixes}.")
        return candidates[0]

    def _prompt_columns(self) -> dict[str, str]:
        """Return the columns that make up the prompt, by role. A column of messages is not among them."""
        if self._has_role("prompt") and (self.mapped.get("prompt") or not self.mapped.get("question")):
            roles = ["prompt"]
            if self.mapped.get("input"):
                roles.append("input")
        elif self._has_role("question"):
            roles = ["question", "input"]
        elif self._candidate_columns("input") == ["input"]:
            return {"question": "input"}
        else:
            return {}
        return {role: self._column_for_role(role) for role in roles if self._has_role(role)}

    def _target_role(self) -> str | None:
        """Return the role that says what is trained on: chosen, winner, completion, messages or text.

        Return None if the file has none of them, and refuse if it could be read in two ways.
        """
        has_prompt = bool(self._prompt_columns()) or self._has_role("messages")
        is_present = {
            "chosen": self._has_role("chosen") or self._has_role("rejected"),
            "completion": self._has_role("completion") and has_prompt,
            "messages": self._has_role("messages"),
            "text": self._has_role("text"),
        }
        targets = [role for role in is_present if is_present[role]]
        is_ranked = all(self._has_role(role) for role in _RANKED_ROLES)

        # What the user assigned wins over what is found by name.
        if is_ranked and any(self.mapped.get(role) for role in _RANKED_ROLES):
            return "winner"
        for role in targets:
            if self.mapped.get(role):
                return role

        # A method that reads only prompts need not be asked which of several columns is the winner.
        is_clear = self.kind != "prompts" or all(len(self._candidate_columns(role)) == 1 for role in _RANKED_ROLES)
        if is_ranked and is_clear and targets in ([], ["messages"]):
            return "winner"

        if targets[:2] == ["chosen", "completion"]:
            if self._has_role("chosen") and self._candidate_columns("completion") == ["completion"]:
                raise self._two_layouts_refusal("chosen", "completion")
        elif targets[:2] == ["completion", "messages"] and self._prompt_columns():
            raise self._two_layouts_refusal("completion", "messages")
        elif targets == ["text"] and has_prompt:
            if self.kind == "prompts":
                return None
            raise self.refusal(
                "is ambiguous: its text may answer the prompt, or stand alone",
                "Choose with data.columns.completion=text or data.columns.text=text.",
            )
        return next(iter(targets), None)

    def _form_and_roles(self, target: str | None, *, has_prompt: bool) -> tuple[RowKind, list[str]]:
        """Return the richest kind of row that the file holds, and the roles of its answers and of what judges them."""
        if target == "chosen" and self._has_role("chosen") and self._has_role("rejected"):
            return "pairs", ["chosen", "rejected", "margin"]
        if target == "winner":
            return "pairs", [*_RANKED_ROLES, "margin"]

        if target == "messages":
            roles = ["label"]
        elif target == "completion" and (self.kind != "prompts" or len(self._candidate_columns("completion")) == 1):
            roles = ["completion", "label"]
        elif has_prompt:
            return "prompts", []
        else:
            raise self.refusal("has no known layout", f"Say which column is which, as in {self.suggest_override()}.")
        if self._has_role("label"):
            return "labels", roles
        return "completions", roles

    def _unread_winner_warning(self, columns: dict[str, str]) -> str | None:
        """Return a warning if columns such as output_1 and output_2 are a pair whose winner is ignored, else None."""
        sides = [columns.get("chosen", ""), columns.get("rejected", "")]
        if not _answer_pairs(sides) or not self._has_role("winner"):
            return None
        ranked = dict(zip(_RANKED_ROLES, [*sorted(sides), self._candidate_columns("winner")[0]], strict=True))
        rest = {role: name for role, name in self.mapped.items() if name and role not in ("chosen", "rejected")}
        return (
            f"{sides[0]} is taken as the better answer in every row. If the column {ranked['winner']} says which one "
            f"is, write {override('data.columns', rest | ranked)} instead."
        )

    def suggest_override(self) -> str:
        """Return an override of `data.columns` that may give the method the rows that it needs."""
        columns = self._guess_columns()

        # The prompt keeps the role that it was found under. As a `prompt`, a question would lose its chat template
        # and its `input`.
        prompt_role = "prompt"
        for role in (*self._prompt_columns(), "messages"):
            if self._has_role(role) or role == "question":
                prompt_role = role
                break
        if "prompt" in columns:
            columns = {prompt_role: columns.pop("prompt"), **columns}

        offer = override("data.columns", columns)
        if PLACEHOLDER in columns.values():
            offer += f", with your own name for each {PLACEHOLDER}"
        return offer

    def _guess_columns(self) -> dict[str, str]:
        """Return the likeliest column for each role that the method needs, with the prompt's first."""
        known = {
            role: next(iter(self._candidate_columns(role)), "") for role in _NEEDED_ROLES[self.kind or "completions"]
        }
        if known.get("prompt") == "":
            prompts = list(self._prompt_columns().values())
            if self._has_role("messages"):
                prompts.append(self._column_for_role("messages"))
            known["prompt"] = next(iter(prompts), "")

        spare = [name for name in self.found if name not in known.values() and name not in ROLE_NAMES]
        prose = [name for name in spare if is_prose(name, self.rows[0].get(self.found[name]))]
        columns = guess_columns(known, spare, prose)

        # Failing that, two spare columns and one that sounds like a verdict may be two answers and their winner.
        answers = [name for name in spare if not hints_at("winner", name)]
        verdicts = [name for name in self.found if hints_at("winner", name) and name not in known.values()]
        lacks_answer = any(name == PLACEHOLDER for role, name in columns.items() if role != "prompt")
        if known.get("prompt") and lacks_answer and len(answers) == 2 and len(verdicts) == 1:
            return {"prompt": known["prompt"], "first": answers[0], "second": answers[1], "winner": verdicts[0]}
        return columns

    def describe(self, cause: str) -> str:
        """Return a message made of the file's name, `cause` and a list of the file's columns."""
        return f"{self.file} {cause}. Its columns are {_list_columns(list(self.found.values()))}."

    def refusal(self, cause: str, fix: str) -> UnfitColumns:
        """Return an UnfitColumns error that gives the cause, the file's columns and the fix."""
        return UnfitColumns(f"{self.describe(cause)} {fix}")

    def _two_layouts_refusal(self, *roles: str) -> UnfitColumns:
        """Return the error for a file in which either of these roles could be what is trained on."""
        fixes = " or ".join(override(f"data.columns.{role}", self._candidate_columns(role)[0]) for role in roles)
        return self.refusal("is ambiguous: it fits two layouts", f"Choose with {fixes}.")


def _assigned_columns(mapped: RoleMap) -> set[str]:
    """Return the normalized names of the columns that the user gave a role."""
    return {normalize_name(name) for name in mapped.values() if name}


def _answer_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of answer columns whose names differ only in a suffix, such as response_a and response_b."""
    by_stem = defaultdict(list)
    for name in sorted(names):
        stem, side = split_side_suffix(name)
        if side and _ANSWER_STEM.fullmatch(stem):
            by_stem[stem].append(name)
    return [(sides[0], sides[1]) for sides in by_stem.values() if len(sides) == 2]


def _are_documents(rows: Sequence[Mapping[str, Any]]) -> bool:
    """True if each row's chat is one turn of the assistant's, which is how ms-swift writes raw text."""
    for row in rows:
        chat = row.get("messages")
        is_one_turn = isinstance(chat, list) and len(chat) == 1 and isinstance(chat[0], dict)
        if not is_one_turn or row["messages"][0].get("role") != "assistant":
            return False
    return True


def _methods_served_by(form: RowKind) -> list[str]:
    """Return the names of the methods that can train on a file of this form, the best suited first."""
    # One that needs a second model is the last resort.
    by_preference = sorted(METHODS, key=lambda name: hasattr(METHODS[name], "teacher"))
    names = []
    for kind in _SERVES[form]:
        names += [name for name in by_preference if METHODS[name].row_kind == kind]
    return names


def _list_columns(columns: Sequence[str]) -> str:
    """Return the first 20 column names joined by commas, for a message."""
    text = ", ".join(map(excerpt, columns[:20]))
    if len(columns) > 20:
        text += ", ..."
    return text
