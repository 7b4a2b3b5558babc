"""Which column plays which role."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.core.errors import Refusal, did_you_mean
from runner.core.group import RowKind
from runner.core.overrides import override
from runner.core.wording import excerpt
from runner.data.layouts.judgement import stem_and_side
from runner.data.layouts.suggestion import guess, hints_at, is_prose
from runner.data.layouts.turns import MEDIA
from runner.data.records import plain_name
from runner.methods.registry import METHODS

# The names that each role is found under. A role's own name wins over the others; two others are ambiguous.
NAMES = {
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
_WINNERS = ("winner", "preference", "preferred", "better", "better_response_id", "choice", "vote", "label")
_ANSWER = re.compile(
    r"(.*_)?(output|response|answer|completion|reply|conversation|text|summary|option|candidate|generation)"
)
_RANKED = ("first", "second", "winner")
_CONTEXT = ("system", "history", "tools", "chat_template_kwargs")

# The row kinds that a file's richest form can be turned into.
SERVES: dict[RowKind, tuple[RowKind, ...]] = {
    "pairs": ("pairs", "labels", "completions", "prompts"),
    "labels": ("labels", "completions", "prompts"),
    "completions": ("completions", "prompts"),
    "text": ("text", "completions"),
    "prompts": ("prompts",),
}
_NEEDS = {
    "pairs": ("prompt", "chosen", "rejected"),
    "labels": ("prompt", "completion", "label"),
    "completions": ("prompt", "completion"),
    "text": ("text",),
    "prompts": ("prompt",),
}
_FORMS = {
    "pairs": "preference pairs",
    "labels": "labelled completions",
    "completions": "prompts with completions",
    "text": "raw text",
    "prompts": "prompts only",
}

Mapped = Mapping[str, str | None]


@dataclass(frozen=True)
class ColumnLayout:
    """What a file's rows hold, and in which columns."""

    form: RowKind
    columns: dict[str, str]  # role -> plain name; a row may lack those that only give context
    found: dict[str, str]  # plain name -> the file's spelling
    media: tuple[str, ...] = ()  # the columns that a row must not fill
    warning: str | None = None

    @property
    def title(self) -> str:
        return "conversations" if self.form == "completions" and "messages" in self.columns else _FORMS[self.form]

    def __str__(self) -> str:
        present = {role: name for role, name in self.columns.items() if name in self.found}
        used = [role if name == role else f"{role} from {excerpt(self.found[name])}" for role, name in present.items()]
        others = _listed([spelled for name, spelled in self.found.items() if name not in present.values()])
        return f"{self.title} ({', '.join(used)})" + (f"; other columns: {others}" if others else "")


def known_names(mapped: Mapped) -> set[str]:
    return {name for names in NAMES.values() for name in names} | {plain_name(n) for n in mapped.values() if n}


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(map(excerpt, columns[:20])) + (", ..." if len(columns) > 20 else "")


def _override(columns: Mapping[str, str]) -> str:
    return override("data.columns", dict(columns))


class UnfitColumns(Refusal):
    """The file can be read, but its columns do not give the rows that were asked for."""


class UnfitMethod(UnfitColumns):
    """The file has a known layout, which only other methods can train on."""

    cause = ""  # the message without its advice to choose such a method


@dataclass
class _Detector:
    file: str
    found: dict[str, str]
    mapped: Mapped
    kind: RowKind | None
    rows: Sequence[Mapping[str, Any]]  # the file's first

    def describe(self, cause: str) -> str:
        """Return the cause of a refusal as a sentence about the file, followed by the file's columns."""
        return f"{self.file} {cause}. Its columns are {_listed(list(self.found.values()))}."

    def refuse(self, cause: str, fix: str) -> UnfitColumns:
        return UnfitColumns(f"{self.describe(cause)} {fix}")

    def candidates(self, role: str) -> list[str]:
        if role in self.mapped:
            return [plain_name(name)] if (name := self.mapped[role]) else []
        taken = {plain_name(name) for name in self.mapped.values() if name}
        free = [name for name in self.found if name not in taken]
        if role in ("first", "second"):
            return [pair[role == "second"] for pair in _twins(free)]
        names = [name for name in (_WINNERS if role == "winner" else NAMES[role]) if name in free]
        return [role] if role in names and role != "question" else names

    def has(self, role: str) -> bool:
        return bool(self.candidates(role))

    def column(self, role: str) -> str:
        first, *others = self.candidates(role)
        if others:
            fixes = " or ".join(override(f"data.columns.{role}", name) for name in (first, *others))
            raise self.refuse(f"is ambiguous: more than one column could be the {role}", f"Choose with {fixes}.")
        return first

    def prompt(self) -> dict[str, str]:
        if self.has("prompt") and (self.mapped.get("prompt") or not self.mapped.get("question")):
            roles = ["prompt", "input"] if self.mapped.get("input") else ["prompt"]
        elif self.has("question"):
            roles = ["question", "input"]
        elif self.candidates("input") == ["input"]:
            return {"question": "input"}
        else:
            return {}
        return {role: self.column(role) for role in roles if self.has(role)}

    def body(self) -> str | None:
        """The role whose column holds what is trained on."""
        has_prompt = bool(self.prompt()) or self.has("messages")
        present = {
            "chosen": self.has("chosen") or self.has("rejected"),
            "completion": self.has("completion") and has_prompt,
            "messages": self.has("messages"),
            "text": self.has("text"),
        }
        is_ranked = all(map(self.has, _RANKED))
        if is_ranked and any(map(self.mapped.get, _RANKED)):
            return "winner"
        bodies = [role for role in ("chosen", "completion", "messages", "text") if present[role]]
        if named := [role for role in bodies if self.mapped.get(role)]:
            return named[0]
        # A method that reads only prompts need not be asked which of several columns is the winner.
        is_clear = self.kind != "prompts" or all(len(self.candidates(role)) == 1 for role in _RANKED)
        if is_ranked and is_clear and bodies in ([], ["messages"]):
            return "winner"
        rivals = None
        if (
            bodies[:2] == ["chosen", "completion"]
            and self.candidates("completion") == ["completion"]
            and self.has("chosen")
        ):
            rivals = ("chosen", "completion")
        elif bodies[:2] == ["completion", "messages"] and self.prompt():
            rivals = ("completion", "messages")
        elif bodies == ["text"] and has_prompt:
            if self.kind == "prompts":
                return None
            raise self.refuse(
                "is ambiguous: its text may answer the prompt, or stand alone",
                "Choose with data.columns.completion=text or data.columns.text=text.",
            )
        if rivals:
            fixes = " or ".join(
                override(f"data.columns.{role}", self.candidates(role)[0]) for role in rivals if self.has(role)
            )
            raise self.refuse("is ambiguous: it fits two layouts", f"Choose with {fixes}.")
        return bodies[0] if bodies else None

    def suggestion(self) -> str:
        roles = _NEEDS[self.kind or "completions"]
        known = {role: (self.candidates(role) or [""])[0] for role in roles}
        if "prompt" in known and not known["prompt"]:
            known["prompt"] = next(
                iter(self.prompt().values()), "" if not self.has("messages") else self.column("messages")
            )
        spare = [name for name in self.found if name not in known.values() and name not in NAMES]
        answers = [name for name in spare if not hints_at("winner", name)]
        judges = [name for name in self.found if hints_at("winner", name) and name not in known.values()]
        columns = guess(known, spare, [name for name in spare if is_prose(name, self.rows[0].get(self.found[name]))])
        is_open = "COLUMN" in [name for role, name in columns.items() if role != "prompt"]
        if known.get("prompt") and is_open and len(answers) == 2 and len(judges) == 1:
            columns = {"prompt": known["prompt"], **dict(zip(_RANKED, [*answers, *judges], strict=True))}
        # As a `prompt`, a question would lose its chat template and its `input`.
        own = next((role for role in (*self.prompt(), "messages") if self.has(role) or role == "question"), "prompt")
        offer = _override({own if role == "prompt" else role: name for role, name in columns.items()})
        return offer + (", with your own name for each COLUMN" if "COLUMN" in columns.values() else "")

    def layout(self) -> ColumnLayout:
        for role, name in self.mapped.items():
            if name and plain_name(name) not in self.found:
                hint = did_you_mean(name, self.found.values()).strip() or "Name one of them."
                raise self.refuse(f"has no column {excerpt(name)}, which data.columns.{role} names", hint)
        body, columns = self.body(), self.prompt()
        form: RowKind = "prompts"
        if body == "text" or (body == "messages" and self.kind != "prompts" and _are_documents(self.rows)):
            return ColumnLayout("text", {"text": self.column(body)}, self.found)
        # ms-swift puts a rejected answer beside a row that is laid out for SFT.
        stand_in = next(filter(self.has, ("completion", "messages")), None)
        if body == "chosen" and stand_in and not self.has("chosen") and "chosen" not in self.mapped:
            mapped = {**self.mapped, "chosen": self.column(stand_in), stand_in: None}
            return replace(self, mapped=mapped).layout()
        if self.has("messages") and (body == "messages" or not columns or self.mapped.get("messages")):
            columns = {"messages": self.column("messages")}
        if body == "chosen" and self.has("chosen") and self.has("rejected"):
            form, roles = "pairs", ["chosen", "rejected", "margin"]
        elif body == "winner":
            form, roles = "pairs", [*_RANKED, "margin"]
        elif body == "messages":
            form, roles = "labels" if self.has("label") else "completions", ["label"]
        elif body == "completion" and (self.kind != "prompts" or len(self.candidates("completion")) == 1):
            form, roles = "labels" if self.has("label") else "completions", ["completion", "label"]
        elif columns:
            roles = []
        else:
            raise self.refuse("has no known layout", f"Say which column is which, as in {self.suggestion()}.")
        columns |= {role: self.column(role) for role in (*roles, *_CONTEXT) if self.has(role)}
        # These may first appear far down a JSON file.
        late = [*_CONTEXT, *(["input"] if "question" in columns else []), *roles[-1:]]
        taken = {*columns.values(), *self.mapped}
        columns |= {role: role for role in late if role not in columns and role not in taken}
        media = (
            self.candidates("images") if "images" in self.mapped else [n for n in MEDIA if n not in columns.values()]
        )
        return ColumnLayout(form, columns, self.found, tuple(media), self.unread_winner(columns))

    def unread_winner(self, columns: dict[str, str]) -> str | None:
        sides = [columns.get("chosen", ""), columns.get("rejected", "")]
        if not _twins(sides) or not self.has("winner"):
            return None
        ranked = dict(zip(_RANKED, [*sorted(sides), self.candidates("winner")[0]], strict=True))
        rest = {role: name for role, name in self.mapped.items() if name and role not in ("chosen", "rejected")}
        return (
            f"{sides[0]} is taken as the better answer in every row. If the column {ranked['winner']} says which one "
            f"is, write {_override(rest | ranked)} instead."
        )


def _twins(names: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of names such as response_a and response_b."""
    by_stem = defaultdict(list)
    for name in sorted(names):
        stem, side = stem_and_side(name)
        if side and _ANSWER.fullmatch(stem):
            by_stem[stem].append(name)
    return [(each[0], each[1]) for each in by_stem.values() if len(each) == 2]


def _are_documents(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Whether each row's chat is one turn of the assistant's, which is how ms-swift writes raw text."""
    chats = [row.get("messages") for row in rows]
    return all(
        isinstance(c, list) and [isinstance(t, dict) and t.get("role") for t in c] == ["assistant"] for c in chats
    )


def detect(file: str, rows: Sequence[Mapping[str, Any]], mapped: Mapped, kind: RowKind | None) -> ColumnLayout:
    """The layout of a file that starts with these rows, which must serve `kind` unless that is None."""
    found = {plain_name(column): column for row in rows for column in row}
    detector = _Detector(file, found, mapped, kind, rows)
    layout = detector.layout()
    if kind is not None and kind not in SERVES[layout.form]:
        # One that needs a second model is the last resort.
        known = sorted(METHODS.items(), key=lambda each: hasattr(each[1], "teacher"))
        methods = ", ".join(name for served in SERVES[layout.form] for name, m in known if m.row_kind == served)
        cause = detector.describe(f"holds {layout.title}, but this method needs {_FORMS[kind]}")
        fix = f"It can serve rl_method={methods}. If the columns go by other names, write {detector.suggestion()}."
        refusal = UnfitMethod(f"{cause} {fix}")
        refusal.cause = cause
        raise refusal
    for role, name in mapped.items():
        if name and plain_name(name) not in (*layout.columns.values(), *layout.media):
            raise detector.refuse(
                f"holds {layout.title}, a layout with no use for data.columns.{role}",
                "Remove that key, or set the roles that are not meant to null.",
            )
    return layout
