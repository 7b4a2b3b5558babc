"""Records what the starting model writes outside the run's task.

Forgetting is measured on such a record, and prevented by training on one.

The prompts are the user's, or the built-in ones for a chat model. Otherwise the start samples documents, and each
counts from its first token that the task never uses. A prompt's text decides whether it is for measuring or for
training, so none serves both. A record is made once, and kept in the cache.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from runner.core.group import Group
from runner.core.hashing import digest
from runner.core.images import vocabulary_ids
from runner.core.pack import build_pack
from runner.core.prompt import Prompt
from runner.core.row import Branch, Row
from runner.data.retain import Purpose, RetainPrompt, built_in_prompts, user_prompts
from runner.rendering.messages import TextOrDicts
from runner.rendering.renderer import Renderer
from runner.rollout.generator import Generator, Request, Sampling
from runner.scoring.divergence import StartAnswer, record_start
from runner.scoring.requests import Distributions
from runner.scoring.scorer import Scorer, evaluating
from runner.specs.data import RetainSpec
from runner.specs.frozen import thaw

Origin = Literal["retain.path", "built-in", "samples"]
TokenPair = tuple[Prompt, list[int]]  # a prompt and its answer

MAX_PROMPTS: dict[Purpose, int] = {"measuring": 48, "training": 96}
SEEDS: dict[Purpose, int] = {"measuring": 0, "training": 1}
ANSWER_TOKENS = 48
# A base model's samples are drawn in rounds, until enough of them lie outside the task.
SAMPLING_ROUNDS = 3
MIN_SAMPLES = 8
TOP_P = 0.95  # after a freak token a model writes nonsense, on which any other model differs widely
# Many base models come with a chat template. One that was tuned for chat ends its turn after a finished answer.
PROBE_QUESTION, PROBE_ANSWER = "Say hello.", "Hello! How can I help you today?"
MIN_STOP_PROBABILITY = 0.1  # SmolLM2-135M has 0.01 at most, and its chat model 0.97


@dataclass(frozen=True)
class Retained:
    """Holds the starting model's answers outside the task, and says where their prompts came from."""

    origin: Origin
    answers: list[StartAnswer]
    prompts: list[TextOrDicts]  # one for each answer; none for the start's own samples

    def to_dict(self) -> dict[str, Any]:
        """Serialize the record for the cache."""
        answers = [answer.to_json() for answer in self.answers]
        return {"origin": self.origin, "answers": answers, "prompts": self.prompts}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Retained":
        """Return the record that `to_dict` stored."""
        return cls(stored["origin"], [StartAnswer.from_json(answer) for answer in stored["answers"]], stored["prompts"])


@dataclass(frozen=True)
class StartRecorder:
    """Records the starting model's answers to prompts outside the task, as a `Retained`.

    It uses the user's prompts, or the built-in ones for a chat model, or else the model's unprompted samples.
    """

    spec: RetainSpec
    tokenizer: Any
    stop_ids: Collection[int]
    task: Sequence[Group]  # a sample of the run's rows
    purpose: Purpose

    @property
    def identity(self) -> str:
        """Return a hash of every input that the record depends on, other than the model."""
        task: list[object] = [self._document_start, sorted(self._task_tokens), self._stop_tokens_per_prompt]
        if self._beside_images:
            task.append("without image tokens")
        return digest([self.purpose, bool(self.spec.source), self._prompts, sorted(self.stop_ids), task])

    def record(self, scorer: Scorer, generator: Generator) -> Retained:
        """Generate and score the answers, and return them. `scorer` and `generator` must run the starting model."""
        if self.spec.source:
            return self._record_on_prompts("retain.path", scorer, generator)
        if self._prompts and self._is_chat_model(scorer):
            return self._record_on_prompts("built-in", scorer, generator)
        return Retained("samples", record_start(scorer, self._samples_outside_task(generator)), [])

    @cached_property
    def _prompts(self) -> list[RetainPrompt]:
        """Return the user's prompts, or else the built-in ones."""
        if self.spec.source:
            prompts = user_prompts(self.spec, self.tokenizer, self.purpose)
        else:
            prompts = built_in_prompts(self.spec, self.tokenizer, self.purpose)
        return prompts[: MAX_PROMPTS[self.purpose]]

    @cached_property
    def _beside_images(self) -> bool:
        """True if the task has images, whose tokens are then never sampled."""
        return any(group.images for group in self.task)

    @torch.no_grad()
    def _is_chat_model(self, scorer: Scorer) -> bool:
        """True if the model is likely to end its turn after a finished answer."""
        rendering = self.spec.rendering
        stops = sorted(self.stop_ids)
        question = [{"role": "user", "content": PROBE_QUESTION}]
        prompt = Renderer(self.tokenizer, rendering).render_prompt(question, thaw(rendering.template_arguments)).ids
        answer = self.tokenizer.encode(PROBE_ANSWER, add_special_tokens=False)
        finished = Row(Prompt(prompt + answer), [Branch("", stops[:1])])
        pack = build_pack([finished], shared=scorer.layout.takes_trees)
        with evaluating(scorer):
            probability = scorer(Distributions(pack, lambda logps, _: logps[:, stops].exp().sum(1)))[0]
        return float(probability[0]) >= MIN_STOP_PROBABILITY

    def _record_on_prompts(self, origin: Origin, scorer: Scorer, generator: Generator) -> Retained:
        """Return the record of the model's greedy answers to the prompts that fit its context."""
        prompts = [prompt for prompt in self._prompts if len(prompt.ids) < generator.context]
        sampling = Sampling(self.stop_ids, ANSWER_TOKENS, temperature=0.0, beside_images=self._beside_images)
        episodes = generator.generate([Request(Prompt(prompt.ids)) for prompt in prompts], sampling)
        pairs = [(Prompt(prompt.ids), episode.ids) for prompt, (episode,) in zip(prompts, episodes, strict=True)]
        return Retained(origin, record_start(scorer, pairs), [prompt.text for prompt in prompts])

    def _samples_outside_task(self, generator: Generator) -> list[TokenPair]:
        """Sample unprompted documents, and split each into a prompt and an answer at its first token outside the task.

        Until such a token, a sample may be a case of the task, where the model is meant to change. The result is empty
        if fewer than `MIN_SAMPLES` documents have one.
        """
        wanted = MAX_PROMPTS[self.purpose]
        pairs: list[TokenPair] = []
        for round_number in range(SAMPLING_ROUNDS):
            request = Request(Prompt(self._document_start), wanted, (SEEDS[self.purpose], round_number))
            for ids in self._sample(generator, request):
                end = next((place + 1 for place, token in enumerate(ids) if token not in self._task_tokens), len(ids))
                if end < len(ids):
                    pairs.append((Prompt(self._document_start + ids[:end]), ids[end:]))
            if len(pairs) >= wanted:
                break

        if len(pairs) < MIN_SAMPLES:
            return []
        return pairs[:wanted]

    @cached_property
    def _task_tokens(self) -> set[int]:
        """Return every token that the task's rows use, with the processor's ids for those of their images."""
        tokens = {*self._document_start, *self.stop_ids}
        for group in self.task:
            for ids in (group.prompt.ids, *(completion.ids for completion in group.completions)):
                tokens.update(vocabulary_ids(ids))
        return tokens

    @cached_property
    def _document_start(self) -> list[int]:
        """Return the ids that start a document: the special token that starts all task rows, or BOS, or a stop."""
        firsts = {(group.prompt.ids or group.completions[0].ids)[0] for group in self.task}
        if len(firsts) == 1 and firsts <= self.tokenizer.added_tokens_decoder.keys():
            return [*firsts]
        if self.tokenizer.bos_token_id is None:
            return [min(self.stop_ids)]
        return [self.tokenizer.bos_token_id]

    @cached_property
    def _stop_tokens_per_prompt(self) -> int:
        """Return the fewest stop tokens in any of the task's prompts. A chat template may end every turn with one."""
        return min((sum(token in self.stop_ids for token in group.prompt.ids[1:]) for group in self.task), default=0)

    def _sample(self, generator: Generator, request: Request) -> list[list[int]]:
        """Sample the request, and return each episode's token ids up to the end of its first answer."""
        earlier_stops = self._stop_tokens_per_prompt
        stop_ids = self.stop_ids
        if earlier_stops:
            stop_ids = ()  # the first ones only end the prompt's turns
        sampling = Sampling(stop_ids, ANSWER_TOKENS, top_p=TOP_P, beside_images=self._beside_images)
        (episodes,) = generator.generate([request], sampling)

        samples = []
        for episode in episodes:
            ends = [place + 1 for place, token in enumerate(episode.ids) if token in self.stop_ids]
            if len(ends) > earlier_stops:
                samples.append(episode.ids[: ends[earlier_stops]])
            else:
                samples.append(episode.ids)
        return samples
