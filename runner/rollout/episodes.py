"""The episodes of one call to a generator: when each pauses, goes on and ends."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np

from runner.core.errors import Refusal
from runner.core.prompt import Prompt
from runner.rollout.generator import Callbacks, Episode, Request, Sampling

POLL_SECONDS = 0.05


class Episodes:
    """Tracks the episodes of one call to `generate`. Every generator records its tokens here."""

    def __init__(
        self, requests: Sequence[Request], sampling: Sampling, callbacks: Callbacks | None, context: float
    ) -> None:
        """Create an empty episode for each requested completion.

        `context` is the model's context length. A prompt that fills it is refused.
        """
        self.requests = requests
        self.sampling = sampling
        self.callbacks = callbacks or Callbacks()

        # For each request, the most tokens of an episode.
        self.limits = [int(min(sampling.max_new_tokens, context - len(request.prompt))) for request in requests]
        if min(self.limits, default=1) < 1:
            longest = max(len(request.prompt) for request in requests)
            raise Refusal(f"A prompt has {longest} tokens, and the model reads {context} at most. Shorten it.")

        self.groups = [
            [Episode(index, member) for member in range(request.count)] for index, request in enumerate(requests)
        ]
        self.paused: dict[Episode, Future[list[int] | None]] = {}
        self._failure: BaseException | None = None

    @property
    def is_aborted(self) -> bool:
        """True if the call was cancelled, or a paused episode's future has failed."""
        return self._failure is not None or self.callbacks.cancelled()

    def prompt(self, episode: Episode) -> Prompt:
        """Return the prompt that the episode follows."""
        return self.requests[episode.request].prompt

    def remaining_tokens(self, episode: Episode) -> int:
        """Return how many more tokens the episode may have."""
        return self.limits[episode.request] - len(episode.ids)

    def random_numbers(self, episode: Episode) -> np.ndarray:
        """Return a uniform random number for each token that the episode may have.

        They depend only on the request's seed and the episode's index in its group.
        """
        bits = np.random.PCG64(list(self.requests[episode.request].seed))
        bits.advance(episode.member * self.sampling.max_new_tokens)
        return np.random.Generator(bits).random(self.limits[episode.request])

    def add(self, episode: Episode, token: int, logp: float) -> bool:
        """Append a sampled token to the episode, and end or pause the episode if the token calls for that.

        Return True if the next token is to be sampled right away.
        """
        episode.ids.append(token)
        episode.mask.append(True)
        episode.logps.append(logp)
        self.callbacks.on_token(episode)

        if token not in self.sampling.stop_ids:
            if not self.remaining_tokens(episode):
                episode.ending = "length"
            return episode.ending is None

        future = self.callbacks.on_stop(episode)
        if future is None:
            episode.ending = "stop"
        else:
            self.paused[episode] = future
        return False

    def wait(self) -> None:
        """Sleep for a moment, or until a paused episode can go on."""
        wait(self.paused.values(), POLL_SECONDS, FIRST_COMPLETED)

    def resume_ready(self) -> list[Episode]:
        """Unpause the episodes whose futures are done, append their given tokens, and return those that continue."""
        resumed = []
        for episode in [episode for episode, future in self.paused.items() if future.done()]:
            future = self.paused.pop(episode)
            failure = future.exception()
            if failure:
                self._failure = failure  # raised at the end, when no other process needs this one any more
                continue

            given = future.result()
            if not given:
                episode.ending = "stop"
                continue
            if len(given) >= self.remaining_tokens(episode):
                episode.ending = "no_room"
                continue
            episode.ids += given
            episode.mask += [False] * len(given)
            episode.logps += [0.0] * len(given)
            resumed.append(episode)
        return resumed

    def finish(self) -> list[list[Episode]]:
        """Return each request's episodes, with the unfinished ones marked as cancelled. Raises a future's failure."""
        if self._failure:
            raise self._failure
        for group in self.groups:
            for episode in group:
                episode.ending = episode.ending or "cancelled"
        return self.groups
