"""Reads a row's arguments for the chat template: its tools and its `chat_template_kwargs`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.core.errors import RowError, excerpt
from runner.core.json_values import from_json
from runner.data.layouts.columns import ROLE_NAMES
from runner.data.records import normalize_name
from runner.rendering.tool_schemas import parse_tools
from runner.specs.rendering import RESERVED_TEMPLATE_ARGUMENTS

_SERIALIZED_REQUEST = re.compile(r'\s*\{\s*"messages"\s*:\s*\[\s*\{')
_FILLED_JSON = re.compile(r"""\s*\[?\s*\{\s*["']""")


def template_arguments(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the chat template's arguments from the `tools` and `chat_template_kwargs` cells. Raises RowError."""
    arguments = from_json(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise RowError(f"chat_template_kwargs is {excerpt(arguments)}. Write an object")
    if reserved := set(RESERVED_TEMPLATE_ARGUMENTS) & set(arguments):
        raise RowError(f"chat_template_kwargs sets {min(reserved)}, which a row cannot choose. Remove it")
    if tools := parse_tools(cells.get("tools")):
        return {"tools": tools, **arguments}
    return arguments


def check_no_template_arguments(cells: dict[str, Any]) -> None:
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
    return template_arguments(split_messages_and_tools(cells))


def split_messages_and_tools(cells: dict[str, Any]) -> dict[str, Any]:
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
