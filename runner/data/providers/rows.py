"""Turns a row of a provider's format into ordinary rows: its request, with the response or the judged answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.core.errors import RowError
from runner.core.json_values import as_list
from runner.data.providers.fields import Fields, are_objects, fields_of, snake_case
from runner.data.providers.requests import Row, is_responses_output, with_request_as_columns, without
from runner.data.providers.tools import as_chat_tools
from runner.data.readers.nested import parsed
from runner.data.records import normalize_name

# A user who names the column of one of these roles has taken over the reading of the request, or of the response.
_PROMPT_ROLES = ("prompt", "question", "messages", "text")
_ANSWER_ROLES = ("completion", "chosen", "rejected", "answers", "first", "second")

# The columns that hold a whole response, and the keys under which a batch's result or a log holds its body.
_WRAPPERS = ("response", "result", "model_output", "output")
_INNER_WRAPPERS = ("body", "output_body_json")
# The keys of a response that stands in the row itself, beside the request.
_FLAT_KEYS = ("choices", "candidates", "output")
_REASON_KEYS = ("finish_reason", "stop_reason", "status")
# With these, an answer did not end by itself. Training would teach the model to stop in mid-sentence.
_UNFINISHED = frozenset(
    (
        *("length", "model_length", "max_tokens", "incomplete", "model_context_window_exceeded", "pause_turn"),
        *("content_filter", "content_filtered", "guardrail_intervened", "safety", "recitation", "prohibited_content"),
        *("refusal", "spii", "blocklist", "language", "error_toxic"),
        *("error", "error_limit", "failed", "cancelled", "timeout", "in_progress", "malformed_function_call"),
    )
)


def ordinary_rows(row: Row, mapped: Mapping[str, str | None]) -> list[Row]:
    """Return the rows that a provider's row stands for, or [row] if it is no provider's. Raises RowError.

    A logged response gives a row for each of its finished answers, so there may be none. `mapped` is `data.columns`.
    """
    rows = [row]
    if not any(mapped.get(role) for role in _PROMPT_ROLES):
        request = _with_documents_as_results(with_request_as_columns(row))
        rows = [request]
        has_own_answers = "answers" in row or any(mapped.get(role) for role in _ANSWER_ROLES)
        if "messages" in request and len(request) > 1 and not has_own_answers:
            rows = _with_answers(request)
        rows = [_with_candidates_as_pair(each) for each in rows]

    if mapped:
        named = {normalize_name(name) for name in mapped.values() if name}
        named_cells = {name: cell for name, cell in row.items() if normalize_name(name) in named}
        rows = [each | named_cells for each in rows]
    return [_with_chat_tools(each, mapped.get("tools") or "tools") for each in rows]


def _with_chat_tools(row: Row, column: str) -> Row:
    """Return a row with the tools in `column` as OpenAI's."""
    if not row.get(column):
        return row
    return row | {column: as_chat_tools(row[column])}


def _with_documents_as_results(row: Row) -> Row:
    """Return a row in which each tool's result that Cohere wraps in documents is the data of those documents."""
    turns = row.get("messages")
    if not isinstance(turns, list) or not any(map(_holds_documents, turns)):
        return row
    converted = []
    for turn in turns:
        if _holds_documents(turn):
            data = [part["document"].get("data") for part in turn["content"]]
            if len(data) == 1:
                turn = turn | {"content": data[0]}
            else:
                turn = turn | {"content": [*map(parsed, data)]}
        converted.append(turn)
    return row | {"messages": converted}


def _holds_documents(turn: Any) -> bool:
    """True for a tool's turn whose content is a list of Cohere's documents."""
    if not isinstance(turn, dict) or turn.get("role") != "tool" or not are_objects(turn.get("content")):
        return False
    return all(part.get("type") == "document" and isinstance(part.get("document"), dict) for part in turn["content"])


# Judged answers.


def _with_candidates_as_pair(row: Row) -> Row:
    """Return a row whose last turn has Bedrock's preference `candidates` as a pair, and any other row as it is."""
    turns = row.get("messages")
    if isinstance(turns, str) and "preferenceLabel" in turns:
        turns = parsed(turns)
    if not isinstance(turns, list) or not turns or not isinstance(turns[-1], dict):
        return row
    candidates = turns[-1].get("candidates")
    if not are_objects(candidates) or turns[-1].get("content"):
        return row

    labels = [normalize_name(str(fields_of(candidate).get("preference_label"))) for candidate in candidates]
    if sorted(labels) != ["non_preferred", "preferred"]:
        raise RowError(
            "its candidates are no pair. Give one the preferenceLabel preferred, and the other non-preferred"
        )
    answers = {
        label: [{"role": "assistant", "content": candidate.get("content")}]
        for label, candidate in zip(labels, candidates, strict=True)
    }
    return row | {"messages": turns[:-1], "chosen": answers["preferred"], "rejected": answers["non_preferred"]}


def _gemini_answers(cell: Any) -> list[dict[str, Any]]:
    """Return the scored answers in the `completions` of Gemini's preference tuning, or [] for any other cell."""
    completions = parsed(cell)
    if not are_objects(completions) or "parts" not in fields_of(completions[0].get("completion")):
        return []
    return [
        {"completion": [{"role": "model"} | fields_of(each.get("completion"))], "score": each.get("score")}
        for each in completions
    ]


# Logged responses.


@dataclass(frozen=True)
class _Answer:
    """One answer in a response."""

    turns: list[Any]
    ending: Fields  # the object that says why the answer ended
    continues_prefill: bool = False  # if the request ends with an assistant's turn, this is the rest of that turn

    def after(self, turns: list[Any]) -> list[Any]:
        """Return a request's turns followed by this answer."""
        if not self.continues_prefill or not turns or fields_of(turns[-1]).get("role") != "assistant":
            return [*turns, *self.turns]
        content = [*_as_parts(turns[-1].get("content")), *_as_parts(self.turns[0].get("content"))]
        return [*turns[:-1], turns[-1] | {"content": content}]

    @property
    def is_finished(self) -> bool:
        """True if there is an answer, and the model itself ended it."""
        reasons = {str(self.ending.get(key)).lower() for key in _REASON_KEYS}
        return bool(self.turns) and reasons.isdisjoint(_UNFINISHED)


def _as_parts(content: Any) -> list[Any]:
    """Return a turn's content as a list of parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return as_list(content or [])


def _with_answers(row: Row) -> list[Row]:
    """Return a request's row once for each finished answer of its response, or as it is if it has no response."""
    judged = _gemini_answers(row.get("completions"))
    if judged:
        return [without(row, "completions") | {"answers": judged}]
    turns = parsed(row["messages"])
    if not isinstance(turns, list):
        return [row]

    fields = fields_of(row)
    for name in _WRAPPERS:
        response = _unwrapped(fields.get(name))
        if name == "output" and "message" in response and "stop_reason" in fields:  # Converse has it beside `output`
            response = response | {"stop_reason": fields["stop_reason"]}
        answers = _answers_in(response)
        if answers is not None:
            return _answered(without(row, name), turns, answers)
    if fields.get("error") and any(snake_case(name) == "response" and cell is None for name, cell in row.items()):
        return []
    if "error_code" in fields_of(fields.get("error")) and not fields.get("model_output"):  # in Bedrock's batches
        return []

    flat = {name: parsed(fields[name]) for name in _FLAT_KEYS if name in fields}
    answers = _answers_in(flat | {key: fields[key] for key in _REASON_KEYS if key in fields})
    if answers is None:
        return [row]
    return _answered(without(row, *flat), turns, answers)


def _answered(row: Row, turns: list[Any], answers: list[_Answer]) -> list[Row]:
    """Return a copy of the row for each finished answer, with that answer after the request's turns."""
    return [row | {"messages": answer.after(turns)} for answer in answers if answer.is_finished]


def _unwrapped(cell: Any) -> Fields:
    """Return the fields of the response that a cell holds, directly or as the body of a batch's result or a log."""
    fields = fields_of(parsed(cell))
    if fields.get("type") == "succeeded":  # a result of Anthropic's batches
        return fields_of(fields.get("message"))
    for name in _INNER_WRAPPERS:
        if name in fields:
            return fields_of(parsed(fields[name]))
    return fields


def _answers_in(response: Fields) -> list[_Answer] | None:
    """Return the answers in any provider's response, which has none if it failed, or None if it is no response."""
    choices = response.get("choices")
    if are_objects(choices) and all(isinstance(choice.get("message"), dict) for choice in choices):
        return [_Answer([{"role": "assistant"} | choice["message"]], fields_of(choice)) for choice in choices]

    candidates = response.get("candidates")
    if are_objects(candidates) and all(map(_is_gemini_candidate, candidates)):
        return [_gemini_answer(fields_of(candidate)) for candidate in candidates]

    output = response.get("output")
    if is_responses_output(output) and (output or "status" in response):
        return [_Answer([*map(_without_bookkeeping, output)], response)]
    if isinstance(output, dict) and isinstance(output.get("message"), dict):  # Bedrock's Converse
        return [_Answer([output["message"]], response, continues_prefill=True)]

    if response.get("type") == "message" or ("stop_reason" in response and "content" in response):  # Anthropic
        return [_Answer([{"role": "assistant", "content": response.get("content")}], response, continues_prefill=True)]
    if fields_of(response.get("message")).get("role") == "assistant":  # Cohere, and Converse's `output` alone
        return [_Answer([response["message"]], response, continues_prefill="stop_reason" in response)]
    if "text" in response and response.keys() & {"generation_id", "finish_reason"}:  # Cohere's first version
        turn = {"role": "assistant", "content": response["text"], "tool_calls": response.get("tool_calls")}
        return [_Answer([turn], response)]

    has_failed = isinstance(response.get("error"), dict) or "block_reason" in fields_of(response.get("prompt_feedback"))
    if has_failed or response.get("type") in ("canceled", "expired"):
        return []
    return None


def _is_gemini_candidate(candidate: dict[str, Any]) -> bool:
    """True for one of the answers in Gemini's response, which has no content if it was blocked."""
    fields = fields_of(candidate)
    if "content" not in fields:
        return "finish_reason" in fields and fields.keys().isdisjoint({"text", "completion", "response"})
    return isinstance(fields["content"], dict) and bool(fields["content"].keys() & {"parts", "role"})


def _gemini_answer(candidate: Fields) -> _Answer:
    """Return the answer of one of Gemini's candidates."""
    content = fields_of(candidate.get("content"))
    if "parts" not in content:
        return _Answer([], candidate)
    return _Answer([{"role": "model"} | content], candidate)


def _without_bookkeeping(item: dict[str, Any]) -> dict[str, Any]:
    """Return an item of the output of Responses, and a message without the keys that only the API needs."""
    if item["type"] != "message":
        return item
    return {"role": "assistant", "content": item.get("content")}
