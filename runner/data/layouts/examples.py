"""A row of any layout, as a prompt with its answers."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from runner.core.errors import RowError
from runner.core.group import RowKind
from runner.core.json_values import from_json, too_deep
from runner.core.prompt import split_key
from runner.core.wording import excerpt
from runner.data.layouts.detection import NAMES, ColumnLayout
from runner.data.layouts.judgement import label_of, margin_of, winner_of
from runner.data.layouts.transcripts import (
    split_at_last_request,
    split_last_answer,
    split_shared_text,
    split_transcripts,
)
from runner.data.layouts.turns import ONLY_TEXT, check_turn_count, text_of, transcript_turns, turns_of
from runner.data.readers.delimited import cell_value
from runner.data.records import plain_name
from runner.rendering.messages import (
    Message,
    Role,
    TextOrMessages,
    as_plain,
    is_continued,
)
from runner.rendering.tool_schemas import tools_of
from runner.specs.data import SourceSpec
from runner.specs.rendering import RESERVED_TEMPLATE_ARGUMENTS

_SPELLED_REQUEST = re.compile(r'\s*\{\s*"messages"\s*:\s*\[\s*\{')
_FILLED_JSON = re.compile(r"""\s*\[?\s*\{\s*["']""")


@dataclass(frozen=True)
class Example:
    """The prompt and the answers are all strings or all turns. Raw text is the one answer to an empty prompt."""

    form: RowKind
    prompt: TextOrMessages
    answers: list[TextOrMessages]
    key: int  # equal for rows that share a prompt
    label: bool | None = None
    margin: float | None = None
    template_arguments: dict[str, Any] = field(default_factory=dict)
    extras: bytes = b"{}"  # JSON
    continues: bool = False  # the answers go on with the prompt's last turn
    is_tie: bool = False
    # Of raw text that came as a message: that message's weights other than 0 and 1, by key.
    text_fractions: dict[str, float] = field(default_factory=dict)

    @property
    def flaw(self) -> str | None:
        """Why the row teaches nothing, if so."""
        if self.is_tie:
            return "neither answer is the better one"
        for answer in self.answers:
            if isinstance(answer, str) and not answer.strip():
                return "the text is empty" if self.form == "text" else "a completion is empty"
            if isinstance(answer, list) and all(turn.says_nothing for turn in answer if turn.is_assistant):
                return "a completion is empty" if answer else "there is no assistant turn to learn from"
        return "chosen equals rejected" if len(self.answers) == 2 and self.answers[0] == self.answers[1] else None

    @property
    def fractions(self) -> dict[str, float]:
        """Return the weights other than 0 and 1 anywhere in the row's turns, by key."""
        found = dict(self.text_fractions)
        for text in (self.prompt, *self.answers):
            if isinstance(text, list):
                for turn in text:
                    found |= turn.fractional_weights()
        return found


@dataclass(frozen=True)
class Parser:
    layout: ColumnLayout
    spec: SourceSpec
    has_template: bool
    prompts_only: bool

    def parse(self, row: dict[str, Any]) -> Example:
        by_name = {plain_name(name): value for name, value in row.items()}
        if len(by_name) < len(row):
            raise RowError("two of its columns differ only in case or spaces. Rename one")
        values = {role: by_name[name] for role, name in self.layout.columns.items() if name in by_name}
        # An empty cell of a pandas table becomes NaN.
        values = {role: None if role != "margin" and _is_nan(value) else value for role, value in values.items()}
        if self.layout.form == "text":
            text, fractions = _document(self._required(values, "text"))
            return Example(
                "text", "", [text], _key(text), extras=self._extras(row, "", "text"), text_fractions=fractions
            )
        if media := next((name for name in self.layout.media if _is_filled(by_name.get(name))), None):
            raise RowError(f"it has {media}. {ONLY_TEXT}. To train on the text alone, set data.columns.images=null")
        values, is_tie = self._ranked(unwrapped(values))
        values = _with_spelled_turns(values)
        prompt, answers = self._texts(values)
        if not (prompt.strip() if isinstance(prompt, str) else any(not turn.says_nothing for turn in prompt)):
            raise RowError("the prompt is empty. Fill it in")
        key = _key(_up_to_request(prompt, answers[0]) if self._is_conversation and answers else prompt)
        if self.prompts_only and self._is_conversation and isinstance(prompt, list) and isinstance(answers[0], list):
            prompt = split_last_answer(prompt + answers[0])[0]
        arguments = template_arguments(values) if isinstance(prompt, list) else {}
        for role in ("tools", "chat_template_kwargs") if isinstance(prompt, str) else ():
            if _FILLED_JSON.match(str(values.get(role))):
                raise RowError(f"{role} needs a chat template. Set data.as_chat=true, or data.columns.{role}=null")
        extras = self._extras(row, prompt, "prompt")
        continues = self._continues(values, prompt)
        if self.prompts_only:
            return Example("prompts", prompt, [], key, template_arguments=arguments, extras=extras, continues=continues)
        if self.layout.form == "completions" and values.get("label") is not None:
            raise RowError("it has a label, but the file's first rows have none. Label every row or none")
        label = label_of(self._required(values, "label")) if self.layout.form == "labels" else None
        margin = margin_of(values.get("margin"))
        return Example(self.layout.form, prompt, answers, key, label, margin, arguments, extras, continues, is_tie)

    def _ranked(self, values: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """With the better of two answers as the chosen one, and whether they tie."""
        if "winner" not in self.layout.columns:
            return values, False
        sides, winner = ["first", "second"], None
        answers = [values.get(side) if self.prompts_only else self._required(values, side) for side in sides]
        if not self.prompts_only:
            names = [self.layout.columns[side] for side in sides]
            winner = winner_of(self._required(values, "winner"), names, self.spec.winner_values)
        return {**values, "chosen": answers[winner or 0], "rejected": answers[not winner]}, winner is None

    def _continues(self, values: dict[str, Any], prompt: TextOrMessages) -> bool:
        """Only a `prompt` column can end in an answer's opening. In a transcript, that turn is finished."""
        if (
            isinstance(prompt, str)
            or not is_continued(prompt)
            or not isinstance(given := values.get("prompt"), list | dict)
        ):
            return False
        return turns_of(given, "user", "the prompt")[-1:] == prompt[-1:] and prompt[-1].is_switched_on

    @property
    def _is_conversation(self) -> bool:
        return self.layout.form == "completions" and "completion" not in self.layout.columns

    def _required(self, values: dict[str, Any], role: str) -> Any:
        if values.get(role) is None:
            name = excerpt(self.layout.found.get(self.layout.columns.get(role, role), role))
            raise RowError(f"the column {name} is missing or null. Fill it in")
        return values[role]

    def _extras(self, row: dict[str, Any], prompt: TextOrMessages, own_role: str) -> bytes:
        others = {name: value for name, value in row.items() if plain_name(name) != own_role}
        # A reward that takes `answer` also finds a column headed "Answer".
        others |= {plain_name(name): value for name, value in others.items()}
        try:
            return json.dumps({**others, "prompt": as_plain(prompt)}, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise RowError("it holds half of a surrogate pair, such as a cut emoji. Remove it") from None

    def _texts(self, values: dict[str, Any]) -> tuple[TextOrMessages, list[TextOrMessages]]:
        columns = self.layout.columns
        source = next((role for role in ("messages", "prompt", "question") if role in columns), None)
        roles = ["chosen", "rejected"] if self.layout.form == "pairs" else ["completion"] * ("completion" in columns)
        if self.prompts_only and source and not any(_looks_like_turns(values.get(role)) for role in roles):
            roles = []
        answers: dict[str, Any] = {role: self._required(values, role) for role in roles}
        prompt = self._required(values, source) if source else None
        if source == "messages" and isinstance(prompt, str):
            prompt = transcript_turns(prompt) or from_json(prompt, "messages") or []
        system = "" if values.get("system") is None else text_of(values["system"], "the system prompt")
        history = _history_turns(from_json(values.get("history"), "the history") or [])
        extra_input = "" if values.get("input") is None else text_of(values["input"], "the input")
        if extra_input.strip():
            prompt = f"{text_of(prompt, 'the question')}{self.spec.input_separator}{extra_input}"
        if any(isinstance(value, list | dict) for value in (prompt, *answers.values())):
            return self._chat(prompt, answers, system, history)

        texts = [text_of(answer, role) for role, answer in answers.items()]
        transcripts = [transcript_turns(text) for text in texts] if len(texts) == 2 else [None]
        if all(transcripts) and prompt is not None and not _is_within(text_of(prompt, "the prompt"), texts[0]):
            transcripts = [None]  # The prompt asks for a dialogue.
        has_turn_columns = any(columns.get(role) in self.layout.found for role in ("question", "system", "history"))
        implies_chat = has_turn_columns or system or history or (all(transcripts) and self.has_template)
        if implies_chat if self.spec.as_chat is None else self.spec.as_chat:
            if all(transcripts):
                return self._chat(prompt, dict(zip(roles, transcripts, strict=True)), system, history)
            if prompt is None:
                raise RowError("it has no prompt to make a user's turn of. Add one, or set data.as_chat=false")
            return self._chat(prompt, answers, system, history)
        if history:
            raise RowError("a history needs chat turns. Remove data.as_chat=false")
        if prompt is None or all(transcripts):
            prompt, texts = split_shared_text(texts, all(transcripts))
        prompt = text_of(prompt, "the prompt")
        return (f"{system}\n\n{prompt}" if system.strip() else prompt), list(texts)

    def _chat(
        self, prompt: Any, answers: dict[str, Any], system: str, history: list[Message]
    ) -> tuple[TextOrMessages, list[TextOrMessages]]:
        in_messages = "messages" in self.layout.columns
        turns = [] if prompt is None else turns_of(prompt, "user", "messages" if in_messages else "the prompt")
        replies = [turns_of(answer, "assistant", role) for role, answer in answers.items()]
        if replies and all(reply and not reply[0].is_assistant for reply in replies):
            turns, replies = split_transcripts(turns, replies)
        elif not turns and len(replies) == 2 and replies[0] and not replies[0][0].is_assistant:
            turns, replies[0] = split_at_last_request(replies[0])
        elif in_messages and not replies and self.layout.form == "labels":
            turns, last = split_last_answer(turns)
            replies = [last]
        elif self._is_conversation:
            first = next((i for i, turn in enumerate(turns) if i and turn.is_assistant and turn.is_switched_on), None)
            turns, replies = (turns, [[]]) if first is None else (turns[:first], [turns[first:]])
        if any(reply and not reply[0].is_assistant for reply in replies):
            raise RowError("an answer starts with a turn that is not the assistant's. Move that turn to the prompt")
        opening = turns[:1] if turns and turns[0].role == "system" else []
        if system.strip() and opening and opening[0].text != system:
            raise RowError("it has both a system column and another system turn. Keep one")
        given = [Message("system", system)] if system.strip() else opening
        context = [*given, *history, *turns[len(opening) :]]
        check_turn_count(len(context) + max(map(len, replies), default=0))
        return context, list(replies)

    def for_prompts(self) -> "Parser":
        return replace(self, prompts_only=True)


def _looks_like_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _with_spelled_turns(values: dict[str, Any]) -> dict[str, Any]:
    """Data that went through a CSV file has its lists of turns as strings, whatever its format is now."""
    parsed = {}
    for role in ("messages", "prompt", "chosen", "rejected", "completion"):
        if isinstance(text := values.get(role), str) and text.startswith("["):
            with suppress(RowError):
                if isinstance(turns := cell_value(text), list) and not too_deep(turns):
                    parsed[role] = turns
    # One such answer to a plain prompt may be what the prompt asks for.
    is_transcript = len(parsed.get("chosen", ())) > 1 and not {"messages", "prompt", "question"} & values.keys()
    is_chat = (
        "messages" in parsed or "prompt" in parsed or ("chosen" in parsed and "rejected" in parsed) or is_transcript
    )
    return values | parsed if is_chat else values


def _document(value: Any) -> tuple[str, dict[str, float]]:
    """Return a row's raw text, with any weights on it that are neither 0 nor 1.

    ms-swift writes a document as a chat of one turn, which is the assistant's.
    """
    turns = []
    if isinstance(value, list):
        turns = turns_of(value, "assistant", "the text")
    if len(turns) != 1 or not turns[0].is_assistant:
        return text_of(value, "the text"), {}

    (turn,) = turns
    if not turn.is_switched_on:
        return "", turn.fractional_weights()
    if turn.has_untrained_part:
        raise RowError("a part of its text is switched off, and raw text is trained whole. Remove the part")
    return turn.text, turn.fractional_weights()


def _is_filled(value: Any) -> bool:
    return value is not None and not _is_nan(value) and value not in ([], {}) and str(value).strip() not in ("", "[]")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_within(part: str, text: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def _up_to_request(prompt: TextOrMessages, answer: TextOrMessages) -> TextOrMessages:
    """Chats that open with the same greeting differ only from the user's first turn on."""
    if isinstance(prompt, str) or isinstance(answer, str) or any(turn.role == "user" for turn in prompt):
        return prompt
    return prompt + answer[: next((i + 1 for i, turn in enumerate(answer) if turn.role == "user"), 0)]


def _key(prompt: TextOrMessages) -> int:
    if isinstance(prompt, str):
        return split_key([prompt])
    return split_key(turn.text for turn in prompt)


def _history_turns(history: Any) -> list[Message]:
    if isinstance(history, list) and all(isinstance(item, list) and len(item) == 2 for item in history):
        check_turn_count(2 * len(history))
        roles: tuple[Role, Role] = ("user", "assistant")
        return [turns_of(said, roles[i], "the history")[0] for pair in history for i, said in enumerate(pair)]
    return turns_of(history, "user", "the history")


def template_arguments(values: dict[str, Any]) -> dict[str, Any]:
    """From the cells of the roles `tools` and `chat_template_kwargs`."""
    arguments = from_json(values.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"chat_template_kwargs is {excerpt(arguments)}. Write an object")
    if reserved := set(RESERVED_TEMPLATE_ARGUMENTS) & set(arguments):
        raise RowError(f"chat_template_kwargs sets {min(reserved)}, which a row cannot choose. Remove it")
    return {"tools": tools, **arguments} if (tools := tools_of(values.get("tools"))) else arguments


def row_template_arguments(extras: Mapping[str, Any], columns: Mapping[str, str | None]) -> dict[str, Any]:
    """Return the template arguments of the row whose cells a group holds. `columns` is the user's map of roles."""
    values = {}
    for role in ("prompt", "question", "tools", "chat_template_kwargs"):
        names: list[str | None] = list(NAMES[role])
        if role in columns:
            names = [columns[role]]
        elif role == "question":
            names.append("input")
        keys = [plain_name(name) for name in names if name]
        cell = next((extras[key] for key in keys if key in extras), None)
        if isinstance(cell, str | list | dict):
            values[role] = cell
    return template_arguments(unwrapped(values))


def unwrapped(values: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's preference format has the messages and the tools together in one column."""
    for role in ("prompt", "question"):
        request = values.get(role)
        if isinstance(request, str) and _SPELLED_REQUEST.match(request):
            with suppress(RowError):
                request = from_json(request, role)
        if isinstance(request, dict) and "messages" in request:
            if unread := request.keys() - {"messages", "tools", "parallel_tool_calls"}:
                raise RowError(f"the key {excerpt(min(unread))} beside its messages is not read. Remove it")
            return {**values, role: request["messages"], "tools": request.get("tools") or values.get("tools")}
    return values
