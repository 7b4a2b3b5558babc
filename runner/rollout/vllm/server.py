"""A vLLM server that a run starts on loopback, and stops."""

import argparse
import ctypes
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from runner.core.environment import ALLOCATOR_VARIABLES, USER_PYTHONPATH
from runner.core.errors import Refusal
from runner.core.installation import find_program
from runner.core.network import LOOPBACK, LOOPBACK_INTERFACE
from runner.specs.rollout import VLLM_LORA_RANKS, VllmServerSpec

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# The variables of a training process that the server does not get. `*` stands for any ending.
TRAINER_VARIABLES = (
    # vLLM's all-reduce shares memory between its processes, which CUDA refuses for expandable segments.
    *ALLOCATOR_VARIABLES,
    # With these, the server's processes would take themselves for the run's.
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_*", "MASTER_*"),
    *("TORCHELASTIC_*", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_COMM_ID"),
    *("ACCELERATE_*", "DS_ACCELERATOR"),
    # These are one training process's share of the cores. vLLM chooses its own only if they are unset.
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    # The run's credentials, and its pipes to the launcher.
    *("ESPALIER_*", "WANDB_*"),
)
STOP_SECONDS = 20
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class LoraSupport:
    """What a server has to be started with to load an adapter."""

    rank: int  # the largest of any layer
    mixed_expert_formats: bool = False  # the experts share their tensors, where vLLM expects a pair for each expert
    embeddings: bool = False  # the embeddings or the head are adapted, which vLLM otherwise ignores
    architecture: str | None = None  # the model class to serve with, where vLLM's own choice would ignore the adapter

    @property
    def arguments(self) -> list[str]:
        """Return the arguments of `vllm serve` that provide it."""
        max_rank = next(rank for rank in VLLM_LORA_RANKS if rank >= self.rank)
        arguments = ["--enable-lora", f"--max-lora-rank={max_rank}"]
        if self.mixed_expert_formats:
            arguments.append("--enable-mixed-moe-lora-format")
        if self.embeddings:
            arguments.append("--enable-lora-embedding-modules")
        if self.architecture:
            arguments.append(f"--hf-overrides={json.dumps({'architectures': [self.architecture]})}")
        return arguments

    def __str__(self) -> str:
        """Return the arguments as they are typed in a shell."""
        return shlex.join(self.arguments)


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


def server_arguments(
    spec: VllmServerSpec,
    model_path: str,
    revision: str | None,
    lora: LoraSupport | None = None,
    *,
    on_gpu: bool = False,
) -> list[str]:
    """Return the arguments of `vllm serve` for this base model, except the host and the port.

    `lora` is what the run's adapter needs, if that may be more than the rank in `spec`.
    """
    dtype = DTYPES[spec.compute_dtype]
    if on_gpu and spec.lora_rank is not None and dtype == "float32":
        dtype = "auto"  # vLLM's LoRA kernels take 16 bits only, and it knows which kind the model and the GPU can use
    arguments = [
        model_path,
        f"--dtype={dtype}",
        f"--max-model-len={spec.max_length}",
        f"--tensor-parallel-size={spec.gpus}",
        "--logprobs-mode=processed_logprobs",
        "--generation-config=vllm",
        # A run with vLLM is on text and has no towers to send. vLLM refuses an update that lacks a loaded weight.
        "--language-model-only",
        # Read the same files as the run, where a model also comes in Mistral's format.
        *("--config-format=hf", "--load-format=hf", "--tokenizer-mode=hf"),
    ]
    if revision:
        arguments.append(f"--revision={revision}")
    if spec.trust_remote_code:
        arguments.append("--trust-remote-code")
    if spec.lora_rank is None:
        arguments.append('--weight-transfer-config={"backend": "nccl"}')
    else:
        arguments += (lora or LoraSupport(rank=spec.lora_rank)).arguments
    given, _ = split_credentials(spec)
    return [*arguments, *given]


def server_environment(spec: VllmServerSpec) -> dict[str, str]:
    """Return the server's environment variables, which give it the GPUs after those used for training."""
    end_gpu = spec.first_gpu + spec.gpus
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(end_gpu)))).split(",")
    _, credentials = split_credentials(spec)

    environment = _inherited_environment(spec.command) | credentials
    environment |= {
        "CUDA_VISIBLE_DEVICES": ",".join(visible[spec.first_gpu : end_gpu]),
        # The server stays on this machine, whichever network the training processes use.
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "VLLM_NO_USAGE_STATS": "1",
    }
    if spec.lora_rank is None:
        environment["VLLM_SERVER_DEV_MODE"] = "1"
    else:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    return environment


def _inherited_environment(program: str) -> dict[str, str]:
    """Return this process's environment without what is meant for training, for starting `program`."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not any(fnmatchcase(name, pattern) for pattern in TRAINER_VARIABLES)
    }
    # A launcher has put this environment's packages on PYTHONPATH, and the program may belong to another.
    python_path = os.environ.get(USER_PYTHONPATH, environment.pop("PYTHONPATH", ""))
    if python_path:
        environment["PYTHONPATH"] = python_path
    # vLLM compiles kernels with the ninja that lies beside it.
    if found := find_program(program):
        folders = [str(Path(found).absolute().parent), environment.get("PATH", os.defpath)]
        environment["PATH"] = os.pathsep.join(folders)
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
