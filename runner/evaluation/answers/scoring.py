"""Has a run, and the model that it started from, answer its held-out prompts and score their given answers."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import TrainerState

from runner.core.errors import Refusal
from runner.core.row import Branch, Row
from runner.data.cache.store import cached
from runner.engines.collector import RolloutCollector
from runner.evaluation.answers.forgetting import ForgettingMeter
from runner.evaluation.answers.held_rows import (
    HeldRow,
    answer_ids,
    as_text,
    goodness,
    held_rows,
    rows_of_the_task,
    rows_to_fit,
    short_hash,
)
from runner.evaluation.answers.scores import (
    REWARDS_VERSION,
    Answer,
    Forgetting,
    ModelScores,
    Question,
    RunScores,
    ScoredRow,
    Side,
    is_choosing,
)
from runner.evaluation.measures.grader import Grader
from runner.evaluation.measures.grader_fit import fit_grader
from runner.evaluation.options import Options, Task
from runner.methods.grpo import GRPO
from runner.methods.online import OnlineMethod
from runner.models.base.loading import DTYPES
from runner.models.trained import TrainedModel
from runner.rendering.renderer import Renderer
from runner.rewards.registry import RewardRegistry
from runner.rollout.frozen import frozen_generator
from runner.rollout.generator import Generator, Sampling
from runner.rollout.retained import Retained, StartRecorder
from runner.scoring.frozen import FrozenScorer
from runner.specs.data import SourceSpec, TextSpec
from runner.specs.rollout import RewardSpec

T = TypeVar("T")

WORTH_COLLECTING = 2**24  # bytes
JUDGED_PROMPTS = 100  # each costs two verdicts for every model
# Where nothing can score an answer, a few are written for the report and the flags.
UNSCORED_PROMPTS, UNSCORED_TOKENS = 8, 64
MOST_ANSWER_TOKENS = 1024
FEWEST_RETAINED_IN_A_ROUND = 12


@dataclass(frozen=True)
class Exam:
    """What each model is given."""

    rows: list[HeldRow]  # whose given answers it scores
    asked: list[HeldRow]  # one row for each prompt that it answers
    task: Task | None = None
    max_new_tokens: int = UNSCORED_TOKENS


@dataclass
class ModelOutputs:
    """What one model makes of an exam, as plain data."""

    logps: dict[str, list[list[float]]] = field(default_factory=dict)  # by row, for each token of each given answer
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)  # by prompt, the fields of an `Answer`
    rewards: dict[str, float | None] = field(default_factory=dict)  # by row
    tokens: int = 0  # computed for all that
    retained: dict[str, Any] | None = None  # a start's `Retained`


class LoadedModel:
    """A model in memory, which answers prompts and scores given answers."""

    def __init__(self, run: TrainedModel, model: Any) -> None:
        self.run, self.size = run, model.get_memory_footprint()
        self.frozen = FrozenScorer(model, DTYPES[run.hardware_here.compute_dtype], str(run.saved.path))
        self.stop_ids = Renderer(run.tokenizer).stop_ids(getattr(model, "generation_config", None))

    @cached_property
    def generator(self) -> Generator:
        return frozen_generator(self.frozen)

    def sit(self, exam: Exam, rewards: RewardRegistry) -> ModelOutputs:
        outputs = ModelOutputs()
        if exam.asked:
            self._answer(exam, rewards, outputs)
        groups = [row.group for row in exam.rows]
        given = [Row(g.prompt, [Branch("given", c.ids, c.trained) for c in g.completions]) for g in groups]
        if any(row.branches for row in given):
            for row, sides in zip(exam.rows, self.frozen(given), strict=True):
                outputs.logps[row.key] = [_finite(side).tolist() for side in sides]
            outputs.tokens += sum(group.tokens for group in groups)
        return outputs

    def _answer(self, exam: Exam, rewards: RewardRegistry, outputs: ModelOutputs) -> None:
        """Answer with the run's tools, if it has any and they count for a reward. A judge gives its verdicts later."""
        run, task = self.run, exam.task
        here = run.hardware_here
        weighted = zip(task.rewards, task.weights, strict=True) if task else ()
        own = [(entry, weight) for entry, weight in weighted if not rewards.judge_file(entry)]
        # All runs' answers are read alike, whatever their own rewards did.
        spec = replace(
            run.saved.resolved.rewards,
            entries=tuple(entry for entry, _ in own),
            compute_dtype=here.compute_dtype,
            verbatim=False,
        )
        functions = rewards.load(spec, torch.device(here.device))
        collector = RolloutCollector(
            (task and _with_tools(run)) or GRPO(), run.tokenizer, run.saved.resolved.data, self.stop_ids, functions
        )
        sampling = Sampling(self.stop_ids, exam.max_new_tokens, temperature=0.0)
        groups, before = [row.group for row in exam.asked], self.generator.tokens_computed
        samples, _ = collector.collect(self.generator, groups, [[0]] * len(groups), 1, sampling, TrainerState())
        outputs.tokens += self.generator.tokens_computed - before
        for row, (sample,) in zip(exam.asked, samples, strict=True):
            _finite(np.array(sample.logps or []))
            outputs.answers[row.prompt] = asdict(
                Answer(sample.text, len(sample.ids), not sample.cut_off, sample.opening)
            )
            # An environment's own reward comes last, with weight 1.
            terms = zip_longest([weight for _, weight in own], sample.rewards, fillvalue=1.0)
            values = [weight * reward for weight, reward in terms if reward is not None]
            outputs.rewards[row.key] = sum(values) if values else None


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refusal("Its model gives values that are not finite. Train with a lower train.lr.")
    return values


def _using(run: TrainedModel, load: Callable[[], Any], work: Callable[[LoadedModel], T]) -> T:
    """Load a model for some work, and give its memory back afterwards."""
    model = LoadedModel(run, load())
    result, size = work(model), model.size
    del model
    if size > WORTH_COLLECTING:
        gc.collect()  # hooks tie a model into cycles, and the next one needs its memory
    return result


class Evaluator:
    """Scores runs one after another. Each start is scored, and each grader fitted, once for all that share it."""

    def __init__(self, options: Options, rewards: RewardRegistry, shared: Path | None = None) -> None:
        """Through the folder `shared`, the jobs of a sweep do the same across their processes."""
        self.options, self.rewards, self.shared = options, rewards, shared
        self._known: dict[str, dict[str, Any]] = {}

    def score(self, run: TrainedModel) -> RunScores:
        every = held_rows(run, self.options.data)
        rows = every[: self.options.rows]
        scores = RunScores(ModelScores({}), None, "", short_hash(run.tokenizer.get_vocab()), {}, len(every), [])
        if run.policy.scalar_head:
            rows = self._of_this_round(rows)
            own = _using(run, run.load, lambda model: model.sit(Exam(rows, []), self.rewards))
            scores.trained, scores.tokens = _model_scores(rows, own, own), {"trained": own.tokens}
        else:
            self._score_language_model(run, rows, scores)
        return scores

    def _score_language_model(self, run: TrainedModel, rows: list[HeldRow], scores: RunScores) -> None:
        task, scores.notes = self._usable_task(run, rows)
        whole, questions = self._exam(run, rows, task)
        start = None
        if run.knows_start:
            scores.start_name = start_name(run)
            scores.start_identity = start_identity(run)
            key, start = self._start(run, scores, whole)
            scores.tokens[key] = start.tokens
        exam, rows = self._part_for_this_round(whole)
        retained = Retained.from_dict(start.retained) if start and start.retained else None

        def examine(model: LoadedModel) -> tuple[ModelOutputs, Forgetting | None]:
            outputs = model.sit(exam, self.rewards)
            if not (retained and retained.answers):
                return outputs, None
            count = self.options.round_prompts and max(self.options.round_prompts // 2, FEWEST_RETAINED_IN_A_ROUND)
            meter = ForgettingMeter(retained, run.tokenizer, model.stop_ids)
            forgetting, tokens = meter.measure(model.frozen.scorer, model.generator, count)
            _finite(np.array(forgetting.kl))
            outputs.tokens += tokens
            return outputs, forgetting

        own, forgetting = _using(run, run.load, examine)
        scores.questions = {row.prompt: questions[row.prompt] for row in exam.asked}
        scores.trained = replace(_model_scores(rows, own, start or own), forgetting=forgetting)
        scores.start = _model_scores(rows, _limited_to(own, start or own), start or own)
        scores.tokens["trained"] = own.tokens
        if any(question.chosen for question in questions.values()):
            scores.grader = self._grader(run)

    def _usable_task(self, run: TrainedModel, rows: Sequence[HeldRow]) -> tuple[Task | None, list[str]]:
        """Return the task's rewards, or a note on why they cannot score this run."""
        task, prompted = self.options.task, [row for row in rows if row.group.prompt]
        if not (task and prompted):
            return None, []
        if _with_tools(run) and not self.options.trust_code:
            return None, ["No task reward: a run's tools are code. Add --trust-code to run them."]
        columns = [row.group.extras | ({"environments": None} if _with_tools(run) else {}) for row in prompted]
        spec = RewardSpec(entries=tuple(task.rewards), trust_remote_code=run.policy.source.trust_remote_code)
        try:
            self.rewards.check(spec, columns, "--reward")
        except Refusal as error:
            return None, [f"No task reward: {error}"]
        return task, []

    def _exam(self, run: TrainedModel, rows: list[HeldRow], task: Task | None) -> tuple[Exam, dict[str, Question]]:
        """Ask every prompt whose answer can be scored, with room for an answer as long as the chosen ones."""
        stop_ids = Renderer(run.tokenizer).stop_ids()
        has_judge = task is not None and any(map(self.rewards.judge_file, task.rewards))
        asked, questions = [], {}
        for prompt, alike in groupby((row for row in rows if row.group.prompt), lambda row: row.prompt):
            first, *others = alike
            text = as_text([row.group for row in (first, *others)], run.tokenizer, stop_ids)
            columns = first.group.extras if has_judge else {}
            questions[prompt] = Question(text.prompt, text.good, text.bad, columns)
            asked.append(first)
        if task:
            return Exam(rows, asked[: JUDGED_PROMPTS if has_judge else None], task, task.max_new_tokens), questions
        if not (graded := [row for row in asked if questions[row.prompt].chosen]):
            return Exam(rows, asked[:UNSCORED_PROMPTS]), questions
        lengths = [len(answer_ids(completion, stop_ids)) for row in rows for completion in row.group.completions]
        room = min(round(1.5 * np.percentile(lengths, 95)) + 8, MOST_ANSWER_TOKENS)
        return Exam(rows, graded, None, room), questions

    def _of_this_round(self, rows: list[HeldRow]) -> list[HeldRow]:
        """Return the rows of the first few choosing prompts in a round of a race, and else all."""
        if self.options.round_prompts is None:
            return rows
        prompts = list(dict.fromkeys(row.prompt for row in rows))
        kept = set(([*filter(is_choosing, prompts)] or prompts)[: self.options.round_prompts])
        return [row for row in rows if row.prompt in kept]

    def _part_for_this_round(self, whole: Exam) -> tuple[Exam, list[HeldRow]]:
        """Return the trained model's exam, and the rows that its scores are of."""
        if self.options.round_prompts is None:
            return whole, whole.rows
        is_by_answers = not self.options.log_probs and bool(whole.asked)
        rows = self._of_this_round(whole.asked if is_by_answers else whole.rows)
        prompts = {row.prompt for row in rows}
        asked = [row for row in whole.asked if row.prompt in prompts]
        return replace(whole, rows=[] if is_by_answers else rows, asked=asked), rows

    def _once(self, name: str, identity: object, compute: Callable[[], dict[str, Any]]) -> tuple[str, dict[str, Any]]:
        """Return a key for the result, and the result. One job of a sweep computes it while the others wait."""
        key = f"{name}-{short_hash(identity)}"
        if key not in self._known:
            self._known[key] = cached(self.shared, name, key, lambda _: compute())[1] if self.shared else compute()
        return key, self._known[key]

    def _start(self, run: TrainedModel, scores: RunScores, exam: Exam) -> tuple[str, ModelOutputs]:
        retain = run.saved.resolved.retain
        if self.options.retain:  # `compare` has no key for that file's encoding
            text = TextSpec(encoding_key=None)
            skip_bad_rows = run.saved.resolved.data.sources[0].skip_bad_rows
            retain = replace(
                retain, source=SourceSpec(path=self.options.retain, text=text, skip_bad_rows=skip_bad_rows)
            )
        stop_ids = Renderer(run.tokenizer).stop_ids()
        recorder = StartRecorder(retain, run.tokenizer, stop_ids, rows_of_the_task(run), "measuring")

        def examine(model: LoadedModel) -> dict[str, Any]:
            outputs = model.sit(exam, self.rewards)
            before = model.generator.tokens_computed
            retained = replace(recorder, stop_ids=model.stop_ids).record(model.frozen.scorer, model.generator)
            outputs.tokens += model.generator.tokens_computed - before + sum(a.tokens for a in retained.answers)
            return vars(replace(outputs, retained=retained.to_dict()))

        tool_settings = None
        if method := _with_tools(run):
            tool_settings = asdict(method)  # its repr would depend on the order of the fields
        identity = [scores.start_identity, scores.vocabulary, exam, tool_settings, recorder.identity]
        identity += [REWARDS_VERSION] if exam.task else []
        key, stored = self._once("start", identity, lambda: _using(run, run.load_start, examine))
        return key, ModelOutputs(**stored)

    def _grader(self, run: TrainedModel) -> Grader:
        stop_ids = Renderer(run.tokenizer).stop_ids()
        groups = [group for group in rows_to_fit(run, self.options.data) if group.prompt]
        texts = [as_text([group], run.tokenizer, stop_ids) for group in groups]
        return Grader(**self._once("grader", texts, lambda: asdict(fit_grader(texts)))[1])


def _with_tools(run: TrainedModel) -> OnlineMethod | None:
    method = run.saved.resolved.method
    if not (isinstance(method, OnlineMethod) and method.has_tools):
        return None
    return method


def start_name(run: TrainedModel) -> str:
    """Return what the tables call the run's start. Two different starts may have one name."""
    source, quantization = run.policy.source, run.policy.quantization
    words = [source.init_from or source.path]
    if source.revision:
        words.append(source.revision)
    if quantization.is_applied_on_load:
        words.append(quantization.format + "+double" * quantization.double_quant)
    return " ".join(words)


def start_identity(run: TrainedModel) -> str:
    """Return a hash that runs share if their starts give the same outputs here."""
    return short_hash([run.start().identity().digest(), run.hardware_here.compute_dtype])


def _limited_to(own: ModelOutputs, start: ModelOutputs) -> ModelOutputs:
    """Return the start's outputs for the part of the exam that the trained model sat."""
    logps, answers = {key: start.logps[key] for key in own.logps}, {key: start.answers[key] for key in own.answers}
    return ModelOutputs(logps, answers, {key: start.rewards[key] for key in own.rewards})


def _model_scores(rows: Sequence[HeldRow], own: ModelOutputs, start: ModelOutputs) -> ModelScores:
    scored = {}
    for row in rows:
        sides = []
        if row.key in own.logps:
            for good, ours, theirs in zip(goodness(row.group), own.logps[row.key], start.logps[row.key], strict=True):
                drift = float(np.abs(np.subtract(ours, theirs)).sum())
                sides.append(Side(good, len(ours), sum(ours), sum(theirs), drift))
        scored[row.key] = ScoredRow(row.prompt, sides, own.rewards.get(row.key))
    return ModelScores(scored, {prompt: Answer(**answer) for prompt, answer in own.answers.items()})
