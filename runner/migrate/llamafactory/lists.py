"""Reads the lists in LLaMA-Factory's configs, which are usually written as one text with commas."""

from runner.migrate.translation import KeyReader


def take_list(keys: KeyReader, key: str) -> list[str]:
    """Return the items under a key, whether it holds `a, b` or a list of YAML. It is empty if the key is absent."""
    given = keys.values.get(key)
    if isinstance(given, list):
        keys.take(key)
        return [str(item) for item in given]
    return [item.strip() for item in keys.take(key, "", str).split(",") if item.strip()]
