"""What vLLM and NCCL find in the environment, in a server that the run starts and in the training processes."""

import os
import socket
from dataclasses import replace
from unittest.mock import Mock

import pytest

from runner.check.allocator import allocator_environment
from runner.check.rules.rollout import rollout_weights_into_quantized, rollout_weights_without_vllm
from runner.config.rule import Facts
from runner.core.environment import ALLOCATOR_VARIABLES, USER_PYTHONPATH, temporary_environment
from runner.core.errors import Refusal
from runner.core.installation import extra_command
from runner.core.machine import Machine
from runner.core.network import is_this_machine, own_address_towards
from runner.launch.network import network_environment
from runner.launch.torchrun import worker_environment
from runner.rollout.vllm.server import server_arguments, server_environment
from runner.specs.from_config import hardware_spec, rollout_spec, trl_spec, vllm_server_spec
from tests.rollout.vllm.support import GRPO

ELSEWHERE = "http://server.invalid:8000"  # nothing is sent there
PINNED = {"NCCL_SOCKET_IFNAME": "lo"}
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ADDRESSES = {"server.invalid": "192.0.2.9", "node.cluster.invalid": "192.0.2.7", "alias.invalid": "127.0.1.1"}


@pytest.fixture(autouse=True)
def made_up_network(monkeypatch):
    """This machine is Node, at 192.0.2.7. No name server is asked."""
    look_up = socket.getaddrinfo

    def find(host, port):
        return look_up(ADDRESSES.get(host, host), port, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr("runner.core.network.socket", Mock(getaddrinfo=find, gethostname=lambda: "Node"))
    monkeypatch.setattr("runner.core.network.psutil", Mock(net_if_addrs=lambda: {"eth0": [Mock(address="192.0.2.7")]}))


@pytest.fixture(autouse=True)
def clean_environment():
    names = (*ALLOCATOR_VARIABLES, *PINNED, *PRIVATE, "VLLM_HOST_IP", "PYTHONPATH", USER_PYTHONPATH)
    with temporary_environment(dict.fromkeys(names)):
        yield


@pytest.mark.parametrize("python_path", [None, "/the/users/own"])
def test_a_server_inherits_nothing_that_is_meant_for_training(tiny, tmp_path, python_path):
    program = tmp_path / "vllm"
    program.touch(0o755)
    config = tiny.config(*GRPO, "hardware=2xcpu", "rollout.gpus=2", f"rollout.command={program}")
    dropped = dict.fromkeys(ALLOCATOR_VARIABLES, "expandable_segments:True")
    dropped |= dict.fromkeys(["LOCAL_RANK", "TORCHELASTIC_RUN_ID", "MKL_NUM_THREADS", "ESPALIER_SECRET_1"], "1")
    kept = {"HF_HOME": "/models", "NCCL_P2P_DISABLE": "1", "VLLM_LOGGING_LEVEL": "DEBUG"}
    cluster = {"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0", "PYTHONPATH": python_path}
    with temporary_environment(dropped | kept | cluster):
        in_worker = worker_environment(hardware_spec(config))
    with temporary_environment(in_worker):
        environment = server_environment(vllm_server_spec(config))

    assert not {*dropped, "OMP_NUM_THREADS", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"} & set(environment)
    assert (kept | PINNED | {"GLOO_SOCKET_IFNAME": "lo"}).items() < environment.items()
    assert environment.get("PYTHONPATH") == python_path
    assert environment["PATH"].startswith(f"{tmp_path}:")


def test_a_server_on_gpus_applies_adapters_in_16_bits(tiny):
    lora, full = (tiny.config(*GRPO, "hardware.dtype=fp32", f"adapter={name}") for name in ("lora", "none"))
    assert "--dtype=auto" in server_arguments(vllm_server_spec(lora), "model", None, on_gpu=True)
    assert "--dtype=float32" in server_arguments(vllm_server_spec(full), "model", None, on_gpu=True)


@pytest.mark.parametrize("name", ALLOCATOR_VARIABLES)
def test_expandable_segments_are_off_where_vllm_runs_in_the_training_process(tiny, name):
    alone = tiny.config("hardware=8xa100")
    colocated = tiny.config("hardware=8xa100", "engine=trl", "engine.vllm.mode=colocate")
    assert allocator_environment(alone) == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert allocator_environment(colocated) == {}
    os.environ[name] = "expandable_segments:True"
    assert (allocator_environment(alone), allocator_environment(colocated)) == ({}, {name: None})
    os.environ[name] = "max_split_size_mb:64, expandable_segments : True,roundup_power2_divisions:[256:1,>:4]"
    assert allocator_environment(colocated) == {name: "max_split_size_mb:64,roundup_power2_divisions:[256:1,>:4]"}


@pytest.fixture(scope="module")
def plain_run(tiny):
    return tiny.resolved()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"rollout.url={ELSEWHERE} adapter=none", {}),
        (f"rollout.url={ELSEWHERE}", PINNED),  # an adapter goes through the run folder
        ("rollout.url=http://localhost:8000 adapter=none", PINNED),
        ("rollout.url=http://0.0.0.0:8000 adapter=none", PINNED),
        ("rollout.url=http://node:8000 adapter=none", PINNED),
        ("rollout.gpus=1 adapter=none", PINNED),
        ("rollout.gpus=1 adapter=none hardware.nodes=2", {}),
        ("engine=trl engine.vllm.mode=colocate", PINNED | PRIVATE | {"VLLM_HOST_IP": "127.0.0.1"}),
        ("engine=trl engine.vllm.mode=server", PINNED | PRIVATE | {"VLLM_HOST_IP": "to http://127.0.0.1:8000"}),
        (
            f"engine=trl engine.vllm.mode=server engine.vllm.server_url={ELSEWHERE}",
            PRIVATE | {"VLLM_HOST_IP": f"to {ELSEWHERE}"},
        ),
    ],
)
def test_nccl_is_on_loopback_unless_it_has_to_leave_the_machine(tiny, plain_run, monkeypatch, overrides, expected):
    monkeypatch.setattr("runner.launch.network.own_address_towards", lambda url: f"to {url}")
    config = tiny.config(*GRPO, *overrides.split())
    specs = {"rollout": rollout_spec(config), "trl": trl_spec(config), "hardware": hardware_spec(config)}
    run = replace(plain_run, engine=config.engine.name, **specs)
    assert network_environment(run) == expected
    os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
    assert "NCCL_SOCKET_IFNAME" not in network_environment(run)


@pytest.mark.parametrize("host", ["localhost", "[::1]", "Node", "node.cluster.invalid", "alias.invalid", "192.0.2.7"])
def test_a_server_on_this_machine_meets_the_run_on_loopback(host):
    assert own_address_towards(f"http://{host}:8000") == "127.0.0.1"


@pytest.mark.parametrize("host", ["server.invalid", "192.0.2.9", "unknown.invalid", "two..dots"])
def test_other_hosts_are_not_this_machine(host):
    assert not is_this_machine(f"http://{host}:8000")


@pytest.mark.parametrize(("hardware", "start"), [("cpu", "run_worker"), ("2xcpu", "run_workers_with_restarts")])
def test_one_process_and_several_start_with_nccl_on_loopback(tiny, monkeypatch, hardware, start):
    def report(*_):
        raise Refusal(f"NCCL is on {os.environ['NCCL_SOCKET_IFNAME']}")

    monkeypatch.setattr(f"runner.launch.run.{start}", report)
    with pytest.raises(Refusal, match="NCCL is on lo"):
        tiny.train(f"hardware={hardware}")
    assert "NCCL_SOCKET_IFNAME" not in os.environ


@pytest.mark.parametrize(("version", "is_recent"), [("0.35.0", False), ("0.36.0+cu130", True), ("1.0.0rc1", True)])
def test_full_weights_need_a_vllm_that_installs_beside_our_transformers(tiny, monkeypatch, version, is_recent):
    config = tiny.config(*GRPO, "adapter=none", "hardware=8xa100", "rollout.gpus=1")
    monkeypatch.setattr("runner.check.rules.rollout.metadata", Mock(version=lambda name: version))
    problems = list(rollout_weights_without_vllm(config, Facts(machine=Machine())))
    assert [extra_command("vllm") in str(problem) for problem in problems] == [True] * (not is_recent)


@pytest.mark.parametrize(
    ("overrides", "is_refused"),
    [
        ("rollout.gpus=1 adapter=none", True),
        ("rollout.gpus=1", False),
        (f"rollout.url={ELSEWHERE} adapter=none", False),  # it may hold an unquantized copy
        ("engine=trl engine.vllm.mode=colocate", True),
    ],
)
def test_full_weights_cannot_replace_a_quantized_checkpoints(tiny, overrides, is_refused):
    facts = Facts(model={"quantization_config": {"quant_method": "mxfp4"}})
    assert bool(list(rollout_weights_into_quantized(tiny.config(*GRPO, *overrides.split()), facts))) == is_refused
