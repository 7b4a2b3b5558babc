import pytest

from runner.check.validate import validate
from runner.config.composition.compose import compose
from runner.config.rule import Facts
from runner.core.errors import Refusal
from runner.core.machine import GPUS, Machine, find_gpu, gpu_name_matches
from tests.support.commands import command


@pytest.mark.parametrize(
    ("name", "known", "memory"),
    [
        ("NVIDIA GeForce RTX 5090", "RTX 5090", 32),
        ("rtx5090", "RTX 5090", 32),
        ("NVIDIA A100-SXM4-40GB", "A100", 40),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("H200-141GB", "H200", 140),
        ("l40s", "L40S", 45),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 48),
    ],
)
def test_a_gpu_is_found_by_any_of_its_names(name, known, memory):
    assert (find_gpu(name).name, find_gpu(name).memory_gib) == (known, memory)


def test_no_gpu_passes_for_another():
    assert all(find_gpu(gpu.name) == gpu for gpu in GPUS)
    assert gpu_name_matches("NVIDIA A100-SXM4-40GB", "a100") and gpu_name_matches("NVIDIA A100-SXM4-40GB", "A100-40GB")
    assert not any(gpu_name_matches("NVIDIA A100-SXM4-40GB", name) for name in ("A10", "A100-80GB", "A100 PCIe"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["hardware.gpu=L40S", "hardware.processes=4"],
        ["hardware=4xl40s"],
        ["hardware=8xa100", "hardware.gpu=L40S", "hardware.processes=4"],
    ],
)
def test_a_name_and_a_count_describe_the_hardware_on_any_machine(overrides):
    for machine in (Machine(), Machine(gpus=("Tesla T4",), gpu_memory_gib=15, gpu_has_bf16=False)):
        found = compose(overrides).hardware.resolved_on(machine)
        assert (found.device, found.processes, found.memory_gib, found.compute_dtype) == ("cuda", 4, 45, "bf16")


def test_plan_goes_by_the_named_gpu(capsys):
    _, out, _ = command(capsys, "plan", "model=llama3.1-8b", "adapter=none", "hardware.gpu=H200")
    assert "It may not fit in the 140.0 GiB of hardware=1xH200" in out
    for hardware in (["hardware.gpu=T4"], ["hardware=1xt4"], ["hardware=1xa100", "hardware.gpu=T4"]):
        status, _, error = command(capsys, "plan", *hardware, "hardware.dtype=bf16")
        assert status == 2 and "does not run bf16" in error
    assert compose(["hardware=2x8xb200"]).hardware.world_size == 16


@pytest.mark.parametrize(
    ("capability", "architectures", "wheel"),
    [
        ((7, 0), ("sm_75", "sm_80", "compute_120"), "cu126"),
        ((12, 0), ("sm_70", "sm_90"), "cu130"),
        ((8, 9), ("sm_86", "sm_90"), None),
        ((12, 0), ("sm_90", "compute_90"), None),
        ((9, 4), ("gfx942",), None),
    ],
)
def test_a_gpu_without_kernels_is_told_its_wheel(capability, architectures, wheel):
    machine = Machine(gpus=("Card",), gpu_capabilities=(capability,), torch_architectures=architectures)
    config = compose(["hardware.device=cuda"])
    if wheel is None:
        assert validate(config, Facts(machine=machine)) == []
    else:
        with pytest.raises(Refusal, match=rf"no kernels for Card(.|\n)*torch==[\d.]+\+{wheel}"):
            validate(config, Facts(machine=machine))
