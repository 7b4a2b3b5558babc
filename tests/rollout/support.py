"""What the generators' tests share."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from runner.rollout.generator import Callbacks, Request, Sampling

PROMPTS = [list(range(6, 20)), [9, 8, 7], [*range(6, 16), 30, 31], [9, 8, 7], [40]]
REQUESTS = [
    Request(prompt, count, [5, n]) for n, (prompt, count) in enumerate(zip(PROMPTS, [3, 4, 1, 2, 3], strict=True))
]
STOPS = set(range(0, 64, 7))
SAMPLING = Sampling(STOPS, 20, 0.8)


def tool_result(ids):
    """Some are longer than a window, and some end the episode."""
    return list(range(20, 20 + (ids[-1] + len(ids)) % 9))


def done(result):
    future = Future()
    future.set_result(result)
    return future


TOOLS = Callbacks(on_stop=lambda episode: done(tool_result(episode.ids)))


@torch.no_grad()
def by_hand(model, requests, sampling, tool=lambda ids: []):
    """Each episode's ids, mask, ending and log-probs, with no cache, from the random numbers that releases use."""
    episodes, limit = [], sampling.max_new_tokens
    for request in requests:
        for numbers in np.random.default_rng(request.seed).random((request.count, limit)):
            ids, mask, logps, ending = [], [], [], None
            while ending is None:
                logits = model(input_ids=torch.tensor([request.prompt.ids + ids]), use_cache=False).logits[:, -1]
                logits = logits.double() / (sampling.temperature or 1)
                nucleus = TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)[0]
                token = int((nucleus.cumsum(0) <= numbers[len(ids)]).sum() if sampling.temperature else logits.argmax())
                ids, mask, logps = [*ids, token], [*mask, True], [*logps, float(logits.log_softmax(-1)[0, token])]
                if token not in sampling.stop_ids:
                    ending = "length" if len(ids) == limit else None
                elif not (given := tool(ids)) or len(ids) + len(given) >= limit:
                    ending = "no_room" if given else "stop"
                else:
                    ids, mask, logps = ids + given, mask + [False] * len(given), logps + [0] * len(given)
            episodes.append((ids, mask, ending, logps))
    return episodes


def flat(groups):
    return [(episode.ids, episode.mask, episode.ending, episode.logps) for group in groups for episode in group]


def assert_same(episodes, expected, tolerance=1e-4):
    assert [episode[:3] for episode in episodes] == [episode[:3] for episode in expected]
    for episode, other in zip(episodes, expected, strict=True):
        assert episode[3] == pytest.approx(other[3], abs=tolerance)
