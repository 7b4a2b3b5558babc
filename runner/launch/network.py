"""Chooses the interface and the address on which a run's NCCL and vLLM listen."""

import os
from contextlib import suppress

from runner.core.network import LOOPBACK, LOOPBACK_INTERFACE, is_this_machine, own_address_towards
from runner.specs.run import ResolvedRun


def network_environment(run: ResolvedRun) -> dict[str, str]:
    """Return the variables that keep the run on loopback wherever it can be, except those that the user has set.

    NCCL chooses its interface once for a process, so a run that sends weights to another machine leaves it the choice.
    """
    variables = {}
    url = _weights_url(run)
    if run.hardware.nodes == 1 and (url is None or is_this_machine(url)):
        variables["NCCL_SOCKET_IFNAME"] = LOOPBACK_INTERFACE

    if run.engine == "trl" and run.trl.vllm is not None:
        # TRL runs vLLM's code in the training processes. Left alone, that reports its use, and listens on the
        # interface that leads to the internet.
        variables["VLLM_NO_USAGE_STATS"] = "1"
        if run.hardware.nodes == 1:
            variables["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE  # vLLM opens gloo groups even in a single process
        if url is not None:
            with suppress(OSError):  # TRL says that it cannot reach the server
                variables["VLLM_HOST_IP"] = own_address_towards(url)
        elif run.hardware.nodes == 1:
            variables["VLLM_HOST_IP"] = LOOPBACK
    return {name: value for name, value in variables.items() if name not in os.environ}


def _weights_url(run: ResolvedRun) -> str | None:
    """Return the URL of the running vLLM server to which the run sends weights over NCCL, if there is one."""
    if run.engine == "trl":
        if run.trl.vllm is not None and run.trl.vllm.mode == "server":
            return run.trl.vllm.server_url
        return None
    vllm = run.rollout.vllm
    if vllm is not None and vllm.server.lora_rank is None:  # an adapter goes through the run folder
        return vllm.url
    return None
