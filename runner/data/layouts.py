"""Which column plays which role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runner.data.records import excerpt, plain_name
from runner.errors import Refusal, did_you_mean
from runner.group import RowKind

# The names that each role is found under. A role's own name wins over the others; two others are ambiguous.
NAMES = {
    "prompt": ("prompt",),
    "question": ("question", "instruction", "query", "problem"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation"),
    "chosen": ("chosen", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_response", "response_rejected"),
    "completion": ("completion", "answer", "response", "output", "solution"),
    "label": ("label", "kto_tag"),
    "margin": ("margin",),
    "text": ("text",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_CONTEXT = ("system", "history", "tools", "chat_template_kwargs")

# The row kinds that a file's richest form can be turned into.
SERVES: dict[RowKind, tuple[RowKind, ...]] = {
    "pairs": ("pairs", "labels", "completions", "prompts"),
    "labels": ("labels", "completions", "prompts"),
    "completions": ("completions", "prompts"),
    "text": ("text", "completions"),
    "prompts": ("prompts",),
}
_METHODS = {
    "pairs": "dpo, ipo, orpo, simpo, cpo, reward",
    "labels": "kto",
    "completions": "sft",
    "text": "pretrain",
    "prompts": "grpo, gdpo, rloo",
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
class Layout:
    form: RowKind
    columns: dict[str, str]  # role -> plain name; a row may lack those that only give context
    found: dict[str, str]  # plain name -> the file's spelling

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
    """Quoted for the shell, which would expand the braces."""
    values = {role: name if name.isidentifier() else f'"{excerpt(name)[1:-1]}"' for role, name in columns.items()}
    return "'data.columns={" + ",".join(f"{role}:{name}" for role, name in values.items()) + "}'"


@dataclass
class _Detector:
    file: str
    found: dict[str, str]
    mapped: Mapped
    kind: RowKind | None

    def refuse(self, cause: str, fix: str) -> Refusal:
        return Refusal(f"{self.file} {cause}. Its columns are {_listed(list(self.found.values()))}. {fix}")

    def candidates(self, role: str) -> list[str]:
        if role in self.mapped:
            return [plain_name(name)] if (name := self.mapped[role]) else []
        taken = {plain_name(name) for name in self.mapped.values() if name}
        names = [name for name in NAMES[role] if name in self.found and name not in taken]
        return [role] if role in names and role != "question" else names

    def has(self, role: str) -> bool:
        return bool(self.candidates(role))

    def column(self, role: str) -> str:
        first, *others = self.candidates(role)
        if others:
            fixes = " or ".join(f"data.columns.{role}={name}" for name in (first, *others))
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
        bodies = [role for role in ("chosen", "completion", "messages", "text") if present[role]]
        if named := [role for role in bodies if self.mapped.get(role)]:
            return named[0]
        rivals = None
        if bodies[:2] == ["chosen", "completion"] and self.candidates("completion") == ["completion"]:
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
            fixes = " or ".join(f"data.columns.{role}={self.candidates(role)[0]}" for role in rivals if self.has(role))
            raise self.refuse("is ambiguous: it fits two layouts", f"Choose with {fixes}.")
        return bodies[0] if bodies else None

    def suggestion(self) -> str:
        roles = _NEEDS[self.kind or "completions"]
        guess = {role: (self.candidates(role) or [""])[0] for role in roles}
        if "prompt" in guess and not guess["prompt"]:
            guess["prompt"] = next(iter(self.prompt().values()), "")
        spare = [name for name in self.found if name not in guess.values() and name not in NAMES]
        missing = [role for role in roles if not guess[role]]
        # Only as many spare columns as roles make an order worth suggesting.
        guess |= dict(zip(missing, spare, strict=True)) if len(spare) == len(missing) else {}
        return _override({role: name or "COLUMN" for role, name in guess.items()})

    def layout(self) -> Layout:
        for role, name in self.mapped.items():
            if name and plain_name(name) not in self.found:
                hint = did_you_mean(name, self.found.values()).strip() or "Name one of them."
                raise self.refuse(f"has no column {excerpt(name)}, which data.columns.{role} names", hint)
        body, columns = self.body(), self.prompt()
        form: RowKind = "prompts"
        if body == "text":
            return Layout("text", {"text": self.column("text")}, self.found)
        if self.has("messages") and (body == "messages" or not columns or self.mapped.get("messages")):
            columns = {"messages": self.column("messages")}
        if body == "chosen" and self.has("chosen") and self.has("rejected"):
            form, roles = "pairs", ["chosen", "rejected", "margin"]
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
        return Layout(form, {**columns, **{r: r for r in late if r not in columns and r not in taken}}, self.found)


def detect(file: str, columns: Sequence[str], mapped: Mapped, kind: RowKind | None) -> Layout:
    """The layout of a file with these columns, which must serve `kind` unless that is None."""
    detector = _Detector(file, {plain_name(column): column for column in columns}, mapped, kind)
    layout = detector.layout()
    if kind is not None and kind not in SERVES[layout.form]:
        methods = ", ".join(_METHODS[served] for served in SERVES[layout.form])
        raise detector.refuse(
            f"holds {layout.title}, but this method needs {_FORMS[kind]}",
            f"It can serve rl_method={methods}. If the columns go by other names, write {detector.suggestion()}.",
        )
    for role, name in mapped.items():
        if name and plain_name(name) not in layout.columns.values():
            raise detector.refuse(
                f"holds {layout.title}, a layout with no use for data.columns.{role}",
                "Remove that key, or set the roles that are not meant to null.",
            )
    return layout
