"""The `rollout` section: where the packed engine samples the completions of an online method."""

from dataclasses import dataclass
from typing import Any

from runner.core.options import option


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
