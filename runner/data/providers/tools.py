"""Rewrites the definitions of tools that Anthropic, Bedrock, Gemini and Cohere take as OpenAI's."""

from typing import Any

from runner.core.json_values import as_list
from runner.data.providers.fields import Fields, fields_of
from runner.data.readers.nested import parsed

# The first version of Cohere's API names a parameter's type as Python does.
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def as_chat_tools(cell: Any) -> Any:
    """Return a cell of any provider's tools with each as OpenAI's, or as it is if none needs converting."""
    given = as_list(parsed(cell))
    tools = []
    for tool in given:
        tools += _definitions_in(tool)
    if tools == given:
        return cell
    return tools


def _definitions_in(tool: Any) -> list[Any]:
    """Return the definitions that one item of a provider's `tools` holds."""
    fields = fields_of(tool)
    if "function_declarations" in fields:
        return [_gemini_definition(fields_of(each)) for each in as_list(fields["function_declarations"])]
    if "tool_spec" in fields:
        spec = fields_of(fields["tool_spec"])
        return [_definition(spec, fields_of(spec.get("input_schema")).get("json"))]
    if "input_schema" in fields and ("cache_control" in fields or fields.get("type") == "custom"):
        return [_definition(fields, fields["input_schema"])]
    if "parameter_definitions" in fields:
        return [_definition(fields, _cohere_schema(fields["parameter_definitions"]))]
    if fields.keys() == {"cache_point"}:
        return []
    return [tool]


def _definition(fields: Fields, parameters: Any) -> dict[str, Any]:
    """Return OpenAI's definition of the tool with this name and description, and with this JSON schema."""
    function: Fields = {key: fields[key] for key in ("name", "description") if key in fields}
    if parameters is not None:
        function["parameters"] = parameters
    return {"type": "function", "function": function}


def _gemini_definition(declaration: Fields) -> dict[str, Any]:
    """Return the definition for one of Gemini's declarations, whose schema is JSON Schema or a dialect of OpenAPI."""
    if "parameters_json_schema" in declaration:
        return _definition(declaration, declaration["parameters_json_schema"])
    return _definition(declaration, _with_lower_case_types(declaration.get("parameters")))


def _with_lower_case_types(schema: Any) -> Any:
    """Return a schema of Gemini's with types such as OBJECT in lower case, and without its SDK's nulls."""
    if not isinstance(schema, dict):
        return schema
    converted: Fields = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            converted[key] = value.lower()
        elif key == "properties" and isinstance(value, dict):
            converted[key] = {name: _with_lower_case_types(inner) for name, inner in value.items()}
        elif key == "items":
            converted[key] = _with_lower_case_types(value)
        elif key in ("anyOf", "any_of") and isinstance(value, list):
            converted["anyOf"] = [_with_lower_case_types(inner) for inner in value]
        elif value is not None:
            converted[key] = value
    return converted


def _cohere_schema(definitions: Any) -> dict[str, Any] | None:
    """Return the JSON schema for Cohere's `parameter_definitions`, or None if they are no object."""
    if not isinstance(definitions, dict):
        return None
    properties = {}
    required = []
    for name, definition in definitions.items():
        fields = fields_of(definition)
        kind = str(fields.get("type", "str")).partition("[")[0].lower()
        properties[name] = {"type": _JSON_TYPES.get(kind, kind)}
        if "description" in fields:
            properties[name]["description"] = fields["description"]
        if fields.get("required"):
            required.append(name)
    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if required:
        schema["required"] = required
    return schema
