"""Picks a winner on half of the held-out prompts, tests it on the other half, and says what limits the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.evaluation.entries import Entry, differing_settings
from runner.evaluation.measures.estimates import ANSWER_MEASURES, MEASURES, MIN_DIFFERING_PROMPTS, Estimate
from runner.evaluation.verdict.contestants import NET_GAIN, SEED_KEY, Contestant, beats_start
from runner.specs.run import ResolvedRun

FEW_PROMPTS = 100
BARELY_CHANGED = 0.1  # the share of answers whose score differs from the start's


@dataclass
class Finalist:
    """A contestant that the verdict compares: each method's best, or every contestant if there is one method."""

    contestant: Contestant
    setting: str  # what sets it apart from the method's others
    name: str  # as sentences call it
    gain: Estimate | None = None  # over its start, on the reporting prompts
    gap: Estimate | None = None  # to the first, likewise


@dataclass
class Verdict:
    """Whether a comparison has a winner, with the sentences that tell the user."""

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
    """Return the verdict on `contestants`, which are sorted best first by the measure `by`, one of `measures`.

    `tried` has all the runs, including those that stopped or failed.
    """
    kind, finalists = _pick_finalists(contestants, tried)
    is_reported = all(by in model.reporting for finalist in finalists for model in finalist.contestant.models)
    verdict = Verdict(kind, finalists, is_reported)
    if is_reported:
        _measure_finalists(finalists, by)
        _judge_leader(verdict, by, measures, allow_flagged=allow_flagged, is_only_run=len(tried) == 1)
    else:
        verdict.sentences = ["There is no winner: too few prompts are held out to choose on some and report on others."]

    gaining_methods = set()
    for contestant in contestants:
        if contestant.flag:
            verdict.sentences.append(f"{contestant.name} is flagged: {contestant.flag}.")
        if beats_start(contestant, by) and not contestant.is_barred(allow_flagged):
            gaining_methods.add(contestant.method)

    top = max(contestants, key=lambda contestant: contestant.overall(by).value)
    if not gaining_methods:
        verdict.sentences.append(_advice_when_nothing_gained(contestants, by, tried))
    elif top.only_forgot and not allow_flagged:
        verdict.sentences.append(f"{top.name} scores highest, so it is worth training with a higher retain.weight.")
        gaining_methods.discard(top.method)  # forgetting limits its best rate, and not the rates that were tried
    verdict.caveats = _list_caveats(finalists, tried, gaining_methods)
    return verdict


def _pick_finalists(contestants: Sequence[Contestant], tried: Sequence[Entry]) -> tuple[str, list[Finalist]]:
    """Return what the finalists represent ("run", "setting" or "method"), and the finalists, best first."""
    best_by_method = _best_by_method(contestants)
    if len(best_by_method) > 1:
        kind = "method"
        best = list(best_by_method.values())
    else:
        kind = "setting"
        best = list(contestants)

    ranked_runs = sum(len(contestant.models) for contestant in contestants)
    if len(best) == ranked_runs == len(tried):
        kind = "run"
    return kind, [_make_finalist(contestant, kind, tried) for contestant in best]


def _best_by_method(contestants: Sequence[Contestant]) -> dict[str, Contestant]:
    """Return each method's best contestant, given contestants that are sorted best first."""
    best: dict[str, Contestant] = {}
    for contestant in contestants:
        best.setdefault(contestant.method, contestant)
    return best


def _make_finalist(contestant: Contestant, kind: str, tried: Sequence[Entry]) -> Finalist:
    """Return a `Finalist` for the contestant, labelled by the training keys in which its method's runs differ."""
    entry = contestant.entries[0]
    same_method = [other for other in tried if other.method == contestant.method]
    assignments = []
    for key, values in differing_settings([entry, *same_method]).items():
        if key in entry.training_keys and key != SEED_KEY and values[0]:
            assignments.append(f"{key}={values[0]}")

    setting = " ".join(assignments)
    if not setting and entry.run:
        setting = f"train.lr={entry.run.optimizer.learning_rate}"
    name = contestant.name
    if kind != "run" and 0 < len(assignments) <= 2:
        name = f"{contestant.method} ({setting})"
    return Finalist(contestant, setting, name)


def _measure_finalists(finalists: Sequence[Finalist], by: str) -> None:
    """Set each finalist's gain over its start and its gap to the first, on the reporting prompts."""
    first = finalists[0]
    for finalist in finalists:
        contestant = finalist.contestant
        if contestant.start:
            finalist.gain = contestant.reporting(by).minus(contestant.start.reporting[by])
        if finalist is not first:
            finalist.gap = contestant.reporting(by).minus(first.contestant.reporting(by))


def _is_clearly_positive(difference: Estimate | None) -> bool:
    """True if the difference is not None and is significantly above zero."""
    return difference is not None and difference.differs_from_zero and difference.value > 0


def _is_clearly_negative(difference: Estimate | None) -> bool:
    """True if the difference is not None and is significantly below zero."""
    return difference is not None and difference.differs_from_zero and difference.value < 0


def _judge_leader(
    verdict: Verdict, by: str, measures: Sequence[str], *, allow_flagged: bool, is_only_run: bool
) -> None:
    """Decide whether the first finalist wins, and set the verdict's `looks_clear`, `is_clear` and `sentences`."""
    first, *others = verdict.finalists
    leader = first.contestant
    is_barred = leader.is_barred(allow_flagged)
    rivals = others
    if not is_barred:
        rivals = [other for other in others if not other.contestant.is_barred(allow_flagged)]
    tied = [rival.name for rival in rivals if rival.gap and not rival.gap.differs_from_zero]
    ahead = [rival.name for rival in rivals if _is_clearly_positive(rival.gap)]

    leads_all = not (tied or ahead or is_barred)
    has_gained = first.gain is None or (_is_clearly_positive(first.gain) and beats_start(leader, by))
    # A single run needs no further seeds, as it wins over no other.
    has_seeds = is_only_run or all(len(finalist.contestant.models) > 1 for finalist in (first, *rivals[:1]))
    verdict.looks_clear = has_gained and leads_all
    verdict.is_clear = verdict.looks_clear and has_seeds

    title = MEASURES[by].title
    say = verdict.sentences.append
    if is_barred:
        subject = "method" if verdict.kind == "method" else "run"
        say(f"There is no winner, because every {subject} is flagged.")
    elif not beats_start(leader, by):
        if by in ANSWER_MEASURES:
            say("Nothing beat the start.")
        else:
            say(f"Nothing raised the start's {title}.")
    elif others and not verdict.is_clear:
        say("There is no clear winner.")

    if tied:
        say(f"By {title}, {first.name} cannot be told apart from {', '.join(tied)} on these rows.")
    if ahead:
        say(f"By {title}, {first.name} was chosen on some prompts, and is behind {', '.join(ahead)} on the others.")
    if others and leads_all:
        the_rest = f"every other {verdict.kind}"
        if len(rivals) < len(others):
            the_rest += " that is not flagged"
        if has_seeds:
            say(f"By {title}, {first.name} is ahead of {the_rest}.")
        else:
            say(f"By {title}, {first.name} leads {the_rest}, but that may be luck.")

    verdict.sentences += _compare_with_start(first, by, is_barred=is_barred)
    verdict.sentences += _disagreeing_measures(leader, rivals, by, measures)


def _compare_with_start(first: Finalist, by: str, *, is_barred: bool) -> list[str]:
    """Return sentences that compare the first finalist with its start.

    They call it better only if its answers are, and it is not barred.
    """
    leader = first.contestant
    start = leader.start
    if start is None:
        return []
    the_start = "the untrained model"
    if start.is_tuned:
        the_start = "the model that it started from"

    sentences = []
    measure: str | None = by
    if by not in ANSWER_MEASURES:
        relation = _choose_phrase(
            first.gain, "is above that of", "is below that of", "cannot be told apart from that of"
        )
        sentences.append(
            f"The {MEASURES[by].title} of {first.name} {relation} {the_start}, which says nothing of what it writes."
        )
        measure = leader.models[0].answer_measure
    if measure is None or measure not in start.reporting:
        return sentences

    gain = leader.reporting(measure).minus(start.reporting[measure])
    if not gain.differs_from_zero and beats_start(leader, measure):
        sentences.append(
            f"By its answers, {first.name} has probably gained, "
            "but the prompts that were not used to choose it do not confirm that."
        )
    else:
        above = "scores above" if is_barred else "is better than"
        relation = _choose_phrase(gain, above, "is worse than", "cannot be told apart from")
        sentences.append(f"By its answers, {first.name} {relation} {the_start}.")

    if _is_clearly_positive(gain) and leader.has_net_gain(measure):
        net_gain = leader.reporting(NET_GAIN).mean
        if not _is_clearly_positive(net_gain):
            shown = MEASURES[measure].format_value(net_gain.value, "+")
            sentences.append(f"Its answers have grown longer, and net of length its gain of {shown} is not clear.")
    return sentences


def _choose_phrase(difference: Estimate | None, above: str, below: str, unclear: str) -> str:
    """Return `above` or `below` if the difference is significantly positive or negative, and else `unclear`."""
    if _is_clearly_positive(difference):
        return above
    if _is_clearly_negative(difference):
        return below
    return unclear


def _disagreeing_measures(
    leader: Contestant, rivals: Sequence[Finalist], by: str, measures: Sequence[str]
) -> list[str]:
    """Return a sentence for each other measure by which a rival is clearly ahead of the leader."""
    if not rivals:
        return []
    sentences = []
    for name in measures:
        if name == by or not all(name in model.reporting for model in leader.models):
            continue
        if by in ANSWER_MEASURES and name not in ANSWER_MEASURES:
            continue  # where answers decide, a log-prob measure that disagrees is no second opinion on them
        best = max(rivals, key=lambda rival: rival.contestant.choosing(name).value)
        if _is_clearly_positive(best.contestant.reporting(name).minus(leader.reporting(name))):
            sentences.append(f"By {MEASURES[name].title}, {best.name} is ahead of it.")
    return sentences


def _advice_when_nothing_gained(contestants: Sequence[Contestant], by: str, tried: Sequence[Entry]) -> str:
    """Return a sentence that suggests what to change when no eligible run has beaten its start."""
    with_start = []
    gains = []
    ranked_rates = set()
    for contestant in contestants:
        if contestant.start:
            with_start.append(contestant)
            gains.append(contestant.overall(by).mean - contestant.start.measures[by])
            ranked_rates |= _learning_rates(contestant.entries)
    prompts = max((len(gain.per_prompt) for gain in gains), default=0)
    highest_rate_is_ranked = max(_learning_rates(tried), default=None) in ranked_rates
    barely_changed = all(gain.differing_prompts < BARELY_CHANGED * prompts for gain in gains)

    advice = []
    if any(contestant.only_forgot and beats_start(contestant, by) for contestant in with_start):
        advice.append("a higher retain.weight, as a run gained and forgot too much")
    if with_start and all(contestant.flags for contestant in with_start):
        advice.append("a lower train.lr")
    elif highest_rate_is_ranked and barely_changed:
        advice.append("a higher train.lr or more train.epochs, as training changed few answers")
    if all(entry.run.method.row_kind in ("pairs", "labels") for entry in tried if entry.run):
        advice.append("rl_method=sft on the chosen answers")
    if prompts < FEW_PROMPTS:
        advice.append(f"a larger data.eval_fraction, as so few unrelated prompts ({prompts}) show only a large gain")
    if by == "score":
        advice.append("a reward or a judge that knows what a good answer is (race.rewards, or --reward)")
    advice.append("data whose chosen answers are better than what the start writes")
    return f"Keep the start, or try: {'; '.join(advice)}."


def _learning_rates(entries: Sequence[Entry]) -> set[float]:
    """Return the learning rates of those entries that are runs."""
    return {entry.run.optimizer.learning_rate for entry in entries if entry.run}


def _list_caveats(finalists: Sequence[Finalist], tried: Sequence[Entry], gaining_methods: set[str]) -> list[str]:
    """Return sentences on what limits the verdict. `gaining_methods` have a best rate that beats the start."""
    contestants = [finalist.contestant for finalist in finalists]
    best_runs = {}  # by method
    for method, contestant in _best_by_method(contestants).items():
        if run := contestant.entries[0].run:
            best_runs[method] = run

    caveats = _few_prompts_caveats(finalists)
    caveats += _learning_rate_caveats(best_runs, tried, gaining_methods)
    stopped_methods = {entry.method for entry in tried if entry.method and entry.status == "stopped"}
    if absent := sorted(stopped_methods - best_runs.keys()):
        caveats.append(f"{', '.join(absent)}: stopped during the race, and so not part of this verdict.")
    caveats += _unequal_steps_caveats(contestants, best_runs)
    if len(contestants) > 1 and all(len(contestant.models) == 1 for contestant in contestants):
        caveats.append(
            "Each setting has one seed, so no winner can be named. train.seed=1,2,3 would show how much seeds differ."
        )
    return caveats


def _few_prompts_caveats(finalists: Sequence[Finalist]) -> list[str]:
    """Return a caveat if an interval excludes zero but too few prompts differ for that to be significant."""
    prompt_counts = []
    for finalist in finalists:
        for difference in (finalist.gap, finalist.gain):
            if difference and difference.excludes_zero and not difference.differs_from_zero:
                prompt_counts.append(difference.differing_prompts)
    if not prompt_counts:
        return []
    return [
        f"An interval above excludes zero on the strength of {max(prompt_counts)} prompts, and a clear gap needs "
        f"{MIN_DIFFERING_PROMPTS}. A larger data.eval_fraction may settle it."
    ]


def _learning_rate_caveats(
    best_runs: dict[str, ResolvedRun], tried: Sequence[Entry], gaining_methods: set[str]
) -> list[str]:
    """Return caveats for the methods that were tried at one rate, or whose best rate is at an edge of those tried."""
    untuned = []
    at_edge: dict[str, list[str]] = {"highest": [], "lowest": []}
    for method in sorted(best_runs):
        rates = _learning_rates([entry for entry in tried if entry.method == method])
        best_rate = best_runs[method].optimizer.learning_rate
        if len(rates) == 1:
            untuned.append(method)
        elif method in gaining_methods:  # of another method, a rate at an edge says nothing
            if best_rate == max(rates):
                at_edge["highest"].append(method)
            elif best_rate == min(rates):
                at_edge["lowest"].append(method)

    caveats = []
    if untuned and len(best_runs) > 1:
        caveats.append(
            f"{', '.join(untuned)}: tried at one untuned learning rate, which can matter more than the method does. "
            "`espalier race` without train.lr tunes each method's rate."
        )
    for edge, methods in at_edge.items():
        if methods:
            caveats.append(
                f"{', '.join(methods)}: the best rate is the {edge} that was tried, so a better one may lie beyond."
            )
    return caveats


def _unequal_steps_caveats(contestants: Sequence[Contestant], best_runs: dict[str, ResolvedRun]) -> list[str]:
    """Return a caveat if the finalists were trained for different numbers of steps."""
    if len(best_runs) > 1:
        steps = {contestant.method: contestant.entries[0].steps for contestant in contestants}
    else:
        steps = {contestant.name: contestant.entries[0].steps for contestant in contestants}
    steps = {name: count for name, count in steps.items() if count is not None}
    if len(set(steps.values())) <= 1:
        return []

    counts = ", ".join(f"{count} for {name}" for name, count in steps.items())
    caveat = f"The steps are unequal: {counts}."
    if {"labels", "pairs"} <= {run.method.row_kind for run in best_runs.values()}:
        caveat += " A method for labels makes two rows of each pair."
    return [caveat]
