"""Picks a winner on half of the held-out prompts, tests it on the other half, and says what limits the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runner.use.compare.contestants import SEED, Contestant
from runner.use.compare.entries import Entry, differing_settings
from runner.use.compare.measures import MEASURES, MIN_DIFFERING_PROMPTS, Estimate
from runner.use.compare.provenance import training_keys

RATE = "train.lr"


@dataclass
class Finalist:
    """A method's best setting. Where there is one method, each of its settings is one."""

    contestant: Contestant
    setting: str  # what sets it apart from the method's others
    name: str  # as sentences call it
    gain: Estimate | None = None  # over its start, on the reporting prompts
    gap: Estimate | None = None  # to the first, likewise


@dataclass
class Verdict:
    kind: str  # what the finalists are: run, setting or method
    finalists: list[Finalist]  # in the order of the choosing prompts
    is_reported: bool  # False: there are no prompts left to report on
    is_clear: bool = False  # the first is ahead of all the others and of its start
    sentences: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def decide(
    contestants: Sequence[Contestant], order: Sequence[str], tried: Sequence[Entry], *, allow_flagged: bool
) -> Verdict:
    """`contestants` come best first. `tried` also has the runs that stopped early or failed."""
    by, methods = order[0], {contestant.method for contestant in contestants}
    best = list({each.method: each for each in reversed(contestants)}.values()) if len(methods) > 1 else contestants
    best = [each for each in contestants if each in best]
    is_plain = len(best) == sum(len(each.lines) for each in contestants) == len(tried)
    kind = "run" if is_plain else "method" if len(methods) > 1 else "setting"
    finalists = [_finalist(each, kind, tried) for each in best]
    verdict = Verdict(kind, finalists, all(by in line.reporting for each in best for line in each.lines))
    if verdict.is_reported:
        for finalist in finalists:
            own, start = finalist.contestant.reporting(by), finalist.contestant.start
            finalist.gain = own.over(start.reporting[by]) if start else None
            finalist.gap = None if finalist is finalists[0] else own.over(best[0].reporting(by))
        _judge(verdict, order, allow_flagged)
    else:
        verdict.sentences = ["There is no winner: too few prompts are held out to choose on some and report on others."]
    verdict.sentences += [f"{each.name} is flagged: {each.flag}." for each in contestants if each.flag]
    verdict.caveats = list(_caveats(verdict, tried))
    return verdict


def _of_method(method: str, tried: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in tried if entry.config and entry.config.rl_method.name == method]


def _finalist(contestant: Contestant, kind: str, tried: Sequence[Entry]) -> Finalist:
    entry = contestant.entries[0]
    differing = differing_settings([entry, *_of_method(contestant.method, tried)])
    learned = training_keys(entry.config).keys() - {SEED} if entry.config else set()
    parts = [f"{key}={values[0]}" for key, values in differing.items() if key in learned and values[0]]
    setting = " ".join(parts) or (f"{RATE}={entry.config.learning_rate}" if entry.config else "")
    name = f"{contestant.method} ({setting})" if kind != "run" and len(parts) == 1 else contestant.name
    return Finalist(contestant, setting, name)


def _is_above(estimate: Estimate | None, sign: int = 1) -> bool:
    return estimate is not None and estimate.differs_from_zero and sign * estimate.value > 0


def _judge(verdict: Verdict, order: Sequence[str], allow_flagged: bool) -> None:
    (first, *others), title, say = verdict.finalists, MEASURES[order[0]].title, verdict.sentences.append
    leader = first.contestant
    rivals = [each for each in others if allow_flagged or leader.flag or not each.contestant.flag]
    close = [each.name for each in rivals if each.gap and not each.gap.differs_from_zero]
    ahead = [each.name for each in rivals if _is_above(each.gap)]
    verdict.is_clear = not close and not ahead and (first.gain is None or _is_above(first.gain))
    if leader.flag and not allow_flagged:
        verdict.is_clear = False
        say("There is no winner, because every run is flagged.")
    elif leader.start and not any(_is_above(each.gain) for each in (first, *rivals)):
        say("Nothing beat the start.")
    elif others and not verdict.is_clear:
        say("There is no clear winner.")
    if close:
        say(f"By {title}, {first.name} cannot be told apart from {', '.join(close)} on these rows.")
    if ahead:
        say(f"By {title}, {first.name} led on the choosing prompts, and is behind {', '.join(ahead)} on the others.")
    if rivals and not close and not ahead:
        unflagged = " that is not flagged" if len(rivals) < len(others) else ""
        say(f"By {title}, {first.name} is ahead of every other {verdict.kind}{unflagged}.")
    if leader.start:
        relation = "is better than" if _is_above(first.gain) else "cannot be told apart from"
        relation = "is worse than" if _is_above(first.gain, -1) else relation
        start = "the model that it started from" if leader.start.is_tuned else "the untrained model"
        say(f"{'It' if rivals else f'By {title}, {first.name}'} {relation} {start}.")
    for name in order[1:]:
        if rivals and all(name in line.reporting for line in leader.lines):
            best = max(rivals, key=lambda each: each.contestant.choosing(name).value)
            if _is_above(best.contestant.reporting(name).over(leader.reporting(name))):
                say(f"By {MEASURES[name].title}, {best.name} is ahead of it.")


def _caveats(verdict: Verdict, tried: Sequence[Entry]) -> Iterator[str]:
    gaps = [gap for finalist in verdict.finalists for gap in (finalist.gap, finalist.gain) if gap]
    if thin := [gap.differing_prompts for gap in gaps if gap.excludes_zero and not gap.differs_from_zero]:
        yield (
            f"An interval above excludes zero on the strength of {max(thin)} prompts, and a clear gap needs "
            f"{MIN_DIFFERING_PROMPTS}. A larger data.eval_fraction may settle it."
        )
    contestants = [finalist.contestant for finalist in verdict.finalists]
    best = {each.method: config for each in reversed(contestants) if (config := each.entries[0].config)}
    rates = {m: {entry.config.learning_rate for entry in _of_method(m, tried) if entry.config} for m in sorted(best)}
    if len(best) > 1 and (untuned := [method for method in rates if len(rates[method]) == 1]):
        yield (
            f"{', '.join(untuned)}: tried at one untuned learning rate, which can matter more than the method does. "
            "`python -m runner race` without train.lr tunes each method's rate."
        )
    for word, edge in (("highest", max), ("lowest", min)):
        if at_edge := [m for m, own in rates.items() if len(own) > 1 and best[m].learning_rate == edge(own)]:
            yield f"{', '.join(at_edge)}: the best rate is the {word} that was tried, so a better one may lie beyond."
    stopped = {entry.config.rl_method.name for entry in tried if entry.config and entry.status == "stopped"}
    if absent := sorted(stopped - best.keys()):
        yield f"{', '.join(absent)}: stopped during the race, and so not part of this verdict."
    steps = {each.method if len(best) > 1 else each.name: each.entries[0].steps for each in contestants}
    if len(set(steps.values()) - {None}) > 1:
        counts = ", ".join(f"{count} for {name}" for name, count in steps.items() if count is not None)
        unpairs = {"labels", "pairs"} <= {config.rl_method.row_kind for config in best.values()}
        yield f"The steps are unequal: {counts}." + " A method for labels makes two rows of each pair." * unpairs
    if len(contestants) > 1 and all(len(each.lines) == 1 for each in contestants):
        yield "Each setting has one seed, so the intervals leave out its luck. train.seed=1,2,3 puts that in."
