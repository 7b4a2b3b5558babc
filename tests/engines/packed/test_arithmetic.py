"""The FLOPs that a step really runs, against the least that its result needs."""

import itertools
import random

import pytest
from transformers import AutoConfig

from scripts.benchmark.flops import count_flops
from tests.engines.trl.custom import scripted
from tests.engines.trl.support import CUSTOM, replay_on_packed_engine
from tests.support.harness import Opened, assert_equals_plain
from tests.support.least import Arithmetic
from tests.support.tiny import WORDS, write_jsonl

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
PROMPT_WORDS = {"short": 2, "long": 60}
ONE_PACK, MANY_PACKS = 2000, 150
RANK = 4
COMPLETION_LENGTH = 24
GRPO = (
    "rl_method=grpo",
    f"rl_method.rewards=['{CUSTOM}:early_words']",
    "rl_method.num_generations=3",
    f"rl_method.max_completion_length={COMPLETION_LENGTH}",
)

# Every method, adapter, length and packing is among the quick cases, and `full` adds more combinations.
QUICK = [
    ("sft", "qlora", "long", MANY_PACKS),
    ("dpo", "none", "long", MANY_PACKS),
    ("kto", "lora", "short", MANY_PACKS),
    ("reward", "lora", "long", ONE_PACK),
]
FULL = [
    *itertools.product(["kto"], ["qlora", "none"], PROMPT_WORDS, [ONE_PACK, MANY_PACKS]),
    ("sft", "lora", "short", ONE_PACK),
    ("dpo", "lora", "short", ONE_PACK),
    ("dpo", "qlora", "long", ONE_PACK),
    ("reward", "none", "short", MANY_PACKS),
    ("reward", "qlora", "short", ONE_PACK),
    *itertools.product(["ipo", "simpo", "cpo"], ["lora"], ["long"], [ONE_PACK]),
]


def open_step(tiny, tmp_path, adapter, prompts, *overrides, **sizes):
    """An engine with an empty reference cache, and the formula for its model."""
    rng = random.Random(0)

    def turn(role, words):
        return [{"role": role, "content": " ".join(rng.choices(WORDS, k=words))}]

    rows = []
    for index in range(12):
        row = {"prompt": turn("user", PROMPT_WORDS[prompts])}
        first, second = (turn("assistant", rng.randint(12, 22)) for _ in range(2))
        if "rl_method=kto" in overrides:
            rows.append(row | {"completion": first, "label": index % 2 == 0})
        else:
            rows.append(row | {"chosen": first, "rejected": second})
    model = tiny.model(**SIZES | sizes)
    settings = [f"model.path={model}", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", f"adapter={adapter}"]
    rank = 0
    if adapter != "none":
        rank = RANK
        settings.append(f"adapter.r={RANK}")
    opened = Opened(tiny, *settings, f"cache_dir={tmp_path}", *overrides)
    if opened.engine.stepper.reference:  # a frozen copy checks its kernels as it loads, which is no part of a step
        opened.engine.stepper.reference.attach_per_token_logps([])
    return opened, Arithmetic(AutoConfig.from_pretrained(model), rank, opened.config.rl_method.scalar_head)


def counted(work):
    with count_flops() as flops:
        work()
    return flops.total


def assert_near(flops, least):
    """Less than the least would mean that the formula or the count is wrong."""
    print(f"counted / least = {flops / least:.3f}")
    assert 0.98 * least <= flops <= 1.1 * least


def sequences_of(groups):
    return [(group.prompt.ids, completion.ids) for group in groups for completion in group.completions]


def with_mismatched(sequences):
    return sequences + [(prompt, sequences[index - 1][1]) for index, (prompt, _) in enumerate(sequences)]


@pytest.mark.parametrize(
    ("method", "adapter", "prompts", "pack"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.full) for case in FULL)]
)
def test_a_step_on_given_completions(tiny, tmp_path, method, adapter, prompts, pack):
    opened, least = open_step(tiny, tmp_path, adapter, prompts, f"rl_method={method}", f"train.pack_tokens={pack}")
    trained = scored = sequences_of(opened.groups)
    if method == "kto":
        scored = with_mismatched(trained)
    policy = least.trained(trained) + least.scored(scored) - least.scored(trained)

    if method in ("dpo", "ipo", "kto"):
        assert_near(counted(opened.step), policy + least.reference(scored))
    assert_near(counted(opened.step), policy)  # by now any reference is cached
    assert (len(opened.plan.packs) == 1) == (pack == ONE_PACK)


def test_a_large_trained_head_is_computed_once(tiny, tmp_path):
    opened, least = open_step(tiny, tmp_path, "none", "short", "rl_method=sft", vocab_size=20_000)
    assert_equals_plain(opened)
    assert_near(counted(opened.step), least.trained(sequences_of(opened.groups)))


@pytest.mark.parametrize(
    ("adapter", "prompts", "pack", "beta"),
    [
        ("lora", "short", MANY_PACKS, 0.0),
        pytest.param("qlora", "long", ONE_PACK, 0.1, marks=pytest.mark.full),
        pytest.param("none", "short", MANY_PACKS, 0.1, marks=pytest.mark.full),
        pytest.param("none", "long", 400, 0.0, marks=pytest.mark.full),
    ],
)
def test_the_updates_of_a_grpo_rollout(tiny, tmp_path, monkeypatch, adapter, prompts, pack, beta):
    """Sampling is scripted, and costs nothing. A completion that is cut off is masked, and so needs no pass."""
    replay_on_packed_engine(monkeypatch)
    keys = [f"rl_method.beta={beta}", "rl_method.num_iterations=2", "rl_method.mask_truncated_completions=true"]
    opened, least = open_step(tiny, tmp_path, adapter, prompts, *GRPO, *keys, f"train.pack_tokens={pack}")
    prompts = [group.prompt.ids for group in opened.groups]
    sampled = [(prompt, scripted(prompt, member, COMPLETION_LENGTH)) for prompt in prompts for member in range(3)]
    ended = [(prompt, ids) for prompt, ids in sampled if ids[-1] == opened.job.tokenizer.eos_token_id]

    def take_both_updates():
        for plan, _ in itertools.islice(opened.engine.feed.steps(0), 2):
            opened.engine.stepper.backward(plan)

    assert_near(counted(take_both_updates), 2 * least.trained(ended) + bool(beta) * least.reference(ended))
