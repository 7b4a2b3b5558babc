"""Keeps the credentials in a config out of its files, and hands them to the run's processes in the environment.

A file holds the word REDACTED in the place of a URL's login or query, or of a key. The command that was given the
whole value puts it into an environment variable. Workers, forked jobs and SLURM jobs inherit that variable.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

from runner.core.hashing import digest
from runner.core.redaction import CREDENTIAL, redact_url, without_credentials, without_keys
from runner.core.urls import is_url

REDACTED = "REDACTED"
# These are rendered into prompts or compared with the data, so they must be stored as they are.
TEXT_KEYS = ("data.chat_template_kwargs", "data.winner_values", "model.new_tokens", "model.stop_tokens")

_ANY_KEY = ""


def redacted(values: Any, key: str = "") -> Any:
    """Return plain data, such as a config or its value under `key`, as a file may hold it."""
    return _each_credential(values, key, lambda key, value, stored: stored)


def restored(values: Any) -> Any:
    """Return stored data with those credentials put back that this process has been given."""

    def look_up(key: str, value: Any, stored: str) -> Any:
        if value != stored:  # an earlier release stored it whole
            return value
        return os.environ.get(_variable(_ANY_KEY, stored)) or os.environ.get(_variable(key, stored), stored)

    return _each_credential(values, "", look_up)


def missing_credentials(values: Any) -> list[str]:
    """Return the keys whose values come from a file, and still have REDACTED in the place of their credential."""
    keys: list[str] = []

    def note(key: str, value: Any, stored: str) -> None:
        if value == stored:
            keys.append(key)

    _each_credential(values, "", note)
    return keys


def credential_variables(values: Any) -> dict[str, str]:
    """Return the environment in which `restored` undoes `redacted` for this data."""
    variables: dict[str, str] = {}

    def note(key: str, value: Any, stored: str) -> None:
        if value != stored:
            variables[_variable(key, stored)] = str(value)

    _each_credential(values, "", note)
    return variables


def url_variables(urls: Iterable[str]) -> dict[str, str]:
    """Return the environment in which `restored` completes these URLs, under whichever key they are stored."""
    return {_variable(_ANY_KEY, redacted(url)): url for url in urls}


def is_redacted_url(value: str) -> bool:
    return is_url(value) and REDACTED in value and value == redact_url(value, REDACTED)


def without_secrets(value: Any, key: str = "") -> Any:
    """Return plain data for showing or publishing: without a URL's login and query, or any key or password.

    `key` is the value's dotted key in the config, or the last part of that.
    """
    return _hidden(redacted(value, key), key)


def _hidden(value: Any, key: str) -> Any:
    """Return redacted data with `(hidden)` for each credential, also for one that a text only mentions."""
    if isinstance(value, dict):
        return {name: _hidden(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hidden(item, key) for item in value]
    if value == REDACTED or (value and type(value) in (str, int) and CREDENTIAL.search(key)):
        return "(hidden)"
    if isinstance(value, str):
        return without_credentials(value)
    return value


def _variable(key: str, stored: str) -> str:
    return f"ESPALIER_SECRET_{digest([key, stored])}"


def _each_credential(values: Any, key: str, change: Callable[[str, Any, str], Any]) -> Any:
    """Return a copy in which `change(key, value, stored form)` replaces each value that has, or had, a credential."""
    if key in TEXT_KEYS:
        return values
    prefix = f"{key}." if key else ""
    if isinstance(values, dict):
        return {name: _each_credential(item, f"{prefix}{name}", change) for name, item in values.items()}
    if isinstance(values, list):
        forms = _stored_arguments(values) if key.endswith("server_args") else [None] * len(values)
        return [
            change(f"{prefix}{index}", item, form) if form else _each_credential(item, f"{prefix}{index}", change)
            for index, (item, form) in enumerate(zip(values, forms, strict=True))
        ]
    if not isinstance(values, str) or not values:
        return values
    if CREDENTIAL.search(key.rstrip(".0123456789").rpartition(".")[2]):
        return change(key, values, REDACTED)
    if is_url(values) and REDACTED in (stored := redact_url(values, REDACTED)):
        return change(key, values, stored)
    return values


def _stored_arguments(words: list[Any]) -> list[str | None]:
    """Return the stored form of each word of a command line that has a credential, and None for the others."""
    forms: list[str | None] = []
    follows_credential_flag = False
    for word in map(str, words):
        flag, equals, value = word.partition("=")
        if word.startswith("--"):
            follows_credential_flag = CREDENTIAL.search(flag) is not None  # --api-key takes several values
        if follows_credential_flag and not word.startswith("--"):
            stored = REDACTED
        elif follows_credential_flag and equals:
            stored = f"{flag}={REDACTED}"
        elif word.startswith("--") and is_url(value):
            stored = f"{flag}={redact_url(value, REDACTED)}"
        else:
            stored = without_keys(word, REDACTED)  # as in a JSON argument
        forms.append(stored if REDACTED in stored else None)
    return forms
