"""Measures how far a model has moved from its start outside the task, and how far it may move by default."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.evaluation.answers.held_rows import prompt_text
from runner.evaluation.answers.scores import ChangedAnswer, Forgetting
from runner.rollout.generator import Generator, Request, Sampling
from runner.rollout.retained import ANSWER_TOKENS, Retained
from runner.scoring.divergence import measure_kl
from runner.scoring.scorer import Scorer

# docs/evaluation.md has the measurements behind these.
WIDEST_LIMIT, NARROWEST_LIMIT = 0.4, 0.02
LIMIT_PER_NAT_OF_ENTROPY = 0.4
SURE, LIMIT_IF_ALWAYS_SURE = 0.9, 0.01
MOST_CHANGED = 3


def default_limit(retained: Retained) -> float:
    """Return the forgetting that flags a run. The surer the start is, the smaller is the KL that costs it a skill."""
    if retained.origin == "built-in":
        return WIDEST_LIMIT  # a chat model's answers also show an intended change of style
    logps = np.array([row for answer in retained.answers for row in answer.likeliest_logps])
    probabilities = np.exp(logps)
    if retained.origin == "retain.path":
        limit = LIMIT_PER_NAT_OF_ENTROPY * -(probabilities * logps).sum(1).mean()
    else:
        # The entropy of a sample is mostly that of choosing its subject, so the tokens that are sure say more.
        sure_share = (probabilities[:, 0] > SURE).mean()
        limit = LIMIT_IF_ALWAYS_SURE / sure_share if sure_share else WIDEST_LIMIT
    return round(float(np.clip(limit, NARROWEST_LIMIT, WIDEST_LIMIT)), 3)


@dataclass(frozen=True)
class ForgettingMeter:
    """Holds the start's side. The models that it measures must have the start's tokenizer."""

    retained: Retained
    tokenizer: Any
    stop_ids: Collection[int]

    def measure(self, scorer: Scorer, generator: Generator, prompts: int | None) -> tuple[Forgetting, int]:
        """Return the forgetting and the tokens computed. On all `prompts`, it also writes the most changed answers."""
        answers = self.retained.answers[:prompts]
        kls = measure_kl(scorer, answers)
        mean, tokens, changed = float(np.concatenate(kls).mean()), sum(answer.tokens for answer in answers), []
        if prompts is None:
            before = generator.tokens_computed
            changed = self._most_changed(kls, generator)
            tokens += generator.tokens_computed - before
        return Forgetting(mean, default_limit(self.retained), self.retained.origin, len(answers), changed), tokens

    def _most_changed(self, kls: list[np.ndarray], generator: Generator) -> list[ChangedAnswer]:
        indices = sorted(range(len(kls)), key=lambda index: -kls[index].mean())[:MOST_CHANGED]
        answers, has_prompts = self.retained.answers, bool(self.retained.prompts)
        # A sample has no prompt, so the model continues it from the token at which the two disagree most.
        given = {index: 0 if has_prompts else int(kls[index].argmax()) for index in indices}
        requests = [Request(answers[index].prompt.followed_by(answers[index].ids[: given[index]])) for index in indices]
        episodes = generator.generate(requests, Sampling(self.stop_ids, ANSWER_TOKENS, temperature=0.0))
        changed = []
        for index, request, (episode,) in zip(indices, requests, episodes, strict=True):
            if has_prompts:
                prompt = prompt_text(self.retained.prompts[index])
            else:
                prompt = self.tokenizer.decode(request.prompt.ids, skip_special_tokens=True)
            before = self._shown(answers[index].ids[given[index] :])
            changed.append(ChangedAnswer(prompt, before, self._shown(episode.ids), float(kls[index].mean())))
        return changed

    def _shown(self, ids: list[int]) -> str:
        text = str(self.tokenizer.decode(ids, skip_special_tokens=True))
        return text if ids and ids[-1] in self.stop_ids else f"{text} […]"
