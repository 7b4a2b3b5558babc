"""The estimate of a GPU run's host memory: what it accepts, what it refuses, and the fixes that it prints."""

import logging
import re

import pytest

from runner.check.memory.fixes import cheapest_fix
from runner.check.memory.host import HostLimit, estimate_host, find_host_limit
from runner.check.memory.sizer import Sizer
from runner.check.memory.workload import Workload
from runner.check.resolve import resolve
from runner.config.composition.compose import compose
from runner.core.errors import Refusal
from runner.core.machine import GIB, Machine
from runner.launch.plan import plan
from runner.models.shape import preset_shape

FSDP = "hardware=8xa100 hardware.strategy=fsdp"
SHORT = ("rl_method=sft", "train.gradient_checkpointing=true", "data.max_length=1024")


def config_of(words):
    return compose([*SHORT, *words.split()])


def host_gib(words):
    config = config_of(words)
    return estimate_host(config, preset_shape(config.model.path), Workload.from_config(config, None)).total / GIB


def resolved(words):
    return resolve(config_of(words), launching=False)


def printed_fix(words, rule):
    with pytest.raises(Refusal, match=rf"\[{rule}\]") as refusal:
        resolved(words)
    return re.search(r"Fix: ([^;\n]*)", str(refusal.value))[1]


@pytest.mark.parametrize(
    "words",
    [
        "model=gpt-oss-20b adapter=qlora hardware=1x4090",
        "model=gpt-oss-20b adapter=qlora hardware=8xa100",
        f"model=gpt-oss-20b adapter=none {FSDP}",
        pytest.param(f"model=gpt-oss-120b adapter=lora {FSDP}", marks=pytest.mark.full),
        pytest.param("model=llama3.3-70b adapter=qlora hardware=1xa100", marks=pytest.mark.full),
        pytest.param(f"model=llama3.3-70b adapter=qlora {FSDP}", marks=pytest.mark.full),
        pytest.param(f"model=qwen3.5-122b-a10b adapter=lora {FSDP}", marks=pytest.mark.full),
        pytest.param(
            "model=qwen3.5-35b-a3b adapter=none hardware=2x8xa100 hardware.strategy=fsdp", marks=pytest.mark.full
        ),
    ],
)
def test_the_presets_ask_for_enough(words):
    assert host_gib(words) < config_of(words).hardware.host_memory_gib


def test_only_the_first_process_of_fsdp_holds_the_model():
    """gpt-oss-20b has 19.1 billion weights in its experts: 36 GiB in bf16, and 10 in 4 bits."""
    runtime = host_gib("model=gpt-oss-20b adapter=qlora hardware=8xa100")
    assert 8 < runtime < 24
    assert host_gib(f"model=gpt-oss-20b adapter=qlora {FSDP}") - runtime == pytest.approx(10, abs=2)
    assert host_gib(f"model=gpt-oss-20b adapter=lora {FSDP}") - runtime == pytest.approx(36, abs=2)


def test_offloading_is_shared_between_the_nodes():
    """Full tuning keeps 16 bytes a weight, and the first node also gathers 4 to save them."""
    offloading = "model=gpt-oss-20b adapter=none hardware.strategy=fsdp hardware.cpu_offload=true"
    one, two = (host_gib(f"{offloading} hardware={name}") for name in ("8xa100", "2x8xa100"))
    weights = 20.9e9 / GIB
    assert one - two == pytest.approx(8 * weights, rel=0.01) and one == pytest.approx(20 * weights, rel=0.1)


def test_what_cannot_load_is_refused_with_a_fix_that_works():
    words = f"model=gpt-oss-20b adapter=lora {FSDP} hardware.host_memory_gib=32"
    fix = printed_fix(words, "out-of-host-memory")
    assert fix.startswith("hardware.host_memory_gib=")
    assert not any("memory" in warning for warning in resolved(f"{words} {fix}").warnings)


def test_plan_shows_the_estimate(capsys, caplog):
    with caplog.at_level(logging.INFO):
        plan(config_of(f"model=gpt-oss-20b adapter=qlora {FSDP}"))
    shown = "".join(capsys.readouterr()) + caplog.text
    assert re.search(r"Host memory: 3\d\.\d GiB of RAM on each node, .*files\. That is within the 256 GiB", shown)
    assert re.search(r"loading +1\d\.\d\d", shown)


def test_a_launch_is_held_to_this_machine_and_a_plan_for_a_preset_is_not():
    machine = Machine(gpus=("NVIDIA A100",) * 8, memory_gib=40)
    config = config_of(f"model=gpt-oss-20b adapter=lora {FSDP}")
    assert find_host_limit(config, machine, launching=False) == HostLimit(256 * GIB)
    limit = find_host_limit(config, machine, launching=True)
    assert limit.available == 40 * GIB
    larger = Machine(gpus=machine.gpus, memory_gib=2000)
    assert find_host_limit(config, larger, launching=True).available == 2000 * GIB

    sizer = Sizer(preset_shape(config.model.path), Workload.from_config(config, None), 80 * GIB, host_limit=limit)
    assert sizer.exceeds_machine(config)
    assert list(map(str, cheapest_fix(sizer, config))) == ["hardware.strategy=ddp"]


@pytest.mark.full
def test_zero3_is_refused_where_a_gpu_cannot_hold_the_model_until_it_is_sharded():
    words = "model=gpt-oss-120b adapter=lora hardware=8xa100 hardware.host_memory_gib=128 hardware.strategy=zero3"
    fix = printed_fix(words, "out-of-memory")
    assert re.fullmatch(r"hardware.strategy=fsdp hardware.host_memory_gib=\d+", fix)
    assert not any("memory" in warning for warning in resolved(f"{words} {fix}").warnings)
