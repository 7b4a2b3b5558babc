"""Keeps account of a translation, so that each of the other tool's keys ends as translated, not needed or lost."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.messages import wrong_type_message
from runner.config.peers import AXOLOTL, OURS, renamed_keys, why_not_needed
from runner.config.schema import RunConfig
from runner.config.storage import convert
from runner.core.bounded_yaml import parse_yaml
from runner.core.errors import Refusal
from runner.methods.registry import METHODS
from runner.migrate.json_files import find_json

MAX_QUOTED_LENGTH = 60  # of a value in a message


class Translation:
    """Our config as it is being built, and what the user has to be told about it."""

    def __init__(self, config: RunConfig | None = None, peer: str = AXOLOTL) -> None:
        self.peer = peer  # the tool whose config is translated
        self.config = config or RunConfig(rl_method=METHODS["sft"]())
        self.origins: dict[str, str] = {}  # for each of our keys, the peer's key that set it
        self.notes: list[str] = []
        self.not_needed: dict[str, list[str]] = {}  # the keys, by reason
        self.lost: list[str] = []
        self.noted_rules: set[str] = set()  # those that the config breaks for a reason that a note explains

    def locate(self, key: str) -> tuple[Any, str]:
        """Return the section that holds one of our dotted keys, and the key's name there."""
        *path, name = key.split(".")
        section: Any = self.config
        for step in path:
            section = getattr(section, step)
        return section, name

    def reset(self, key: str) -> None:
        """Set one of our keys back to its default."""
        section, name = self.locate(key)
        setattr(section, name, getattr(type(section)(), name))


class KeyReader:
    """Reads one mapping of the peer's config, and remembers which of its keys have been taken.

    Every method that is given a key takes it, except `note` and `set`. Reading `values` takes nothing.
    """

    def __init__(self, values: Any, translation: Translation, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise Refusal(f"{prefix.rstrip('.')} must hold keys and values, and is {_format_value(values, prefix)}.")
        self.translation = translation
        self.prefix = prefix  # the path to this mapping, as in "datasets.0."
        self.values = {str(key): value for key, value in values.items()}
        self._unread = dict(self.values)

    def take(self, key: str, default: Any = None, kind: Any = Any) -> Any:
        """Mark a key as read, and return its value as the type `kind`, or `default` if it is absent or null."""
        self._unread.pop(key, None)
        value = self.values.get(key)
        if value is None:
            return default
        return _coerce(value, kind, self.prefix + key)

    def is_unread(self, key: str) -> bool:
        """True if the key is present and has not been marked as read."""
        return key in self._unread

    def section(self, key: str) -> "KeyReader":
        """Return a reader for the mapping under a key, which is empty if there is none."""
        return KeyReader(self.take(key) or {}, self.translation, f"{self.prefix}{key}.")

    def json_section(self, key: str, folder: Path = Path()) -> "KeyReader":
        """Return a reader for a mapping that transformers also takes as JSON text, or as the name of a JSON file.

        Such a file may be in the working folder or in `folder`.
        """
        values = self.take(key) or {}
        if isinstance(values, str) and values.lstrip().startswith("{"):
            values = parse_yaml(values, self.prefix + key)
        elif isinstance(values, str):
            values = find_json(values, folder) or values
        return KeyReader(values, self.translation, f"{self.prefix}{key}.")

    def copy_to(self, key: str, our_key: str) -> None:
        """Set `our_key` to the value of the peer's `key`, unless that is absent or null."""
        value = self.take(key)
        if value is not None:
            self.set(our_key, value, key)

    def copy_renamed(self) -> None:
        """Copy the value of every key that only has another name here."""
        for key, our_key in renamed_keys(self.translation.peer).items():
            self.copy_to(key, our_key)

    def set(self, our_key: str, value: Any, key: str) -> None:
        """Set `our_key`, with the peer's `key` as its origin. If our method lacks it, record `key` as not needed."""
        section, name = self.translation.locate(our_key)
        if name not in {field.name for field in dataclasses.fields(section)}:
            method = self.translation.config.rl_method.name
            self.record_not_needed(key, f"rl_method={method} does not read it, here or in {self.translation.peer}")
            return
        kind = typing.get_type_hints(type(section))[name]
        setattr(section, name, _coerce(value, kind, self.prefix + key))
        self.translation.origins[our_key] = self.prefix + key

    def note(self, key: str, text: str) -> None:
        """Record a remark on how a key was translated."""
        self.translation.notes.append(f"{self.prefix}{key}: {text}")

    def record_not_needed(self, key: str, why: str) -> None:
        """Record a key as not needed here, if it has a value."""
        if self.take(key) is not None:
            self.translation.not_needed.setdefault(why, []).append(self.prefix + key)

    def record_lost(self, key: str, why: str) -> None:
        """Record a key as lost: it affects training, and cannot be kept."""
        self.translation.lost.append(f"{self.prefix}{key}: {_format_value(self.take(key), key)}. {why}")

    def record_lost_unless(self, key: str, harmless: tuple[Any, ...], why: str) -> None:
        """Record a key as lost, or as not needed if its value is among `harmless`, which match our behaviour."""
        if self.take(key) in (None, *harmless):
            self.record_not_needed(key, "the value is what happens here anyway")
        else:
            self.record_lost(key, why)

    def finish(self) -> None:
        """Record each unread key as not needed or as lost. An unknown key may matter, so it counts as lost."""
        for key, value in list(self._unread.items()):
            if why := why_not_needed(key):
                self.record_not_needed(key, why)
            elif not value:
                self.record_not_needed(key, "switched off")
            elif key in OURS and not self.prefix:
                self.record_lost(key, f"It was not translated; the nearest setting is {OURS[key]}.")
            elif isinstance(value, bool | int | float):
                self.record_lost(key, "Espalier has no such setting.")
            else:  # nothing tells whether the text under an unknown key is a credential, so it is not quoted
                self.take(key)
                self.translation.lost.append(f"{self.prefix}{key}: Espalier has no such setting.")


def _format_value(value: Any, key: str) -> str:
    """Format a value briefly for a message, without credentials.

    They are hidden before the text is truncated, after which they could not be recognised.
    """
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list) and any(isinstance(item, Mapping | list) for item in value):
        return "a list"
    text = json.dumps(without_secrets(value, key), ensure_ascii=False, default=str)
    if len(text) > MAX_QUOTED_LENGTH:
        return f"{text[: MAX_QUOTED_LENGTH - 3]}..."
    return text


def _coerce(value: Any, kind: Any, key: str) -> Any:
    """Return a value as the type `kind`, or refuse it.

    It forgives what the peers do: YAML reads 2e-5 as text, and a number may stand for text or for an integer.
    """
    candidates = [value]
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError):
            number = float(value)
            if number.is_integer():
                candidates.append(int(number))
            candidates.append(number)
        candidates += [str(value), [value]]
    for candidate in candidates:
        with suppress(Refusal):
            return convert(candidate, kind, key)

    if isinstance(value, Mapping | list):
        raise Refusal(f"{wrong_type_message(key, kind).removesuffix('.')}, not {_format_value(value, key)}.")
    raise Refusal(wrong_type_message(key, kind, without_secrets(value, key)).partition(" Write ")[0])
