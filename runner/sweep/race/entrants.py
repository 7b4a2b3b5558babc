"""Chooses and checks what enters a race: its methods, and the learning rates that each starts with."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from runner.check.init_from import inherit_settings
from runner.check.model_files import ModelFiles
from runner.check.paths import resolve_paths
from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.core.errors import Refusal
from runner.core.group import RowKind
from runner.data.layouts.detection import UnfitMethod
from runner.evaluation.answers.collect import choose_task
from runner.methods.registry import METHODS
from runner.specs.from_config import data_spec
from runner.sweep.grid import Grid, check_job_count
from runner.sweep.jobs import ComposedJob, ignored_keys, selection_resets, validate_job
from runner.sweep.race import bracket

log = logging.getLogger(__name__)

# The keys that a race varies.
METHOD = "rl_method"
RATE = "train.lr"
SEED = "train.seed"
RETAIN_WEIGHT = "retain.weight"
# The rows of the methods that teach a language model from given answers.
OFFLINE_KINDS: tuple[RowKind, ...] = ("completions", "pairs", "labels")

Ladder = tuple[str, ...]  # the overrides that settings share if they differ in their rate alone


def without_keys(overrides: Sequence[str], *keys: str) -> tuple[str, ...]:
    """Return the overrides that set none of `keys`."""
    return tuple(text for text in overrides if text.lstrip("+").partition("=")[0] not in keys)


def ladder_key(overrides: Sequence[str]) -> Ladder:
    """Return a job's overrides without its learning rate and seed, which identify its ladder."""
    return without_keys(overrides, RATE, SEED)


def with_value(overrides: Sequence[str], config: RunConfig, key: str, value: float) -> ComposedJob:
    """Return a job's overrides and config with another value for `key`, which has the form SECTION.NAME."""
    section, _, name = key.partition(".")
    changed = replace(getattr(config, section), **{name: value})
    return ComposedJob([*without_keys(overrides, key), f"{key}={value}"], replace(config, **{section: changed}))


def with_every_method(grid: Grid) -> Grid:
    """Return the grid with an `rl_method` axis of every offline method that its data and other keys allow.

    Return it unchanged if it already names a method, or if its default method is not a built-in offline one.
    """
    if METHOD in grid.axes:
        return grid
    overrides = grid.combinations()[0]
    # An experiment file may choose another kind of method. Keys of a method need not be the default one's.
    config = compose([text for text in overrides if not text.lstrip("+~").startswith(f"{METHOD}.")])
    default = config.rl_method
    if default.row_kind not in OFFLINE_KINDS or default.scalar_head or default.name not in METHODS:
        return grid

    selects_answers = bool(list(changed_keys(config.data, "threshold", "pairs")))
    entering = []
    left_out: dict[str, list[str]] = {}  # the methods, by cause
    data_refusals: dict[RowKind, Refusal | None] = {}
    for name, method in METHODS.items():
        if method.row_kind not in OFFLINE_KINDS or method.scalar_head:
            continue
        job = [*overrides, f"{METHOD}={name}"]
        if selects_answers:  # a key that only other methods read is no reason to leave this one out
            job += selection_resets(ignored_keys(job) - grid.swept)
        cause = _refusal_reason(job, data_refusals)
        if cause is None:
            entering.append(name)
        elif cause:
            left_out.setdefault(cause, []).append(name)
    if not entering:
        return grid  # whose own check says what is wrong

    log.info("Racing %s. rl_method=A,B names others.", ", ".join(entering))
    for cause, names in left_out.items():
        log.info("Left out %s. %s", ", ".join(names), cause)
    return Grid({METHOD: [f"{METHOD}={name}" for name in entering], **grid.axes}, grid.swept | {METHOD})


def with_initial_rates(given: Sequence[ComposedJob]) -> tuple[list[ComposedJob], dict[Ladder, float]]:
    """Expand each job without a `train.lr` into one job for each initial learning rate.

    Return all the jobs, and the default rate of each ladder that was expanded.
    """
    jobs = [job for job in given if job.config.train.lr is not None]
    without_rate = [job for job in given if job.config.train.lr is None]
    check_job_count(len(jobs) + sum(job.config.race.rates for job in without_rate), "The race")

    default_rates = {}
    for overrides, config in without_rate:
        default_rates[ladder_key(overrides)] = config.learning_rate
        for rung in bracket.first_rungs(config.race.rates):
            rate = bracket.rate_at_rung(config.learning_rate, rung)
            if rate < 1:
                jobs.append(with_value(overrides, config, RATE, rate))
    return jobs, default_rates


def check_race_size(grid: Grid) -> None:
    """Refuse too many jobs, counting the rates that the race adds, before any of them is composed."""
    if RATE in grid.axes and f"{RATE}=null" not in grid.axes[RATE]:
        return  # no rates are added, and the grid checks its own size
    try:
        first = compose([axis[0] for axis in grid.axes.values() if not axis[0].startswith(f"{METHOD}.")])
    except Refusal:
        return  # the check of every job says what is wrong
    if first.train.lr is None:
        check_job_count(grid.size * first.race.rates, f"With race.rates={first.race.rates}, the race")


def check_entrants(configs: Sequence[RunConfig], searching: bool) -> None:
    """Refuse jobs that cannot be ranked together, and keys that a race would ignore."""
    if searching or any(config.sweep_metric for config in configs):
        raise Refusal("A race does its own search. Remove hydra/sweeper and sweep_metric; race.by names its measure.")
    if any(config.train.pause_at for config in configs):
        raise Refusal("A race sets train.pause_at itself. Remove it.")
    if len({config.rl_method.scalar_head for config in configs}) > 1:
        raise Refusal("Reward models and language models cannot be ranked together. Race rl_method=reward on its own.")
    sections = [replace(config.data, threshold=None) for config in configs]  # all jobs are scored by one threshold
    if len({repr(section.eval_source or section.sources) for section in sections}) > 1:
        raise Refusal("The jobs would be scored on different rows. Give them all one data.eval_path.")
    if all(config.train.lr is not None for config in configs):
        ignored = list(changed_keys(configs[0].race, "rates", "extensions"))
        if ignored:
            raise Refusal(f"race.{ignored[0]} has no effect, because train.lr is set. Remove one of them.")
    _check_measure(configs)


def _check_measure(configs: Sequence[RunConfig]) -> None:
    """Refuse a `race.by` that the rows cannot have, before a round is trained for it."""
    first = configs[0]
    by = first.race.by
    if by == "reward":
        task, _ = choose_task([config.rl_method for config in configs], first.race.rewards, trust_code=True)
        if task is None:
            raise Refusal("race.by=reward needs a reward. Name one, as in race.rewards=[math].")
    if by not in (None, "accuracy") and first.rl_method.scalar_head:
        raise Refusal(f"Reward models are ranked by accuracy, and have no {by}. Remove race.by.")
    if by in ("accuracy", "ratio_accuracy"):
        _check_layouts(first, first.rl_method.row_kind, held_out=True)  # a fault of the data comes first
        try:
            _check_layouts(first, "labels", held_out=True)
        except Refusal:
            raise Refusal(
                f"race.by={by} needs pairs, scores or labels, and the data has none. Remove race.by."
            ) from None


def _refusal_reason(overrides: Sequence[str], data_refusals: dict[RowKind, Refusal | None]) -> str | None:
    """Return on one line why the rules or the data refuse a job, or None if they accept it.

    `data_refusals` remembers the outcome of reading the data, which is the same for all methods of one kind of row.
    """
    try:
        config = validate_job(compose(overrides))
        kind = config.rl_method.row_kind
        _check_layouts(config, kind)
        if kind not in data_refusals:
            data_refusals[kind] = _refusal_of_judged_rows(config)
        if refusal := data_refusals[kind]:
            raise refusal
    except UnfitMethod as error:
        return error.cause  # the race itself picks the methods that the advice would name
    except Refusal as error:
        return " ".join(str(error).split())
    return None


def _refusal_of_judged_rows(config: RunConfig) -> Refusal | None:
    """Prepare data that has scores or labels for the job's method, and return the refusal if that fails.

    Its columns do not show whether any two rows share a prompt, or whether its scores need a threshold.
    """
    from runner.check.data import read_data
    from runner.data.records import Tally
    from runner.data.sources import Source

    config = resolve_paths(config)
    forms = set()
    for spec in data_spec(config).sources:
        for chunk in islice(Source(spec, config.rl_method.row_kind).chunks(True, Tally()), 1):
            forms.add(chunk.parser.layout.form)
    if forms.isdisjoint({"scored", "labels"}):
        return None
    try:
        inherit_settings(config)
        read_data(config, ModelFiles(), [], launching=False)
    except Refusal as refusal:
        return refusal
    return None


def _check_layouts(config: RunConfig, kind: RowKind, *, held_out: bool = False) -> None:
    """Refuse data that cannot give rows of this kind. With `held_out`, an evaluation source is checked instead."""
    from runner.data.sources import Source

    data = data_spec(resolve_paths(config))
    sources = data.sources
    if held_out and data.eval_source:
        sources = (data.eval_source,)
    for spec in sources:
        Source(spec, kind).check_layouts()
