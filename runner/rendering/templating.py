"""A tokenizer's chat template: applying it, and what probing shows of its habits."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any

from runner.core.errors import RowError
from runner.data.layouts.turns import Turn, calls
from runner.rendering.content import Continued, Parts, Structured
from runner.rendering.last_thought import LastThought, thought_format
from runner.rendering.tokenizer import MARKUP_TOKENS, call_end_ids, turn_end_ids

# For templates that print the date, as tokens must not depend on the day. Llama 3 falls back on this one.
_TODAY = datetime(2024, 7, 26)
# Only plain data can be passed to a template, so a macro stands in for the function.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_TODAY.strftime(f'%{code}')}')" for code in "aAbBcdDeFHIjmMpSTwxXyYzZ")
    + " | replace('%-d', '26') | replace('%-m', '7') }}{% endmacro %}\n"
)
# Tags around reasoning, which data spells out inside an answer.
THINKING_TAG = re.compile(r"think|thought|reason|<\|channel>|<channel\|>", re.IGNORECASE)
_TAG = re.compile(r"<[^<>\s'\"]{1,40}>|\[/?[A-Z_]{2,40}\]|(?<!<)/(?:no_?)?think\b|/system_override")
# A model's generation config stops at these, whether or not its template writes them.
_OTHER_STOP = re.compile(r"end.?of.?(text|turn|sentence)|\beo[mst](_id)?\b", re.IGNORECASE)

_SYSTEM, _USER = {"role": "system", "content": "System7"}, {"role": "user", "content": "User7"}
_ANSWER, _NEXT = {"role": "assistant", "content": "Answer7"}, {"role": "user", "content": "Next7"}
_RESULT = {"role": "tool", "content": "Result7", "name": "probe", "tool_call_id": "probe1234"}


def probe_call(name: str = "probe", identifier: str = "probe1234") -> Turn:
    call = {"id": identifier, "type": "function", "function": {"name": name, "arguments": {"key": "Argument7"}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text)))) or "(?!)")


class ChatTemplate:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], *, keeps_last_thought: bool = False) -> None:
        """`arguments` go to the template with every chat.

        With `keeps_last_thought`, a finished chat has its last turn's reasoning even if the template drops it.
        """
        self._tokenizer, self._arguments = tokenizer, arguments
        self.control_tokens = tuple(token for token in tokenizer.get_added_vocab() if token.strip())
        self.control = any_of(self.control_tokens)
        templates = tokenizer.chat_template or ""
        self.source: str = templates if isinstance(templates, str) else "".join(templates.values())
        self._forms: dict[str, set[str]] = {}
        tags = thought_format(self.source)
        self.knows_thoughts = tags is not None
        self._last_thought = LastThought(tags, self._as_it_is) if tags and keeps_last_thought else None
        # A template that prints only lists of parts shows its end of a turn to no other probe.
        own_end = tokenizer.convert_tokens_to_ids(self._after_answer[:1])
        ends = [tokenizer.eos_token_id, *turn_end_ids(tokenizer), *own_end, *call_end_ids(tokenizer)]
        # Without model.stop_tokens, which are part of an answer's text.
        self.stop_ids = list(dict.fromkeys(ends))
        self.call_end: str = "".join(tokenizer.convert_ids_to_tokens(call_end_ids(tokenizer)))
        self.stops = tuple(tokenizer.convert_ids_to_tokens(self.stop_ids))

    def text(self, turns: list[Turn], arguments: Mapping[str, Any], *, to_answer: bool = False) -> str:
        if self._last_thought and turns and not to_answer:
            return self._last_thought.text(turns, arguments)
        return self._as_it_is(turns, arguments, to_answer)

    def _as_it_is(self, turns: list[Turn], arguments: Mapping[str, Any], to_answer: bool) -> str:
        return self._apply([*map(self._shown, turns)], {**arguments, "add_generation_prompt": to_answer})

    def continued(self, turns: list[Turn], arguments: Mapping[str, Any]) -> str:
        """A chat whose last turn the model is to go on with."""
        return self._apply([*map(self._shown, turns)], {**arguments, "continue_final_message": True})

    def accepts(self, turns: list[Turn], arguments: Mapping[str, Any]) -> bool:
        try:
            return bool(self.text(turns, arguments))
        except RowError:
            return False

    def mentions(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.source) is not None

    def without_stops(self, text: str) -> str:
        """The terminator is the template's or the encoder's to add."""
        if isinstance(text, Parts) and text.texts:
            return text.with_texts([*text.texts[:-1], self.without_stops(text.texts[-1])])
        # An answer may end in any number of stops, so this moves an index and copies the text once.
        end = len(text)
        while True:
            bare_end = end
            while bare_end and text[bare_end - 1].isspace():
                bare_end -= 1
            stop = next((stop for stop in self.stops if text.endswith(stop, 0, bare_end)), None)
            if stop is None:
                return text if end == len(text) else text[:end]
            end = bare_end - len(stop)

    @cached_property
    def _after_answer(self) -> list[str]:
        return self.control.findall(self._probe([_USER, _ANSWER]).partition("Answer7")[2])

    @property
    def closes_by_opening(self) -> bool:
        """Whether a turn ends only with the token that opens the next, as in GLM."""
        return not self._after_answer

    @cached_property
    def frame(self) -> frozenset[str]:
        """The tokens that open and close turns. Tags that belong inside a message are not among them."""
        tokenizer, find = self._tokenizer, self.control.findall
        found = {*self.stops, tokenizer.bos_token, tokenizer.pad_token}
        found |= {token for token in self.control_tokens if _OTHER_STOP.search(token)}
        opening, _, turns = self._probe([_USER, _ANSWER, _NEXT]).partition("User7")
        before, _, after = self._probe([_SYSTEM, _USER]).partition("System7")
        # A default system text may speak of other tags, so only the tokens at its edges count.
        found |= {*find(turns), *find(opening)[:1], *find(before)[-1:]}
        found |= {token for token in find(after) if "system" in token.lower()}
        own = self._probe([_USER, probe_call()]).partition("Argument7")[2].rstrip()
        rest = self._probe([_USER, probe_call(), _RESULT], to_answer=True).partition("Argument7")[2]
        before, _, after = rest.removeprefix(own).partition("Result7")
        found |= {*(find(before)[:1] if rest.startswith(own) else ()), *find(after)[-1:]}
        found -= set(tokenizer.init_kwargs.get(MARKUP_TOKENS, []))
        is_tag = re.compile(r"\W").search
        return frozenset(t for t in found if t in self.control_tokens and is_tag(t) and not THINKING_TAG.search(t))

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """What the template may look for inside a message."""
        return any_of({*_TAG.findall(self.source), "<think>", "</think>"})

    def _apply(self, turns: list[Turn], arguments: Mapping[str, Any]) -> str:
        given = {**self._arguments, **arguments}
        try:
            if "strftime_now" in (template := self._tokenizer.get_chat_template(tools=given.get("tools"))):
                given["chat_template"] = _FIXED_CLOCK + template
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **given))
        # A template is a program, and can raise anything.
        except Exception as error:
            if isinstance(error, TypeError) and (spelled := [*map(_with_spelled_arguments, turns)]) != turns:
                return self._apply(spelled, arguments)
            cause = " ".join(str(error).split()).rstrip(".")[:300]
            raise Rejected(cause) from None

    def _probe(self, turns: list[Turn], *, to_answer: bool = False) -> str:
        try:
            return self.text(turns, {}, to_answer=to_answer)
        except RowError:
            return ""

    def _shown(self, turn: Turn) -> Turn:
        """With its content in the row's own form if the template reads that, or else in one that it does read."""
        content, forms = turn["content"], self._forms_of(turn["role"])
        if isinstance(content, Structured) and "object" in forms:
            return {**turn, "content": content.value}
        if isinstance(content, Parts) and not isinstance(content, Continued) and content.texts and "parts" in forms:
            return {**turn, "content": _listed(content.texts)}
        return {**turn, "content": _listed([content])} if "one part" in forms and "text" not in forms else turn

    def _forms_of(self, role: str) -> set[str]:
        if role not in self._forms:
            contents = {"text": "One7 Two7", "one part": _listed(["One7 Two7"]), "parts": _listed(["One7", "Two7"])}
            tried = {**contents, "object": {"One7": "Two7"}} if role == "tool" else contents
            self._forms[role] = {form for form, content in tried.items() if self._prints(role, content)}
        return self._forms[role]

    def _prints(self, role: str, content: Any) -> bool:
        user = _USER if role == "user" else self._shown(_USER)
        before = {"assistant": [user], "tool": [user, probe_call()]}.get(role, [])
        turn = {**(_RESULT if role == "tool" else {}), "role": role, "content": content}
        try:
            text = self._apply([*before, turn, *([user] if role == "system" else [])], {})
        except RowError:
            return False
        # A template that expects a string prints anything else in Python's spelling, or dumps the list of parts.
        return "One7" in text and "Two7" in text and not re.search(r"""'One7|"text": ?"One7""", text)


class Rejected(RowError):
    """The template raised an error."""

    def __init__(self, cause: str, fix: str = "Change the row or model.chat_template") -> None:
        super().__init__(f"the chat template rejects it ({cause}). {fix}")
        self.cause = cause


def _listed(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_spelled_arguments(turn: Turn) -> Turn:
    """For templates that join a tool call's arguments to a string."""
    spelled = []
    for call in calls(turn):
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        spelled.append({**call, "function": {**call["function"], "arguments": text}})
    return {**turn, "tool_calls": spelled} if spelled else turn
