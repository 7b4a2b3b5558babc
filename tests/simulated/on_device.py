"""What runs on the simulated device. test_runs.py starts these in a process of their own."""

import json
from dataclasses import dataclass

import pytest
import torch

import runner
from runner.core.errors import RunFailed
from runner.scoring.scorer import Scorer
from runner.specs.from_config import tokenizer_spec
from tests.launch.support import assert_same_run, stopped_at
from tests.simulated.device import compute_capability, waits
from tests.support.commands import command, plain_model, summary
from tests.support.lists import list_data
from tests.support.tiny import column

# FlexAttention's simulation computes every score of its padded length, so most runs here take SDPA.
GPU = ("hardware=1xa100", "hardware.cpus=null", "hardware.host_memory_gib=null", "model.attention=sdpa")
SAMPLING = "rl_method.rewards=['length:3'] rl_method.num_generations=3 rl_method.max_completion_length=6"
WAITS_PER_STEP = 6
WAITS_PER_SAMPLED_TOKEN = 2
noted = []


@dataclass
class WaitCounter(runner.Plugin):
    def step_finished(self, line):
        noted.append(waits.copy())
        waits.clear()


def waits_of_second_step(tiny, *overrides):
    tiny.train(*GPU, f"plugins=[{__name__}.WaitCounter]", *overrides)
    return noted[-1]


def assert_few_waits(tiny, *overrides):
    """The step has about 12 packs, so one wait for each pack would pass the limit."""
    found = waits_of_second_step(tiny, "train.batch_size=12", "train.pack_tokens=50", *overrides)
    assert found.total() <= WAITS_PER_STEP, found


@pytest.mark.parametrize(
    "settings",
    [
        "rl_method=sft adapter=none",
        "rl_method=sft adapter=none hardware.dtype=fp16",
        "rl_method=dpo hardware.dtype=fp16 train.gradient_checkpointing=true",
        "rl_method=dpo adapter=none model.attention=flex",
        "rl_method=kto adapter=qlora train.gradient_checkpointing=true train.pack_tokens=64",
        "rl_method=orpo adapter=dora hardware.dtype=fp32 train.tf32=true",
        "rl_method=reward adapter=qlora",
        f"rl_method=grpo {SAMPLING} rl_method.beta=0.1 hardware.dtype=fp32",
        f"rl_method=rloo {SAMPLING} adapter=qlora hardware.dtype=fp32",
        "rl_method=dpo model.path={qwen3_5}",
        "rl_method=sft model.path={gpt_oss} model.attention=flex",
        "rl_method=sft model.path={qwen3_moe} adapter=qlora",
        "rl_method=dpo engine=trl",
    ],
)
def test_a_run_follows_the_same_run_on_a_cpu(tiny, settings):
    families = {name: tiny.family(name) for name in ("qwen3_5", "gpt_oss", "qwen3_moe") if f"{{{name}}}" in settings}
    words = [*settings.format(**families).split(), "train.lr=0.0005"]  # Adam turns rounding into whole steps
    on_gpu = tiny.train(*GPU, *words)
    on_cpu = tiny.train(
        *(word for word in words if not word.startswith(("hardware.", "model.attention", "train.tf32")))
    )
    assert on_gpu.read_config().hardware.device == "cuda" and "FlexAttention failed" not in on_gpu.log_file.read_text()
    assert column(on_gpu, "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.03, abs=0.01)
    if "fp16" not in settings:  # which may skip its first steps
        assert column(on_gpu, "grad_norm")[0] == pytest.approx(column(on_cpu, "grad_norm")[0], rel=0.1)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_sampling_in_16_bits(tiny, dtype):
    run = tiny.train(*GPU, "rl_method=grpo", *SAMPLING.split(), f"hardware.dtype={dtype}", "data.eval_fraction=0.2")
    assert len(column(run, "eval/reward")) == 2 and all(tokens > 0 for tokens in column(run, "sampling_tokens"))


@pytest.mark.parametrize("settings", ["adapter=qlora", "adapter=none hardware.dtype=fp16"])
def test_a_resumed_run_equals_an_uninterrupted_one(tiny, settings):
    overrides = [*GPU, "rl_method=sft", "train.max_steps=3", *settings.split()]
    assert_same_run(stopped_at(tiny, 2, *overrides)[1](), tiny.train(*overrides))


def test_generate_compare_and_export(tiny, tmp_path, capsys):
    run = tiny.train(*GPU, "hardware.dtype=fp32", "data.eval_fraction=0.2", "train.lr=0.03")
    plain, prompt = plain_model(tiny.model(), run.final), torch.tensor([[3, 6, 7, 2, 4]])
    tokenizer = runner.rendering.tokenizer.load_tokenizer(tokenizer_spec(run.read_config().model))
    expected = tokenizer.decode(
        plain.generate(input_ids=prompt, max_new_tokens=5, do_sample=False)[0, 5:], skip_special_tokens=True
    )
    assert runner.generate(run.path, "waa wab", max_new_tokens=5) == [expected]
    assert command(capsys, "compare", run.path, "--out", tmp_path, "--answers", "1")[0] == 0
    assert float(summary(tmp_path)[run.path.name]["drift"]) > 0.01
    runner.export(run.path, tmp_path / "out")
    torch.testing.assert_close(plain_model(tmp_path / "out")(prompt).logits, plain(prompt).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward"])
def test_the_host_waits_a_few_times_a_step_and_never_for_a_pack(tiny, tmp_path, method):
    assert_few_waits(tiny, f"rl_method={method}", f"cache_dir={tmp_path}")


@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_the_host_never_waits_for_a_list_or_one_of_its_parts(tiny, tmp_path, method):
    data = list_data(tmp_path, ([0, 1], [2, 0, 1], range(12)))
    assert_few_waits(tiny, f"rl_method={method}", data, "train.pack_tokens=60", f"cache_dir={tmp_path / 'cache'}")


def test_the_host_waits_little_for_each_sampled_token(tiny):
    def total(tokens):
        sampling = [*SAMPLING.split(), f"rl_method.max_completion_length={tokens}", "rl_method.num_generations=2"]
        return waits_of_second_step(tiny, "rl_method=grpo", *sampling, "train.batch_size=2")

    short, long = total(4), total(24)
    assert any("rollout/native/generator.py" in line for line in long)  # and not the slow way, after a failed check
    assert long.total() - short.total() <= 20 * WAITS_PER_SAMPLED_TOKEN, long - short


def planted(monkeypatch, change):
    forward = Scorer.forward

    def faulty(self, request):
        values, balance = forward(self, request)
        return change(values) if isinstance(values, torch.Tensor) else values, balance

    monkeypatch.setattr(Scorer, "forward", faulty)


def test_a_planted_cpu_tensor_is_caught(tiny, monkeypatch):
    planted(monkeypatch, lambda values: values + torch.zeros(values.shape))
    with pytest.raises(RunFailed, match="on the same device"):
        tiny.train(*GPU)


def test_a_planted_wait_for_each_pack_is_caught(tiny, monkeypatch):
    planted(monkeypatch, lambda values: values + 0 * values.sum().item())
    with pytest.raises(AssertionError, match=r"step\.py"):
        assert_few_waits(tiny, "rl_method=sft")


def test_doctor(capsys):
    status, out, _ = command(capsys, "doctor", "--json")
    assert status == 0 and {finding["status"] for finding in json.loads(out)} == {"ok"}, out
    assert "attention flex, 9 heads of 64" in out


def test_the_gpu_check_at_small_sizes(tmp_path):
    from scripts import check_gpu

    # The tests above cover the other runs. The simulation has no NCCL, and does not reach into other processes.
    runs = ["DPO run", "KTO run", "hybrid", "GRPO run with", "resume", "plan", "DPO on"]
    for count, selection in [(16, ["--only", "kernels"]), (9, ["--only", "runs", "speed", "--match", *runs])]:
        report = tmp_path / f"{count}.json"
        assert check_gpu.main(["--small", "--json", str(report), *selection]) == 0
        assert [check["status"] for check in json.loads(report.read_text())["checks"]] == ["ok"] * count


def test_the_gpu_check_of_a_model_with_sinks(tmp_path, monkeypatch):
    from scripts import check_gpu

    # Its experts must not fall back. An H100 runs them without Triton, which would take minutes in the interpreter.
    report = tmp_path / "report.json"
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    with compute_capability(9, 0):
        assert check_gpu.main(["--small", "--json", str(report), "--only", "runs", "--match", "model with sinks"]) == 0
    assert [check["status"] for check in json.loads(report.read_text())["checks"]] == ["ok"]
