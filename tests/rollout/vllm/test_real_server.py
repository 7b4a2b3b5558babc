"""Against a real vLLM server on the CPU: `make test-vllm`. ESPALIER_TEST_VLLM names its program."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from runner.check.rules.base import RULES
from runner.core.errors import Refusal, RunFailed
from runner.launch.run import run
from runner.rollout.vllm.adapter import AdapterWriter
from runner.rollout.vllm.client import Client
from runner.rollout.vllm.generator import VLLMGenerator
from runner.rollout.vllm.server import Server, server_arguments, server_environment
from runner.runs.recorder import Recorder
from runner.specs.from_config import vllm_server_spec
from scripts.gpu.check import Setting
from scripts.gpu.vllm_server import check_running_server
from tests.rollout.support import REQUESTS, SAMPLING, STOPS, TOOLS, flat
from tests.rollout.vllm.support import load_policy
from tests.support.many import run_together
from tests.support.tiny import column, folder_of

PROGRAM = os.environ.get("ESPALIER_TEST_VLLM", "")
pytestmark = [pytest.mark.external, pytest.mark.skipif(not PROGRAM, reason="ESPALIER_TEST_VLLM is not set")]

ON_A_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
WIDE_HEADS = {"hidden_size": 128, "initializer_range": 0.1}  # vLLM has no kernel for narrower ones
GAP = "sampling/sampling_logp_difference/max"


def grpo(tiny):
    return [
        *(f"model.path={tiny.model(**WIDE_HEADS)}", "data.max_length=128", "train.max_steps=3", "train.batch_size=3"),
        *("rl_method=grpo", "rl_method.rewards=['regex:wa','regex:wb']", "rl_method.num_generations=4"),
        *("rl_method.max_completion_length=8", "rl_method.temperature=0.8", "rollout.backend=vllm"),
    ]


def own_server():
    return ["rollout.gpus=1", f"rollout.command={PROGRAM}", "rollout.server_args=[--enforce-eager]"]


@contextmanager
def serving(tiny, name, overrides, *further, lora=None):
    """Yield the client of a server for the run with these overrides, started with `further` arguments."""
    config = tiny.config(*overrides, *own_server())
    spec = vllm_server_spec(config)
    arguments = [*server_arguments(spec, config.model.path, None, lora), *further]
    server = Server(PROGRAM, arguments, server_environment(spec) | ON_A_CPU, tiny.root / f"vllm-{name}.log")
    try:
        client = Client(server.url, 600, 0, server.exit_message)
        client.wait_until_up(1800, lambda: False)
        yield client
    finally:
        server.stop()


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny, "shared", grpo(tiny)) as client:
        yield client


@pytest.fixture
def overrides(tiny, client):
    return [*grpo(tiny), f"rollout.url={client.url}"]


def test_its_log_probs_are_the_trainers_at_every_step(tiny, client, overrides, monkeypatch):
    adapters, update = [], VLLMGenerator.update_weights

    def watched(self):
        update(self)
        adapters.append([model["id"] for model in client.models()[1:]])

    monkeypatch.setattr(VLLMGenerator, "update_weights", watched)
    folder = tiny.train(*overrides)
    print("gaps:", gaps := column(folder, GAP))
    assert len(gaps) == 3 and max(gaps) < 1e-3 and all(column(folder, "grad_norm"))
    assert len({name for (name,) in adapters}) == len(adapters) >= 3
    assert len(client.models()) == 1 and not (folder.path / "rollout").exists()


def test_phi3_is_served_with_its_whole_adapter(tiny):
    """Its server uses Mistral's class, which has to compute Phi-3's partial rotation too."""
    model = tiny.model("phi3", **WIDE_HEADS, partial_rotary_factor=0.5, sliding_window=None)
    overrides = [*grpo(tiny), f"model.path={model}"]
    writer = AdapterWriter(load_policy(tiny, model), torch.float32)
    with serving(tiny, "phi3", overrides, lora=writer.needs) as client:
        folder = tiny.train(*overrides, f"rollout.url={client.url}")
    assert max(column(folder, GAP)) < 1e-3 and all(column(folder, "grad_norm"))


def test_they_are_not_with_the_update_left_out(tiny, overrides, monkeypatch):
    update = VLLMGenerator.update_weights
    monkeypatch.setattr(VLLMGenerator, "update_weights", lambda self: None if self.model else update(self))
    print("gaps:", gaps := column(tiny.train(*overrides), GAP))
    assert gaps[0] < 1e-3 and min(gaps[1:]) > 1e-2


def test_two_sharded_processes_learn_what_one_does(tiny, overrides):
    overrides += ["train.optimizer=sgd", "train.lr=0.1"]
    (together,) = run_together([tiny.config(*overrides, "hardware=2xcpu", "hardware.strategy=fsdp")])
    assert max(column(together, GAP)) < 1e-3
    assert column(together, "grad_norm") == pytest.approx(column(tiny.train(*overrides), "grad_norm"), rel=1e-3)


def test_sampling_ahead_is_one_update_behind(tiny, overrides):
    gaps = column(tiny.train(*overrides, "rollout.ahead=true"), GAP)
    assert gaps[0] < 1e-3 < min(gaps[1:])


def test_episodes_go_on_after_given_tokens(tiny, client):
    generator = VLLMGenerator(client, lambda: "", ExitStack(), client.models()[0]["id"])
    groups = generator.generate(REQUESTS, SAMPLING, TOOLS)
    plain = AutoModelForCausalLM.from_pretrained(tiny.model(**WIDE_HEADS))
    for request, group in zip(REQUESTS, groups, strict=True):
        for episode in group:
            ids = torch.tensor(request.prompt.ids + episode.ids)
            logps = (plain(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1).gather(-1, ids[1:, None])
            expected = logps[-len(episode.ids) :, 0] * torch.tensor(episode.mask)
            assert episode.logps == pytest.approx(expected.tolist(), abs=1e-3)
            assert (episode.ids[-1] in STOPS) == (episode.ending != "length") and len(episode.ids) <= 20
    episodes = flat(groups)
    assert sum(not all(mask) for _, mask, _, _ in episodes) > 3
    assert len({tuple(ids) for ids, *_ in episodes}) > 10
    assert [ids for ids, *_ in flat(generator.generate(REQUESTS[:1], SAMPLING, TOOLS))] == [e.ids for e in groups[0]]
    assert flat(generator.generate(REQUESTS[:1], replace(SAMPLING, stop_ids=(), temperature=0)))[0][2] == "length"


def test_a_server_that_does_not_fit_the_run_is_named(tiny, overrides):
    other = tiny.model(seed=1, **WIDE_HEADS | {"initializer_range": 0.3})
    with pytest.raises(Refusal, match="from the policy's on average"):
        tiny.train(*overrides, f"model.path={other}")
    with pytest.raises(Refusal, match="reads 128 tokens"):
        tiny.train(*overrides, "data.max_length=200")
    with pytest.raises(RunFailed, match="max-lora-rank"):
        tiny.train(*overrides, "adapter.r=64", "rollout.retries=0")


def test_a_server_that_ignores_part_of_the_adapter_is_refused(tiny):
    with (
        serving(tiny, "partial", grpo(tiny), "--lora-target-modules", "qkv_proj", "down_proj") as client,
        pytest.raises(Refusal, match=r"adapter on self_attn\.o_proj, mlp\.gate_proj, mlp\.up_proj, so"),
    ):
        tiny.train(*grpo(tiny), f"rollout.url={client.url}")


def test_the_check_for_gpus_passes(tmp_path, monkeypatch):
    for name, value in ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    passed, figures = check_running_server(
        Setting(torch.device("cpu"), torch.float32, True, tmp_path), PROGRAM, "llama"
    )
    assert passed and len(figures["gaps"]) == 3, figures


def test_a_server_of_its_own_that_is_killed_leaves_a_run_that_resumes(tiny, overrides, monkeypatch):
    monkeypatch.delitem(RULES, "rollout-server")  # it asks for a GPU
    for name, value in ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    others, started, record = set(psutil.Process().children()), [], Recorder.step

    def kill_after_step_2(self, step, metrics):
        record(self, step, metrics)
        if step == 2:
            (server,) = (child for child in set(psutil.Process().children()) - others if "serve" in child.cmdline())
            started.extend([server, *server.children(recursive=True)])
            server.kill()

    monkeypatch.setattr(Recorder, "step", kill_after_step_2)
    config = tiny.config(*grpo(tiny), *own_server(), "rollout.start_timeout=1800")
    with pytest.raises(RunFailed, match=r"(?s)server has ended with status -9.*Step 2 is saved"):
        run(config)
    _, left = psutil.wait_procs(started, timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)

    monkeypatch.undo()
    resumed, whole = tiny.train(*overrides, f"output_dir={config.output_dir}"), tiny.train(*overrides)
    assert folder_of(config).read_result()["status"] == "finished"
    assert max(column(resumed, GAP)) < 1e-3
    assert column(resumed, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-3)


@pytest.fixture(scope="module")
def long_run(tiny):
    """The overrides of a run that samples 256 tokens, and those that send it to a server of its model."""
    model = tiny.model(**WIDE_HEADS, vocab_size=2048, max_position_embeddings=512)  # it seldom stops early
    overrides = [f"model.path={model}", "data.max_length=320", "train.max_steps=1", "train.batch_size=4"]
    overrides += ["rl_method=grpo", "rl_method.rewards=['regex:wa']", "rl_method.max_completion_length=256"]
    with serving(tiny, "long", [*overrides, "rollout.backend=vllm"]) as client:
        yield overrides, ["rollout.backend=vllm", f"rollout.url={client.url}"]


@pytest.mark.parametrize("setting", ["rl_method.top_p=0.9", "adapter=qlora"])
def test_the_gradient_over_256_tokens_is_that_of_native_sampling(tiny, long_run, setting):
    overrides, served = long_run
    (native,), (theirs,) = (column(tiny.train(*overrides, setting, *more), "grad_norm") for more in ([], served))
    print("gradient norms:", native, theirs)
    assert native / 2 < theirs < native * 2
    with pytest.raises(RunFailed, match="have collapsed") as stopped:
        tiny.train(*overrides, setting, *served, "rl_method.vllm_importance_sampling_mode=sequence_mask")
    print(stopped.value)
