"""The native generator against decoding by hand."""

import math
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import TopPLogitsWarper

from runner.core.errors import Refusal
from runner.core.machine import GIB
from runner.rollout.frozen import frozen_generator
from runner.rollout.generator import Callbacks, Request, Sampling
from runner.rollout.native.attention import CacheSlot, DecodeAttention
from runner.rollout.native.cache import AttentionCall, CacheShapes, KeyValues, plan_capacity
from runner.rollout.native.draw import draw
from runner.rollout.native.fallback import PlainGenerator, verified_generator
from runner.rollout.native.generator import NativeGenerator
from runner.scoring.attention import AttentionLayer
from runner.scoring.scorer import Scorer
from tests.rollout.support import PROMPTS, REQUESTS, SAMPLING, STOPS, TOOLS, assert_same, by_hand, flat, tool_result
from tests.support.tiny import make_model

CPU = torch.device("cpu")


def eager(architecture, **settings):
    model = make_model(architecture, **settings).eval()
    model.set_attn_implementation("eager")
    return model


def native(architecture="gemma2", pack_tokens=1000, **settings):
    return NativeGenerator(Scorer(make_model(architecture, **settings), CPU), pack_tokens)


@cache
def with_tools():
    return by_hand(eager("gemma2"), REQUESTS, SAMPLING, tool_result)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "mixtral"])
def test_greedy_sampling_equals_plain_decoding(architecture):
    requests = [Request(prompt, 2) for prompt in PROMPTS[:3]]
    greedy = Sampling(STOPS, 12, 0)
    expected = by_hand(eager(architecture), requests, greedy)
    assert_same(flat(native(architecture).generate(requests, greedy)), expected)
    narrow = native(architecture).generate(requests, Sampling(STOPS, 12, 1.0, 1e-6))
    assert_same(flat(narrow), expected)


@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_samples_depend_on_their_seed_alone_and_cost_only_their_own_tokens(top_p):
    generator, sampling = native(pack_tokens=20), replace(SAMPLING, top_p=top_p)
    together = flat(generator.generate(REQUESTS, sampling))
    assert_same(together, by_hand(eager("gemma2"), REQUESTS, sampling))
    assert len({len(ids) for ids, *_ in together}) > 4
    assert generator.tokens_computed <= sum(map(len, PROMPTS)) + sum(len(ids) - 1 for ids, *_ in together)
    assert_same([one for request in REQUESTS for one in flat(generator.generate([request], sampling))], together)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("cache_kib", [0, 30, 60, 10_000])
def test_episodes_with_tools_do_not_depend_on_the_size_of_the_cache(cache_kib, runs_ahead, monkeypatch):
    monkeypatch.setattr("runner.rollout.native.cache.FIRST_COLUMNS", 2)
    monkeypatch.setattr("runner.rollout.native.attention.QUERY_BLOCK", 4)
    generator = native(pack_tokens=12)
    generator.cache_gib, generator.runs_ahead = cache_kib * 1024 / GIB, runs_ahead
    episodes = flat(generator.generate(REQUESTS, SAMPLING, TOOLS))
    assert_same(episodes, with_tools())
    assert {ending for _, _, ending, _ in episodes} == {"stop", "length", "no_room"}
    if cache_kib == 10_000:  # nothing is computed again after a pause
        assert generator.tokens_computed <= sum(map(len, PROMPTS)) + sum(len(ids) for ids, *_ in episodes)


def test_new_sequences_are_admitted_while_others_run():
    generator, order = native("llama"), []
    generator.cache_gib = 40_000 / GIB
    requests = [Request([9, 8, 7], 1, [seed]) for seed in range(12)]
    generator.generate(requests, SAMPLING, Callbacks(on_token=lambda episode: order.append(episode.request)))
    spans = [(order.index(n), len(order) - order[::-1].index(n)) for n in range(12)]
    at_once = max(sum(first <= now < last for first, last in spans) for now in range(len(order)))
    assert at_once == plan_capacity(generator.shapes, 40_000, [1] * 12, 3, 20).sequences == 4
    assert spans[4][0] < max(last for _, last in spans[:4])


def test_the_cache_takes_what_is_free_and_no_more():
    """Qwen2.5-7B in bf16 keeps 56 KiB a token: 16 groups of 8 with 2,048 new tokens take 15 GiB."""
    key = torch.empty(1, 4, 1, 128, dtype=torch.bfloat16)
    shapes = CacheShapes([AttentionCall(key, key, 28, None, layer) for layer in range(28)], None, 152_064)
    assert shapes.key_value_bytes(1) == 56 * 1024
    assert plan_capacity(shapes, 0.8 * 60 * GIB, [8] * 16, 1024, 2048).sequences == 128
    short = plan_capacity(shapes, 4 * GIB, [8] * 16, 1024, 2048)
    assert 3 * GIB < (short.sequences * 2048 + short.prompts * 1024) * 56 * 1024 < 4 * GIB


@pytest.mark.parametrize("make", [native, lambda: PlainGenerator(eager("gemma2"))], ids=["native", "plain"])
class TestEachGenerator:
    def test_others_go_on_while_one_waits(self, make):
        """The first tool answers only when no other episode has anything left to sample."""
        expected, slow, sampled = with_tools(), [], []
        first = next(n for n, (_, mask, _, _) in enumerate(expected) if not all(mask))
        others = sum(sum(mask) for n, (_, mask, _, _) in enumerate(expected) if n != first)
        numbers = [(n, member) for n, request in enumerate(REQUESTS) for member in range(request.count)]

        def on_stop(episode):
            if (episode.request, episode.member) == numbers[first] and not slow:
                slow.append((Future(), tool_result(episode.ids)))
                return slow[0][0]
            return TOOLS.on_stop(episode)

        def release():
            if slow and not slow[0][0].done() and sum(number != numbers[first] for number in sampled) == others:
                slow[0][0].set_result(slow[0][1])
            return False

        callbacks = Callbacks(lambda episode: sampled.append((episode.request, episode.member)), on_stop, release)
        assert_same(flat(make().generate(REQUESTS, SAMPLING, callbacks)), expected)
        assert sampled[-1] == numbers[first]

    def test_it_streams_and_is_cancelled_between_tokens(self, make):
        seen, generator, sampling = [], make(), Sampling((), 20)
        callbacks = Callbacks(on_token=lambda episode: seen.append(episode.ids[-1]), cancelled=lambda: len(seen) == 3)
        ((cancelled,),), ((whole,),) = (generator.generate([Request([9])], sampling, one) for one in (callbacks, None))
        assert (cancelled.ids, cancelled.ending, cancelled.cut_off) == (seen, "cancelled", True)
        assert seen == whole.ids[:3]

    def test_a_failed_future_ends_the_call(self, make):
        failed = Future()
        failed.set_exception(KeyError("stalled"))
        with pytest.raises(KeyError, match="stalled"):
            make().generate(REQUESTS, SAMPLING, Callbacks(on_stop=lambda _: failed))

    def test_no_requests(self, make):
        assert make().generate([], SAMPLING) == []


def test_a_long_neighbour_does_not_change_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    generator = native("llama", max_position_embeddings=16, rope_parameters=rope)
    requests, sampling = (
        [Request(list(range(6, 40)), 2), Request([9, 8, 7], 2), Request(list(range(12)))],
        Sampling((), 8),
    )
    alone = [one for request in requests for one in flat(generator.generate([request], sampling))]
    assert_same(flat(generator.generate(requests, sampling)), alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_are_not_rounded_to_16_bits(dtype):
    """The prompt's key scores 90,001 and the new token's 90,000: equal in bf16, and infinite in fp16."""
    query, key, value = (torch.tensor(row, dtype=dtype).view(1, 1, 1, 2) for row in ([300, 1], [300, 0], [0, 1]))
    shapes = CacheShapes([AttentionCall(key, value, 1, None, 0)], None, 1)
    prompts, own = KeyValues(shapes, 1, 1), KeyValues(shapes, 1, 1)
    prompts.reserve(1)
    prompts[0][0].copy_(query), prompts[0][1].copy_(value.flip(-1))
    with torch.autocast("cpu", dtype):
        output = DecodeAttention(prompts, own, [CacheSlot(0, 0, 0, 1)], CPU)(
            query, key, value, AttentionLayer(None, 1.0, None, None, 0.0)
        )
    assert output.flatten().tolist() == pytest.approx([1 / (1 + math.exp(-1)), 1 / (1 + math.e)], abs=4e-3)


def test_a_model_that_decodes_wrongly_is_noticed_and_samples_with_its_own_cache(monkeypatch, caplog):
    generator = native()
    assert verified_generator(generator) is generator
    monkeypatch.setattr("runner.rollout.native.attention._is_masked", lambda keys, queries, layer: keys < 1)
    instead = verified_generator(generator)
    assert "one prompt at a time" in caplog.text
    assert_same(flat(instead.generate(REQUESTS, SAMPLING, TOOLS)), with_tools())


def test_a_frozen_model_stops_at_its_context():
    generator = frozen_generator(make_model("gpt2", n_positions=16))
    groups = generator.generate([Request(PROMPTS[0]), Request(PROMPTS[1])], Sampling((), 50, 0))
    assert [(len(group[0].ids), group[0].ending) for group in groups] == [(2, "length"), (13, "length")]
    with pytest.raises(Refusal, match="has 16 tokens, and the model reads 16"):
        generator.generate([Request([7] * 16)], SAMPLING)


@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_draws_follow_the_tempered_nucleus(top_p):
    logits, count = torch.tensor([[1.0, -0.5, 2.0, 0.3, 1.4]]), 10_000
    drawn, _ = draw(logits.expand(count, -1), torch.arange(count, dtype=torch.float64) / count, 1.5, top_p)
    expected = TopPLogitsWarper(top_p)(None, logits / 1.5).softmax(-1)[0]
    torch.testing.assert_close(drawn.bincount(minlength=5) / count, expected, atol=2e-4, rtol=0)
