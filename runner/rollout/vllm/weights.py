"""Brings a server's adapter up to date. One process does that for each server."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from runner.core.files import remove_folder
from runner.core.hashing import digest
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.client import Client, RequestRejected
from runner.rollout.vllm.server import LoraSupport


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

    def load(self, name: str, needs: LoraSupport, *, has_fused_experts: bool = False) -> None:
        """Have the server load the adapter of this name, and unload this run's earlier ones.

        If that fails, the message says what the adapter `needs` of the server.
        """
        body: dict[str, object] = {"lora_name": name, "lora_path": str(self.folder / name)}
        if has_fused_experts:
            body["is_3d_lora_weight"] = True
        try:
            self.client.request("/v1/load_lora_adapter", body)
        except GeneratorFailed as error:
            # If it is there, only the answer to an earlier try was lost.
            if name not in [model["id"] for model in self.client.without_retries().models()]:
                raise GeneratorFailed(
                    f"{error}\nThe server needs {needs}, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment, "
                    "and to see the run folder at the same path."
                ) from error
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
