"""The gate that adapted and quantized experts run with is the model's own."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from runner.check.resolve import resolve
from runner.models.experts.gates import find_gate
from runner.models.experts.stacks import stack_names

INNER = torch.randn(64, 12, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 3, 64)[:, None]
DECLARED = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)


def assert_same_gate(experts):
    form = find_gate(experts)
    assert form is not None, type(experts).__name__
    torch.testing.assert_close(form(experts, INNER), experts._apply_gate(INNER), msg=type(experts).__name__)


def test_the_gate_is_found_without_weights_and_leaves_the_experts_as_they_were():
    with torch.device("meta"):
        experts = GptOssExperts(GptOssConfig())
        shapes = {name: weight.shape for name, weight in experts.named_parameters()}
        with torch.autocast("cpu", torch.bfloat16):
            find_gate(experts)
    assert_same_gate(experts)
    assert {name: getattr(experts, name).shape for name in shapes} == shapes


def test_a_clamp_that_only_large_values_reach_is_not_taken_for_none():
    class Clamped(GptOssExperts):
        def _apply_gate(self, inner):
            return super()._apply_gate(inner).clamp(max=50)

    with torch.device("meta"):
        experts = Clamped(GptOssConfig())
    assert find_gate(experts) is None
    assert stack_names(experts) == ()


def test_experts_of_an_unknown_form_are_left_out_with_a_warning(tiny, monkeypatch):
    base = tiny.family("qwen3_moe")

    def warnings():
        return " ".join(resolve(tiny.config(f"model.path={base}", "adapter=qlora"), launching=True).warnings)

    assert "does not know" not in warnings()
    own = Qwen3MoeExperts.forward
    monkeypatch.setattr(Qwen3MoeExperts, "forward", lambda *given: inspect.unwrap(own)(*given).tanh())
    with torch.device("meta"):
        assert stack_names(Qwen3MoeExperts(Qwen3MoeConfig())) == ()
    assert re.search("get no adapter.*are not quantized", warnings(), re.DOTALL)


def built(module, name):
    """With the defaults of the first config in its module that it accepts."""
    configs = [one for key, one in vars(module).items() if key.endswith("Config") and "models" in one.__module__]
    experts = getattr(module, name)
    layer = [0] * ("layer_idx" in inspect.signature(experts.__init__).parameters)
    for config in configs:
        for settings in ({}, {"num_experts": 2, "num_local_experts": 2, "moe_intermediate_size": 8}):
            try:
                with torch.device("meta"):
                    return experts(config(**settings), *layer)
            except Exception:
                continue
    return None


@pytest.mark.full
def test_every_gate_in_transformers_is_known():
    own_gates, unbuilt = 0, []
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = file.read_text(encoding="utf-8")
        for name in DECLARED.findall(source):
            experts = built(importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name)
            if experts is None:
                unbuilt.append(name)
            elif experts.has_gate and not experts.has_post_expert_norm:
                assert_same_gate(experts)
                own_gates += "def _apply_gate" in source
                for after in (True, False) if hasattr(experts, "limit_after_act") else ():  # unclamped by default
                    del experts.gate_form
                    experts.limit, experts.limit_after_act = 3.0, after
                    assert_same_gate(experts)
    assert not unbuilt
    assert own_gates >= 12
