"""Episodes from a vLLM server. Token ids go in and come out, and each turn of each episode is one request."""

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runner.rollout.episodes import POLL_SECONDS, Episodes
from runner.rollout.generator import MAX_SEQUENCES, Callbacks, Episode, Generator, GeneratorFailed, Request, Sampling
from runner.rollout.vllm.client import Client

Turn = list[tuple[int, float]]  # tokens with their log-probs

# The server would otherwise take these, and further stop tokens, from the model's generation_config.json.
AS_IN_TRAINING = {
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,
}


def complete(client: Client, model: str, prompt: list[int], **settings: Any) -> Turn:
    wanted = {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    answer = client.ask("/v1/completions", {"model": model, "prompt": prompt} | AS_IN_TRAINING | wanted | settings)
    try:
        (choice,) = json.loads(answer)["choices"]
        turn = list(zip(choice["token_ids"], map(float, choice["logprobs"]["token_logprobs"]), strict=True))
    except (ValueError, LookupError, TypeError):
        turn = []
    if not turn or not all(math.isfinite(logp) for _, logp in turn):
        raise GeneratorFailed(f"{client.url} gave no token ids with finite log-probs. It answered: {answer[:300]!r}")
    return turn


@dataclass
class VLLMGenerator(Generator):
    client: Client
    send_weights: Callable[[], str]  # returns the name under which the server then has the policy
    resources: ExitStack
    model: str = ""
    is_remote = True

    def update_weights(self) -> None:
        self.model = self.send_weights()

    def close(self) -> None:
        self.resources.close()

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, callbacks: Callbacks | None = None
    ) -> list[list[Episode]]:
        episodes, client = Episodes(requests, sampling, callbacks, self.context), replace(self.client)
        ready = [episode for group in episodes.groups for episode in group]
        asked: dict[Future[Turn], Episode] = {}
        pool = ThreadPoolExecutor(MAX_SEQUENCES)
        try:
            while (ready or asked or episodes.paused) and not episodes.given_up:
                asked |= {pool.submit(complete, client, **self._request(episodes, one)): one for one in ready}
                pending: list[Future[Any]] = [*asked, *episodes.paused.values()]
                wait(pending, POLL_SECONDS, FIRST_COMPLETED)
                ready = []
                for future in [future for future in asked if future.done()]:
                    episode = asked.pop(future)
                    # A server with stop tokens or a limit of its own ends early, and is asked to go on.
                    if all(episodes.add(episode, token, logp) for token, logp in future.result()):
                        ready.append(episode)
                ready += episodes.resumed()
        finally:
            client.abort()
            pool.shutdown(wait=False, cancel_futures=True)
        groups = episodes.finish()
        for request, group in zip(requests, groups, strict=True):
            self.tokens_computed += len(request.prompt) + sum(max(len(one.ids) - 1, 0) for one in group)
        return groups

    def _request(self, episodes: Episodes, episode: Episode) -> dict[str, Any]:
        sampling, key = episodes.sampling, (episode.member, len(episode.ids))
        seed = np.random.SeedSequence(list(episodes.requests[episode.request].seed), spawn_key=key)
        return {
            "model": self.model,
            "prompt": episodes.prompt(episode).ids + episode.ids,
            "max_tokens": episodes.room(episode),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "stop_token_ids": sorted(sampling.stop_ids),
            "seed": int(seed.generate_state(1)[0]),
        }
