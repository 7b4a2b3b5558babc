"""The `engine` and `rollout` sections: which engine trains, and where an online method samples."""

from dataclasses import dataclass
from typing import Any

from runner.core.options import option

VLLM_KEYS = {
    "server": ("server_url", "server_timeout", "group_port"),
    "colocate": ("gpu_memory_utilization", "tensor_parallel_size", "sleep_mode"),
}


@dataclass(kw_only=True)
class VLLMConfig:
    """Where TRL's online trainers sample: in the model itself, on a vLLM server, or in vLLM beside the model."""

    mode: str = option("none", choices=("none", "server", "colocate"))

    # For `server`.
    server_url: str = option("http://127.0.0.1:8000", incidental=True)
    server_timeout: float = option(240.0, above=0, incidental=True)  # seconds to wait for it to come up
    group_port: int = option(51216, at_least=1, at_most=65535, incidental=True)  # carries the weights to it

    # For `colocate`.
    gpu_memory_utilization: float = option(0.3, above=0, below=1, incidental=True)
    tensor_parallel_size: int = option(1, at_least=1, incidental=True)
    sleep_mode: bool = option(False, incidental=True)  # frees its memory during updates


@dataclass(kw_only=True)
class EngineConfig:
    """Which engine trains, and what is handed on to TRL. Every key but `name` is the TRL engine's."""

    name: str = option("packed", choices=("packed", "trl"))
    # Rows per forward pass, or completions for a method that samples. None: the process's whole share of the step.
    micro_batch: int | None = option(None, at_least=1, incidental=True)
    trainer_cls: str | None = None  # package.module.Name or file.py:Name
    args: dict[str, Any] = option(dict)  # further arguments of TRL's config class
    vllm: VLLMConfig = option(VLLMConfig)


@dataclass(kw_only=True)
class RolloutConfig:
    """The generator that samples completions: the run's own model, or a vLLM server."""

    backend: str = option("native", choices=("native", "vllm"), incidental=True)

    # For `native`: the size of the key-value cache on each process. None: what is free.
    cache_gib: float | None = option(None, above=0, incidental=True)

    # For `vllm`: either the `url` of a server that is running, or `gpus` for one that the run starts.
    url: str | None = option(None, incidental=True)
    gpus: int = option(0, at_least=0, incidental=True)  # of each machine, beside those that train
    command: str = option("vllm", incidental=True)  # the program that starts it
    server_args: list[Any] = option(list, incidental=True)  # further arguments of `vllm serve`
    start_timeout: float = option(900.0, above=0, incidental=True)  # seconds to wait for it to come up

    # The requests to either server.
    timeout: float = option(600.0, above=0, incidental=True)  # seconds without an answer before a request is repeated
    retries: int = option(3, at_least=0, incidental=True)
    ahead: bool = False  # sample the next batch during this update
