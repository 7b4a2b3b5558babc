"""Keeps the credentials in a config out of its files, and hands them to the run's processes in the environment.

A file holds the word REDACTED in the place of a URL's login or query, or of a key. The command that was given the
whole value puts it into an environment variable. Workers, forked jobs and SLURM jobs inherit that variable.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from runner.core.hashing import digest
from runner.core.redaction import CREDENTIAL, redact_url, without_credentials, without_keys
from runner.core.urls import is_url

REDACTED = "REDACTED"
VARIABLE_PREFIX = "ESPALIER_SECRET_"
# These are rendered into prompts or compared with the data, so they must be stored as they are.
TEXT_KEYS = (
    "data.chat_template_kwargs",
    "data.winner_values",
    "data.label_values",
    "data.system",
    "model.new_tokens",
    "model.stop_tokens",
)

_MIX_ENTRY = re.compile(r"\Adata\.mix\.\d+\.")
_ANY_KEY = ""


def redacted(values: Any, key: str = "") -> Any:
    """Return a copy of plain config data with REDACTED in place of each credential. `key` is the data's dotted key."""
    return _map_credentials(values, key, lambda key, value, stored: stored)


def restored(values: Any) -> Any:
    """Return a copy of redacted data with each credential restored that this process's environment holds."""

    def look_up(key: str, value: Any, stored: str) -> Any:
        """Return the unredacted value from the environment, or the redacted one if it is not there."""
        if value != stored:  # an earlier release stored it whole
            return value
        return os.environ.get(_variable_name(_ANY_KEY, stored)) or os.environ.get(_variable_name(key, stored), stored)

    return _map_credentials(values, "", look_up)


def missing_credentials(values: Any) -> list[str]:
    """Return the dotted keys whose values still have REDACTED in place of a credential."""
    keys: list[str] = []

    def note(key: str, value: Any, stored: str) -> None:
        """Append `key` to the result if its value is still redacted."""
        if value == stored:
            keys.append(key)

    _map_credentials(values, "", note)
    return keys


def credential_variables(values: Any) -> dict[str, str]:
    """Return the environment variables from which `restored` recovers the credentials in this data."""
    variables: dict[str, str] = {}

    def note(key: str, value: Any, stored: str) -> None:
        """Add a variable to the result if the value holds an unredacted credential."""
        if value != stored:
            variables[_variable_name(key, stored)] = str(value)

    _map_credentials(values, "", note)
    return variables


def url_variables(urls: Iterable[str]) -> dict[str, str]:
    """Return the environment variables from which `restored` recovers these URLs' credentials, under any key."""
    return {_variable_name(_ANY_KEY, redacted(url)): url for url in urls}


def is_redacted_url(value: str) -> bool:
    """True if this is a URL whose login or query has been replaced by REDACTED."""
    return is_url(value) and REDACTED in value and value == redact_url(value, REDACTED)


def without_secrets(value: Any, key: str = "") -> Any:
    """Return plain data for showing or publishing: without a URL's login and query, or any key or password.

    `key` is the value's dotted key in the config, or the last part of that.
    """
    return _hide_credentials(redacted(value, key), key)


def _hide_credentials(value: Any, key: str) -> Any:
    """Return redacted data with `(hidden)` for each credential, also for one that a text only mentions."""
    if isinstance(value, dict):
        return {name: _hide_credentials(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide_credentials(item, key) for item in value]
    if value == REDACTED or (value and type(value) in (str, int) and CREDENTIAL.search(key)):
        return "(hidden)"
    if isinstance(value, str):
        return without_credentials(value)
    return value


def _variable_name(key: str, stored: str) -> str:
    """Return the name of the environment variable for the credential of `key`, whose redacted value is `stored`."""
    return f"{VARIABLE_PREFIX}{digest([key, stored])}"


def _map_credentials(values: Any, key: str, change: Callable[[str, Any, str], Any]) -> Any:
    """Return a copy of `values` with each credential, redacted or not, replaced by `change(key, value, redacted)`."""
    if _MIX_ENTRY.sub("data.", key) in TEXT_KEYS:
        return values
    prefix = ""
    if key:
        prefix = f"{key}."

    if isinstance(values, dict):
        return {name: _map_credentials(item, f"{prefix}{name}", change) for name, item in values.items()}
    if isinstance(values, list):
        stored_words = {}
        if key.endswith("server_args"):
            stored_words = _redacted_arguments(values)
        items = []
        for index, item in enumerate(values):
            if index in stored_words:
                items.append(change(f"{prefix}{index}", item, stored_words[index]))
            else:
                items.append(_map_credentials(item, f"{prefix}{index}", change))
        return items

    if not isinstance(values, str) or not values:
        return values
    name = key.rstrip(".0123456789").rpartition(".")[2]  # an item of a list goes by the list's name
    if CREDENTIAL.search(name):
        return change(key, values, REDACTED)
    if is_url(values):
        stored = redact_url(values, REDACTED)
        if REDACTED in stored:
            return change(key, values, stored)
    return values


def _redacted_arguments(words: list[Any]) -> dict[int, str]:
    """Return the redacted text of each command-line argument that holds a credential, by the argument's index."""
    forms = {}
    follows_credential_flag = False
    for index, word in enumerate(map(str, words)):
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
        if REDACTED in stored:
            forms[index] = stored
    return forms
