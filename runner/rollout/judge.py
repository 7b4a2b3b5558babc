"""Calls the rewards on sampled completions, and sums up what they say."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from runner.group import Group
from runner.methods.online import OnlineMethod, centred
from runner.rollout.rewards import CheckedReward

log = logging.getLogger(__name__)


@dataclass
class Sample:
    ids: list[int]
    text: str
    rewards: list[float | None]
    cut_off: bool
    extras: dict[str, Any] = field(default_factory=dict)  # what the rewards passed to `log_extra`


@dataclass
class Judge:
    rewards: Sequence[CheckedReward]
    tokenizer: Any
    stop_ids: Collection[int]

    def __call__(
        self, groups: Sequence[Group], completions: Sequence[Sequence[list[int]]], state: TrainerState
    ) -> tuple[list[list[Sample]], dict[str, list[float]]]:
        """Each group's samples, and what the rewards passed to `log_metric`."""
        samples = [
            [
                Sample(ids, self.tokenizer.decode(ids, skip_special_tokens=True), [], ids[-1] not in self.stop_ids)
                for ids in own
            ]
            for own in completions
        ]
        flat = [(group.extras, sample) for group, own in zip(groups, samples, strict=True) for sample in own]
        logged: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for (_, sample), value in zip(flat, values, strict=True):
                sample.extras[column] = value

        columns = {name for row, _ in flat for name in row} - {"prompt", "completion", "completion_ids"}
        arguments = {name: [row.get(name) for row, _ in flat] for name in columns} | {
            "prompts": [row["prompt"] for row, _ in flat],
            "completions": [
                sample.text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": sample.text}]
                for row, sample in flat
            ],
            "completion_ids": [list(sample.ids) for _, sample in flat],
            "trainer_state": state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: logged[name].append(float(value)),
        }
        for reward in self.rewards if flat else []:
            for (_, sample), value in zip(flat, reward(**arguments), strict=True):
                sample.rewards.append(value)
        return samples, dict(logged)


def reward_table(samples: Sequence[Sequence[Sample]]) -> Tensor:
    """[prompts, samples, functions], with NaN where a function does not apply."""
    return torch.tensor([[[math.nan if r is None else r for r in sample.rewards] for sample in own] for own in samples])


def reward_metrics(method: OnlineMethod, names: Sequence[str], samples: Sequence[Sequence[Sample]]) -> dict[str, float]:
    """A reward that applied to no sample has no entry."""
    table, flat = reward_table(samples), [sample for own in samples for sample in own]
    spread = centred(method.combined(table), 1).abs().nan_to_num().amax(1)
    metrics = {
        "reward": float(method.weighted_sum(table).nanmean()),
        **{f"rewards/{name}/mean": float(table[..., index].nanmean()) for index, name in enumerate(names)},
        "frac_reward_zero_std": float((spread < 1e-6).float().mean()),
        "completions/mean_length": fmean(len(sample.ids) for sample in flat),
        "completions/clipped_ratio": fmean(sample.cut_off for sample in flat),
    }
    return {name: value for name, value in metrics.items() if not math.isnan(value)}


class SignalWatch:
    """Warns the first time, and then ever more rarely, that a step has nothing to learn from."""

    def __init__(self, method: OnlineMethod) -> None:
        self.method, self.idle_steps = method, 0

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        if self.method.mask_truncated_completions and metrics.get("completions/clipped_ratio") == 1:
            why = "every completion was cut off and masked. Raise rl_method.max_completion_length"
        elif metrics.get("frac_reward_zero_std") == 1:
            why = (
                "in every group all completions got the same reward, or none. If this goes on, check the rewards, or "
                "raise rl_method.num_generations or rl_method.temperature"
            )
        else:
            return
        self.idle_steps += 1
        if self.idle_steps.bit_count() == 1:
            log.warning("Step %d has no reward signal (%d such so far): %s.", step, self.idle_steps, why)


def append_samples(path: Path, step: int, prompt: Any, names: Sequence[str], samples: Sequence[Sample]) -> None:
    completions = [
        {**sample.extras, "text": sample.text, "rewards": dict(zip(names, sample.rewards, strict=True))}
        for sample in samples
    ]
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step, "prompt": prompt, "completions": completions}, default=str) + "\n")
