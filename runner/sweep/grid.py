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
from runner.config.composition.session import hydra_session, sources_of
from runner.config.credentials import without_secrets
from runner.core.errors import Refusal
from runner.core.redaction import without_login

SWEEP_WIDE_KEYS = ("output_dir", "sweep_metric", "sweep_parallel", "retain.limit")  # which cannot be axes
MAX_VALUE_LENGTH = 40  # in a folder's name
MAX_NAME_LENGTH = 200  # file systems allow 255 bytes
MAX_JOBS = 10_000
# Up to this many, every corner of a search space is checked beforehand.
MAX_CORNERS = 256


@dataclass(frozen=True)
class Grid:
    """A sweep's overrides, with each list or range expanded into its values."""

    axes: dict[str, list[str]]  # for each key, in the order given, its overrides
    swept: frozenset[str]  # the keys that were given as a list or range, which labels and folder names show

    @property
    def size(self) -> int:
        """Return the number of combinations."""
        return math.prod(map(len, self.axes.values()))

    def combinations(self) -> list[list[str]]:
        """Return the overrides of each job in the grid. Refuse if there are more than `MAX_JOBS`."""
        check_job_count(self.size, "The grid")
        return [list(combination) for combination in itertools.product(*self.axes.values())]

    def corners(self) -> list[list[str]]:
        """Return the combinations to check before a search: all, or of a large space enough to cover each value."""
        if self.size <= MAX_CORNERS:
            return self.combinations()
        axes = list(self.axes.values())
        longest = max(map(len, axes))
        return [[axis[index % len(axis)] for axis in axes] for index in range(longest)]

    def label(self, overrides: Sequence[str]) -> str:
        """Return how messages name a job: by its swept overrides, if it has any."""
        return self.swept_text(overrides) or "The run"

    def swept_text(self, overrides: Sequence[str]) -> str:
        """Return those of the overrides that are swept, on one line and without credentials."""
        words = [without_secrets(str(override.input_line)).lstrip("+") for override in self._parse_swept(overrides)]
        return " ".join(words)

    def folder_name(self, overrides: Sequence[str]) -> str:
        """Return the name of a job's folder, which ends in a hash if its values had to be simplified.

        It depends on the job's own values alone, so a sweep with more values finds the earlier jobs again.
        """
        swept = sorted(self._parse_swept(overrides), key=lambda override: override.key_or_group)
        pairs = [(override.key_or_group, _value_text(override)) for override in swept]
        parts = [(_sanitize_name_part(key), _sanitize_name_part(without_secrets(value, key))) for key, value in pairs]
        # Neither = nor a comma, so that the folder can be another command's init_from without quotes.
        name = "+".join("-".join(part) for part in parts) or "run"
        if parts == pairs and name == name.lower() and len(name) <= MAX_NAME_LENGTH:
            return name
        exact = ascii([(override.key_or_group, _without_password(override.value())) for override in swept])
        return f"{name[:MAX_NAME_LENGTH]}+{hashlib.sha256(exact.encode()).hexdigest()[:10]}"

    def _parse_swept(self, overrides: Sequence[str]) -> list[Override]:
        """Parse a job's overrides, and return those of swept keys."""
        return [override for override in parse(overrides) if override.key_or_group in self.swept]


def expand(overrides: Sequence[str], *, searching: bool = False) -> Grid:
    """Return the grid of these overrides.

    When a sweeper will search them, an interval or a range stands for its two ends.
    """
    # As in Hydra, a key's last override wins.
    last = {override.key_or_group: (text, override) for text, override in zip(overrides, parse(overrides), strict=True)}
    axes = {}
    swept = set()
    for key, (text, override) in last.items():
        if not override.is_sweep_override():
            axes[key] = [text]
            continue
        if key.startswith(("hydra.", "hydra/", "race.")) or key in SWEEP_WIDE_KEYS:
            raise Refusal(f"{key} holds for the whole sweep, and {text} gives it several values. Give it one.")
        swept.add(key)
        axes[key] = [f"{override.get_key_element()}={value}" for value in _axis_values(text, overrides, searching)]
    return Grid(axes, frozenset(swept))


def count_combinations(overrides: Sequence[str]) -> int:
    """Return how many combinations a sweeper would list, with every value of each range and integer interval."""
    sizes = {}
    for text, override in zip(overrides, parse(overrides), strict=True):
        value = override.value()
        if isinstance(value, RangeSweep):
            size = _range_length(value, text)
        elif isinstance(value, IntervalSweep) and isinstance(value.start, int) and isinstance(value.end, int):
            size = value.end - value.start
        elif isinstance(value, ChoiceSweep):
            size = len(value.list)
        else:
            size = 1
        sizes[override.key_or_group] = size
    return math.prod(sizes.values())


def check_job_count(count: int, subject: str) -> None:
    """Refuse if `count` exceeds `MAX_JOBS`. `subject`, such as "The grid", starts the message."""
    if count <= MAX_JOBS:
        return
    shown = f"{count:,}" if count < 10**15 else "countless"
    raise Refusal(
        f"{subject} has {shown} jobs, and the limit is {MAX_JOBS:,}. List fewer values, or search them with "
        "-m hydra/sweeper=optuna hydra.sweeper.n_trials=50 and a sweep_metric."
    )


def _axis_values(text: str, overrides: Sequence[str], searching: bool) -> list[str]:
    """Return the distinct values that one sweep override among a command's `overrides` stands for, as text."""
    (override,) = parse([text])
    if isinstance(override.value(), Glob):  # only a parser with a config loader can list a group's options
        with hydra_session(sources_of(overrides)):
            loader = GlobalHydra.instance().config_loader()
            (globbed,) = OverridesParser.create(loader).parse_overrides([text])
            options = [option for option in globbed.sweep_string_iterator() if not option.endswith("schema")]
        if not options:
            raise Refusal(f"{text} has no values.")
        return options

    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        if not searching:
            raise Refusal(
                f"{text} has endlessly many values. List some, or add hydra/sweeper=optuna and a sweep_metric to "
                "search them."
            )
        return [str(sweep.start), str(sweep.end)]
    if isinstance(sweep, RangeSweep):
        count = _range_length(sweep, text)
        if searching and count > MAX_JOBS and not sweep.shuffle:  # Hydra lists a range to shuffle it
            assert sweep.start is not None
            return [str(sweep.start), str(sweep.start + (count - 1) * sweep.step)]
        check_job_count(count, text)

    try:
        values = list(override.sweep_string_iterator())
    except HydraException as error:
        raise Refusal(f"Cannot expand {text}: {error}") from error
    if not values:
        raise Refusal(f"{text} has no values.")
    if searching and override.is_range_sweep():
        values = [min(values, key=float), max(values, key=float)]
    return list(dict.fromkeys(values))


def _range_length(sweep: RangeSweep, text: str) -> int:
    """Return how many values a range has, without listing them. Refuse an infinite range."""
    assert sweep.start is not None and sweep.stop is not None
    try:
        return math.ceil((sweep.stop - sweep.start) / sweep.step)
    except (ArithmeticError, ValueError) as error:
        raise Refusal(f"{text} has no end. Give it finite ends, and a step other than 0.") from error


def _value_text(override: Override) -> str:
    """Return an override's value as text. A string keeps its quotes only if it would look like another type."""
    value = override.value()
    if isinstance(value, str) and not re.fullmatch(r"(?i)null|true|false|[-+.\d_e]+", value):
        return value
    return override.get_value_element_as_str()


def _sanitize_name_part(text: str) -> str:
    """Replace characters that are unsafe in a folder name, and keep only the last `MAX_VALUE_LENGTH` characters."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", text)[-MAX_VALUE_LENGTH:]


def _without_password(value: object) -> object:
    """Return a value without the login of a URL.

    A short hash of a password can be guessed offline, and a renewed one must not rename the job.
    """
    if isinstance(value, str):
        return without_login(value)
    return value
