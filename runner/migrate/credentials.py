"""Takes the credentials out of an experiment's settings, because people commit and share the file."""

import re
from dataclasses import dataclass, field
from typing import Any

from runner.config.credentials import REDACTED, missing_credentials, redacted
from runner.core.redaction import CREDENTIAL, KEY, redact_url
from runner.core.urls import is_url

_URL_IN_TEXT = re.compile(r"""(?<![\w+])[\w+]+://[^\s"\\<>]+""")
# A prompt is trained on, so it loses only what is plainly secret. `?q=cats` and `token=x` are ordinary text there.
_SECRET_PARAMETER = re.compile(r"(?:^|&)[\w.-]*(?:sig|signature|token|key|secret|password|credential|auth)=", re.I)
_SECRET_VALUE = re.compile(r"^(?=\D*\d)[\w+/=.-]{12,}")


@dataclass
class Redaction:
    settings: dict[str, Any] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # that hold REDACTED, and that a run refuses until it is replaced
    text_keys: list[str] = field(default_factory=list)  # of prompts that hold it, which a run would train on


def redact(settings: dict[str, Any]) -> Redaction:
    """Return nested settings with REDACTED in the place of each credential, and the keys where that stands."""
    settings = redacted(settings)
    redaction = Redaction(keys=missing_credentials(settings))
    redaction.settings = _redact_texts(settings, "", redaction)
    return redaction


def _redact_texts(value: Any, key: str, redaction: Redaction) -> Any:
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _redact_texts(item, f"{prefix}{name}", redaction) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact_texts(item, f"{prefix}{index}", redaction) for index, item in enumerate(value)]
    if not isinstance(value, str) or not value or (REDACTED in value and (value == REDACTED or is_url(value))):
        return value
    if CREDENTIAL.search(key.rpartition(".")[2]):
        text = REDACTED
    else:
        text = KEY.sub(_redact_key, _URL_IN_TEXT.sub(_redact_url, value))
    if text != value:
        redaction.text_keys.append(key)
    return text


def _redact_url(match: re.Match[str]) -> str:
    """Return a URL in a prompt without its login, and without its query if that is plainly secret."""
    return redact_url(match[0], REDACTED, is_secret=lambda query: _SECRET_PARAMETER.search(query) is not None)


def _redact_key(match: re.Match[str]) -> str:
    return match[1] + _SECRET_VALUE.sub(REDACTED, match[0][len(match[1]) :])
