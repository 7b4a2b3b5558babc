"""The combinations that a sweep's overrides stand for, and a folder name for each."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from runner.config.composition.compose import parse
from runner.config.credentials import without_secrets
from runner.core.errors import Refusal
from runner.core.redaction import without_login

OF_THE_WHOLE_SWEEP = ("output_dir", "sweep_metric", "sweep_parallel", "retain.limit")
LONGEST_VALUE = 40
LONGEST_NAME = 200  # file systems allow 255 bytes
MAX_JOBS = 10_000
# Up to this many, every corner of a search space is checked beforehand.
MAX_CORNERS = 256


@dataclass(frozen=True)
class Grid:
    axes: dict[str, list[str]]  # for each key, in the order given, its overrides
    swept: frozenset[str]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def combinations(self) -> list[list[str]]:
        check_job_count(self.size, "The grid")
        return [list(combination) for combination in itertools.product(*self.axes.values())]

    def corners(self) -> list[list[str]]:
        """Return the combinations to check before a search. Of a large space, they are enough to hold each value."""
        if self.size <= MAX_CORNERS:
            return self.combinations()
        axes = list(self.axes.values())
        return [[axis[index % len(axis)] for axis in axes] for index in range(max(map(len, axes)))]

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
        exact = ascii([(override.key_or_group, _without_password(override.value())) for override in varying])
        return f"{name[:LONGEST_NAME]}+{hashlib.sha256(exact.encode()).hexdigest()[:10]}"


def check_job_count(count: int, what: str) -> None:
    """Refuse before anything is built for so many jobs. `what` starts the sentence."""
    if count > MAX_JOBS:
        shown = f"{count:,}" if count < 10**15 else "countless"
        raise Refusal(
            f"{what} has {shown} jobs, and the limit is {MAX_JOBS:,}. List fewer values, or search them with "
            "-m hydra/sweeper=optuna hydra.sweeper.n_trials=50 and a sweep_metric."
        )


def _without_password(value: object) -> object:
    """A short hash of a password can be guessed offline, and a renewed one must not rename the job."""
    return without_login(value) if isinstance(value, str) else value


def _plain(override: Override) -> str:
    value = override.value()
    looks_typed = isinstance(value, str) and re.fullmatch(r"(?i)null|true|false|[-+.\d_e]+", value)
    return value if isinstance(value, str) and not looks_typed else override.get_value_element_as_str()


def _safe(text: str) -> str:
    """The end of a long path says more than its start."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", text)[-LONGEST_VALUE:]


def expand(overrides: Sequence[str], *, searching: bool = False) -> Grid:
    """When a sweeper will search them, an interval or a range stands for its two ends. Hydra must be initialized."""
    # As in Hydra, a key's last override wins.
    last = {override.key_or_group: (text, override) for text, override in zip(overrides, parse(overrides), strict=True)}
    axes, swept = {}, set()
    for key, (text, override) in last.items():
        axes[key] = [text]
        if override.is_sweep_override():
            if key.startswith(("hydra.", "hydra/", "race.")) or key in OF_THE_WHOLE_SWEEP:
                raise Refusal(f"{key} holds for the whole sweep, and {text} gives it several values. Give it one.")
            swept.add(key)
            axes[key] = [f"{override.get_key_element()}={value}" for value in _values(text, searching)]
    return Grid(axes, frozenset(swept))


def full_size(overrides: Sequence[str]) -> int:
    """Return how many combinations a sweeper would list, with every value of each range and whole interval."""
    sizes = {}
    for text, override in zip(overrides, parse(overrides), strict=True):
        value, size = override.value(), 1
        if isinstance(value, RangeSweep):
            size = _range_length(value, text)
        elif isinstance(value, IntervalSweep) and isinstance(value.start, int) and isinstance(value.end, int):
            size = value.end - value.start
        elif isinstance(value, ChoiceSweep):
            size = len(value.list)
        sizes[override.key_or_group] = size
    return math.prod(sizes.values())


def _values(text: str, searching: bool) -> list[str]:
    (override,) = parse([text])
    if isinstance(override.value(), Glob):  # only a parser with a config loader can list a group's options
        override = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([text])[0]
    if isinstance(interval := override.value(), IntervalSweep):
        if not searching:
            raise Refusal(
                f"{text} has endlessly many values. List some, or add hydra/sweeper=optuna and a sweep_metric to "
                "search them."
            )
        return [str(interval.start), str(interval.end)]
    if isinstance(steps := override.value(), RangeSweep):
        count = _range_length(steps, text)
        if searching and count > MAX_JOBS and not steps.shuffle:  # Hydra lists a range to shuffle it
            assert steps.start is not None
            return [str(steps.start), str(steps.start + (count - 1) * steps.step)]
        check_job_count(count, text)
    try:
        values = [value for value in override.sweep_string_iterator() if not _is_schema(override, value)]
    except HydraException as error:
        raise Refusal(f"Cannot expand {text}: {error}") from error
    if not values:
        raise Refusal(f"{text} has no values.")
    if searching and override.is_range_sweep():
        values = [min(values, key=float), max(values, key=float)]
    return list(dict.fromkeys(values))


def _range_length(steps: RangeSweep, text: str) -> int:
    assert steps.start is not None and steps.stop is not None
    try:
        return math.ceil((steps.stop - steps.start) / steps.step)
    except (ArithmeticError, ValueError) as error:
        raise Refusal(f"{text} has no end. Give it finite ends, and a step other than 0.") from error


def _is_schema(override: Override, value: str) -> bool:
    return override.value_type is not None and override.value_type.name.startswith("GLOB") and value.endswith("schema")
