"""A vLLM server that a run starts on loopback, and stops."""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from runner.config.schema import RunConfig
from runner.config.sections.rollout import LORA_RANKS
from runner.core.errors import Refusal
from runner.models.start import Start

LOOPBACK = "127.0.0.1"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# With these, the server's processes would take themselves for the run's.
TORCHRUN_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
STOP_SECONDS = 20
PR_SET_PDEATHSIG = 1


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


def split_credentials(config: RunConfig) -> tuple[list[str], dict[str, str]]:
    """Return `rollout.server_args` without the keys in it, and those keys as environment variables.

    vLLM writes its arguments to its log, and other users of the machine can list them.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="*")
    parser.add_argument("--hf-token", "--hf_token", nargs="?")  # without a value it means the stored login
    found, others = parser.parse_known_args([str(argument) for argument in config.rollout.server_args])
    variables = {}
    if found.api_key:
        variables["VLLM_API_KEY"] = found.api_key[0]  # the run is the server's only client, and needs one
    if found.hf_token:
        variables["HF_TOKEN"] = found.hf_token
    return others, variables


def server_arguments(config: RunConfig, start: Start) -> list[str]:
    adapter, rollout = config.adapter, config.rollout
    arguments = [
        start.base,
        f"--dtype={DTYPES[config.hardware.compute_dtype]}",
        f"--max-model-len={config.data.max_length}",
        f"--tensor-parallel-size={rollout.gpus}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
    ]
    if start.revision:
        arguments.append(f"--revision={start.revision}")
    if config.model.trust_remote_code:
        arguments.append("--trust-remote-code")
    if adapter.trains_base:
        arguments.append('--weight-transfer-config={"backend": "nccl"}')
    else:
        arguments += ["--enable-lora", f"--max-lora-rank={next(rank for rank in LORA_RANKS if rank >= adapter.r)}"]
    given, _ = split_credentials(config)
    return [*arguments, *given]


def server_environment(config: RunConfig) -> dict[str, str]:
    """Its GPUs are those after the training processes'."""
    first = config.hardware.processes or 1
    last = first + config.rollout.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(last)))).split(",")
    updates = "VLLM_SERVER_DEV_MODE" if config.adapter.trains_base else "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    _, credentials = split_credentials(config)
    return {name: value for name, value in os.environ.items() if not name.startswith(TORCHRUN_VARIABLES)} | {
        **credentials,
        "CUDA_VISIBLE_DEVICES": ",".join(visible[first:last]),
        updates: "1",
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }


class Server:
    def __init__(self, program: str, arguments: list[str], environment: dict[str, str], log_file: Path) -> None:
        port, self.log_file = free_port(), log_file
        self.url = f"http://{LOOPBACK}:{port}"
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        try:
            with log_file.open("ab") as log:
                self.process = subprocess.Popen(
                    [program, "serve", *arguments, f"--host={LOOPBACK}", f"--port={port}"],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Ctrl-C must not reach it, since the run first finishes its step. A killed run still ends it.
                    start_new_session=True,
                    preexec_fn=(lambda: prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))) if prctl else None,
                )
        except OSError as error:
            raise Refusal(f"{program} cannot be started: {error}. Install vLLM, or set rollout.command.") from error

    def death(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        last = self.log_file.read_text(errors="replace").strip().splitlines()[-5:]
        return "\n".join([f"The vLLM server has ended with status {status}. The last of {self.log_file}:", *last])

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its engine and workers
        self.process.wait()
