"""Scores a run, and the model that it started from, on its held-out rows."""

import gc
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import TrainerState

from runner.core.errors import Refusal
from runner.core.files import read_json, write_whole
from runner.core.group import Group
from runner.core.row import Branch, Row
from runner.data.prepare import held_out
from runner.data.tokenizer import stop_token_ids
from runner.methods.grpo import GRPO
from runner.methods.online import OnlineMethod
from runner.models.loading import DTYPES
from runner.models.trained import TrainedModel
from runner.rollout.frozen import frozen_generator
from runner.rollout.generator import Generator, Sampling
from runner.rollout.player import Player
from runner.rollout.rewards import RewardRegistry
from runner.rollout.samples import Sample
from runner.scoring.frozen import FrozenScorer
from runner.use.compare.flags import PROBE_PROMPTS, is_degenerate
from runner.use.compare.options import ANSWER_TOKENS, REWARD_PROMPTS, Options, Task
from runner.use.compare.provenance import check_data_is_unchanged, stored_inputs
from runner.use.compare.scores import ModelScores, RunScores, ScoredRow, Side, is_choosing

WORTH_COLLECTING = 2**24  # bytes


@dataclass(frozen=True)
class HeldRow:
    key: str
    prompt: str
    group: Group


@dataclass
class ModelOutputs:
    """What one model makes of the rows."""

    logps: list[list[np.ndarray]]
    answers: dict[str, str]
    rewards: dict[str, float | None]
    degenerate: float | None = None
    unreadable: float = 0.0  # the share of a judge's verdicts


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


class Evaluator:
    """Scores runs one after another. Each starting model is scored once, however many runs share it."""

    def __init__(self, options: Options, rewards: RewardRegistry, shared: Path | None = None) -> None:
        """Through the folder `shared`, the jobs of a sweep do the same across their processes."""
        self.options, self.rewards, self.shared = options, rewards, shared
        self._starts: dict[str, ModelOutputs] = {}

    def score(self, run: TrainedModel, *, choosing_only: bool = False) -> RunScores:
        config, tokenizer, notes = run.config, run.tokenizer, []
        every = self._held_rows(run)
        rows = every[: self.options.rows]
        if choosing_only:
            rows = [row for row in rows if is_choosing(row.prompt)] or rows
        # One row stands for each prompt that the models answer.
        asked = list({row.prompt: row for row in reversed(rows) if row.group.prompt_ids}.values())[::-1]
        task = None if config.rl_method.scalar_head or not asked else self.options.task
        if task and _with_tools(run) and not self.options.trust_code:
            task, notes = None, ["No task reward: a run's tools are code. Add --trust-code to run them."]
        if task:
            try:
                self.rewards.check(task.rewards, asked[0].group.extras)
            except Refusal as error:
                task, notes = None, [f"No task reward: {error}"]
        count = self.options.answers and max(self.options.answers, PROBE_PROMPTS)
        if task:
            count = max(count, REWARD_PROMPTS // (2 if choosing_only else 1))
        asked = [] if config.rl_method.scalar_head else asked[:count]

        def read(load: Callable[[], Any]) -> ModelOutputs:
            model = load()
            outputs, size = self._read(run, model, tokenizer, rows, asked, task), model.get_memory_footprint()
            del model
            if size > WORTH_COLLECTING:
                gc.collect()  # hooks tie a model into cycles, and the next one needs its memory
            return outputs

        trained, start, name = read(run.load), None, start_name(run)
        if not config.rl_method.scalar_head:
            work = [[(row.key, row.group) for row in rows], task, len(asked), self.options.answers, _with_tools(run)]
            start = self._start(_hash([_start_identity(run), work]), lambda: read(run.load_start)) if name else trained
        for outputs, whose in ((trained, (run.saved.run or run.saved).path.name), (start, "the start")):
            if outputs and outputs.unreadable:
                notes.append(f"{outputs.unreadable:.0%} of the judge's verdicts on {whose} could not be read.")
        return RunScores(
            trained=_scores(rows, trained, start or trained),
            start=_scores(rows, start, start) if start else None,
            start_name=name,
            vocabulary=_hash(tokenizer.get_vocab()),
            prompts={row.prompt: _prompt_text(row.group, tokenizer) for row in asked[: self.options.answers]},
            held_out_rows=len(every),
            notes=notes,
        )

    def _start(self, key: str, compute: Callable[[], ModelOutputs]) -> ModelOutputs:
        file = self.shared and self.shared / f"start-{key}.json"
        if key not in self._starts and file and file.exists():
            with suppress(Refusal):
                stored = read_json(file)
                logps = [[np.array(side) for side in row] for row in stored.pop("logps")]
                self._starts[key] = ModelOutputs(logps, **stored)
        if key not in self._starts:
            self._starts[key] = compute()
            if file:
                file.parent.mkdir(exist_ok=True)
                write_whole(file, json.dumps(vars(self._starts[key]), default=np.ndarray.tolist))
        return self._starts[key]

    def _held_rows(self, run: TrainedModel) -> list[HeldRow]:
        """In an order that depends on their text alone, with a prompt's rows together."""
        config, tokenizer = run.config, run.tokenizer
        if path := self.options.data:
            origin: dict[str, Any] = dict.fromkeys(("config", "split", "revision", "eval_split"))
            config = replace(config, data=replace(config.data, path=path, eval_path=path, mix=[], **origin))
        if config.cache_dir and not Path(config.cache_dir).is_dir():  # the run's was on another machine
            config = replace(config, cache_dir=None)
        rows = {}
        for group in held_out(config, tokenizer):
            texts = ["".join(tokenizer.decode(c.ids, skip_special_tokens=True).split()) for c in group.completions]
            key = _hash([group.extras, texts, [completion.label for completion in group.completions]])
            rows[key] = HeldRow(key, _hash(group.extras.get("prompt") or texts), group)
        if not self.options.data and run.saved.run:  # afterwards, so that an edit in between is seen too
            check_data_is_unchanged(run.saved.run, config)
        if not rows:
            raise Refusal("None of its held-out rows is within data.max_length. Name other rows with --data.")
        return sorted(rows.values(), key=lambda row: (row.prompt, row.key))

    def _read(
        self,
        run: TrainedModel,
        model: Any,
        tokenizer: Any,
        rows: Sequence[HeldRow],
        asked: Sequence[HeldRow],
        task: Task | None,
    ) -> ModelOutputs:
        hardware = run.hardware_here
        outputs = ModelOutputs([], {}, {})
        scorer = FrozenScorer(model, DTYPES[hardware.compute_dtype], str(run.saved.path))
        if asked:
            stops = stop_token_ids(tokenizer, model.generation_config)
            sampling = Sampling(stops, task.max_new_tokens if task else ANSWER_TOKENS, temperature=0.0)
            samples, logged = self._answer(run, frozen_generator(scorer), sampling, [row.group for row in asked], task)
            outputs.unreadable = float(np.mean(logged.get("judge/unreadable") or [0]))
            outputs.degenerate = float(np.mean([is_degenerate(s.ids, s.text, s.logps or ()) for s in samples]))
            for row, sample in zip(asked[: self.options.answers], samples, strict=False):
                outputs.answers[row.prompt] = sample.text + ("" if sample.ids[-1] in stops else " […]")
            for row, sample in zip(asked, samples, strict=True) if task else ():
                # An environment's own reward comes last, with weight 1.
                weighted = zip_longest(task.weights if task else (), sample.rewards, fillvalue=1.0)
                terms = [weight * reward for weight, reward in weighted if reward is not None]
                outputs.rewards[row.key] = sum(terms) if terms else None
        given = [
            Row(r.group.prompt_ids, [Branch("given", c.ids, c.trained) for c in r.group.completions]) for r in rows
        ]
        outputs.logps = [[] for _ in given]
        if any(row.branches for row in given):
            outputs.logps = scorer(given)
        if not all(np.isfinite(values).all() for row in outputs.logps for values in row):
            raise Refusal("Its model gives values that are not finite. Train with a lower train.lr.")
        return outputs

    def _answer(
        self, run: TrainedModel, generator: Generator, sampling: Sampling, groups: list[Group], task: Task | None
    ) -> tuple[list[Sample], dict[str, list[float]]]:
        """With the run's tools, if it has any and they count for a reward."""
        config = replace(run.config, hardware=run.hardware_here)
        functions = self.rewards.load(task.rewards, config, torch.device(config.hardware.device)) if task else []
        player = Player((task and _with_tools(run)) or GRPO(), run.tokenizer, config.data, sampling.stop_ids, functions)
        samples, logged = player.play(generator, groups, [[0]] * len(groups), 1, sampling, TrainerState())
        return [sample for (sample,) in samples], logged


def _with_tools(run: TrainedModel) -> OnlineMethod | None:
    method = run.config.rl_method
    return method if isinstance(method, OnlineMethod) and method.has_tools else None


def start_name(run: TrainedModel) -> str:
    """Empty for a whole model from elsewhere, whose start is not known."""
    is_known = run.saved.config or run.saved.adapter
    return " ".join(filter(None, _start_identity(run)[:3])) if is_known else ""


def _start_identity(run: TrainedModel) -> list[Any]:
    """The first three name the starting model."""
    config = run.config
    quantization = config.adapter.base_quantization
    quantized = "" if quantization == "none" else quantization + "+double" * config.adapter.double_quant
    details = [config.adapter.int8_threshold, run.hardware_here.compute_dtype, run.plugins.entries]
    details.append(stored_inputs(run.saved.run).get("model") if run.saved.run else None)
    return [config.init_from or config.model.path, config.model.revision, quantized, *details]


def _scores(rows: Sequence[HeldRow], own: ModelOutputs, start: ModelOutputs) -> ModelScores:
    scored = {}
    for row, logps, start_logps in zip(rows, own.logps, start.logps, strict=True):
        completions = row.group.completions
        goods = [True, False] if len(completions) == 2 else [c.label is not False for c in completions]
        sides = [
            Side(good, len(ours), float(ours.sum()), float(theirs.sum()), float(np.abs(ours - theirs).sum()))
            for good, ours, theirs in zip(goods, logps, start_logps, strict=True)
        ]
        scored[row.key] = ScoredRow(row.prompt, sides, own.rewards.get(row.key))
    return ModelScores(scored, own.answers, own.degenerate)


def _prompt_text(group: Group, tokenizer: Any) -> str:
    prompt = group.extras.get("prompt") or tokenizer.decode(group.prompt_ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0].get("content"))
    return "\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in prompt)
