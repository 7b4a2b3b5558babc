"""From prompts to rewarded samples: one turn each, or episodes in which the model calls tools."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import TrainerState

from runner.config.sections.data import DataConfig
from runner.core.errors import RowError, RunFailed
from runner.core.group import Group
from runner.core.prompt import Prompt
from runner.data.layouts.examples import row_template_arguments
from runner.methods.online import OnlineMethod
from runner.rendering.messages import MessageDict, calls, is_assistant
from runner.rendering.parsing import MalformedCall
from runner.rendering.renderer import Renderer
from runner.rewards.registry import RewardSet, checked_values
from runner.rewards.samples import Rewarder, Sample
from runner.rollout.generator import Callbacks, Episode, Generator, Request, Sampling
from runner.rollout.limits import RolloutInterrupted, StopRequested, in_thread
from runner.rollout.tools import Session, Toolbox, failure
from runner.specs.from_config import rendering_spec

MALFORMED = "Malformed tool call. Write it as the tools' description asks."


@dataclass
class ToolEpisode:
    """An episode with tools, as turns."""

    session: Session
    prompt_turns: list[MessageDict]
    prompt: Prompt
    arguments: dict[str, Any]  # of the chat template
    turns: list[MessageDict] = field(default_factory=list)
    last_turn: str = ""  # the assistant's, as it was written
    calls: int = 0
    failures: int = 0


@dataclass
class Rollout:
    """Sampled, and not yet rewarded."""

    groups: Sequence[Group]
    samples: list[list[Sample]]
    sessions: list[Session] = field(default_factory=list)


class RolloutCollector:
    def __init__(
        self,
        method: OnlineMethod,
        tokenizer: Any,
        data: DataConfig,
        stop_ids: Collection[int],
        rewards: RewardSet,
    ) -> None:
        self.method, self.max_length = method, data.max_length
        self.rewarder = Rewarder(rewards, tokenizer, stop_ids)
        self.reward_names = [reward.__name__ for reward in rewards.functions]
        self.sampling = Sampling(stop_ids, method.max_completion_length, method.temperature, method.top_p)
        self.renderer = Renderer(tokenizer, rendering_spec(data))
        if method.has_tools:
            self.toolbox = Toolbox(method)
            self._columns = next((source.columns for source in data.sources if source.columns), {})
            self.renderer.check_tool_calls(stop_ids)
            self._tokenizing = threading.Lock()
            self.reward_names += [self.toolbox.kind.__name__] if self.toolbox.has_reward else []

    def collect(
        self,
        generator: Generator,
        groups: Sequence[Group],
        seeds: Sequence[Sequence[int]],
        size: int,
        sampling: Sampling,
        state: TrainerState,
    ) -> tuple[list[list[Sample]], dict[str, list[float]]]:
        """`size` rewarded samples for each group, and what the rewards passed to `log_metric`."""
        rollout = self.sample(generator, groups, seeds, [size] * len(groups), StopRequested(), sampling)
        return rollout.samples, self.reward(rollout, state)

    def sample(
        self,
        generator: Generator,
        groups: Sequence[Group],
        seeds: Sequence[Sequence[int]],
        sizes: Sequence[int],
        cancelled: Callable[[], bool],
        sampling: Sampling | None = None,
    ) -> Rollout:
        """Calls `generator.generate` exactly once, also if it fails, since other processes may wait for that."""
        if self.method.has_tools:
            return self._sample_chats(generator, groups, seeds, sizes, cancelled, sampling or self.sampling)
        requests = [Request(g.prompt, size, seed) for g, size, seed in zip(groups, sizes, seeds, strict=True)]
        episodes = _generate(generator, requests, sampling or self.sampling, Callbacks(cancelled=cancelled))
        return Rollout(groups, [[self._sample_of(episode) for episode in own] for own in episodes])

    def reward(self, rollout: Rollout, state: TrainerState) -> dict[str, list[float]]:
        sessions = rollout.sessions
        more = {"environments": [session.environment for session in sessions]} if self.method.environment else {}
        try:
            logged = self.rewarder.reward(rollout.groups, rollout.samples, state, **more)
            if self.method.environment and self.toolbox.has_reward:
                values = _all([session.reward for session in sessions])
                checked = checked_values(self.reward_names[-1], values, len(sessions))
                for sample, value in zip((s for own in rollout.samples for s in own), checked, strict=True):
                    sample.rewards.append(value)
        finally:
            for session in sessions:
                session.close()
        return logged

    def check(self, group: Group, longest_prompt: int) -> None:
        """That the template can show results, and that the data's longest prompt leaves room for the tools."""
        chat = self._open(group, Session(self.toolbox, bool), None)
        self._check_room(longest_prompt + len(chat.prompt) - len(group.prompt))
        self._result_ids([{"role": "tool", "name": "probe", "content": "Seven"}], chat)

    def _open(self, group: Group, session: Session, observation: str | None) -> ToolEpisode:
        """The prompt with the tools' descriptions and the observation, which TRL appends to its last turn."""
        prompt = copy.deepcopy(group.extras["prompt"])
        if isinstance(prompt, str):
            raise RunFailed("Tools need prompts that are chats, and the data's are plain text. Give them as turns.")
        prompt[-1]["content"] += observation or ""
        arguments = row_template_arguments(group.extras, self._columns) | {"tools": self.toolbox.schemas or None}
        try:
            with self._tokenizing:
                return ToolEpisode(session, prompt, self.renderer.render_prompt(prompt, arguments), arguments)
        except RowError as error:
            raise RunFailed(f"A prompt cannot be given its tools: {error}.") from None

    def _check_room(self, prompt_tokens: int) -> None:
        if (needed := prompt_tokens + self.method.max_completion_length) > self.max_length:
            raise RunFailed(
                f"With its tools and any observation, a prompt has {prompt_tokens} tokens. That and "
                f"rl_method.max_completion_length do not fit in data.max_length={self.max_length}. "
                f"Set data.max_length={needed} or more."
            )

    def _result_ids(self, results: list[MessageDict], chat: ToolEpisode) -> list[int]:
        try:
            with self._tokenizing:
                return self.renderer.tool_result_ids(results, chat.arguments)
        except RowError as error:
            raise RunFailed(f"The model cannot be shown a tool's result: {error}.") from None

    def _sample_chats(
        self,
        generator: Generator,
        groups: Sequence[Group],
        seeds: Sequence[Sequence[int]],
        sizes: Sequence[int],
        cancelled: Callable[[], bool],
        sampling: Sampling,
    ) -> Rollout:
        places = [(row, member) for row, size in enumerate(sizes) for member in range(size)]
        sessions = [Session(self.toolbox, cancelled) for _ in places]
        try:
            chats = self._open_all([groups[row] for row, _ in places], sessions)
        except RunFailed:
            generator.generate([], sampling)
            raise
        # The episodes of a group share their prompt, unless their environments start them differently.
        alike = defaultdict(list)
        for index, chat in enumerate(chats):
            alike[places[index][0], chat.prompt].append(index)
        members, requests = list(alike.values()), []
        for indices in members:
            row, first = places[indices[0]]
            requests.append(Request(chats[indices[0]].prompt, len(indices), subgroup_seed(seeds[row], first)))

        def on_stop(episode: Episode) -> Future[list[int] | None] | None:
            return self._on_stop(chats[members[episode.request][episode.member]], episode)

        episodes = _generate(generator, requests, sampling, Callbacks(on_stop=on_stop, cancelled=cancelled))
        by_index = {members[episode.request][episode.member]: episode for own in episodes for episode in own}
        samples: list[list[Sample]] = [[] for _ in groups]
        for index, (row, _) in enumerate(places):
            samples[row].append(self._sample_of_chat(chats[index], by_index[index]))
        return Rollout(groups, samples, sessions)

    def _open_all(self, groups: Sequence[Group], sessions: Sequence[Session]) -> list[ToolEpisode]:
        observations: list[str | None] = [None] * len(groups)
        if self.method.environment:
            rows = [copy.deepcopy(group.extras) for group in groups]
            observations = _all([partial(session.reset, row) for session, row in zip(sessions, rows, strict=True)])
        chats = [self._open(*each) for each in zip(groups, sessions, observations, strict=True)]
        self._check_room(max((len(chat.prompt) for chat in chats), default=0))
        return chats

    def _on_stop(self, chat: ToolEpisode, episode: Episode) -> Future[list[int] | None] | None:
        start, is_malformed = _turn_start(episode), False
        with self._tokenizing:
            chat.last_turn = self._turn_text(chat, episode)
            try:
                turn = self.renderer.parse_message(
                    chat.prompt.ids + episode.ids[:start],
                    episode.ids[start:],
                    self.toolbox.schemas,
                    self.sampling.stop_ids,
                )
            except MalformedCall:
                turn, is_malformed = {"role": "assistant", "content": chat.last_turn}, True
        chat.turns.append(turn)
        if (calls(turn) or is_malformed) and sum(map(is_assistant, chat.turns)) != self.method.max_turns:
            return in_thread(partial(self._answer, chat, [call["function"] for call in calls(turn)]))
        return None

    def _answer(self, chat: ToolEpisode, functions: list[dict[str, Any]]) -> list[int] | None:
        """Runs a turn's calls in order, and returns the tokens of their results. No call stands for a malformed one."""
        try:
            outcomes = [(each["name"], *chat.session.call(each["name"], each["arguments"])) for each in functions]
        except RolloutInterrupted:
            return None  # the generator is about to learn of it too
        outcomes = outcomes or [("unknown", failure(MALFORMED), True)]
        chat.calls += len(outcomes)
        chat.failures += sum(failed for _, _, failed in outcomes)
        results = [{"role": "tool", "name": name, "content": content} for name, content, _ in outcomes]
        chat.turns += results
        return self._result_ids(results, chat)

    def _turn_text(self, chat: ToolEpisode, episode: Episode) -> str:
        """Return the episode's latest turn, with any tag that the template opened for it."""
        start = _turn_start(episode)
        opening = self.rewarder.opening(chat.prompt_turns + chat.turns, chat.prompt.ids + episode.ids[:start])
        return opening + self.renderer.completion_text(episode.ids[start:], self.sampling.stop_ids)

    def _sample_of(self, episode: Episode) -> Sample:
        sample = self.rewarder.sample(episode.ids)
        sample.logps = episode.logps
        return sample

    def _sample_of_chat(self, chat: ToolEpisode, episode: Episode) -> Sample:
        if episode.cut_off:
            chat.last_turn = self._turn_text(chat, episode)
            chat.turns.append({"role": "assistant", "content": chat.last_turn})
        while not is_assistant(chat.turns[-1]):  # results that had no room, which the model never saw
            chat.turns.pop()
        sample = self._sample_of(episode)
        sample.mask, sample.prompt_turns, sample.prompt = episode.mask, chat.prompt_turns, chat.prompt
        sample.turns, sample.tool_calls, sample.tool_failures = chat.turns, chat.calls, chat.failures
        sample.last_turn = chat.last_turn
        return sample


def subgroup_seed(seed: Sequence[int], first: int) -> list[int]:
    """For the part of a group that starts at its member `first`."""
    return [*seed, first] if first else list(seed)


def _generate(
    generator: Generator, requests: Sequence[Request], sampling: Sampling, callbacks: Callbacks
) -> list[list[Episode]]:
    episodes = generator.generate(requests, sampling, callbacks)
    if callbacks.cancelled():
        raise RolloutInterrupted
    return episodes


def _turn_start(episode: Episode) -> int:
    return next((place for place in range(len(episode.mask), 0, -1) if not episode.mask[place - 1]), 0)


def _all(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Runs them at the same time. Each has a time limit of its own."""
    return [future.result() for future in [in_thread(function) for function in functions]]
