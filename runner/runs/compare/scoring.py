"""Scores a run, and the model that it started from, on its held-out rows."""

import gc
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from transformers import TrainerState

from runner.config.schema import RunConfig
from runner.data.prepare import held_out
from runner.errors import Refusal
from runner.group import Group
from runner.models.loading import DTYPES
from runner.rollout.judge import Judge
from runner.rollout.rewards import check_rewards, load_rewards
from runner.runs.answering import answer, stop_ids
from runner.runs.compare.logprobs import token_logps
from runner.runs.compare.options import ANSWER_TOKENS, REWARD_PROMPTS, Options, Task
from runner.runs.compare.scores import ModelScores, RunScores, ScoredRow, Side
from runner.runs.trained import TrainedRun

WORTH_COLLECTING = 2**24  # bytes


@dataclass(frozen=True)
class HeldRow:
    key: str
    prompt: str
    group: Group


@dataclass
class Reading:
    """What one model makes of the rows."""

    logps: list[list[np.ndarray]]
    answers: dict[str, str]
    rewards: dict[str, float | None]


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


class Examiner:
    """Reads each starting model once, however many runs share it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._starts: dict[str, Reading] = {}

    def score(self, run: TrainedRun) -> RunScores:
        config, tokenizer, notes = run.config, run.tokenizer(), []
        every = self._held_rows(config, tokenizer)
        rows = every[: self.options.rows]
        # One row stands for each prompt that the models answer.
        asked = list({row.prompt: row for row in reversed(rows) if row.group.prompt_ids}.values())[::-1]
        task = None if config.rl_method.scalar_head or not asked else self.options.task
        if task:
            try:
                check_rewards(task.rewards, asked[0].group.extras)
            except Refusal as error:
                task, notes = None, [f"No task reward: {error}"]
        asked = [] if config.rl_method.scalar_head else asked[: max(self.options.answers, REWARD_PROMPTS * bool(task))]

        def read(load: Callable[[], Any]) -> Reading:
            model = load()
            reading, size = self._read(run, model, tokenizer, rows, asked, task), model.get_memory_footprint()
            del model
            if size > WORTH_COLLECTING:
                gc.collect()  # hooks tie a model into cycles, and the next one needs its memory
            return reading

        trained, start = read(run.load_trained), None
        if not config.rl_method.scalar_head:
            key = _hash([_start_identity(run), [(row.key, row.group) for row in rows], task])
            start = self._starts[key] = self._starts.get(key) or read(run.load_start)
        return RunScores(
            trained=_scores(rows, trained, start or trained),
            start=_scores(rows, start, start) if start else None,
            start_name=" ".join(filter(None, _start_identity(run)[:3])),
            vocabulary=_hash(tokenizer.get_vocab()),
            prompts={row.prompt: _prompt_text(row.group, tokenizer) for row in asked[: self.options.answers]},
            held_out_rows=len(every),
            notes=notes,
        )

    def _held_rows(self, config: RunConfig, tokenizer: Any) -> list[HeldRow]:
        """In an order that depends on their text alone, with a prompt's rows together."""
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
        if not rows:
            raise Refusal("None of its held-out rows is within data.max_length. Name other rows with --data.")
        return sorted(rows.values(), key=lambda row: (row.prompt, row.key))

    def _read(
        self,
        run: TrainedRun,
        model: Any,
        tokenizer: Any,
        rows: Sequence[HeldRow],
        asked: Sequence[HeldRow],
        task: Task | None,
    ) -> Reading:
        hardware = run.hardware_here
        reading = Reading([], {}, {})
        if asked:
            limit = task.max_new_tokens if task else ANSWER_TOKENS
            answers = answer(model, tokenizer, [row.group.prompt_ids for row in asked], limit)
            stops = stop_ids(model, tokenizer)
            for row, ids in zip(asked[: self.options.answers], answers, strict=False):
                ending = "" if ids[-1] in stops else " […]"
                reading.answers[row.prompt] = tokenizer.decode(ids, skip_special_tokens=True) + ending
            if task:
                functions = load_rewards(
                    replace(run.config, hardware=hardware), task.rewards, torch.device(hardware.device)
                )
                judged, _ = Judge(functions, tokenizer, stops)(
                    [row.group for row in asked], [[ids] for ids in answers], TrainerState()
                )
                for row, (sample,) in zip(asked, judged, strict=True):
                    terms = [w * r for w, r in zip(task.weights, sample.rewards, strict=True) if r is not None]
                    reading.rewards[row.key] = sum(terms) if terms else None
        reading.logps = token_logps(model, [row.group for row in rows], DTYPES[hardware.compute_dtype])
        if not all(np.isfinite(values).all() for row in reading.logps for values in row):
            raise Refusal("Its model gives values that are not finite. Train with a lower train.lr.")
        return reading


def _start_identity(run: TrainedRun) -> list[Any]:
    """The first three name the starting model."""
    config = run.config
    quantization = config.adapter.base_quantization
    quantized = "" if quantization == "none" else quantization + "+double" * config.adapter.double_quant
    plugins = config.plugins if run.trust_code else []
    details = [config.adapter.int8_threshold, run.hardware_here.compute_dtype, plugins]
    return [config.init_from or config.model.path, config.model.revision, quantized, *details]


def _scores(rows: Sequence[HeldRow], own: Reading, start: Reading) -> ModelScores:
    scored = {}
    for row, logps, start_logps in zip(rows, own.logps, start.logps, strict=True):
        completions = row.group.completions
        goods = [True, False] if len(completions) == 2 else [c.label is not False for c in completions]
        sides = [
            Side(good, len(ours), float(ours.sum()), float(theirs.sum()), float(np.abs(ours - theirs).sum()))
            for good, ours, theirs in zip(goods, logps, start_logps, strict=True)
        ]
        scored[row.key] = ScoredRow(row.prompt, sides, own.rewards.get(row.key))
    return ModelScores(scored, own.answers)


def _prompt_text(group: Group, tokenizer: Any) -> str:
    prompt = group.extras.get("prompt") or tokenizer.decode(group.prompt_ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1:
        return str(prompt[0].get("content"))
    return "\n".join(f"{turn.get('role')}: {turn.get('content')}" for turn in prompt)
