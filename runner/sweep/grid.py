"""The combinations that a sweep's overrides stand for, and a folder name for each."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException

from runner.config.compose import parse
from runner.config.storage import without_secrets
from runner.core.errors import Refusal

OF_THE_WHOLE_SWEEP = ("output_dir", "sweep_metric", "sweep_parallel", "retain.limit")
LONGEST_VALUE = 40
LONGEST_NAME = 200  # file systems allow 255 bytes


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[str]]  # for each key, in the order given, its overrides
    swept: frozenset[str]

    def combinations(self) -> list[list[str]]:
        return [list(combination) for combination in itertools.product(*self.axes.values())]

    def varying(self, overrides: Sequence[str]) -> list[Override]:
        return [override for override in parse(overrides) if override.key_or_group in self.swept]

    def label(self, overrides: Sequence[str]) -> str:
        return (
            " ".join(without_secrets(str(each.input_line)).lstrip("+") for each in self.varying(overrides)) or "The run"
        )

    def folder_name(self, overrides: Sequence[str]) -> str:
        """It depends on the job's own values alone, so a sweep with more values finds the earlier jobs again."""
        varying = sorted(self.varying(overrides), key=lambda override: override.key_or_group)
        pairs = [(override.key_or_group, _plain(override)) for override in varying]
        parts = [(_safe(key), _safe(without_secrets(value, key))) for key, value in pairs]
        # Neither = nor a comma, so that the folder can be another command's init_from without quotes.
        name = "+".join("-".join(part) for part in parts) or "run"
        if parts == pairs and name == name.lower() and len(name) <= LONGEST_NAME:
            return name
        exact = ascii([(override.key_or_group, override.value()) for override in varying])
        return f"{name[:LONGEST_NAME]}+{hashlib.sha256(exact.encode()).hexdigest()[:10]}"


def _plain(override: Override) -> str:
    value = override.value()
    looks_typed = isinstance(value, str) and re.fullmatch(r"(?i)null|true|false|[-+.\d_e]+", value)
    return value if isinstance(value, str) and not looks_typed else override.get_value_element_as_str()


def _safe(text: str) -> str:
    """The end of a long path says more than its start."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", text)[-LONGEST_VALUE:]


def expand(overrides: Sequence[str], *, searching: bool = False) -> Grid:
    """When a sweeper will search them, an interval or a range stands for its two ends. Hydra must be initialized."""
    axes, swept = {}, set()
    for text, override in zip(overrides, parse(overrides), strict=True):
        key = override.key_or_group
        axes[key] = [text]  # as in Hydra, the last one wins
        swept.discard(key)
        if override.is_sweep_override():
            if key.startswith(("hydra.", "hydra/", "race.")) or key in OF_THE_WHOLE_SWEEP:
                raise Refusal(f"{key} holds for the whole sweep, and {text} gives it several values. Give it one.")
            swept.add(key)
            axes[key] = [f"{override.get_key_element()}={value}" for value in _values(text, searching)]
    return Grid(axes, frozenset(swept))


def _values(text: str, searching: bool) -> list[str]:
    override = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([text])[0]
    if isinstance(interval := override.value(), IntervalSweep):
        if not searching:
            raise Refusal(
                f"{text} has endlessly many values. List some, or add hydra/sweeper=optuna and a sweep_metric to "
                "search them."
            )
        return [str(interval.start), str(interval.end)]
    try:
        values = [value for value in override.sweep_string_iterator() if not _is_schema(override, value)]
    except HydraException as error:
        raise Refusal(f"Cannot expand {text}: {error}") from error
    if not values:
        raise Refusal(f"{text} has no values.")
    if searching and override.is_range_sweep():
        values = [min(values, key=float), max(values, key=float)]
    return list(dict.fromkeys(values))


def _is_schema(override: Override, value: str) -> bool:
    return override.value_type is not None and override.value_type.name.startswith("GLOB") and value.endswith("schema")
