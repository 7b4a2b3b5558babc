"""Runs in vLLM's environment: our requests go to its own routes, and our weights through its own sender.

The engine behind the routes and NCCL are stood in for.
"""

import threading
from unittest.mock import AsyncMock, Mock, patch

import torch
import uvicorn
from fastapi import FastAPI
from vllm.distributed.weight_transfer import nccl_engine
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.rl.online.api_router import router as transfer_routes
from vllm.entrypoints.serve.dev.cache.api_router import router as cache_routes

from runner.rollout.vllm.client import Client
from runner.rollout.vllm.full_weights import FullWeightSender
from runner.rollout.vllm.generator import complete
from runner.rollout.vllm.server import free_port


def check_completion():
    client = Mock(request=Mock(return_value='{"choices": [{"token_ids": [1], "logprobs": {"token_logprobs": [0]}}]}'))
    complete(client, "policy", [3, 4], max_tokens=5, temperature=0.7, top_p=0.9, stop_token_ids=[2], seed=2**32 - 1)
    request = CompletionRequest(**client.request.call_args.args[1])
    assert not request.model_extra

    # A server's defaults, as it takes them from a generation_config.json, change nothing.
    defaults = dict.fromkeys(CompletionRequest._DEFAULT_SAMPLING_PARAMS, 0.5) | {"top_k": 20}
    sampling = request.to_sampling_params(5, defaults)
    sampling.update_from_generation_config({"eos_token_id": [7, 8]}, 7)
    plain = request.to_sampling_params(5, {})
    assert all(getattr(sampling, name) == getattr(plain, name) for name in defaults)
    assert (sampling.stop_token_ids, sampling.eos_token_id, sampling.watermarking) == ([2], None, False)


def check_transfer():
    app = FastAPI()
    app.include_router(transfer_routes)
    app.include_router(cache_routes)
    engine = app.state.engine_client = AsyncMock()
    engine.vllm_config.parallel_config.world_size_across_dp = 2
    app.get("/health")(lambda: None)
    port = free_port()
    threading.Thread(target=uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port)).run, daemon=True).start()
    client = Client(f"http://127.0.0.1:{port}", 60, 0)
    client.wait_until_up(60, lambda: False)

    broadcast = []
    sender = FullWeightSender(client, Mock(_weight_conversions=[]), torch.device("cpu"), torch.bfloat16)
    with (
        patch.object(nccl_engine, "open_trainer_endpoint", return_value=Mock(rank=0)),
        patch.object(nccl_engine, "packed_nccl_broadcast_producer", lambda iterator, **_: broadcast.extend(iterator)),
    ):
        for value in (1.0, 2.0):
            sender.send({"weight": torch.full((2, 3), value), "decay": torch.full((2,), value)})
        sender.close()

    assert [tensor.mean() for _, tensor in broadcast] == [1, 1, 2, 2]
    update = ["start_weight_update", "update_weights", "finish_weight_update", "reset_prefix_cache"]
    assert [call[0] for call in engine.method_calls] == ["init_weight_transfer_engine", *update, *update]
    engine.reset_prefix_cache.assert_called_with(True, True)
    group = nccl_engine.NCCLWeightTransferInitInfo(**engine.init_weight_transfer_engine.call_args.args[0].init_info)
    assert (group.master_address, group.rank_offset, group.world_size) == ("127.0.0.1", 1, 3)
    first = engine.update_weights.call_args_list[0].kwargs["request"].update_info
    listed = nccl_engine.NCCLWeightTransferUpdateInfo(**first)
    described = list(zip(listed.names, listed.dtype_names, listed.shapes, strict=True))
    assert sorted(described) == [("decay", "float32", [2]), ("weight", "bfloat16", [2, 3])]
    assert listed.names == [name for name, _ in broadcast[:2]]


if __name__ == "__main__":
    check_completion()
    check_transfer()
