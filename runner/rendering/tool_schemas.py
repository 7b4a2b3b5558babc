"""Brings the descriptions of tools to the one form that a server gives a chat template."""

from typing import Any

from runner.core.errors import RowError, excerpt
from runner.core.json_values import from_json

ToolSchema = dict[str, Any]


def parse_tools(value: Any) -> list[ToolSchema]:
    """Return tool schemas as {"type": "function", "function": ...}. Raises RowError."""
    listed = from_json(value, "tools") or []
    if isinstance(listed, list):
        tools = [from_json(tool, "a tool") for tool in listed]
    else:
        tools = [from_json(listed, "a tool")]
    if not all(isinstance(tool, dict) and tool.keys() & {"function", "name", "type"} for tool in tools):
        raise RowError(f"tools is {excerpt(listed)}. Write a list of JSON schemas, or set data.columns.tools=null")
    return [_normalize_schema(tool) for tool in tools]


def _normalize_schema(tool: dict[str, Any]) -> ToolSchema:
    """Return one schema with its function wrapped, and with Anthropic's `input_schema` under its usual name."""
    if "function" not in tool:
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool  # a built-in one, such as {"type": "code_interpreter"}
        tool = {"function": {key: value for key, value in tool.items() if key != "type"}}

    given = from_json(tool["function"], "a tool")
    if not isinstance(given, dict):
        raise RowError(f"a tool's function is {excerpt(given)}. Write its JSON schema there")
    function = {}
    for key, value in given.items():
        if key == "input_schema":
            key = "parameters"
        function[key] = value
    if isinstance(function.get("parameters"), str):
        function["parameters"] = from_json(function["parameters"], "the parameters of a tool") or {}

    if "type" not in tool:
        tool = {"type": "function", **tool}
    return {**tool, "function": function}
