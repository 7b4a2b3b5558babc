"""What a job asks SLURM for."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

from runner.config.composition.compose import compose
from runner.config.sections.hardware import HardwareConfig
from runner.core.errors import Refusal
from runner.launch.slurm_request import make_request
from runner.sweep.run import sweep

CPU = HardwareConfig(device="cpu", processes=2)


@pytest.fixture(scope="module")
def gpus():
    return compose(["hardware=2x8xa100"]).hardware


def parameters(hardware, **launcher):
    conf = SlurmQueueConf(**{"submitit_folder": "/logs/%j", "name": "job"} | launcher)
    return make_request(hardware, asdict(conf), Path("/sweep")).parameters


def test_resources_come_from_the_hardware_group(gpus):
    expected = {"nodes": 2, "ntasks_per_node": 1, "gpus_per_node": 8, "cpus_per_task": 32, "mem": "256G", "time": 60}
    assert expected.items() <= parameters(gpus).items()
    assert parameters(CPU)["cpus_per_task"] == 2
    assert not {"gpus_per_node", "mem"} & parameters(CPU).keys()


def test_the_launchers_keys_may_fill_a_gap_or_name_a_gpu_type(gpus):
    assert {"cpus_per_task": 6, "mem": "9G"}.items() <= parameters(CPU, cpus_per_task=6, mem_gb=9).items()
    for gres in ("gpu:a100:8", "gpu:8", "tmp:10G,gpu:3g.40gb:8"):
        assert "gpus_per_node" not in parameters(gpus, gres=gres)
    assert parameters(gpus, gres="tmp:10G")["gpus_per_node"] == 8


@pytest.mark.parametrize(
    ("launcher", "fix"),
    [
        ({"nodes": 3}, "hardware.nodes"),
        ({"gpus_per_node": 4}, "hardware.processes"),
        ({"gres": "gpu:a100"}, "the 8 GPUs"),
        ({"tasks_per_node": 8}, "one torchrun"),
        ({"cpus_per_task": 8}, "hardware.cpus"),
        ({"mem_per_gpu": "10G"}, "hardware.host_memory_gib"),
        ({"additional_parameters": {"ntasks-per-node": 8}}, "hardware.nodes decides"),
        ({"timeout_min": 2}, "signal_delay_s"),
        ({"comment": "a\nrm b"}, "line break"),
        ({"submitit_folder": "/100%/%j"}, "plainer path"),
    ],
)
def test_a_request_that_contradicts_itself_is_refused(gpus, launcher, fix):
    with pytest.raises(Refusal, match=fix):
        parameters(gpus, **launcher)


def test_a_sweep_needs_named_hardware_and_a_slurm(tiny, monkeypatch, tmp_path):
    with pytest.raises(Refusal, match="leaves open what to ask SLURM for"):
        sweep(tiny.overrides("hydra/launcher=submitit_slurm", "hardware=auto"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="no sbatch"):
        sweep(tiny.overrides("hydra/launcher=submitit_slurm"))
