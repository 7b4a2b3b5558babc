"""`plan` says when a step is too small to keep the GPUs busy, and its overrides end the notice."""

import math
import re
import shlex

import pytest
from transformers import LlamaConfig

from tests.support.commands import command
from tests.support.tiny import pair_rows, save_tokenizer, write_jsonl

NOTICE = "A step is too small to keep the GPUs busy."
HOST_SECONDS = (4 * 102 + 150) * 28e-6  # the launches of four layers and those around them


@pytest.fixture(scope="module")
def plan(tiny):
    """Plans a run of a model as wide as Llama 3's 70B, of which only the config exists, on 1,200 short rows."""
    folder = tiny.root / "wide"
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=64, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    save_tokenizer(folder, "llama")
    (folder / "model.safetensors").write_bytes((tiny.model() / "model.safetensors").read_bytes())
    data = write_jsonl(tiny.root / "many.jsonl", pair_rows(1200))

    def printed(capsys, *overrides):
        run = [f"model.path={folder}", f"data.path={data}", "hardware=1xa100", "rl_method=sft"]
        status, out, err = command(capsys, "plan", *tiny.overrides(*run, *overrides))
        assert status == 0, err
        return out

    return printed


def notice_in(out):
    return next((line for line in out.splitlines() if line.startswith(NOTICE)), None)


def advised(out):
    return shlex.split(notice_in(out).rpartition(": ")[2])


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ("rl_method=kto adapter=qlora hardware=8xh100 train.batch_size=16", ["train.batch_size"]),
        ("train.batch_size=64 train.pack_tokens=64", ["train.pack_tokens"]),
        ("train.batch_tokens=60", ["train.batch_size", "train.batch_tokens"]),
        pytest.param("train.pack_tokens=64", ["train.batch_size", "train.pack_tokens"], marks=pytest.mark.full),
        pytest.param(
            "engine=trl train.batch_size=64 engine.micro_batch=2", ["engine.micro_batch"], marks=pytest.mark.full
        ),
    ],
)
def test_the_printed_overrides_end_the_notice(plan, capsys, settings, keys):
    overrides = advised(plan(capsys, *settings.split()))
    assert sorted(word.partition("=")[0] for word in overrides) == keys
    assert notice_in(plan(capsys, *settings.split(), *overrides)) is None


def test_a_step_that_keeps_an_a100_busy_may_not_keep_an_h100_so(plan, capsys):
    assert notice_in(plan(capsys, "train.batch_size=8")) is None
    assert notice_in(plan(capsys, "train.batch_size=8", "hardware.gpu=H100"))


def test_too_few_rows_leave_processes_idle_whatever_the_batch(plan, capsys, tmp_path):
    data = write_jsonl(tmp_path / "few.jsonl", pair_rows(5))
    notice = notice_in(plan(capsys, "hardware=8xa100", "train.batch_size=8", f"data.path={data}"))
    assert "3 of the 8 processes without rows" in notice and notice.endswith("and the data has only 5.")


def test_the_batch_that_too_little_data_cannot_fill_is_named_and_would_do(plan, capsys, tmp_path):
    run = ["hardware=8xh100", "train.batch_size=8"]
    notice = notice_in(plan(capsys, *run, f"data.path={write_jsonl(tmp_path / 'few.jsonl', pair_rows(32))}"))
    rows = int(re.search(r"a batch of about (\d+) rows", notice)[1])
    assert notice_in(plan(capsys, *run, f"train.batch_size={round(1.3 * rows)}")) is None
    assert notice_in(plan(capsys, *run, f"train.batch_size={round(0.7 * rows)}"))


def test_the_advised_batch_is_not_much_larger_than_needed_and_its_steps_are_named(plan, capsys):
    run = ["hardware=8xh100", "train.batch_size=8"]
    out = plan(capsys, *run)
    batch_size = int(advised(out)[0].partition("=")[2])
    assert f"an epoch with {math.ceil(1200 / batch_size)} instead of 150 steps" in notice_in(out)
    assert notice_in(plan(capsys, *run, f"train.batch_size={round(0.7 * batch_size)}"))


def test_a_larger_step_that_does_not_fit_is_named_and_not_advised(plan, capsys):
    run = ["hardware=8xh100", "train.batch_size=8"]
    mib = int(re.search(r"\((\d+) MiB\)", plan(capsys, *run))[1])
    fixed = ["train.pack_tokens=4096", f"hardware.memory_gib={(mib + 2) / 1024}"]
    assert re.search(r"with train.batch_size=\d+, would not fit", notice_in(plan(capsys, *run, *fixed)))


def test_without_the_data_the_plan_says_how_many_tokens_a_gpu_needs(plan, capsys, monkeypatch):
    monkeypatch.setattr("runner.check.data.read_data", lambda *_, **__: None)
    out = plan(capsys, "hardware.gpu=H100", "data.max_length=2048")
    tokens = int(re.search(r"Each GPU needs about (\d+) tokens a step", out)[1])
    # A token costs 4 FLOPs for each of the layers' 3.4 billion weights, at 35% of 990 TFLOP/s.
    assert notice_in(out) is None and tokens == pytest.approx(HOST_SECONDS * 0.35 * 990e12 / (4 * 3.42e9), rel=0.1)


def test_the_time_of_small_steps_is_the_hosts_on_any_gpu(plan, capsys):
    def seconds(gpu):
        out = plan(capsys, "train.batch_size=1", "train.max_steps=4000", f"hardware.gpu={gpu}")
        return int(re.search(r"Time: roughly (\d+) s", out)[1])

    assert [seconds("A100"), seconds("H100")] == pytest.approx([4000 * HOST_SECONDS] * 2, rel=0.05)


def test_the_search_for_a_batch_ends_on_a_stream(plan, capsys, monkeypatch):
    monkeypatch.setattr("runner.check.busy_gpus.MAX_BATCH_SIZE", 4)
    out = plan(capsys, "data.streaming=true", "train.batch_size=1", "hardware.gpu=H100")
    assert notice_in(out).endswith("No batch of up to 4 rows would keep them busy.")
