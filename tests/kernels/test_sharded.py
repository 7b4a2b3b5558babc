"""The kernels inside DDP and FSDP2. One rank is enough for FSDP to free each layer's weights between passes."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.kernels.support import assert_near
from tests.kernels.test_fusion import fuse, lora, step, tiny


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
def test_gradients_equal_those_of_the_plain_model(one_rank, strategy, adapter):
    plain = get_peft_model(tiny(), lora()) if adapter else tiny()
    model = copy.deepcopy(plain)
    fuse(model)
    if strategy == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    step(model)
    for (name, expected), ours in zip(step(plain).items(), step(model).values(), strict=True):
        assert isinstance(ours, DTensor) == (strategy == "fsdp" and name != "logits")
        assert_near(ours.full_tensor() if isinstance(ours, DTensor) else ours, expected, 1e-4, name)


def test_a_sharded_4bit_base(one_rank, tmp_path):
    tiny().save_pretrained(tmp_path)

    def load():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32)
        base = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
        torch.manual_seed(2)
        return get_peft_model(base, lora()).train()

    plain, model = load(), load()
    fuse(model, lora="on")
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    for (name, expected), ours in zip(step(plain).items(), step(model).values(), strict=True):
        assert_near(ours if name == "logits" else ours.full_tensor(), expected, 1e-4, name)
