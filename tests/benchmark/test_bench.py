"""scripts/bench.py, on a tiny model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from runner.core.errors import RunFailed
from scripts import bench
from scripts.benchmark import timing
from scripts.make_bench_lists import to_lists
from tests.benchmark.support import TIMES
from tests.support.tiny import pair_rows, write_jsonl

SCRIPT = Path(bench.__file__)


def test_a_micro_batch_that_fails_is_passed_over(monkeypatch):
    def run_once(overrides, scratch):
        size = int(overrides[0].partition("=")[2])
        if size == 4:
            raise RunFailed("out of memory")
        return timing.Run(None, [{"seconds": 6.0 / size}], 0.0)

    monkeypatch.setattr(timing, "run_once", run_once)
    assert timing.fastest_micro_batch([], [1, 2, 4], None) == (2, {1: 6.0, 2: 3.0, 4: "failed: out of memory"})


def test_the_times_are_kept_if_counting_fails(monkeypatch, capsys):
    def count(workload, warm):
        raise RunFailed("out of memory")

    monkeypatch.setattr(bench, "time_engines", lambda workload, **options: TIMES)
    monkeypatch.setattr(bench, "count_in_new_process", count)
    assert bench.main([]) == 1
    printed = capsys.readouterr()
    assert "| dpo | 3.0 (2.0 to 4.0) | 1.5 (2.0 to 4.0) |" in printed.out
    assert "its FLOPs could not be counted. out of memory" in printed.err


@pytest.mark.full
@pytest.mark.broad
def test_a_file_of_lists(tiny, tmp_path):
    lists, report = write_jsonl(tmp_path / "lists.jsonl", to_lists(pair_rows())), tmp_path / "bench.json"
    sizes = ["--rounds", "1", "--steps", "1", "--batch-size", "1", "--micro-batches", "1", "8", "--only", "time"]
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
    assert done.stdout.index("FLOPs, TRL ÷ packed") < done.stdout.index("without the CPU's kernels")
    assert result["flop_ratio"] > 1
    assert result["flops"]["packed"]["tokens"] == result["packed"]["tokens_per_step"]  # the same rows
    assert result["largest_loss_difference"] < 1e-4
    assert result["packed"]["tokens_per_step"] < result["trl"]["tokens_per_step"]
    assert len(result["warm"]["seconds"]) == len(result["warm"]["step_ratios"]) == 4
    assert min(result["packed"]["step_ratios"]) <= result["ratio"] <= max(result["packed"]["step_ratios"])
    assert result["trl"]["command_seconds"] > sum(result["trl"]["seconds"])
