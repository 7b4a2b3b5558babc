"""What a real server does not do on request: stall, fail now and then, and answer wrongly."""

import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import load_file

from runner.core.errors import Refusal, RunFailed
from runner.rollout.generator import Callbacks, GeneratorFailed, Request, Sampling
from runner.rollout.vllm.client import Client
from runner.rollout.vllm.full_weights import ControlRequests, FullWeightSender, checkpoint_tensors
from runner.rollout.vllm.generator import VLLMGenerator
from runner.rollout.vllm.server import LoraSupport, Server, free_port, server_arguments, server_environment
from runner.rollout.vllm.weights import AdapterSender
from runner.specs.from_config import vllm_server_spec
from tests.rollout.support import done, flat
from tests.rollout.vllm.support import GRPO, load_policy, stored_state

STALL, DROP = "stall", "drop"


def completion(*ids):
    return 200, {"choices": [{"token_ids": ids, "logprobs": {"token_logprobs": [-token / 10 for token in ids]}}]}


def models(*names):
    return 200, {"data": [{"id": name} for name in names]}


@pytest.fixture
def server(monkeypatch):
    """Gives its `answers` in turn, and keeps what it was `asked`."""
    monkeypatch.setattr("runner.core.http.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr("runner.rollout.vllm.client.HEALTH_POLL_SECONDS", 0.001)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.asked.append((self.path, json.loads(body or "null")))
            server.key, answer = self.headers.get("Authorization"), server.answers.pop(0)
            if answer == STALL:
                self.rfile.read()  # until the client hangs up
                server.hung_up.set()
            elif answer != DROP:
                self.send_response(answer[0])
                self.end_headers()
                self.wfile.write(json.dumps(answer[1]).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answers, server.hung_up = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(server, callbacks=None, timeout=60):
    generator = VLLMGenerator(Client(f"{server.url}/v1/", timeout, 2), lambda: "policy", ExitStack())
    generator.update_weights()
    return flat(generator.generate([Request([8, 9])], Sampling({2}, 9), callbacks))


def test_a_request_is_repeated_as_it_was_and_turns_are_sent_as_token_ids(server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    server.answers += [(503, "busy"), DROP, completion(5, 2), completion(6), completion(2)]
    episodes = generate(server, Callbacks(on_stop=lambda episode: done([30, 31]) if len(episode.ids) == 2 else None))
    mask = [True, True, False, False, True, True]
    assert episodes == [([5, 2, 30, 31, 6, 2], mask, "stop", [-0.5, -0.2, 0, 0, -0.6, -0.2])]
    assert server.asked[0] == server.asked[1] == server.asked[2]
    sent = [(path, body["model"], body["prompt"], body["max_tokens"]) for path, body in server.asked[2:4]]
    assert sent == [("/v1/completions", "policy", [8, 9], 9), ("/v1/completions", "policy", [8, 9, 5, 2, 30, 31], 5)]
    assert len({body["seed"] for _, body in server.asked}) == 3
    assert server.key == "Bearer made-up"


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([(500, "broken")] * 3, r"3 time\(s\), last with status 500.*broken"),
        ([STALL] * 3, r"no answer in 0.3 seconds \(rollout.timeout\)"),
        ([(400, "too long")], "status 400.*too long"),
        ([(200, {"choices": [{"text": "no ids"}]})], "no token ids"),
        ([completion()], "no token ids"),
    ],
)
def test_retries_are_bounded(server, answers, message):
    server.answers += answers
    with pytest.raises(GeneratorFailed, match=message):
        generate(server, timeout=0.3 if STALL in answers else 60)
    assert len(server.asked) <= len(answers)


def test_cancelling_hangs_up(server):
    server.answers.append(STALL)
    assert generate(server, Callbacks(cancelled=lambda: bool(server.asked))) == [([], [], "cancelled", [])]
    assert server.hung_up.wait(30)


def test_only_this_runs_older_adapters_are_unloaded(server, tmp_path):
    earlier, other, adapters = (AdapterSender(Client(server.url, 60, 1), tmp_path / name) for name in "aba")
    stale, foreign, name = (one.write(lambda folder: folder.mkdir(parents=True)) for one in (earlier, other, adapters))
    there = models("base", stale, foreign, name)
    server.answers += [DROP, (400, "already loaded"), there, there, (200, "")]
    adapters.load(name, LoraSupport(rank=16))
    assert server.asked[0] == ("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path / "a" / name)})
    assert server.asked[-1] == ("/v1/unload_lora_adapter", {"lora_name": stale})
    assert [path.name for path in (tmp_path / "a").iterdir()] == [name]

    server.answers += [(404, "Not Found"), models("base")]
    with pytest.raises(GeneratorFailed, match="--max-lora-rank=32, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        adapters.load(name, LoraSupport(rank=24))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4"])
def test_full_weights_are_the_checkpoints_tensors_without_its_towers(tiny, family):
    policy = load_policy(tiny, tiny.family(family), "adapter=none")
    sent = dict(checkpoint_tensors(policy, stored_state(policy), torch.bfloat16, torch.device("cpu")))
    stored = load_file(tiny.family(family) / "model.safetensors")
    assert sent.keys() == {name for name in stored if "vision" not in name and "audio" not in name}
    assert all(
        torch.equal(sent[name], stored[name].bfloat16() if stored[name].ndim > 1 else stored[name]) for name in sent
    )


def test_sending_full_weights_ends_on_a_stale_cache_an_error_or_the_timeout(server, monkeypatch):
    """vLLM's sender is stood in for. test_real_loaders.py has the real one."""
    engine, for_ever = Mock(), threading.Event().wait
    monkeypatch.setattr(FullWeightSender, "_connect", lambda self: engine)
    sender = FullWeightSender(Client(server.url, 60, 3), None, torch.device("cpu"), torch.bfloat16)
    server.answers += [(200, {"success": True}), (200, {"success": False}), (500, "no such weight")]
    sender.send({})
    with pytest.raises(GeneratorFailed, match="kept the keys and values"):
        sender.send({})

    def wait_in_nccl():
        with suppress(GeneratorFailed):  # vLLM makes the request in another thread, and looks at it afterwards
            ControlRequests(sender.client, sender._fail).update_weights({})
        for_ever()

    engine.send_weights = wait_in_nccl
    with pytest.raises(GeneratorFailed, match=r"(?s)1 time.*no such weight.*--language-model-only"):
        sender.send({})

    engine.send_weights = for_ever
    sender.client.timeout = 0.2
    with pytest.raises(GeneratorFailed, match=r"no end after 0\.2 seconds"):
        sender.send({})
    sender.close()
    engine.shutdown.assert_not_called()


def test_a_run_names_a_server_that_is_absent_or_unfit(tiny, server):
    with pytest.raises(RunFailed, match="No vLLM server answered"):
        tiny.train(*GRPO, f"rollout.url=http://127.0.0.1:{free_port()}", "rollout.start_timeout=0.01")
    server.answers += [(200, ""), models("base"), completion(7)]
    with pytest.raises(Refusal, match="--logprobs-mode processed_logprobs"):
        tiny.train(*GRPO, f"rollout.url={server.url}", "rl_method.temperature=0.7")


def test_a_server_of_its_own_gets_the_gpus_after_the_trainers(tiny, monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "7,5,3,1", "RANK": "0", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    config = tiny.config(*GRPO, "hardware.processes=2", "rollout.gpus=2", "adapter.r=24", "rollout.server_args=[-x,3]")
    spec = vllm_server_spec(config)
    environment, arguments = server_environment(spec), server_arguments(spec, "org/model", "abc")
    assert environment["CUDA_VISIBLE_DEVICES"] == "3,1" and not {"RANK", "MASTER_PORT"} & set(environment)
    assert {"--tensor-parallel-size=2", "--max-lora-rank=32", "--revision=abc"} < set(arguments)
    assert (arguments[0], arguments[-2:]) == ("org/model", ["-x", "3"])


def test_keys_reach_the_server_by_its_environment_and_not_its_arguments(tiny, server):
    given = "rollout.server_args=[--api-key,made-up,--enforce-eager,'--hf_token=also-made-up',--seed,3]"
    config = tiny.config(*GRPO, "rollout.gpus=1", given)
    spec = vllm_server_spec(config)
    environment, arguments = server_environment(spec), server_arguments(spec, "org/model", "abc")
    assert (environment["VLLM_API_KEY"], environment["HF_TOKEN"]) == ("made-up", "also-made-up")
    assert arguments[-3:] == ["--enforce-eager", "--seed", "3"] and "made-up" not in " ".join(arguments)
    server.answers.append(models("base"))
    Client(server.url, 60, 0, key="made-up").without_retries().models()
    assert server.key == "Bearer made-up"


def test_a_server_that_dies_is_quoted_and_leaves_no_process(tmp_path):
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\n/bin/sleep 600 &\necho $!\necho "out of memory"\nexit 3\n')
    program.chmod(0o755)
    server = Server(str(program), [], {}, tmp_path / "vllm.log")
    with pytest.raises(GeneratorFailed, match=r"(?s)ended with status 3.*out of memory"):
        Client(server.url, 60, 3, server.exit_message).wait_until_up(60, lambda: False)
    worker = psutil.Process(int(server.log_file.read_text().split()[0]))
    server.stop()
    assert all(left.status() == psutil.STATUS_ZOMBIE for left in psutil.wait_procs([worker], timeout=2)[1])
