"""A vLLM server that a run starts on loopback, and stops."""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from runner.core.errors import Refusal
from runner.specs.rollout import VLLM_LORA_RANKS, VllmServerSpec

LOOPBACK = "127.0.0.1"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# With these, the server's processes would take themselves for the run's.
TORCHRUN_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
STOP_SECONDS = 20
PR_SET_PDEATHSIG = 1


def free_port() -> int:
    """Return a port on loopback that nothing listens on."""
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return int(listener.getsockname()[1])


def split_credentials(spec: VllmServerSpec) -> tuple[list[str], dict[str, str]]:
    """Return `rollout.server_args` without its API key and hub token, and those two as environment variables.

    vLLM writes its arguments to its log, and other users of the machine can list them.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key", "--api_key", nargs="*")
    parser.add_argument("--hf-token", "--hf_token", nargs="?")  # without a value it means the stored login
    found, others = parser.parse_known_args(spec.extra_arguments)
    variables = {}
    if found.api_key:
        variables["VLLM_API_KEY"] = found.api_key[0]  # the run is the server's only client, and needs one
    if found.hf_token:
        variables["HF_TOKEN"] = found.hf_token
    return others, variables


def server_arguments(spec: VllmServerSpec, model_path: str, revision: str | None) -> list[str]:
    """Return the arguments of `vllm serve` for this base model, except the host and the port."""
    arguments = [
        model_path,
        f"--dtype={DTYPES[spec.compute_dtype]}",
        f"--max-model-len={spec.max_length}",
        f"--tensor-parallel-size={spec.gpus}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
    ]
    if revision:
        arguments.append(f"--revision={revision}")
    if spec.trust_remote_code:
        arguments.append("--trust-remote-code")
    if spec.lora_rank is None:
        arguments.append('--weight-transfer-config={"backend": "nccl"}')
    else:
        max_rank = next(rank for rank in VLLM_LORA_RANKS if rank >= spec.lora_rank)
        arguments += ["--enable-lora", f"--max-lora-rank={max_rank}"]
    given, _ = split_credentials(spec)
    return [*arguments, *given]


def server_environment(spec: VllmServerSpec) -> dict[str, str]:
    """Return the server's environment variables, which give it the GPUs after those used for training."""
    end_gpu = spec.first_gpu + spec.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(end_gpu)))).split(",")
    _, credentials = split_credentials(spec)

    environment = {name: value for name, value in os.environ.items() if not name.startswith(TORCHRUN_VARIABLES)}
    environment |= credentials
    environment |= {
        "CUDA_VISIBLE_DEVICES": ",".join(visible[spec.first_gpu : end_gpu]),
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    if spec.lora_rank is None:
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    else:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    return environment


class Server:
    """A running `vllm serve`, which writes its output to `log_file`."""

    def __init__(self, program: str, arguments: list[str], environment: dict[str, str], log_file: Path) -> None:
        self.log_file = log_file
        port = free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        end_with_parent = None
        if sys.platform == "linux":
            end_with_parent = partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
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
                    preexec_fn=end_with_parent,
                )
        except OSError as error:
            raise Refusal(f"{program} cannot be started: {error}. Install vLLM, or set rollout.command.") from error

    def exit_message(self) -> str | None:
        """Return a message with the server's exit status and last log lines, or None while it runs."""
        status = self.process.poll()
        if status is None:
            return None
        last = self.log_file.read_text(errors="replace").strip().splitlines()[-5:]
        return "\n".join([f"The vLLM server has ended with status {status}. The last of {self.log_file}:", *last])

    def stop(self) -> None:
        """End the server and every process that it started."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # its engine and workers
        self.process.wait()
