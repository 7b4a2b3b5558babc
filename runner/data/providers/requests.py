"""Finds the request in a row of a provider's fine-tuning file, batch file or log, and gives it ordinary columns."""

from typing import Any, TypeGuard

from runner.core.json_values import as_list
from runner.data.providers.fields import Fields, are_objects, fields_of, snake_case
from runner.data.readers.nested import parsed

Row = dict[str, Any]

# The columns that hold a whole request: in batches of OpenAI and Mistral, of Vertex, of Anthropic and of Bedrock, in
# Bedrock's logs, and in NeMo Gym's tasks.
_WRAPPERS = ("body", "request", "params", "model_input", "input", "responses_create_params")
_INNER_WRAPPERS = ("body", "input_body_json")
_CHAT_COLUMNS = ("messages", "system", "tools", "functions", "chat_template_kwargs")
# A row with one of these has an ordinary layout, whatever else it holds.
_ORDINARY_COLUMNS = frozenset(
    ("prompt", "question", "instruction", "query", "problem", "conversations", "conversation", "preferred_output")
)


def without(row: Row, *names: str) -> Row:
    """Return a copy of a row without the columns of these snake_case names, however the row spells them."""
    return {name: value for name, value in row.items() if snake_case(name) not in names}


def with_request_as_columns(row: Row) -> Row:
    """Return a row with its request as `messages`, `system` and `tools`, or as it is if it holds no provider's."""
    if not _ORDINARY_COLUMNS.isdisjoint(row) or isinstance(row.get("text"), str):
        return row
    fields = fields_of(row)
    if "messages" in fields:
        return _with_converse_tools(row, fields)

    for name in _WRAPPERS:
        columns = _chat_columns(_unwrapped(fields.get(name)))
        if columns:
            return without(row, name) | columns

    if _is_gemini_request(fields):
        return without(row, "contents", "system_instruction", "tool_config") | _chat_columns(fields)
    if _is_cohere_request(fields):
        return without(row, "message", "chat_history", "preamble", "tool_results") | _chat_columns(fields)
    if "input" in fields:
        return _with_responses_request(row, fields)
    return row


def _unwrapped(cell: Any) -> Fields:
    """Return the fields of the request that a cell holds, directly or as the body of an HTTP request."""
    fields = fields_of(parsed(cell))
    for name in _INNER_WRAPPERS:
        if name in fields:
            return fields_of(parsed(fields[name]))
    return fields


def _chat_columns(request: Fields) -> Row:
    """Return the ordinary columns for any provider's request, or none if these fields are not one."""
    columns = {name: request[name] for name in _CHAT_COLUMNS if name in request}
    if are_objects(request.get("messages")):
        return _with_converse_tools(columns, request)

    if "contents" in request:
        sdk_config = fields_of(request.get("config"))  # where Gemini's SDK takes what its HTTP API has at the top
        system = parsed(request.get("system_instruction", sdk_config.get("system_instruction")))
        if sdk_config.get("tools"):
            columns.setdefault("tools", sdk_config["tools"])
        turns = _user_turn_or_turns(parsed(request["contents"]))
    elif _is_cohere_request(request):
        system = request.get("preamble")
        turns = _cohere_turns(request)
    elif _are_items(request.get("input")) or ("input" in request and request.keys() & {"model", "instructions"}):
        system = request.get("instructions")
        turns = _user_turn_or_turns(request["input"])
    else:
        return {}
    if system:
        columns["system"] = system
    return columns | {"messages": turns}


def _user_turn_or_turns(value: Any) -> list[Any]:
    """Return a request's turns, which an API also takes as one turn or as the text of the user's."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    return as_list(value)


def _with_converse_tools(row: Row, request: Fields) -> Row:
    """Return a row with the tools of Bedrock's `toolConfig` in `tools`, or as it is if the request has none."""
    tools = fields_of(parsed(request.get("tool_config"))).get("tools")
    if not tools:
        return row
    return without(row, "tool_config") | {"tools": tools}


def _is_gemini_request(fields: Fields) -> bool:
    """True if `contents` holds turns made of parts. As a text, it may be any document."""
    turns = as_list(parsed(fields.get("contents")))
    return are_objects(turns) and "parts" in turns[0]


def _is_cohere_request(fields: Fields) -> bool:
    """True for a request to the first version of Cohere's API, which has the last message apart from the history."""
    if "message" not in fields:
        return "chat_history" in fields and "tool_results" in fields
    return isinstance(fields["message"], str) and bool(fields.keys() & {"chat_history", "preamble", "model", "tools"})


def _cohere_turns(request: Fields) -> list[Any]:
    """Return the history, the message and the results of a request to Cohere as one list of turns."""
    turns = list(as_list(parsed(request.get("chat_history")) or []))
    if request.get("message"):
        turns.append({"role": "user", "content": request["message"]})
    if request.get("tool_results"):
        turns.append({"role": "tool", "tool_results": parsed(request["tool_results"])})
    return turns


def _are_items(value: Any) -> bool:
    """True for a list of messages and other items, as the input of OpenAI's Responses."""
    return are_objects(value) and all("role" in item or "type" in item for item in value)


def is_responses_output(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    """True for the output of OpenAI's Responses: a list of items, each with a type, that the assistant wrote."""
    if not isinstance(value, list):
        return False
    kinds = [fields_of(item).get("type") for item in value]
    return all(isinstance(kind, str) and (kind in ("message", "reasoning") or "_call" in kind) for kind in kinds)


def _with_responses_request(row: Row, fields: Fields) -> Row:
    """Return a row that has an `input` with ordinary columns, if it is a request to OpenAI's Responses.

    Alpaca's layout has an `input` and an `output` too, but as strings.
    """
    given = parsed(fields["input"])
    if not _are_items(given):
        given = fields["input"]
    output = parsed(fields.get("output"))
    has_items = _are_items(given)
    if output and is_responses_output(output):
        row = without(row, "input") | {"messages": _user_turn_or_turns(given)}
    elif has_items:
        row = row | {"input": given}
    elif output is not None:
        return row
    if "instructions" in row and "system" not in row:
        row = without(row, "instructions") | {"system": row["instructions"]}
    return row
