"""Generates with transformers' own attention and cache, for a model that the native generator cannot decode."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from runner.models.base.loading import plain_model
from runner.rollout.episodes import Episodes
from runner.rollout.generator import Callbacks, Episode, Generator, Request, Sampling
from runner.rollout.native.draw import draw
from runner.rollout.native.lockstep import Gather, Lockstep, alone
from runner.scoring.scorer import OwnForward, Scorer, evaluating, to_device

MOST_ROWS = 16


@dataclass
class PlainGenerator(Generator):
    """One prompt at a time, so that nothing is ever padded. After a pause, an episode is computed from its start."""

    model: Any
    scorer: Scorer | None = None  # that wraps the model, if any does
    gather: Gather | None = None  # given if the weights are sharded

    @property
    def device(self) -> torch.device:
        return (self.scorer or self.model).device

    @torch.no_grad()
    def generate(
        self, requests: Sequence[Request], sampling: Sampling, callbacks: Callbacks | None = None
    ) -> list[list[Episode]]:
        episodes, model = Episodes(requests, sampling, callbacks, self.context), plain_model(self.model)
        # A model's own file may ask for a repetition penalty or the like, which training never saw.
        own, model.generation_config = model.generation_config, GenerationConfig(do_sample=False)
        try:
            with evaluating(self.model):
                if self.scorer is None:
                    self._run(episodes)
                else:
                    self.scorer(OwnForward({"episodes": episodes}, self._run))
        finally:
            model.generation_config = own
        return episodes.finish()

    def _run(self, episodes: Episodes) -> None:
        first = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        # ZeRO-3 wants the same modules called everywhere, and `generate` calls none of peft's wrappers.
        lockstep = Lockstep(self.gather or alone, lambda: plain_model(self.model)(input_ids=first, use_cache=False))
        waiting = deque(group[n : n + MOST_ROWS] for group in episodes.groups for n in range(0, len(group), MOST_ROWS))
        while (waiting or episodes.paused) and not episodes.given_up:
            if waiting:
                self._take_turn(episodes, waiting.popleft(), lockstep)
            elif not lockstep.keep_up():
                episodes.wait()
            waiting += [[episode] for episode in episodes.resumed()]
        lockstep.finish()

    def _take_turn(self, episodes: Episodes, group: list[Episode], lockstep: Lockstep) -> None:
        sampling, device, running = episodes.sampling, self.device, [True] * len(group)
        numbers = np.stack([episodes.random_numbers(episode)[len(episode.ids) :] for episode in group], 1)
        uniform = iter(to_device(numbers, device))

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            tokens, logps = draw(logits, next(uniform), sampling.temperature, sampling.top_p)
            for row, (token, logp) in enumerate(zip(tokens.tolist(), logps.tolist(), strict=True)):
                running[row] = running[row] and episodes.add(group[row], token, logp)
            return torch.zeros_like(logits).scatter_(-1, tokens[:, None], 1.0)

        def stops(*_: Any, **__: Any) -> Tensor:
            if goes_on := any(running) and not episodes.given_up:
                self.tokens_computed += len(group)
                lockstep.before_pass()
            return torch.full([len(group)], not goes_on, device=device)

        ids = to_device([episodes.prompt(episode).ids + episode.ids for episode in group], device)
        self.tokens_computed += ids.numel()
        lockstep.before_pass()
        self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=len(numbers),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([stops]),
            synced_gpus=False,
        )
