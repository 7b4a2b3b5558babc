"""Describes a tool that was passed from Python to the model, in the process that can still resolve its type hints."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

from runner.rollout.tools import function_schema

log = logging.getLogger(__name__)

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def tool_schema(tool: Callable[..., Any], name: str) -> dict[str, Any]:
    """Return the JSON schema of a function, lambda, partial or callable object, under this name.

    The arguments that a partial has bound are not shown to the model.
    """
    function: Any = tool
    bound: set[str] = set()
    while isinstance(function, functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    if not inspect.isroutine(function):
        function = function.__call__
    parameters = {
        parameter.name: parameter
        for parameter in inspect.signature(tool).parameters.values()
        if parameter.name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }

    if function.__name__ == "<lambda>":
        return _lambda_schema(name, function.__doc__, parameters)
    schema = function_schema(function)
    schema["function"]["name"] = name
    described = schema["function"]["parameters"]
    described["properties"] = {key: value for key, value in described["properties"].items() if key in parameters}
    if "required" in described:
        described["required"] = [key for key in described["required"] if key in parameters]
    return schema


def _lambda_schema(name: str, description: str | None, parameters: dict[str, inspect.Parameter]) -> dict[str, Any]:
    """Return the schema of a lambda, which has no type hints. Only a default can tell an argument's type."""
    if not description:
        log.warning(
            "The tool %s is a lambda, so the model is told only its name and the names of its arguments. "
            "A def with type hints and a docstring describes it better.",
            name,
        )
    properties = {}
    for key, parameter in parameters.items():
        properties[key] = {"description": key}
        if type(parameter.default) in _JSON_TYPES:
            properties[key]["type"] = _JSON_TYPES[type(parameter.default)]
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    described = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description or name, "parameters": described}}
