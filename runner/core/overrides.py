"""Writes overrides so that Hydra, and a shell, read them back as they were meant."""

import json
import re
import shlex
from typing import Any

# What Hydra reads as text without quotes. A number or a constant in that form is not text.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[A-Za-z_/][\w/.@+-]*", re.ASCII | re.IGNORECASE)
_SPECIAL_IN_DOUBLE_QUOTES = frozenset('"$`\\!')  # to a shell


def override(key: str, value: Any) -> str:
    """Format a Hydra override as KEY=VALUE, quoted as one shell argument."""
    word = f"{key}={hydra_value(value)}"
    # Double quotes are easier to read around Hydra's single ones.
    if "'" in word and _SPECIAL_IN_DOUBLE_QUOTES.isdisjoint(word):
        return f'"{word}"'
    return shlex.quote(word)


def hydra_value(value: Any) -> str:
    """Return a value in the syntax of Hydra's overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{hydra_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(hydra_value, value)) + "]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    text = str(value)
    if _BARE.fullmatch(text):
        return text
    return quoted(escape_interpolation(text))


def quoted(text: str) -> str:
    """Return the text in Hydra's single quotes, where backslashes are special only before a quote."""
    doubled = re.sub(r"(\\+)(?='|\Z)", r"\1\1", text)
    return "'" + doubled.replace("'", "\\'") + "'"


def escape_interpolation(text: str) -> str:
    """Return the text with each `${` escaped, so that OmegaConf does not interpolate it."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
