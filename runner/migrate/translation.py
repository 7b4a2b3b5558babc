"""Keeps account of a translation, so that each key ends as translated, not needed or lost."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.config.credentials import without_secrets
from runner.config.messages import wrong_type
from runner.config.peers import OURS, why_not_needed
from runner.config.schema import RunConfig
from runner.config.storage import convert
from runner.core.errors import Refusal
from runner.methods.registry import METHODS


class Translation:
    def __init__(self, config: RunConfig | None = None) -> None:
        self.config = config or RunConfig(rl_method=METHODS["sft"]())
        self.origins: dict[str, str] = {}  # our key -> the peer's that set it
        self.notes: list[str] = []
        self.not_needed: dict[str, list[str]] = {}  # the keys, by why
        self.lost: list[str] = []

    def owner(self, key: str) -> tuple[Any, str]:
        """The section that holds one of our keys, and the key's name there."""
        *path, name = key.split(".")
        section: Any = self.config
        for step in path:
            section = getattr(section, step)
        return section, name

    def reset(self, key: str) -> None:
        section, name = self.owner(key)
        setattr(section, name, getattr(type(section)(), name))


class Keys:
    """One mapping of the peer's config. A key counts as dealt with once it has been taken."""

    def __init__(self, values: Any, translation: Translation, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise Refusal(f"{prefix.rstrip('.')} must hold keys and values, and is {_shown(values, prefix)}.")
        self.translation, self.prefix = translation, prefix
        self.values = {str(key): value for key, value in values.items()}
        self._open = dict(self.values)

    def take(self, key: str, default: Any = None, kind: Any = Any) -> Any:
        """Axolotl reads an empty value as an absent key."""
        self._open.pop(key, None)
        value = self.values.get(key)
        return default if value is None else _typed(value, kind, self.prefix + key)

    def is_open(self, key: str) -> bool:
        return key in self._open

    def section(self, key: str) -> "Keys":
        return Keys(self.take(key) or {}, self.translation, f"{self.prefix}{key}.")

    def carry(self, key: str, ours: str) -> None:
        """Gives our key the value, if there is one."""
        if (value := self.take(key)) is not None:
            self.set(ours, value, key)

    def set(self, ours: str, value: Any, key: str) -> None:
        section, name = self.translation.owner(ours)
        if name not in {field.name for field in dataclasses.fields(section)}:
            self.skip(key, f"rl_method={self.translation.config.rl_method.name} does not read it, here or in Axolotl")
            return
        setattr(section, name, _typed(value, typing.get_type_hints(type(section))[name], self.prefix + key))
        self.translation.origins[ours] = self.prefix + key

    def note(self, key: str, text: str) -> None:
        self.translation.notes.append(f"{self.prefix}{key}: {text}")

    def skip(self, key: str, why: str) -> None:
        if self.take(key) is not None:
            self.translation.not_needed.setdefault(why, []).append(self.prefix + key)

    def lose(self, key: str, why: str) -> None:
        self.translation.lost.append(f"{self.prefix}{key}: {_shown(self.take(key), key)}. {why}")

    def lose_unless(self, key: str, same: tuple[Any, ...], why: str) -> None:
        """`same` are the values that ask for what happens here anyway."""
        if self.take(key) in (None, *same):
            self.skip(key, "the value is what happens here anyway")
        else:
            self.lose(key, why)

    def finish(self) -> None:
        """Accounts for the keys that nothing has taken. One that is not known may matter, so it is lost."""
        for key, value in list(self._open.items()):
            if why := why_not_needed(key):
                self.skip(key, why)
            elif not value:
                self.skip(key, "switched off")
            elif key in OURS and not self.prefix:
                self.lose(key, f"It was not translated; the nearest setting is {OURS[key]}.")
            elif isinstance(value, bool | int | float):
                self.lose(key, "Espalier has no such setting.")
            else:  # nothing tells whether the text under an unknown key is a credential, so it is not quoted
                self.take(key)
                self.translation.lost.append(f"{self.prefix}{key}: Espalier has no such setting.")


def _shown(value: Any, key: str) -> str:
    """Return a value for a message. Its credentials go first, because they cannot be found in a text that is cut."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list) and any(isinstance(item, Mapping | list) for item in value):
        return "a list"
    text = json.dumps(without_secrets(value, key), ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _typed(value: Any, kind: Any, key: str) -> Any:
    """Forgives what Axolotl does: YAML reads 2e-5 as text, and a number may stand for text or for a whole one."""
    candidates = [value]
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with suppress(ValueError):
            number = float(value)
            candidates += [int(number), number] if number.is_integer() else [number]
        candidates += [str(value), [value]]
    for candidate in candidates:
        with suppress(Refusal):
            return convert(candidate, kind, key)
    if isinstance(value, Mapping | list):
        raise Refusal(f"{wrong_type(key, kind).removesuffix('.')}, not {_shown(value, key)}.")
    raise Refusal(wrong_type(key, kind, without_secrets(value, key)).partition(" Write ")[0])
