"""Parses a row of any layout into an `Example`: a prompt with its answers, as text or as messages.

A cell is what a row holds in one column. Below, `cells` always holds a row's cells by their role.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from runner.core.errors import RowError, excerpt
from runner.core.group import RowKind
from runner.core.json_values import from_json, is_too_deep
from runner.core.prompt import split_key
from runner.data.layouts.detection import ROLE_NAMES, ColumnLayout
from runner.data.layouts.judgement import parse_label, parse_margin, parse_winner
from runner.data.layouts.transcripts import (
    parse_transcript,
    split_at_last_request,
    split_first_answer,
    split_last_answer,
    split_shared_text,
    split_transcripts,
)
from runner.data.layouts.turns import ONLY_TEXT, check_turn_count, parse_text, parse_turns
from runner.data.readers.delimited import parse_cell
from runner.data.records import normalize_name
from runner.rendering.messages import (
    Message,
    TextOrMessages,
    as_plain,
    is_continued,
)
from runner.rendering.tool_schemas import parse_tools
from runner.specs.data import SourceSpec
from runner.specs.rendering import RESERVED_TEMPLATE_ARGUMENTS

_SERIALIZED_REQUEST = re.compile(r'\s*\{\s*"messages"\s*:\s*\[\s*\{')
_FILLED_JSON = re.compile(r"""\s*\[?\s*\{\s*["']""")


@dataclass(frozen=True)
class Example:
    """A prompt and its answers, which are all strings or all turns. Raw text is the one answer to an empty prompt."""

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
    # In the form "scored", one for each answer. Higher is better, so a rank is negated and a label counts as 1 or 0.
    scores: tuple[float, ...] = ()
    score_role: str = "score"  # where the scores come from: "score", "rank" or "label"
    group: str | None = None  # the cell of the `group` role. Rows that share it stay on one side of the split
    # Of raw text that came as a message: that message's weights other than 0 and 1, by key.
    text_fractions: dict[str, float] = field(default_factory=dict)

    @property
    def drop_reason(self) -> str | None:
        """Return why the example has nothing to learn from, such as an empty answer, or None if it is usable."""
        if self.is_tie:
            return "neither answer is the better one"
        for answer in self.answers:
            if isinstance(answer, str):
                if answer.strip():
                    continue
                if self.form == "text":
                    return "the text is empty"
                return "a completion is empty"
            if not answer:
                return "there is no assistant turn to learn from"
            if all(turn.is_empty for turn in answer if turn.is_assistant):
                return "a completion is empty"
        if len(self.answers) == 2 and self.answers[0] == self.answers[1]:
            return "chosen equals rejected"
        return None

    @property
    def fractional_weights(self) -> dict[str, float]:
        """Return the loss weights other than 0 and 1 in the row's turns, by the name of the field that sets each."""
        found = dict(self.text_fractions)
        for text in (self.prompt, *self.answers):
            if isinstance(text, list):
                for turn in text:
                    found |= turn.fractional_weights()
        return found


@dataclass(frozen=True)
class ExampleParser:
    """Turns the rows of one file into examples."""

    layout: ColumnLayout
    spec: SourceSpec
    has_template: bool  # the tokenizer has a chat template
    prompts_only: bool  # the answers are not needed, so they may be missing

    def for_prompts(self) -> "ExampleParser":
        """Return a parser of the same file that reads only its prompts."""
        return replace(self, prompts_only=True)

    def parse(self, row: dict[str, Any]) -> Example:
        """Return the example in a row, which is keyed by the file's column names. Raises RowError."""
        by_name = {normalize_name(name): value for name, value in row.items()}
        if len(by_name) < len(row):
            raise RowError("two of its columns differ only in case or spaces. Rename one")
        cells = {role: by_name[name] for role, name in self.layout.columns.items() if name in by_name}
        for role, value in cells.items():
            if role != "margin" and _is_nan(value):  # An empty cell of a pandas table becomes NaN.
                cells[role] = None

        if self.layout.form == "text":
            text, fractions = _parse_document(self._required_cell(cells, "text"))
            extras = self._serialize_extras(row, "", "text")
            return Example("text", "", [text], _split_key(text), extras=extras, text_fractions=fractions)

        for name in self.layout.media:
            if _is_filled(by_name.get(name)):
                raise RowError(f"it has {name}. {ONLY_TEXT}. To train on the text alone, set data.columns.images=null")
        return self._parse_prompted_row(row, cells)

    def _parse_prompted_row(self, row: dict[str, Any], cells: dict[str, Any]) -> Example:
        """Return the example in a row that has a prompt, which is any row but one of raw text."""
        cells, is_tie = self._rank_answers(_split_messages_and_tools(cells))
        cells = _parse_serialized_turns(cells)
        prompt, answers = self._prompt_and_answers(cells)
        if _is_empty(prompt):
            raise RowError("the prompt is empty. Fill it in")

        if self._is_conversation and answers:
            key = _split_key(_up_to_first_user_turn(prompt, answers[0]))
        else:
            key = _split_key(prompt)
        if self.prompts_only and self._is_conversation and isinstance(prompt, list) and isinstance(answers[0], list):
            prompt, _ = split_last_answer(prompt + answers[0])

        arguments = {}
        if isinstance(prompt, list):
            arguments = _template_arguments(cells)
        else:
            _check_no_template_arguments(cells)
        extras = self._serialize_extras(row, prompt, "prompt")
        continues = _prompt_opens_answer(cells, prompt)
        if self.prompts_only:
            return Example("prompts", prompt, [], key, template_arguments=arguments, extras=extras, continues=continues)

        return Example(
            self.layout.form,
            prompt,
            answers,
            key,
            label=self._parse_row_label(cells),
            margin=parse_margin(cells.get("margin")),
            template_arguments=arguments,
            extras=extras,
            continues=continues,
            is_tie=is_tie,
        )

    @property
    def _is_conversation(self) -> bool:
        """True if the prompt and the answer are both in one column of messages."""
        return self.layout.form == "completions" and "completion" not in self.layout.columns

    def _required_cell(self, cells: dict[str, Any], role: str) -> Any:
        """Return the cell of a role, or raise RowError if it is missing."""
        if cells.get(role) is None:
            name = excerpt(self.layout.found.get(self.layout.columns.get(role, role), role))
            raise RowError(f"the column {name} is missing or null. Fill it in")
        return cells[role]

    def _parse_row_label(self, cells: dict[str, Any]) -> bool | None:
        """Return the row's label, or None in a file without labels. Raise RowError for a missing or stray one."""
        if self.layout.form == "labels":
            return parse_label(self._required_cell(cells, "label"))
        if self.layout.form == "completions" and cells.get("label") is not None:
            raise RowError("it has a label, but the file's first rows have none. Label every row or none")
        return None

    def _rank_answers(self, cells: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """Return the cells with the better answer as `chosen` and the other as `rejected`, and whether they tie."""
        if "winner" not in self.layout.columns:
            return cells, False
        if self.prompts_only:
            return {**cells, "chosen": cells.get("first"), "rejected": cells.get("second")}, False

        chosen = self._required_cell(cells, "first")
        rejected = self._required_cell(cells, "second")
        names = [self.layout.columns["first"], self.layout.columns["second"]]
        winner = parse_winner(self._required_cell(cells, "winner"), names, self.spec.winner_values)
        if winner == 1:
            chosen, rejected = rejected, chosen
        return {**cells, "chosen": chosen, "rejected": rejected}, winner is None

    def _serialize_extras(self, row: dict[str, Any], prompt: TextOrMessages, omitted_column: str) -> bytes:
        """Return the JSON that reward functions are given: the row without `omitted_column`, and its parsed prompt."""
        others = {name: value for name, value in row.items() if normalize_name(name) != omitted_column}
        # A reward that takes `answer` also finds a column headed "Answer".
        others |= {normalize_name(name): value for name, value in others.items()}
        try:
            return json.dumps({**others, "prompt": as_plain(prompt)}, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise RowError("it holds half of a surrogate pair, such as a cut emoji. Remove it") from None

    def _prompt_and_answers(self, cells: dict[str, Any]) -> tuple[TextOrMessages, list[TextOrMessages]]:
        """Return the row's prompt and answers, with its system prompt, history and input worked into the prompt."""
        prompt_role = next((role for role in ("messages", "prompt", "question") if role in self.layout.columns), None)
        answers = self._answer_cells(cells, has_prompt_column=prompt_role is not None)
        prompt = None
        if prompt_role:
            prompt = self._required_cell(cells, prompt_role)
        if prompt_role == "messages" and isinstance(prompt, str):
            prompt = parse_transcript(prompt) or from_json(prompt, "messages") or []

        system = _optional_text(cells.get("system"), "the system prompt")
        history = _parse_history(from_json(cells.get("history"), "the history") or [])
        extra_input = _optional_text(cells.get("input"), "the input")
        if extra_input.strip():
            prompt = f"{parse_text(prompt, 'the question')}{self.spec.input_separator}{extra_input}"

        if any(isinstance(value, list | dict) for value in (prompt, *answers.values())):
            return self._build_chat(prompt, answers, system, history)
        return self._parse_string_cells(prompt, answers, system, history)

    def _answer_cells(self, cells: dict[str, Any], *, has_prompt_column: bool) -> dict[str, Any]:
        """Return the cells of the answers that have columns of their own, by role."""
        roles = []
        if self.layout.form == "pairs":
            roles = ["chosen", "rejected"]
        elif "completion" in self.layout.columns:
            roles = ["completion"]
        # Where only the prompt is needed, answers are read only if it may have to be found in them.
        if self.prompts_only and has_prompt_column and not any(_looks_like_turns(cells.get(role)) for role in roles):
            return {}
        return {role: self._required_cell(cells, role) for role in roles}

    def _parse_string_cells(
        self, prompt: Any, answers: dict[str, Any], system: str, history: list[Message]
    ) -> tuple[TextOrMessages, list[TextOrMessages]]:
        """Return the prompt and answers of a row whose cells hold no turns, either as a chat or as plain text."""
        texts = [parse_text(answer, role) for role, answer in answers.items()]
        transcripts = _parse_transcript_pair(prompt, texts)

        as_chat = self.spec.as_chat
        if as_chat is None:
            roles = ("question", "system", "history")
            has_turn_columns = any(self.layout.columns.get(role) in self.layout.found for role in roles)
            as_chat = bool(has_turn_columns or system or history or (transcripts and self.has_template))
        if as_chat:
            if transcripts:
                answers = dict(zip(answers, transcripts, strict=True))
            elif prompt is None:
                raise RowError("it has no prompt to make a user's turn of. Add one, or set data.as_chat=false")
            return self._build_chat(prompt, answers, system, history)

        if history:
            raise RowError("a history needs chat turns. Remove data.as_chat=false")
        if prompt is None or transcripts:
            prompt, texts = split_shared_text(texts, is_transcript=bool(transcripts))
        prompt = parse_text(prompt, "the prompt")
        if system.strip():
            prompt = f"{system}\n\n{prompt}"
        return prompt, list(texts)

    def _build_chat(
        self, prompt: Any, answers: dict[str, Any], system: str, history: list[Message]
    ) -> tuple[TextOrMessages, list[TextOrMessages]]:
        """Return the prompt and answers as turns. The system turn comes first, then the history, then the prompt."""
        turns, replies = self._split_chat(prompt, answers)
        if any(reply and not reply[0].is_assistant for reply in replies):
            raise RowError("an answer starts with a turn that is not the assistant's. Move that turn to the prompt")

        opening = []
        if turns and turns[0].role == "system":
            opening = turns[:1]
            turns = turns[1:]
        if system.strip():
            if opening and opening[0].text != system:
                raise RowError("it has both a system column and another system turn. Keep one")
            opening = [Message("system", system)]

        context = [*opening, *history, *turns]
        check_turn_count(len(context) + max(map(len, replies), default=0))
        return context, list(replies)

    def _split_chat(self, prompt: Any, answers: dict[str, Any]) -> tuple[list[Message], list[list[Message]]]:
        """Parse the prompt and answer cells into turns, and split them into a shared prompt and each answer's turns."""
        in_messages = "messages" in self.layout.columns
        turns = []
        if prompt is not None:
            turns = parse_turns(prompt, "user", "messages" if in_messages else "the prompt")
        replies = [parse_turns(answer, "assistant", role) for role, answer in answers.items()]

        # Every answer is a whole conversation.
        if replies and all(reply and not reply[0].is_assistant for reply in replies):
            return split_transcripts(turns, replies)
        # The chosen answer is a whole conversation, and the rejected one is a rival of its last answer.
        if not turns and len(replies) == 2 and replies[0] and not replies[0][0].is_assistant:
            turns, chosen = split_at_last_request(replies[0])
            return turns, [chosen, replies[1]]
        # A label judges the last answer of its conversation.
        if in_messages and not replies and self.layout.form == "labels":
            turns, answer = split_last_answer(turns)
            return turns, [answer]
        if self._is_conversation:
            turns, answer = split_first_answer(turns)
            return turns, [answer]
        return turns, replies


def _parse_transcript_pair(prompt: Any, texts: list[str]) -> list[list[Message]]:
    """Return the turns of two answers that are both "Human: ... Assistant: ..." transcripts, or else []."""
    if len(texts) != 2:
        return []
    chosen, rejected = map(parse_transcript, texts)
    if not chosen or not rejected:
        return []
    if prompt is not None and not _occurs_ignoring_whitespace(parse_text(prompt, "the prompt"), texts[0]):
        return []  # The prompt asks for a dialogue, so the transcripts are only its answers.
    return [chosen, rejected]


def _prompt_opens_answer(cells: dict[str, Any], prompt: TextOrMessages) -> bool:
    """True if the prompt's last turn is the opening of the answer.

    Only a `prompt` column can end that way. In a transcript, that turn is finished.
    """
    if isinstance(prompt, str) or not is_continued(prompt):
        return False
    cell = cells.get("prompt")
    if not isinstance(cell, list | dict):
        return False
    return parse_turns(cell, "user", "the prompt")[-1:] == prompt[-1:] and prompt[-1].is_switched_on


def _optional_text(value: Any, what: str) -> str:
    """Return a cell's text, or "" for a null. `what` names the cell in the RowError for any other value."""
    if value is None:
        return ""
    return parse_text(value, what)


def _is_empty(prompt: TextOrMessages) -> bool:
    """True if a prompt is blank text, or has only turns without text or tool calls."""
    if isinstance(prompt, str):
        return not prompt.strip()
    return all(turn.is_empty for turn in prompt)


def _looks_like_turns(value: Any) -> bool:
    """True if a cell is an object with a speaker, or a list that starts with one."""
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _parse_serialized_turns(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the cells with each string that holds a serialized list of turns parsed, if the row is a chat.

    Data that went through a CSV file has its turns as strings, whatever its format is now.
    """
    parsed = {}
    for role in ("messages", "prompt", "chosen", "rejected", "completion"):
        text = cells.get(role)
        if isinstance(text, str) and text.startswith("["):
            with suppress(RowError):
                turns = parse_cell(text)
                if isinstance(turns, list) and not is_too_deep(turns):
                    parsed[role] = turns

    # One such answer to a plain prompt may be what the prompt asks for.
    is_transcript = len(parsed.get("chosen", ())) > 1 and not {"messages", "prompt", "question"} & cells.keys()
    is_pair = "chosen" in parsed and "rejected" in parsed
    if "messages" in parsed or "prompt" in parsed or is_pair or is_transcript:
        return cells | parsed
    return cells


def _parse_document(value: Any) -> tuple[str, dict[str, float]]:
    """Return a row's raw text, with any weights on it that are neither 0 nor 1.

    ms-swift writes a document as a chat of one turn, which is the assistant's.
    """
    turns = []
    if isinstance(value, list):
        turns = parse_turns(value, "assistant", "the text")
    if len(turns) != 1 or not turns[0].is_assistant:
        return parse_text(value, "the text"), {}

    (turn,) = turns
    if not turn.is_switched_on:
        return "", turn.fractional_weights()
    if turn.has_untrained_part:
        raise RowError("a part of its text is switched off, and raw text is trained whole. Remove the part")
    return turn.text, turn.fractional_weights()


def _is_filled(value: Any) -> bool:
    """True if a cell is not empty: not None, NaN, blank text, "[]", or an empty list or dict."""
    return value is not None and not _is_nan(value) and value not in ([], {}) and str(value).strip() not in ("", "[]")


def _is_nan(value: Any) -> bool:
    """True for the float NaN."""
    return isinstance(value, float) and math.isnan(value)


def _occurs_ignoring_whitespace(part: str, text: str) -> bool:
    """True if `text` contains `part` once all whitespace is removed from both."""
    return "".join(part.split()) in "".join(text.split())


def _up_to_first_user_turn(prompt: TextOrMessages, answer: TextOrMessages) -> TextOrMessages:
    """Return a conversation's prompt, extended to the user's first turn if it ends before that.

    Chats that open with the same greeting differ only from there on.
    """
    if isinstance(prompt, str) or isinstance(answer, str) or any(turn.role == "user" for turn in prompt):
        return prompt
    for index, turn in enumerate(answer):
        if turn.role == "user":
            return prompt + answer[: index + 1]
    return prompt


def _split_key(prompt: TextOrMessages) -> int:
    """Return the hash of a prompt's text, which decides whether the prompt is held out."""
    if isinstance(prompt, str):
        return split_key([prompt])
    return split_key(turn.text for turn in prompt)


def _parse_history(history: Any) -> list[Message]:
    """Return the turns of a history, which is a list of turns or of [request, answer] pairs."""
    is_pairs = isinstance(history, list) and all(isinstance(item, list) and len(item) == 2 for item in history)
    if not is_pairs:
        return parse_turns(history, "user", "the history")
    check_turn_count(2 * len(history))
    turns = []
    for request, answer in history:
        turns.append(parse_turns(request, "user", "the history")[0])
        turns.append(parse_turns(answer, "assistant", "the history")[0])
    return turns


def _template_arguments(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the chat template's arguments from the `tools` and `chat_template_kwargs` cells. Raises RowError."""
    arguments = from_json(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"chat_template_kwargs is {excerpt(arguments)}. Write an object")
    if reserved := set(RESERVED_TEMPLATE_ARGUMENTS) & set(arguments):
        raise RowError(f"chat_template_kwargs sets {min(reserved)}, which a row cannot choose. Remove it")
    if tools := parse_tools(cells.get("tools")):
        return {"tools": tools, **arguments}
    return arguments


def _check_no_template_arguments(cells: dict[str, Any]) -> None:
    """Raise RowError if a row of plain text has cells that only a chat template would read."""
    for role in ("tools", "chat_template_kwargs"):
        if _FILLED_JSON.match(str(cells.get(role))):
            raise RowError(f"{role} needs a chat template. Set data.as_chat=true, or data.columns.{role}=null")


def row_template_arguments(extras: Mapping[str, Any], columns: Mapping[str, str | None]) -> dict[str, Any]:
    """Return a row's arguments for the chat template, from the columns kept in its group's `extras`.

    `columns` is `data.columns`, which maps a role to the name of its column.
    """
    cells = {}
    for role in ("prompt", "question", "tools", "chat_template_kwargs"):
        names: list[str | None] = list(ROLE_NAMES[role])
        if role in columns:
            names = [columns[role]]
        elif role == "question":
            names.append("input")
        keys = [normalize_name(name) for name in names if name]
        cell = next((extras[key] for key in keys if key in extras), None)
        if isinstance(cell, str | list | dict):
            cells[role] = cell
    return _template_arguments(_split_messages_and_tools(cells))


def _split_messages_and_tools(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the cells with a prompt of the form {"messages": ..., "tools": ...} split into two cells.

    OpenAI's preference format has both in one column.
    """
    for role in ("prompt", "question"):
        request = cells.get(role)
        if isinstance(request, str) and _SERIALIZED_REQUEST.match(request):
            with suppress(RowError):
                request = from_json(request, role)
        if isinstance(request, dict) and "messages" in request:
            if unread := request.keys() - {"messages", "tools", "parallel_tool_calls"}:
                raise RowError(f"the key {excerpt(min(unread))} beside its messages is not read. Remove it")
            return {**cells, role: request["messages"], "tools": request.get("tools") or cells.get("tools")}
    return cells
