"""Who enters a race: its methods, and the learning rates that each starts with."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from runner.check.paths import resolve_paths
from runner.config.composition.compose import compose
from runner.config.schema import RunConfig
from runner.config.storage import changed_keys
from runner.core.errors import Refusal
from runner.core.group import RowKind
from runner.data.layouts.detection import UnfitMethod
from runner.evaluation.collect import choose_task
from runner.methods.registry import METHODS
from runner.specs.from_config import data_spec
from runner.sweep import bracket
from runner.sweep.grid import Grid, check_job_count
from runner.sweep.jobs import valid_config
from runner.sweep.setup import Composed

log = logging.getLogger(__name__)

METHOD, RATE, SEED, RETAIN_WEIGHT = "rl_method", "train.lr", "train.seed", "retain.weight"
# The rows of the methods that teach a language model from given answers.
OFFLINE_KINDS: tuple[RowKind, ...] = ("completions", "pairs", "labels")

Ladder = tuple[str, ...]  # the overrides that settings share if they differ in their rate alone


def without(overrides: Sequence[str], *keys: str) -> tuple[str, ...]:
    return tuple(text for text in overrides if text.lstrip("+").partition("=")[0] not in keys)


def ladder_of(overrides: Sequence[str]) -> Ladder:
    return without(overrides, RATE, SEED)


def varied(overrides: Sequence[str], config: RunConfig, key: str, value: float) -> Composed:
    """Return a job's overrides and config with another value for one key of a section."""
    section, _, name = key.partition(".")
    changed = replace(getattr(config, section), **{name: value})
    return [*without(overrides, key), f"{key}={value}"], replace(config, **{section: changed})


def with_every_method(grid: Grid) -> Grid:
    """Give a grid that names no method all the offline ones that its data and its other keys allow."""
    if METHOD in grid.axes:
        return grid
    overrides = grid.combinations()[0]
    # An experiment file may choose another kind of method. Keys of a method need not be the default one's.
    default = compose([text for text in overrides if not text.lstrip("+~").startswith(f"{METHOD}.")]).rl_method
    if default.row_kind not in OFFLINE_KINDS or default.scalar_head or default.name not in METHODS:
        return grid
    offline = [name for name, kind in METHODS.items() if kind.row_kind in OFFLINE_KINDS and not kind.scalar_head]
    causes = {name: _why_it_cannot_run([*overrides, f"{METHOD}={name}"]) for name in offline}
    if not (entering := [name for name, cause in causes.items() if cause is None]):
        return grid  # whose own check says what is wrong
    log.info("Racing %s. rl_method=A,B names others.", ", ".join(entering))
    for cause in dict.fromkeys(filter(None, causes.values())):
        log.info("Left out %s. %s", ", ".join(name for name in causes if causes[name] == cause), cause)
    return Grid({METHOD: [f"{METHOD}={name}" for name in entering], **grid.axes}, grid.swept | {METHOD})


def _why_it_cannot_run(overrides: Sequence[str]) -> str | None:
    try:
        config = valid_config(compose(overrides))
        _check_layouts(config, config.rl_method.row_kind)
    except UnfitMethod as error:
        return error.cause  # the race itself picks the methods that the advice would name
    except Refusal as error:
        return " ".join(str(error).split())
    return None


def _check_layouts(config: RunConfig, kind: RowKind, *, held_out: bool = False) -> None:
    from runner.data.sources import Source

    data = data_spec(resolve_paths(config))
    for spec in [data.eval_source] if held_out and data.eval_source else data.sources:
        Source(spec, kind).check_layouts()


def _check_measure(configs: Sequence[RunConfig]) -> None:
    """Refuse a `race.by` that the rows cannot have, before a round is trained for it."""
    first, by = configs[0], configs[0].race.by
    if (
        by == "reward"
        and choose_task([config.rl_method for config in configs], first.race.rewards, trust_code=True)[0] is None
    ):
        raise Refusal("race.by=reward needs a reward. Name one, as in race.rewards=[math].")
    if by not in (None, "accuracy") and first.rl_method.scalar_head:
        raise Refusal(f"Reward models are ranked by accuracy, and have no {by}. Remove race.by.")
    if by in ("accuracy", "ratio_accuracy"):
        _check_layouts(first, first.rl_method.row_kind, held_out=True)  # a fault of the data comes first
        try:
            _check_layouts(first, "labels", held_out=True)
        except Refusal:
            raise Refusal(f"race.by={by} needs pairs or labels, and the data has neither. Remove race.by.") from None


def check_race_size(grid: Grid) -> None:
    """Refuse too many jobs, counting the rates that the race adds, before any of them is composed."""
    if RATE in grid.axes and f"{RATE}=null" not in grid.axes[RATE]:
        return  # the grid is all, and counts itself
    try:
        first = compose([axis[0] for axis in grid.axes.values() if not axis[0].startswith(f"{METHOD}.")])
    except Refusal:
        return  # the check of every job says what is wrong
    if first.train.lr is None:
        check_job_count(grid.size * first.race.rates, f"With race.rates={first.race.rates}, the race")


def with_first_rates(given: Sequence[Composed]) -> tuple[list[Composed], dict[Ladder, float]]:
    """Return the jobs, with several rates for each that has none, and the default rate of each such ladder."""
    check_job_count(sum(config.race.rates if config.train.lr is None else 1 for _, config in given), "The race")
    composed, defaults = [each for each in given if each[1].train.lr is not None], {}
    for overrides, config in given:
        if config.train.lr is None:
            defaults[ladder_of(overrides)] = config.learning_rate
            rates = (bracket.rate_at(config.learning_rate, rung) for rung in bracket.first_rungs(config.race.rates))
            composed += [varied(overrides, config, RATE, rate) for rate in rates if rate < 1]
    return composed, defaults


def check_entrants(configs: Sequence[RunConfig], searching: bool) -> None:
    first = configs[0]
    if searching or any(config.sweep_metric for config in configs):
        raise Refusal("A race does its own search. Remove hydra/sweeper and sweep_metric; race.by names its measure.")
    if any(config.train.pause_at for config in configs):
        raise Refusal("A race sets train.pause_at itself. Remove it.")
    if len({config.rl_method.scalar_head for config in configs}) > 1:
        raise Refusal("Reward models and language models cannot be ranked together. Race rl_method=reward on its own.")
    if len({repr(config.data.eval_source or config.data.sources) for config in configs}) > 1:
        raise Refusal("The jobs would be scored on different rows. Give them all one data.eval_path.")
    if all(config.train.lr is not None for config in configs):
        for key in changed_keys(first.race, "rates", "extensions"):
            raise Refusal(f"race.{key} has no effect, because train.lr is set. Remove one of them.")
    _check_measure(configs)
