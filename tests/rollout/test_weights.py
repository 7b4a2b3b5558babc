"""Weights that are prepared for decoding compute what the layers do, and leave the model as it was."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from runner.core.pack import build_pack
from runner.core.row import Branch, Row
from runner.models.experts.stacks import stack_names
from runner.models.fusion.linear import fuse_lora
from runner.rollout.frozen import frozen_generator
from runner.rollout.generator import Sampling
from runner.rollout.native.generator import NativeGenerator
from runner.rollout.native.weights import DecodingWeights
from runner.scoring.scorer import scores_by_role
from tests.kernels.support import assert_near
from tests.rollout.support import REQUESTS, SAMPLING, assert_same, by_hand, flat
from tests.support.families import make_family
from tests.support.harness import Opened
from tests.support.tiny import make_model


def adapted(architecture="llama", **settings):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **settings)
    return get_peft_model(make_model(architecture), config).eval()


@pytest.mark.parametrize("room", [0, 1e9])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("architecture", ["phi", "gpt2"])
@torch.no_grad()
def test_prepared_layers_equal_pefts(architecture, rows, room):
    model, ids = adapted(architecture, fan_in_fan_out=architecture == "gpt2"), torch.arange(rows)[:, None] + 5
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_()
    expected, called = model(input_ids=ids).logits, []
    fuse_lora(model)
    classes = [type(module) for module in model.modules()]
    for name, module in model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda *_: called.append(1))
    with DecodingWeights(model, torch.float32, rows, room) as weights:
        weights.set_enabled(True)
        torch.testing.assert_close(model(input_ids=ids).logits, expected, atol=1e-4, rtol=0)
    assert not called
    assert [type(module) for module in model.modules()] == classes
    assert torch.equal(model(input_ids=ids).logits, expected)


@torch.no_grad()
def test_in_16_bits_a_small_adapter_is_not_lost_in_the_weight():
    """Each row of the weight sums to 0, and the adapter adds 2^-12 to each entry, which bf16 cannot hold."""
    model = adapted(lora_alpha=4).to(torch.bfloat16)
    fuse_lora(model)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    layer.base_layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(32, 16))
    layer.lora_A["default"].weight.fill_(2**-7), layer.lora_B["default"].weight.fill_(2**-7)
    with DecodingWeights(model, torch.bfloat16, 8, 1e9) as weights:
        weights.set_enabled(True)
        assert layer(torch.ones(8, 32, dtype=torch.bfloat16)).unique().tolist() == [32 * 2**-12]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
@torch.no_grad()
def test_fully_tuned_experts_are_cast_once_if_there_is_room(family):
    model, ids = make_family(family, 50).eval(), torch.arange(5, 9)[:, None]
    stacks = [(module, name) for module in model.modules() for name in stack_names(module)]
    parameters = dict(model.named_parameters())
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(input_ids=ids).logits
        for room, dtype in ((0, torch.float32), (1e9, torch.bfloat16)):
            with DecodingWeights(model, torch.bfloat16, 4, room) as weights:
                weights.set_enabled(True)
                assert {getattr(*stack).dtype for stack in stacks} == {dtype}
                assert_near(model(input_ids=ids).logits, expected, 0.05)
    assert {id(getattr(*stack)) for stack in stacks} <= set(map(id, parameters.values()))


@pytest.mark.parametrize("adapter", ["lora", "qlora", "dora", "none"])
def test_the_policy_is_sampled_as_it_is_after_each_update(tiny, adapter):
    opened = Opened(tiny, "rl_method=grpo", "rl_method.rewards=[length:4]", f"adapter={adapter}")
    generator, scorer = opened.engine.feed.generator, opened.engine.strategy.scorer
    before = flat(generator.generate(REQUESTS[:2], SAMPLING))
    with torch.no_grad():
        for parameter in opened.engine.strategy.parameters.values():
            parameter.add_(0.05 * torch.randn_like(parameter))
    generator.update_weights()
    after = flat(generator.generate(REQUESTS[:2], SAMPLING))
    scorer.eval().plain_model.set_attn_implementation("eager")
    assert_same(after, by_hand(scorer.model, REQUESTS[:2], SAMPLING))
    assert after != before


@pytest.mark.parametrize(
    "overrides",
    [
        "adapter=qlora hardware.dtypes=[bf16]",
        pytest.param("adapter=none hardware.dtypes=[fp16]", marks=pytest.mark.full),
        pytest.param("adapter=lora8bit", marks=pytest.mark.full),
        pytest.param("qat.enabled=true", marks=pytest.mark.full),
    ],
)
@torch.no_grad()
def test_rounded_weights_are_decoded_natively(tiny, overrides):
    with torch.enable_grad():
        engine = Opened(tiny, "rl_method=grpo", "rl_method.rewards=[length:4]", *overrides.split()).engine
    generator, scorer = engine.feed.generator, engine.strategy.scorer.eval()
    assert isinstance(generator, NativeGenerator)
    (episodes,) = generator.generate(REQUESTS[1:2], Sampling((), 16))
    pack = build_pack([Row(REQUESTS[1].prompt, [Branch("sampled", episode.ids) for episode in episodes])])
    scored = scores_by_role(pack, scorer(pack)[0])["sampled"].logps
    assert (scored - torch.tensor([episode.logps for episode in episodes]).flatten()).abs().mean() < 0.03


@pytest.mark.parametrize("kind", ["lora", "prompt_tuning"])
def test_a_frozen_adapter_answers(kind):
    def make():
        prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return adapted() if kind == "lora" else get_peft_model(make_model(), prompt).eval()

    episodes = flat(frozen_generator(make()).generate(REQUESTS[:2], SAMPLING))
    assert_same(episodes, by_hand(make(), REQUESTS[:2], SAMPLING))
