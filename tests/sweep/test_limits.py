"""A grid is counted before it is expanded, a search outlives a bad trial, and hidden jobs still show their notes."""

import html
import json
import math

import pytest
import yaml

from runner.evaluation.provenance import merge_data_notes
from runner.runs.folder import RunFolder
from runner.sweep import search, setup
from runner.sweep.jobs import job_overrides
from runner.sweep.run import sweep
from runner.sweep.setup import read_grid
from tests.support.commands import command
from tests.support.tiny import pair_rows, write_jsonl
from tests.sweep.support import InProcess

OPTUNA = ["hydra/sweeper=optuna", "sweep_metric=eval/loss"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "train.seed=range(100000)"], "has 100,000 jobs"),
        (["-m", "train.seed=shuffle(range(1000000000000))"], "has 1,000,000,000,000 jobs"),
        (["-m", "train.lr=range(0,1,1e-30)"], "has countless jobs"),
        (["-m", "train.lr=range(0,inf,1)"], "has no end"),
        (["-m", "train.seed=range(0,5,0)"], "has no end"),
        (["plan", "-m", "train.seed=range(400)", "adapter.r=range(1,251)"], "has 100,000 jobs"),
        (["race", "train.seed=range(400)", "adapter.r=range(1,251)"], "has 100,000 jobs"),
        (["race", "rl_method=dpo,sft", "train.seed=range(2000)"], "the race has 20,000 jobs"),
        (["race", "rl_method=dpo", "race.rates=100000"], "the race has 100,000 jobs"),
        (["-m", *OPTUNA, "hydra.sweeper.n_trials=100000"], "the limit is 10,000"),
        (["-m", *OPTUNA, "hydra/sweeper/sampler=grid", "train.seed=range(100000)"], "has 100,000 jobs"),
    ],
)
def test_too_many_jobs_are_refused_before_they_are_listed(capsys, arguments, message):
    if OPTUNA[0] in arguments:
        pytest.importorskip("optuna")
    status, _, error = command(capsys, *arguments)
    assert status == 2 and message in error


def test_a_search_may_have_a_space_of_any_size():
    pytest.importorskip("optuna")
    axes = [f"+engine.args.v{n}=interval(0,1)" for n in range(30)]
    grid, searching = read_grid([*OPTUNA, "train.seed=range(1000000000)", *axes])
    labels = [grid.label(overrides).split() for overrides in job_overrides(grid, searching)]
    assert [(label[0], label[-1]) for label in labels] == [
        ("train.seed=0", "engine.args.v29=0.0"),
        ("train.seed=999999999", "engine.args.v29=1.0"),
    ]


class Alone(InProcess):
    def __init__(self, slots, always_table):
        super().__init__()


@pytest.fixture
def searched(tiny, tmp_path, monkeypatch):
    """Search in this process, and return the exit status and the sweeper's choice."""
    pytest.importorskip("optuna")
    monkeypatch.setattr(setup, "LocalExecutor", Alone)
    monkeypatch.setattr(setup, "start_server", lambda: None)

    def run(*overrides):
        sampler = ["hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
        shared = ["rl_method=sft", "train.max_steps=2", "data.eval_fraction=0.2"]
        status = sweep(tiny.overrides(*OPTUNA, *sampler, *shared, f"output_dir={tmp_path}", *overrides))
        choice = tmp_path / "optimization_results.yaml"
        return status, yaml.safe_load(choice.read_text()) if choice.exists() else None

    return run


@pytest.mark.full
def test_a_search_goes_on_after_trials_that_diverge(searched, tmp_path):
    # Three of the four overflow, so whatever the order, one does with a trial still to come.
    status, choice = searched("adapter.alpha=32,1e30,1e31,1e32", "train.lr=0.9", "train.max_grad_norm=0")
    results = {path.name: RunFolder(path).read_result() for path in tmp_path.glob("adapter.alpha-*")}
    assert sorted(result["status"] for result in results.values()) == ["failed", "failed", "failed", "finished"]
    assert (status, choice["best_params"]) == (1, {"adapter.alpha": 32})
    assert choice["best_value"] == results["adapter.alpha-32"]["eval"]["eval/loss"]


@pytest.mark.full
def test_the_highest_finite_reward_wins(searched, monkeypatch):
    values = {1: math.nan, 2: -math.inf, 3: math.inf, 4: 0.25, 5: 0.75}
    monkeypatch.setattr(Alone, "start", lambda self, jobs: None)
    monkeypatch.setattr(search, "read_metric", lambda job, _: values[job.config.train.seed])
    _, choice = searched("train.seed=1,2,3,4,5", "sweep_metric=eval/reward")
    assert choice["best_params"] == {"train.seed": 5}


@pytest.mark.full
def test_a_search_without_a_finite_trial_chooses_nothing(searched, monkeypatch):
    monkeypatch.setattr(Alone, "start", lambda self, jobs: None)
    sampler = ["hydra/sweeper/sampler=tpe", "hydra.sweeper.sampler.n_startup_trials=1", "hydra.sweeper.n_trials=3"]
    assert searched("train.lr=interval(0.1,0.2)", *sampler) == (1, None)


def test_a_note_of_some_runs_says_which():
    notes = {"a": ["All.", "Two."], "b": ["All.", "Two."], "c": ["All.", "One."], "failed": None}
    assert list(merge_data_notes(notes).values()) == [
        "All.",
        "Two. This applies to 2 of 3 runs, such as a.",
        "One. This applies to c.",
    ]
    assert merge_data_notes({"a": ["One."], "nothing to note": []}) == {"One.": "One. This applies to a."}


@pytest.mark.full
@pytest.mark.parametrize(
    "words",
    [
        ["-m", "sweep_parallel=2", "train.seed=1,2"],
        ["-m", "sweep_parallel=2", "train.seed=1,2", "data.streaming=true", "data.shuffle=false"],
        ["race", "train.lr=0.001"],
    ],
    ids=["sweep", "stream", "race"],
)
def test_jobs_whose_output_is_hidden_show_their_notes_once(tiny, tmp_path, capfd, words):
    path = write_jsonl(tmp_path / "rows.jsonl", pair_rows(40))
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:38], json.dumps({"other": 1}), *lines[38:]]) + "\n")
    keys = ["rl_method=sft", f"data.path={path}", "data.skip_bad_rows=true", "data.eval_fraction=0.2"]
    keys += ["train.batch_size=20", "train.max_steps=2", f"output_dir={tmp_path / 'sweep'}"]
    status, out, error = command(capfd, words[0], *tiny.overrides(*keys, *words[1:]))
    report = html.unescape((tmp_path / "sweep" / "report.html").read_text())
    assert status == 0, error
    notes = [[line for line in text.splitlines() if "Skipped 1 row as malformed" in line] for text in (out, report)]
    assert [len([line for line in found if "Held out" not in line]) for found in notes] == [1, 1]
