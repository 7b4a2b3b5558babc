"""Writes overrides so that Hydra, and a shell, read them back as they were meant."""

import json
import re
import shlex
from typing import Any

# What Hydra reads as text without quotes. A number or a constant in that form is not text.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[A-Za-z_/][\w/.@+-]*", re.ASCII | re.IGNORECASE)


def override(key: str, value: Any) -> str:
    """KEY=VALUE as one word of a shell command."""
    word = f"{key}={hydra_value(value)}"
    # Double quotes are easier to read around Hydra's single ones.
    return f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)


def hydra_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{hydra_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(hydra_value, value)) + "]"
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    return str(value) if _BARE.fullmatch(str(value)) else quoted(uninterpolated(str(value)))


def quoted(text: str) -> str:
    """In Hydra's quotes, where backslashes are special only before a quote."""
    return "'" + re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), text) + "'"


def uninterpolated(text: str) -> str:
    """With each `${` escaped for OmegaConf."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
