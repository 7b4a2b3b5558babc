"""Picks a winner on half of the held-out prompts, tests it on the other half, and says what limits the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runner.evaluation.entries import Entry, differing_settings
from runner.evaluation.measures.estimates import MEASURES, MIN_DIFFERING_PROMPTS, OF_ANSWERS, Estimate
from runner.evaluation.verdict.choice import beats_start
from runner.evaluation.verdict.contestants import NET_GAIN, SEED, Contestant

RATE = "train.lr"
FEW_PROMPTS = 100
BARELY_CHANGED = 0.1  # the share of answers whose score differs from the start's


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
    looks_clear: bool = False  # on these runs, the first is ahead of all the others and of its start
    is_clear: bool = False  # and that is no luck of a seed, so it is named the winner
    sentences: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def decide(
    contestants: Sequence[Contestant], by: str, measures: Sequence[str], tried: Sequence[Entry], *, allow_flagged: bool
) -> Verdict:
    """`contestants` come best first, by one of the `measures`. `tried` also has the runs that stopped or failed."""
    methods = {contestant.method for contestant in contestants}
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
        _judge(verdict, by, measures, allow_flagged, is_alone=len(tried) == 1)
    else:
        verdict.sentences = ["There is no winner: too few prompts are held out to choose on some and report on others."]
    verdict.sentences += [f"{each.name} is flagged: {each.flag}." for each in contestants if each.flag]
    top = max(contestants, key=lambda each: each.overall(by).value)
    is_held_back = top.only_forgot and not allow_flagged
    gaining = {each.method for each in contestants if beats_start(each, by) and (allow_flagged or not each.flags)}
    verdict.caveats = list(_caveats(verdict, tried, gaining - {top.method} if is_held_back else gaining))
    if not gaining:
        verdict.sentences.append(_what_to_try(contestants, by, tried))
    elif is_held_back:
        verdict.sentences.append(f"{top.name} scores highest, so it is worth training with a higher retain.weight.")
    return verdict


def _of_method(method: str, tried: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in tried if entry.run and entry.run.method.name == method]


def _finalist(contestant: Contestant, kind: str, tried: Sequence[Entry]) -> Finalist:
    entry = contestant.entries[0]
    differing = differing_settings([entry, *_of_method(contestant.method, tried)])
    learned = entry.training_keys.keys() - {SEED}
    parts = [f"{key}={values[0]}" for key, values in differing.items() if key in learned and values[0]]
    setting = " ".join(parts) or (f"{RATE}={entry.run.optimizer.learning_rate}" if entry.run else "")
    name = f"{contestant.method} ({setting})" if kind != "run" and 0 < len(parts) <= 2 else contestant.name
    return Finalist(contestant, setting, name)


def _is_above(estimate: Estimate | None, sign: int = 1) -> bool:
    return estimate is not None and estimate.differs_from_zero and sign * estimate.value > 0


def _judge(verdict: Verdict, by: str, measures: Sequence[str], allow_flagged: bool, *, is_alone: bool) -> None:
    """Write the verdict's sentences. A run that `is_alone` needs no further seeds, as it wins over no other."""
    (first, *others), title, say = verdict.finalists, MEASURES[by].title, verdict.sentences.append
    leader = first.contestant
    rivals = [each for each in others if allow_flagged or leader.flags or not each.contestant.flags]
    close = [each.name for each in rivals if each.gap and not each.gap.differs_from_zero]
    ahead = [each.name for each in rivals if _is_above(each.gap)]
    is_barred = bool(leader.flags) and not allow_flagged
    has_gained = first.gain is None or (_is_above(first.gain) and beats_start(leader, by))
    verdict.looks_clear = has_gained and not (close or ahead or is_barred)
    has_seeds = is_alone or all(len(each.contestant.lines) > 1 for each in (first, *rivals[:1]))
    verdict.is_clear = verdict.looks_clear and has_seeds
    if is_barred:
        say(f"There is no winner, because every {'method' if verdict.kind == 'method' else 'run'} is flagged.")
    elif not beats_start(leader, by):
        say("Nothing beat the start." if by in OF_ANSWERS else f"Nothing raised the start's {title}.")
    elif others and not verdict.is_clear:
        say("There is no clear winner.")
    if close:
        say(f"By {title}, {first.name} cannot be told apart from {', '.join(close)} on these rows.")
    if ahead:
        say(f"By {title}, {first.name} was chosen on some prompts, and is behind {', '.join(ahead)} on the others.")
    if others and not close and not ahead and not is_barred:
        unflagged = " that is not flagged" if len(rivals) < len(others) else ""
        if has_seeds:
            say(f"By {title}, {first.name} is ahead of every other {verdict.kind}{unflagged}.")
        else:
            say(f"By {title}, {first.name} leads every other {verdict.kind}{unflagged}, but that may be luck.")
    verdict.sentences += _against_the_start(first, by, is_barred=is_barred)
    for name in measures:
        # Where answers decide, a log-prob measure that disagrees is no second opinion on them.
        is_peer = name != by and (name in OF_ANSWERS or by not in OF_ANSWERS)
        if is_peer and rivals and all(name in line.reporting for line in leader.lines):
            best = max(rivals, key=lambda each: each.contestant.choosing(name).value)
            if _is_above(best.contestant.reporting(name).over(leader.reporting(name))):
                say(f"By {MEASURES[name].title}, {best.name} is ahead of it.")


def _against_the_start(first: Finalist, by: str, *, is_barred: bool) -> Iterator[str]:
    """Yield what the first has gained. Only its answers can make it better than the start, and only without a flag."""
    leader, start = first.contestant, first.contestant.start
    if start is None:
        return
    whose = "the model that it started from" if start.is_tuned else "the untrained model"
    if by not in OF_ANSWERS:
        relation = _relation(first.gain, "is above that of", "is below that of", "cannot be told apart from that of")
        yield f"The {MEASURES[by].title} of {first.name} {relation} {whose}, which says nothing of what it writes."
    name = by if by in OF_ANSWERS else leader.lines[0].answer_measure
    if name is None or name not in start.reporting:
        return
    gain = leader.reporting(name).over(start.reporting[name])
    above = "scores above" if is_barred else "is better than"
    relation = _relation(gain, above, "is worse than", "cannot be told apart from")
    if not gain.differs_from_zero and beats_start(leader, name):
        yield f"By its answers, {first.name} has probably gained, but the reporting prompts alone do not confirm it."
    else:
        yield f"By its answers, {first.name} {relation} {whose}."
    has_net_gain = name == leader.lines[0].answer_measure and NET_GAIN in leader.lines[0].reporting
    if _is_above(gain) and has_net_gain and not _is_above(net := leader.reporting(NET_GAIN).mean):
        shown = MEASURES[name].show(net.value, "+")
        yield f"Its answers have grown longer, and net of length its gain of {shown} is not clear."


def _relation(gap: Estimate | None, above: str, below: str, level: str) -> str:
    if _is_above(gap):
        return above
    return below if _is_above(gap, -1) else level


def _what_to_try(contestants: Sequence[Contestant], by: str, tried: Sequence[Entry]) -> str:
    """Return the advice for a comparison whose best choice is the start."""
    gains = {each: each.overall(by).mean - each.start.measures[by] for each in contestants if each.start}
    prompts = max((len(gain.per_prompt) for gain in gains.values()), default=0)
    runs = [entry.run for entry in tried if entry.run]
    highest = max((run.optimizer.learning_rate for run in runs), default=None)
    rates = {entry.run.optimizer.learning_rate for each in gains for entry in each.entries if entry.run}
    advice = []
    if any(each.only_forgot and beats_start(each, by) for each in gains):
        advice.append("a higher retain.weight, as a run gained and forgot too much")
    if gains and all(each.flags for each in gains):
        advice.append("a lower train.lr")
    elif highest in rates and all(gain.differing_prompts < BARELY_CHANGED * prompts for gain in gains.values()):
        advice.append("a higher train.lr or more train.epochs, as training changed few answers")
    if all(run.method.row_kind in ("pairs", "labels") for run in runs):
        advice.append("rl_method=sft on the chosen answers")
    if prompts < FEW_PROMPTS:
        advice.append(f"a larger data.eval_fraction, as {prompts} prompts show only a large gain")
    if by == "score":
        advice.append("a reward or a judge that knows what a good answer is (race.rewards, or --reward)")
    advice.append("data whose chosen answers are better than what the start writes")
    return f"Keep the start, or try: {'; '.join(advice)}."


def _caveats(verdict: Verdict, tried: Sequence[Entry], gaining: set[str]) -> Iterator[str]:
    """A rate at an edge says something only of the `gaining` methods, whose best rate is sound and beats the start."""
    gaps = [gap for finalist in verdict.finalists for gap in (finalist.gap, finalist.gain) if gap]
    if thin := [gap.differing_prompts for gap in gaps if gap.excludes_zero and not gap.differs_from_zero]:
        yield (
            f"An interval above excludes zero on the strength of {max(thin)} prompts, and a clear gap needs "
            f"{MIN_DIFFERING_PROMPTS}. A larger data.eval_fraction may settle it."
        )
    contestants = [finalist.contestant for finalist in verdict.finalists]
    best = {each.method: run for each in reversed(contestants) if (run := each.entries[0].run)}
    rates = {
        m: {entry.run.optimizer.learning_rate for entry in _of_method(m, tried) if entry.run} for m in sorted(best)
    }
    if len(best) > 1 and (untuned := [method for method in rates if len(rates[method]) == 1]):
        yield (
            f"{', '.join(untuned)}: tried at one untuned learning rate, which can matter more than the method does. "
            "`python -m runner race` without train.lr tunes each method's rate."
        )
    tuned = {method: own for method, own in rates.items() if len(own) > 1 and method in gaining}
    for word, edge in (("highest", max), ("lowest", min)):
        if at_edge := [method for method, own in tuned.items() if best[method].optimizer.learning_rate == edge(own)]:
            yield f"{', '.join(at_edge)}: the best rate is the {word} that was tried, so a better one may lie beyond."
    stopped = {entry.run.method.name for entry in tried if entry.run and entry.status == "stopped"}
    if absent := sorted(stopped - best.keys()):
        yield f"{', '.join(absent)}: stopped during the race, and so not part of this verdict."
    steps = {each.method if len(best) > 1 else each.name: each.entries[0].steps for each in contestants}
    if len(set(steps.values()) - {None}) > 1:
        counts = ", ".join(f"{count} for {name}" for name, count in steps.items() if count is not None)
        unpairs = {"labels", "pairs"} <= {run.method.row_kind for run in best.values()}
        yield f"The steps are unequal: {counts}." + " A method for labels makes two rows of each pair." * unpairs
    if len(contestants) > 1 and all(len(each.lines) == 1 for each in contestants):
        yield "Each setting has one seed, so no winner can be named. train.seed=1,2,3 would measure a seed's luck."
