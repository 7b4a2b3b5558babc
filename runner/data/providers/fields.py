"""Reads the fields of a provider's objects, whether an API wrote them in camelCase or an SDK in snake_case."""

import re
from functools import lru_cache
from typing import Any, TypeGuard

Fields = dict[str, Any]


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """Return a name such as `toolUseId` as `tool_use_id`."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def fields_of(value: Any) -> Fields:
    """Return an object's fields under snake_case names and without nulls. Any other value has none."""
    if not isinstance(value, dict):
        return {}
    return {snake_case(str(name)): item for name, item in value.items() if item is not None}


def are_objects(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    """True for a list that holds one object or more, and nothing else."""
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
