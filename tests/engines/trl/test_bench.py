"""scripts/bench.py, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.flop_counter import FlopCounterMode

from runner.core.errors import RunFailed
from scripts import bench
from scripts.make_bench_lists import to_lists
from tests.support.tiny import make_model, pair_rows, write_jsonl

SCRIPT = Path(bench.__file__)


def test_a_micro_batch_that_fails_is_passed_over(monkeypatch):
    def run_once(overrides, scratch):
        size = int(overrides[0].partition("=")[2])
        if size == 4:
            raise RunFailed("out of memory")
        return bench.Run(None, [{"seconds": 6.0 / size}], 0.0)

    monkeypatch.setattr(bench, "run_once", run_once)
    assert bench.fastest_micro_batch([], [1, 2, 4], None) == (2, {1: 6.0, 2: 3.0, 4: "failed: out of memory"})


def test_the_arithmetic_per_token_is_what_torch_counts(tiny):
    model, arithmetic = make_model(), bench.Arithmetic(tiny.config())
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**{"input_ids": model.dummy_inputs["input_ids"][:1]})
    tokens = model.dummy_inputs["input_ids"].shape[1]
    expected = tokens * (arithmetic.per_token + arithmetic.per_target) + tokens**2 * arithmetic.per_score
    assert counter.get_total_flops() == pytest.approx(expected, rel=1e-3)


@pytest.mark.full
def test_a_file_of_lists(tiny, tmp_path):
    lists, report = write_jsonl(tmp_path / "lists.jsonl", to_lists(pair_rows())), tmp_path / "bench.json"
    sizes = ["--rounds", "1", "--steps", "1", "--batch-size", "1", "--micro-batches", "1", "8"]
    assert bench.main([str(lists), *sizes, "--json", str(report), f"model.path={tiny.model()}"]) == 0
    (result,) = json.loads(report.read_text())["results"]
    assert list(result["trl_step_by_micro_batch"]) == ["1", "6"]  # a step's one list has six pairs
    assert result["largest_loss_difference"] < 1e-4
    assert 3 * result["packed"]["tokens_per_step"] <= result["trl"]["tokens_per_step"]


@pytest.mark.full
def test_the_table_and_its_json(tiny, tmp_path):
    report = tmp_path / "bench.json"
    options = ["--rounds", "1", "--micro-batches", "3", "--warm", "--json", report, f"model.path={tiny.model()}"]
    done = subprocess.run([sys.executable, SCRIPT, tiny.pairs, *options], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert "CPU only" in done.stdout and "| dpo | " in done.stdout
    (result,) = json.loads(report.read_text())["results"]
    assert result["largest_loss_difference"] < 1e-4
    assert result["packed"]["tokens_per_step"] < result["trl"]["tokens_per_step"]
    assert len(result["warm"]["seconds"]) == len(result["warm"]["step_ratios"]) == 4
    assert min(result["packed"]["step_ratios"]) <= result["ratio"] <= max(result["packed"]["step_ratios"])
    assert result["trl"]["command_seconds"] > sum(result["trl"]["seconds"])
