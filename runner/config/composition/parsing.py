"""Reads overrides with Hydra's parser."""

from collections.abc import Sequence
from functools import lru_cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from runner.config.composition.limits import check_override_size
from runner.core.errors import Refusal
from runner.core.overrides import override as suggested


def parse(overrides: Sequence[str]) -> list[Override]:
    """Return the overrides as Hydra's parser reads them, or refuse one that it cannot read."""
    return [_parse_override(text) for text in overrides]


def lines(parsed: Sequence[Override]) -> list[str]:
    """Return the text from which each override was parsed."""
    return [str(override.input_line) for override in parsed]


@lru_cache(maxsize=32768)
def _parse_override(text: str) -> Override:
    """Parse one override. The parser is slow, and the jobs of a sweep share most of theirs."""
    check_override_size(text)
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        key, equals, value = text.partition("=")
        hint = "Write KEY=VALUE."
        if equals:
            hint = f"Quote the value for Hydra too: {suggested(key, value)}"
        raise Refusal(f"Cannot read the override {text}. {hint}") from error
