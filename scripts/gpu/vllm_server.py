"""Checks that train tiny random models against a real vLLM server. They are skipped where vLLM is not installed."""

import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from runner.runs.folder import RunFolder
from scripts.gpu.check import Check, Outcome, Setting
from scripts.gpu.runs import GRPO, RUNNER, WIDE_HEADS, column, new_folder, on_device, tiny_models

WITH_VLLM = (*RUNNER, "vllm")
START_SECONDS = 900
# Other checks use the same GPUs meanwhile.
SERVER_ARGUMENTS = ("--enforce-eager", "--gpu-memory-utilization=0.1", f"--kv-cache-memory-bytes={2**28}")
# vLLM's kernels need wider layers than the tests' models have, and two GPUs need a key-value head each.
SIZES = WIDE_HEADS | {"num_key_value_heads": 2, "intermediate_size": 256}
SIZES_BY_FAMILY = {"qwen3_moe": {"moe_intermediate_size": 256}}


def checks(setting: Setting) -> Iterator[Check]:
    """Yield this group's checks, without those that need more GPUs than the machine has."""
    program = shutil.which("vllm", path=sysconfig.get_path("scripts")) or "vllm"
    yield Check("vLLM with an adapter", partial(check_running_server, setting, program, "llama"), WITH_VLLM)
    if setting.device.type != "cuda":
        return
    yield Check("vLLM with experts", partial(check_running_server, setting, program, "qwen3_moe"), WITH_VLLM)
    own_server = partial(check_own_server, setting, program, "qwen3_moe")
    if torch.cuda.device_count() >= 2:  # NCCL takes one process on each GPU
        yield Check("vLLM with full weights", partial(own_server, "rollout.gpus=1", "adapter=none"), WITH_VLLM)
    if torch.cuda.device_count() >= 3:
        yield Check("vLLM on two GPUs", partial(own_server, "rollout.gpus=2"), WITH_VLLM)


def check_running_server(setting: Setting, program: str, family: str) -> Outcome:
    """Train an adapter against a server on the same device, which was started without the flags for experts."""
    from runner.rollout.vllm.client import Client
    from runner.rollout.vllm.server import Server, server_arguments, server_environment
    from runner.specs.from_config import vllm_server_spec

    tiny = tiny_models(setting.scratch)
    overrides = _short_run(setting, family)
    config = tiny.config(*overrides)
    spec = replace(vllm_server_spec(config), command=program, extra_arguments=SERVER_ARGUMENTS, first_gpu=0, gpus=1)
    arguments = server_arguments(spec, config.model.path, None, on_gpu=setting.device.type == "cuda")
    server = Server(program, arguments, server_environment(spec), new_folder(setting) / "vllm.log")
    try:
        Client(server.url, START_SECONDS, 0, server.exit_message).wait_until_up(START_SECONDS, lambda: False)
        return _follows_the_policy(tiny.train(*overrides, f"rollout.url={server.url}"))
    finally:
        server.stop()


def check_own_server(setting: Setting, program: str, family: str, *overrides: str) -> Outcome:
    """Train against a server that the run starts on further GPUs."""
    quoted = ",".join(f"'{argument}'" for argument in SERVER_ARGUMENTS)
    server = [f"rollout.command='{program}'", f"rollout.server_args=[{quoted}]"]
    return _follows_the_policy(tiny_models(setting.scratch).train(*_short_run(setting, family), *server, *overrides))


def _short_run(setting: Setting, family: str) -> list[str]:
    """Return the overrides of three GRPO steps, at a rate at which each plainly changes the log-probs."""
    model = tiny_models(setting.scratch).family(family, **SIZES, **SIZES_BY_FAMILY.get(family, {}))
    training = [f"model.path={model}", "data.max_length=128", "train.max_steps=3", "train.lr=0.01"]
    return [*training, *GRPO, "rollout.backend=vllm", *on_device(setting)]


def _follows_the_policy(run: RunFolder) -> Outcome:
    """Pass if the server's log-probs stay about as near to the trainer's as rounding left them before any update."""
    gaps = column(run, "sampling/sampling_logp_difference/mean")
    return all(column(run, "grad_norm")) and max(gaps) <= 3 * gaps[0] + 0.01, {"gaps": gaps}
