"""What we send, read by the current vLLM's own parser, models and loaders: `make test-vllm`.

No CPU build can serve that release, or experts with an adapter. So its source, which the install script puts beside the
CPU build, is run in that build's environment.
"""

import json
import os
import subprocess
import tomllib
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from packaging.requirements import Requirement
from peft import PeftModel
from safetensors.torch import save_file

from runner.rollout.vllm.adapter import AdapterWriter
from runner.rollout.vllm.full_weights import checkpoint_tensors
from runner.rollout.vllm.server import server_arguments
from runner.rollout.vllm.weights import AdapterSender
from runner.specs.from_config import vllm_server_spec
from tests.rollout.vllm.support import GRPO, load_policy, stored_state
from tests.support.families import FAMILIES

PROGRAM = os.environ.get("ESPALIER_TEST_VLLM", "")
SOURCE = str(Path(PROGRAM).absolute().parent.parent / "current")
pytestmark = [pytest.mark.external, pytest.mark.skipif(not PROGRAM, reason="ESPALIER_TEST_VLLM is not set")]
ROOT = Path(__file__).parents[3]

GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
# The layouts of all model presets, and some others. Each is a family, or an architecture, with its settings.
MODELS = {name: (name, {}) for name in ("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gemma3")}
MODELS |= {name: (name, {}) for name in ("qwen3_moe", "qwen3_5", "qwen3_5_moe", "gemma4", "gpt_oss", "mixtral", "phi3")}
MODELS |= {"gemma4_moe": ("gemma4", GEMMA4_EXPERTS), "glm4_moe": ("glm4_moe", {}), "nemotron_h": ("nemotron_h", {})}
MODELS |= {"glm4": ("glm4", {})}

ONE_BY_ONE = "one by one"  # for a server that was started without the flag for fused experts
WHOLE = "whole"  # joint projections as peft has them, for a server that was left its own choice of class
ADAPTERS = [(name, "") for name in MODELS]
ADAPTERS += [(name, ONE_BY_ONE) for name in ("qwen3_moe", "mixtral")]
ADAPTERS += [(name, "adapter.targets=[down_proj]") for name in ("qwen3_moe", "gpt_oss")]
ADAPTERS += [(name, "adapter.targets=[gate_proj,up_proj]") for name in ("qwen3_moe", "qwen3_5_moe")]
ADAPTERS += [("qwen3_moe", "adapter.targets=[gate,k_proj]"), ("qwen3_5", "adapter.targets=[in_proj_z,in_proj_a]")]
ADAPTERS += [("llama", "adapter.targets=[lm_head,embed_tokens]"), ("llama", "adapter.r=24 adapter.use_rslora=true")]


def in_vllm(script, *arguments):
    environment = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join([SOURCE, str(ROOT), str(ROOT / "kernels")])}
    command = [Path(PROGRAM).with_name("python"), "-m", f"{__package__}.{script}", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-6000:]


def model_folder(tiny, name):
    kind, settings = MODELS[name]
    return tiny.family(kind, **settings) if kind in FAMILIES else tiny.model(kind, **settings)


def arguments_for(tiny, folder, overrides, lora):
    config = tiny.config(*GRPO, "rollout.gpus=1", "data.max_length=64", "hardware.dtype=fp32", *overrides)
    return server_arguments(vllm_server_spec(config), str(folder), None, lora)


def adapter_case(tiny, name, setting, work):
    folder = model_folder(tiny, name)
    overrides = [word for word in setting.split() if "=" in word]
    policy = load_policy(tiny, folder, *overrides)
    writer = AdapterWriter(policy, torch.float32)
    if setting == ONE_BY_ONE:
        writer.fuses_experts = False
    if setting == WHOLE:
        writer.splits_projections, writer.served_as = False, None
    client = Mock(models=list)
    sender = AdapterSender(client, work / "rollout")
    sent = sender.write(lambda folder: writer.write(dict(policy.named_parameters()), folder))
    sender.load(sent, writer.needs, has_fused_experts=writer.fuses_experts)

    policy.save_pretrained(work / "peft", save_embedding_layers=False)
    plain = FAMILIES.get(MODELS[name][0], FAMILIES["llama"]).auto_class.from_pretrained(folder)
    PeftModel.from_pretrained(plain, work / "peft").merge_and_unload().save_pretrained(work / "merged")
    return {
        "arguments": arguments_for(tiny, folder, overrides, writer.needs),
        "base": str(folder / "model.safetensors"),
        "merged": str(work / "merged" / "model.safetensors"),
        "request": client.request.call_args.args[1],
    }


def full_case(tiny, name, work):
    folder = model_folder(tiny, name)
    policy = load_policy(tiny, folder, "adapter=none")
    tensors = checkpoint_tensors(policy, stored_state(policy), torch.float32, torch.device("cpu"))
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors}, work / "sent.safetensors")
    return {
        "arguments": arguments_for(tiny, folder, ["adapter=none"], None),
        "base": str(folder / "model.safetensors"),
        "sent": str(work / "sent.safetensors"),
    }


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    """Of all cases, from one process, since vLLM takes long to import."""
    adapters = [*ADAPTERS, ("phi3", WHOLE)]
    cases = {f"{name} {how}": adapter_case(tiny, name, how, tmp_path_factory.mktemp(name)) for name, how in adapters}
    cases |= {name: full_case(tiny, name, tmp_path_factory.mktemp(name)) for name in MODELS}
    file = tmp_path_factory.mktemp("vllm") / "cases.json"
    file.write_text(json.dumps(cases))
    in_vllm("inside_vllm", file)
    return json.loads(file.read_text())


def test_it_ignores_part_of_some_adapters_without_an_error(results):
    """Which is why a run probes each kind of layer, and has Phi-3 served by another class."""
    ignored = [f"model.layers.{index}.self_attn.qkv_proj.weight" for index in range(2)]
    assert results[f"phi3 {WHOLE}"]["wrong"] == results[f"phi3 {WHOLE}"]["ignored"] == ignored


@pytest.mark.parametrize(("name", "setting"), ADAPTERS)
def test_its_model_with_our_adapter_is_the_one_that_peft_merges(results, name, setting):
    result = results[f"{name} {setting}"]
    assert "error" not in result, result["error"]
    assert result["before"] > 0.05 and result["wrong"] == []


@pytest.mark.parametrize("name", MODELS)
def test_our_full_weights_fill_its_model_as_the_checkpoint_does(results, name):
    assert results[name] == {"missing": [], "after": 0}, results[name].get("error")


def test_its_sender_and_its_routes_take_our_requests():
    in_vllm("inside_vllm_routes")


def test_the_extra_installs_it_beside_our_own_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (vllm,) = metadata.distributions(name="vllm", path=[SOURCE])
    assert Requirement(project["optional-dependencies"]["vllm"][0]).specifier.contains(vllm.version)
    ours = {requirement.name: requirement.specifier for requirement in map(Requirement, project["dependencies"])}
    theirs = {requirement.name: requirement.specifier for requirement in map(Requirement, vllm.requires)}
    assert theirs["transformers"].contains(metadata.version("transformers"))
    (pinned,) = theirs["torch"]
    assert ours["torch"].contains(pinned.version)
