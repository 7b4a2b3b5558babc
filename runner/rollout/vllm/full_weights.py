"""Sends all of the policy's weights to a vLLM server, with vLLM's own NCCL weight transfer."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from runner.core.network import own_address_towards
from runner.rollout.generator import GeneratorFailed
from runner.rollout.vllm.client import Client
from runner.rollout.vllm.server import free_port

WEIGHTS_NEED = (
    """The server needs --weight-transfer-config '{"backend": "nccl"}', --language-model-only, """
    "VLLM_SERVER_DEV_MODE=1 in its environment, this environment's version of vLLM, an unquantized checkpoint, and "
    "GPUs other than this run's."
)
BUFFER_BYTES = 2**27  # vLLM's default, two buffers of 1 GiB, would take memory that training has been promised
# Without the first, it fails while a cancelled request still runs. The second reaches a cache outside the server.
RESET_CACHE = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"


def checkpoint_tensors(
    model: Any, weights: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's `weights` on `device`, named and laid out as in its checkpoint, which is what vLLM reads.

    Matrices are cast to `dtype`. Vectors, such as those of norms, keep their own. One block is converted at a time.
    """
    blocks: dict[str, list[str]] = {}
    for name in weights:
        block = re.match(r".*?\.\d+\.|.*", name)
        assert block is not None
        blocks.setdefault(block[0], []).append(name)

    for names in blocks.values():
        tensors = {}
        for name in names:
            tensor = weights[name].detach().to(device)
            if tensor.ndim > 1 and tensor.is_floating_point():
                tensor = tensor.to(dtype)
            tensors[name] = tensor
        yield from revert_weight_conversion(model, tensors).items()


class ControlRequests:
    """The four requests by which vLLM's sender tells the server what to receive.

    None is retried, since the server would wait for tensors that are not sent again. `on_failure` hears of a failure at
    once, because the sender may by then be waiting in NCCL for a server that will never join.
    """

    def __init__(self, client: Client, on_failure: Callable[[Exception], None]) -> None:
        self.client = replace(client, retries=0)
        self.on_failure = on_failure

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Have the server's workers join the sender's NCCL group."""
        self._post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        """Have the server prepare its model to be overwritten."""
        self._post("/start_weight_update", {})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Have the server receive the tensors that `update_info` lists."""
        self._post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Have the server check that it got every weight, and make its model ready again."""
        self._post("/finish_weight_update", {"weight_version": weight_version})

    def _post(self, path: str, body: dict[str, Any]) -> None:
        """Send one request, and report its failure before raising it."""
        try:
            self.client.request(path, body)
        except GeneratorFailed as error:
            self.on_failure(error)
            raise


class FullWeightSender:
    """Replaces a server's weights with those of `model`.

    `address` is this machine's, at which the server's workers meet the sender. By default it is the environment's
    VLLM_HOST_IP, or else the address on the route to the server.
    """

    def __init__(
        self, client: Client, model: Any, device: torch.device, dtype: torch.dtype, address: str | None = None
    ) -> None:
        self.client = client
        self.model = model
        self.device = device
        self.dtype = dtype
        self.address = address or os.environ.get("VLLM_HOST_IP")
        self._engine: Any = None
        self._weights: Mapping[str, Tensor] = {}  # of the update that is under way
        self._done: Future[None] = Future()  # of the last update

    def send(self, weights: Mapping[str, Tensor]) -> None:
        """Send the model's parameters and buffers, given in full, or fail after the client's timeout.

        They go in a thread that can be left behind, because NCCL has no time limit.
        """
        self._weights = weights
        self._done = Future()
        threading.Thread(target=self._send, daemon=True).start()
        try:
            failure: object = self._done.exception(self.client.timeout)
        except TimeoutError:
            failure = f"no end after {self.client.timeout:g} seconds (rollout.timeout)"
        self._weights = {}
        if failure is not None:
            self._engine = None  # closing its NCCL group could wait for ever
            message = f"The weights did not reach the vLLM server at {self.client.address}: {failure}\n{WEIGHTS_NEED}"
            raise GeneratorFailed(self.client.exit_message() or message)

    def close(self) -> None:
        """Close the NCCL group, if one is open and idle."""
        if self._engine is not None and self._done.done():
            self._engine.shutdown()

    def _send(self) -> None:
        """Connect if need be, send the weights, and clear the server's cache of prompts. `_done` gets the outcome."""
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # each thread has its own
            if self._engine is None:
                self._engine = self._connect()
            self._engine.send_weights()
            if not json.loads(self.client.request(RESET_CACHE, {}))["success"]:
                raise GeneratorFailed("it kept the keys and values that it computed with the old weights")
            self._done.set_result(None)
        except Exception as error:  # vLLM and NCCL raise plain ones
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """End the update with this error, unless an earlier one has."""
        with suppress(InvalidStateError):
            self._done.set_exception(error)

    def _connect(self) -> Any:
        """Form an NCCL group with the server's workers, and return vLLM's sender for it."""
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        workers = json.loads(self.client.request("/get_world_size"))["world_size"]
        group = NCCLTrainerInitInfo(
            master_address=self.address or own_address_towards(self.client.url),
            master_port=free_port(),
            world_size=1 + workers,
            rank=0,
            packed_buffer_size_bytes=BUFFER_BYTES,
        )
        requests = ControlRequests(self.client, self._fail)
        return WeightTransferTrainerFactory.trainer_init(group, client=requests, source=self._weight_source())

    def _tensors(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the update that is under way, on `device`."""
        return checkpoint_tensors(self.model, self._weights, self.dtype, device)

    def _weight_source(self) -> Any:
        """Return the object from which vLLM's sender reads each update. Its base class needs vLLM to be installed."""
        from vllm.distributed.weight_transfer import ParamMeta, WeightSource

        sender = self

        class PolicyWeights(WeightSource):
            """The policy's weights as vLLM's sender asks for them."""

            @cached_property
            def metadata(self) -> list[Any]:
                """Return each tensor's name, dtype and shape, which are the same in every update."""
                described = sender._tensors(torch.device("meta"))
                return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in described]

            def iter_full(self) -> Iterator[tuple[str, Tensor]]:
                """Yield the tensors in the order of `metadata`."""
                return sender._tensors(sender.device)

        return PolicyWeights()
