"""Which layers a run adapts and which weights it trains, and that `plan` says the same."""

import json

import pytest
import torch
from peft import PeftModel

import runner
from runner.check.memory.estimate import trained_parameters
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.models.adapters.attaching import with_adapter
from runner.models.base.architecture import empty_model
from runner.models.start import find_start
from runner.specs.from_config import policy_spec
from tests.models.test_families import logits, stored_tensors
from tests.support.commands import plain_model
from tests.support.families import FAMILIES
from tests.support.tiny import column, final_weights

ATTENTION = {f"self_attn.{name}_proj" for name in "qkvo"}
STACKS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
DENSE = {f"{mlp}.{name}_proj" for mlp in ("mlp", "mlp.shared_experts") for name in ("gate", "up", "down")}


def checked(tiny, name, *overrides, **settings):
    return resolve(tiny.config(f"model.path={tiny.family(name, **settings)}", *overrides), launching=True)


def adapted_without_weights(tiny, name, *overrides, **settings):
    planned = checked(tiny, name, *overrides, **settings)
    with torch.device("meta"):
        policy = policy_spec(planned.config)
        return with_adapter(empty_model(planned.memory.shape.settings), policy, find_start(policy))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("qwen3_moe", [], ATTENTION | STACKS),
        ("qwen3_moe", ["adapter.experts=false"], ATTENTION),
        ("qwen3_moe", ["adapter=dora"], ATTENTION),
        ("qwen3_moe", ["adapter.legacy_layers=true"], ATTENTION | STACKS | {"mlp.gate.weight"}),
        ("qwen3_moe", ["adapter.targets=[q_proj]", "adapter.experts=true"], {"self_attn.q_proj"} | STACKS),
        ("qwen3_moe", ["adapter.targets=[gate_proj,up_proj,down_proj]"], STACKS),
        ("qwen3_moe", ["adapter.targets=[experts.down_proj,gate]"], {"mlp.experts.down_proj", "mlp.gate.weight"}),
        ("qwen3_moe", ["adapter.targets='.*mlp.*'"], STACKS),
        ("glm4_moe", ["adapter.experts=false"], ATTENTION | DENSE),
        ("glm4_moe", ["adapter.targets=[gate_proj,up_proj,down_proj]"], DENSE | STACKS),
        ("llama4", ["adapter.targets=[router]"], {"feed_forward.router.weight"}),
        ("gemma3", ["adapter.targets=['model[.]layers[.]1[.].*(q|v)_proj']"], {"self_attn.q_proj", "self_attn.v_proj"}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_the_layers_that_get_an_adapter(tiny, name, overrides, expected):
    tuner = adapted_without_weights(tiny, name, *overrides).base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    assert {name.partition(".layers.")[2].partition(".")[2] for name in names} == expected


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("qwen3_moe", ["adapter.targets=[q_proj,v_porj]"], "Did you mean v_proj"),
        ("qwen3_moe", ["adapter.targets=[up_proj]"], "Add gate_proj"),
        ("qwen3_moe", ["adapter.targets=[down_proj]", "adapter.experts=false"], "only the experts have"),
        ("qwen3_moe", ["adapter.targets=[down_proj]", "adapter.dropout=0.1"], "plain LoRA only"),
        ("llama", ["adapter.experts=true"], "has no experts"),
        ("llama", ["adapter.targets=[input_layernorm]"], "no such layer"),
        ("llama", ["adapter.full_modules=[lm_haed]"], "Did you mean lm_head"),
        ("granite4_h", ["adapter.targets=[out_proj]"], "would do nothing"),
        ("qwen3_vl", ["adapter.targets=[qkv]"], "no such layer"),
        ("llama", ["adapter=none", "adapter.freeze=[layer_0]"], "matches no weight"),
        ("llama", ["adapter=none", "adapter.freeze=[weight]"], "nothing to train"),
    ],
)
def test_plan_refuses_what_training_would(tiny, name, overrides, message):
    with pytest.raises(Refusal, match=message):
        checked(tiny, name, *overrides)


@pytest.mark.full
def test_a_long_list_of_layers_means_the_same_to_plain_peft(tiny):
    """peft would shorten it to `down_proj`, and take that for the experts' on loading."""
    base = tiny.family("glm4_moe", num_hidden_layers=8)
    targets = "adapter.targets=['.*[0-6].self_attn.*','.*(mlp|shared_experts).(gate|up|down)_proj']"
    run = tiny.train(f"model.path={base}", targets, "engine=trl", "train.max_steps=1")
    plain = FAMILIES["glm4_moe"].auto_class.from_pretrained(base)
    assert not PeftModel.from_pretrained(plain, run.final, strict_adapter_check="error").targeted_parameter_names


def test_rslora_scales_by_the_root_of_the_rank(tiny):
    common = ("rl_method=sft", "adapter.r=4")
    rs, plain = (
        tiny.train(*common, *more) for more in (["adapter.alpha=8", "adapter.use_rslora=true"], ["adapter.alpha=16"])
    )
    assert column(rs, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-5)
    assert json.loads((rs.final / "adapter_config.json").read_text())["use_rslora"]


@pytest.mark.full
@pytest.mark.parametrize("adapter", [pytest.param("lora", marks=pytest.mark.full), "qlora"])
def test_whole_modules_train_beside_the_adapter(tiny, tmp_path, adapter):
    base = tiny.model(tie_word_embeddings=True)
    common = (f"model.path={base}", f"adapter={adapter}", "adapter.full_modules=[lm_head,norm,0.mlp]", "train.warmup=0")
    run, theirs = tiny.train(*common), tiny.train(*common, "engine=trl")
    assert column(run, "loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert column(run, "grad_norm") == pytest.approx(column(theirs, "grad_norm"), rel=1e-3)
    weights, planned = final_weights(run), resolve(tiny.config(*common), launching=True)
    assert trained_parameters(planned.config, planned.memory.shape) == sum(map(torch.numel, weights.values()))

    runner.export(run.path, tmp_path / "out", dtype="fp32")
    before, after = stored_tensors(base), stored_tensors(tmp_path / "out")
    for name in ("lm_head.weight", "model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        assert torch.equal(after[name], weights[f"base_model.model.{name}"])
        assert not torch.equal(after[name], before.get(name, before["model.embed_tokens.weight"]))
    assert torch.equal(after["model.embed_tokens.weight"], before["model.embed_tokens.weight"])
    if adapter == "lora":
        torch.testing.assert_close(logits(plain_model(tmp_path / "out")), logits(plain_model(base, run.final)))
        assert column(tiny.train(f"model.path={base}", f"init_from={run.path}"), "loss")[0] == pytest.approx(0.693147)


@pytest.mark.parametrize("engine", ["packed", "trl"])
def test_freezing_by_pattern(tiny, engine):
    overrides = ("adapter=none", "adapter.unfreeze=['layers.1.',lm_head]", "adapter.freeze=[norm]", f"engine={engine}")
    before, after = stored_tensors(tiny.model()), final_weights(tiny.train(*overrides))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if ".1." in name and "_proj" in name} | {"lm_head.weight"}
    planned = resolve(tiny.config(*overrides), launching=True)
    assert trained_parameters(planned.config, planned.memory.shape) == sum(before[name].numel() for name in changed)
