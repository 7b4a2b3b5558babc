"""Brings a server's weights up to date. One process does that for each server."""

import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.core.files import remove_folder
from runner.core.hashing import digest
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.client import Client, RequestRejected

ADAPTER_NEEDS = (
    "The server needs --enable-lora, a --max-lora-rank of at least adapter.r, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 "
    "in its environment, and to see the run folder at the same path."
)
WEIGHTS_NEED = (
    """The server needs --weight-transfer-config '{"backend": "nccl"}' and VLLM_SERVER_DEV_MODE=1 in its """
    "environment, and GPUs other than this run's."
)


class AdapterSender:
    """Sends each new version of the LoRA adapter to a vLLM server, through a shared folder.

    Each version has a name of its own, because the server keeps the keys and values of prompts by that name.
    """

    def __init__(self, client: Client, folder: Path) -> None:
        self.client = client
        self.folder = folder.resolve()
        # Other runs may use the same server, and an earlier attempt of this one may have left an adapter there.
        self._run_prefix = f"espalier-{digest(str(self.folder))[:12]}-"
        self._attempt = uuid.uuid4().hex[:8]
        self._version = 0

    def write(self, save: Callable[[Path], None]) -> str:
        """Replace the folder's adapter with the one that `save` writes, and return its name."""
        self._version += 1
        name = f"{self._run_prefix}{self._attempt}-{self._version}"
        remove_folder(self.folder)
        save(self.folder / name)
        return name

    def load(self, name: str) -> None:
        """Have the server load the adapter of this name, and unload this run's earlier ones."""
        try:
            self.client.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self.folder / name)})
        except GeneratorFailed as error:
            # If it is there, only the answer to an earlier try was lost.
            if name not in [model["id"] for model in self.client.without_retries().models()]:
                raise GeneratorFailed(f"{error}\n{ADAPTER_NEEDS}") from error
        self._unload_adapters(self.client, keep=name)

    def close(self) -> None:
        """Unload this run's adapters, if the server still answers."""
        with suppress(GeneratorFailed):
            self._unload_adapters(self.client.without_retries(), keep=None)

    def _unload_adapters(self, client: Client, keep: str | None) -> None:
        """Unload all of this run's adapters except `keep`."""
        for name in [model["id"] for model in client.models()]:
            if not name.startswith(self._run_prefix) or name == keep:
                continue
            try:
                client.request("/v1/unload_lora_adapter", {"lora_name": name})
            except RequestRejected as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise


class FullWeightSender:
    """Sends all of the model's weights to the server over NCCL, with TRL's client."""

    def __init__(self, client: Client, device: torch.device, dtype: torch.dtype, port: int) -> None:
        self.client = client
        self.device = device
        self.dtype = dtype
        self.port = port
        self._trl: Any = None

    def send(self, weights: Mapping[str, Tensor]) -> None:
        """Send the weights, or fail after the client's timeout.

        They go in a thread that can be left behind, because neither TRL's client nor NCCL has a time limit.
        """
        done: Future[None] = Future()

        def work() -> None:
            """Send the weights, and put the outcome into `done`."""
            try:
                self._send(weights)
                done.set_result(None)
            except Exception as error:  # the client raises plain ones
                done.set_exception(error)

        self.client.request("/health")
        threading.Thread(target=work, daemon=True).start()
        try:
            failure: object = done.exception(self.client.timeout)
        except TimeoutError:
            failure = f"no end after {self.client.timeout:g} seconds (rollout.timeout)"
        if failure is not None:
            message = f"The weights did not reach the vLLM server at {self.client.url}: {failure}\n{WEIGHTS_NEED}"
            raise GeneratorFailed(self.client.exit_message() or message)

    def _send(self, weights: Mapping[str, Tensor]) -> None:
        """Connect if need be, send the weights, and clear the server's cache of prompts."""
        from trl.generation.vllm_client import VLLMClient

        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)  # each thread has its own
        if self._trl is None:
            self._trl = VLLMClient(base_url=self.client.url, group_port=self.port)
            self._trl.init_communicator(self.device)

        # Matrices go in the server's dtype. Vectors, such as those of norms, keep their own.
        dtypes = {name: tensor.dtype for name, tensor in weights.items()}
        dtypes |= {name: self.dtype for name, tensor in weights.items() if tensor.ndim > 1}
        metadata = [(name, str(dtypes[name]).removeprefix("torch."), list(weights[name].shape)) for name in weights]
        sent = ((name, tensor.detach().to(self.device, dtypes[name])) for name, tensor in weights.items())
        self._trl.update_named_params(metadata, sent)
        self._trl.reset_prefix_cache()

    def close(self) -> None:
        """Close the NCCL group, if one was opened."""
        if self._trl is not None:
            self._trl.close_communicator()
