"""The adapter that vLLM is sent, and the check that it applies all of it. test_real_loaders.py has vLLM read them."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from runner.core.errors import Refusal
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.adapter import PROBED_LAYERS, AdapterWriter
from runner.rollout.vllm.adapter_check import PROBE_SCALES, check_adapter_is_applied
from runner.rollout.vllm.weights import AdapterSender
from tests.rollout.vllm.support import load_policy

MIXED = "--enable-mixed-moe-lora-format"
AS_MISTRAL = '--hf-overrides={"architectures": ["MistralForCausalLM"]}'


def written(policy, writer, folder):
    writer.write(dict(policy.named_parameters()), folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    assert settings["lora_alpha"] == settings["r"]
    tensors = load_file(folder / "adapter_model.safetensors")
    return {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()}


def change(tensors, module):
    return tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def fused_change(tensors, module):
    """As [experts, outputs, inputs]."""
    a, b = tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"]
    return torch.einsum("ore,eri->eoi", b.unflatten(1, (-1, 4)), a.unflatten(0, (4, -1)))


def peft_change(policy, ending, stack=None):
    layers = (layer for name, layer in policy.named_modules() if isinstance(layer, LoraLayer) and ending in name)
    return next(layer for layer in layers if getattr(layer, "parameter_name", None) == stack).get_delta_weight(
        "default"
    )


@pytest.mark.parametrize(("target", "stack"), [("down_proj", "down_proj"), ("gate_proj,up_proj", "gate_up_proj")])
def test_experts_get_both_projections_when_one_is_adapted(tiny, tmp_path, target, stack):
    policy = load_policy(tiny, tiny.family("qwen3_moe"), f"adapter.targets=[{target}]", "adapter.use_rslora=true")
    tensors = written(policy, AdapterWriter(policy, torch.float32), tmp_path / "sent")
    experts = "model.layers.0.mlp.experts"
    sent = {"gate_up_proj": fused_change(tensors, f"{experts}.base_layer"), "down_proj": fused_change(tensors, experts)}
    assert (sent["gate_up_proj"].shape, sent["down_proj"].shape) == ((4, 32, 32), (4, 32, 16))
    torch.testing.assert_close(sent.pop(stack), peft_change(policy, experts, stack))
    assert not sent.popitem()[1].any()


def test_experts_sent_one_by_one_have_their_names_in_the_checkpoint(tiny, tmp_path):
    policy = load_policy(tiny, tiny.model("mixtral"))
    writer = AdapterWriter(policy, torch.float32)
    writer.fuses_experts = False
    tensors = written(policy, writer, tmp_path / "sent")
    stored = load_file(tiny.model("mixtral") / "model.safetensors")
    assert {name.replace(".lora_A", "").replace(".lora_B", "") for name in tensors} < stored.keys()
    gate, down, up = (change(tensors, f"model.layers.1.block_sparse_moe.experts.2.w{part}") for part in "123")
    torch.testing.assert_close(torch.cat([gate, up]), peft_change(policy, "1.mlp.experts", "gate_up_proj")[2])
    torch.testing.assert_close(down, peft_change(policy, "1.mlp.experts", "down_proj")[2])


def test_phi3s_joint_projections_are_sent_in_parts(tiny, tmp_path):
    policy = load_policy(tiny, tiny.model("phi3"))
    writer = AdapterWriter(policy, torch.float32)
    tensors = written(policy, writer, tmp_path / "sent")
    q, k, v = (change(tensors, f"model.layers.0.self_attn.{part}_proj") for part in "qkv")
    gate, up = (change(tensors, f"model.layers.0.mlp.{part}_proj") for part in ("gate", "up"))
    assert len(q) == policy.config.hidden_size > len(k) == len(v) and len(gate) == len(up)
    torch.testing.assert_close(torch.cat([q, k, v]), peft_change(policy, "qkv_proj"))
    torch.testing.assert_close(torch.cat([gate, up]), peft_change(policy, "gate_up_proj"))
    assert AS_MISTRAL in shlex.split(str(writer.needs))


def test_a_probe_does_not_grow_with_the_models_depth(tiny, tmp_path):
    policy = load_policy(tiny, tiny.family("qwen3_moe", num_hidden_layers=PROBED_LAYERS + 2))
    AdapterWriter(policy, torch.float32).write_probe("experts", 1.0, tmp_path / "sent")
    tensors = load_file(tmp_path / "sent" / "adapter_model.safetensors")
    assert len(tensors) == 4 * PROBED_LAYERS and all(tensor.any() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("family", "setting", "arguments"),
    [
        ("qwen3_moe", "adapter.r=24", ["--max-lora-rank=32", MIXED]),
        ("qwen3_moe", "adapter.experts=false", ["--max-lora-rank=16"]),
        ("gpt_oss", "adapter.r=4", ["--max-lora-rank=8"]),
        ("llama", "adapter.targets=[lm_head]", ["--max-lora-rank=16", "--enable-lora-embedding-modules"]),
    ],
)
def test_a_server_is_started_with_what_the_adapter_needs(tiny, family, setting, arguments):
    writer = AdapterWriter(load_policy(tiny, tiny.family(family), setting), torch.float32)
    assert writer.needs.arguments == ["--enable-lora", *arguments]


def test_an_adapter_on_a_convolution_is_refused(tiny):
    with pytest.raises(Refusal, match=r"also trains .*conv\.lora_A.*rollout.backend=native"):
        AdapterWriter(
            load_policy(tiny, tiny.family("lfm2"), "adapter.targets=[q_proj,conv.conv]", "adapter.r=32"), None
        )


class PartialServer:
    """A client whose server's log-probs depend on the adapter's tensors, except those with `ignored` in their names."""

    address = url = "http://127.0.0.1:8000"

    def __init__(self, ignored="nothing", rejected="nothing"):
        self.ignored, self.rejected = ignored, rejected

    def request(self, path, body):
        if path == "/v1/load_lora_adapter":
            self.body = body
            self.tensors = load_file(Path(body["lora_path"]) / "adapter_model.safetensors")
            if any(self.rejected in name for name in self.tensors):
                raise GeneratorFailed("unexpected modules")
        return json.dumps({"choices": [{"token_ids": [5], "logprobs": {"token_logprobs": [self.logp()]}}]})

    def logp(self):
        return sum(float(tensor.sum()) for name, tensor in self.tensors.items() if self.ignored not in name)

    def models(self):
        return []

    def without_retries(self):
        return self


@pytest.fixture
def check(tiny, tmp_path):
    def check(server, folder=None):
        writer = AdapterWriter(load_policy(tiny, folder or tiny.family("qwen3_moe")), torch.float32)
        check_adapter_is_applied(writer, AdapterSender(server, tmp_path / "rollout"), 64)
        return writer

    return check


def test_a_server_that_ignores_or_rejects_one_kind_of_layer_is_named(check):
    server = PartialServer()
    assert check(server).fuses_experts and server.body["is_3d_lora_weight"]
    with pytest.raises(Refusal, match=r"ignores the adapter on self_attn\.k_proj, so"):
        check(PartialServer(ignored="k_proj"))
    with pytest.raises(GeneratorFailed, match=r"(?s)unexpected modules.*adapter on self_attn\.o_proj"):
        check(PartialServer(rejected="o_proj"))
    with pytest.raises(Refusal, match="ignores the adapter on experts, so"):
        check(PartialServer(ignored="experts"))


def test_a_server_without_the_flag_gets_the_experts_one_by_one(check):
    server = PartialServer(rejected="experts.lora")
    assert not check(server).fuses_experts and "is_3d_lora_weight" not in server.body
    assert "base_model.model.model.layers.0.mlp.experts.3.gate_proj.lora_A.weight" in server.tensors


def test_phi3_is_sent_whole_to_a_server_that_takes_it_so_and_otherwise_the_flag_is_named(tiny, check):
    assert check(PartialServer(rejected="qkv_proj"), tiny.model("phi3")).splits_projections
    assert not check(PartialServer(rejected=".q_proj"), tiny.model("phi3")).splits_projections
    with pytest.raises(Refusal, match=r"on self_attn\.qkv_proj, so.*'--hf-overrides=.*MistralForCausalLM"):
        check(PartialServer(rejected=".q_proj", ignored="qkv_proj"), tiny.model("phi3"))


class RoundingServer(PartialServer):
    """Its layers have so little effect that a probe of the usual size is lost in a bf16 logit."""

    def logp(self):
        factors = [tensor for name, tensor in self.tensors.items() if "lora_B" in name]
        effect = factors[0].std() * factors[0].sum().sign()
        return float(torch.tensor(-50.0, dtype=torch.bfloat16) + effect.bfloat16())


def test_a_layer_whose_effect_is_lost_in_rounding_gets_a_larger_probe(tiny, check, monkeypatch):
    check(RoundingServer(), tiny.family("llama"))
    monkeypatch.setattr("runner.rollout.vllm.adapter_check.PROBE_SCALES", PROBE_SCALES[:1])
    with pytest.raises(Refusal, match="ignores the adapter"):
        check(RoundingServer(), tiny.family("llama"))
