"""Runs share a start in `compare` only if they started from the same model."""

import json
import shutil
from types import SimpleNamespace

import pytest

from runner.evaluation.answers.benchmarks import run_benchmarks
from runner.evaluation.entries import find_entries
from tests.models.test_outside_adapters import logits
from tests.support.commands import command, summary

pytestmark = pytest.mark.full

UNCHANGED = ("rl_method=sft", "train.lr=1e-12", "train.max_steps=1", "data.eval_fraction=0.3")
QLORA = (*UNCHANGED, "adapter=qlora", "adapter.targets=[q_proj]")


@pytest.fixture(scope="module")
def quantized_runs(tiny):
    """Two runs that have not moved. The second leaves the MLPs' up_proj unquantized, and so starts elsewhere."""
    return tiny.train(*QLORA), tiny.train(*QLORA, "adapter.full_modules=[up_proj]")


def compared(capsys, runs, out):
    """Return the drift of each run, and the number of starts in the table."""
    assert command(capsys, "compare", *(run.path for run in runs), "--out", out, "--answers=0")[0] == 0
    rows = summary(out)
    return [float(rows[run.path.name]["drift"]) for run in runs], len(rows) - len(runs)


def as_the_last_release_stored_them(run, drift):
    file = run.path / "scores.json"
    stored = json.loads(file.read_text())
    stored.pop("start_identity", None)
    for row in stored["trained"]["rows"].values():
        for side in row["sides"]:
            side["drift"] = drift * side["tokens"]
    file.write_text(json.dumps(stored))


def test_runs_that_quantize_other_layers_have_starts_of_their_own(quantized_runs, tmp_path, capsys):
    assert compared(capsys, quantized_runs, tmp_path) == (pytest.approx([0, 0], abs=1e-4), 2)


def test_scores_that_a_release_may_have_taken_from_another_start_are_not_reused(tiny, quantized_runs, tmp_path, capsys):
    runs = [quantized_runs[1], tiny.train(*UNCHANGED)]
    compared(capsys, runs, tmp_path)
    for run in runs:
        as_the_last_release_stored_them(run, 0.058)
    # The plain run cannot have been given another's start, so its stored scores stand.
    assert compared(capsys, runs, tmp_path)[0] == pytest.approx([0, 0.058], abs=1e-4)


def test_each_start_has_its_own_benchmarks(quantized_runs):
    def evaluate(load, tokenizer):
        return {"logits": [float(logits(load()).sum()), None]}

    harness = SimpleNamespace(identity=[], limit=None, evaluate=evaluate)
    found = run_benchmarks(harness, find_entries([run.path for run in quantized_runs]), trust_code=False)
    values = [results["logits"][0] for results in found.models.values()]
    assert len(values) == 4 and values[2:] == pytest.approx(values[:2], abs=1e-3)
    assert values[0] != pytest.approx(values[1], abs=1e-2)


def test_runs_of_other_ranks_and_seeds_share_a_start_wherever_it_lies(tiny, tmp_path, capsys):
    copy = shutil.copytree(tiny.model(), tmp_path / "copy")
    runs = [tiny.train(*UNCHANGED), tiny.train(*UNCHANGED, f"model.path={copy}", "adapter.r=4", "train.seed=5")]
    assert compared(capsys, runs, tmp_path) == (pytest.approx([0, 0], abs=1e-4), 1)
