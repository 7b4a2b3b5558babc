"""Helps to choose or to write the chat template that stands for one of a peer's."""

import json
import re
from string import Formatter


def jinja_string(text: str) -> str:
    """Return text as a string literal of Jinja."""
    return json.dumps(text, ensure_ascii=False)


def is_named_after(template: str, model_path: str) -> bool:
    """True if the name of a peer's template occurs in the model's, as llama3 does in Llama-3-8B."""
    family = re.sub("_(unified|vision|nothink)$", "", template)
    return _alphanumeric(family) in _alphanumeric(model_path)


def _alphanumeric(name: str) -> str:
    """Return the letters and digits of a name, in lower case."""
    return re.sub(r"[^a-z0-9]", "", name.lower())


def system_statement(default_system: str) -> str:
    """Return the Jinja statement that sets `system` to a chat's system text, or to the default if it has none."""
    return (
        f"{{% set system = messages[0].content if messages[0].role == 'system' else {jinja_string(default_system)} %}}"
    )


def jinja_expression(pattern: str, fields: dict[str, str]) -> str | None:
    """Return a Python format string as a Jinja expression, or None if it has a field that is not among `fields`."""
    terms = []
    try:
        for literal, field, _, _ in Formatter().parse(pattern):
            if literal:
                terms.append(jinja_string(literal))
            if field is not None:
                terms.append(fields[field])
    except (KeyError, ValueError):
        return None
    return " + ".join(terms) or "''"
