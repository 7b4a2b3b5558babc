"""What `run`, `multirun`, `race` and `compare` return to Python."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml

import runner
from runner.runs.folder import RunFolder
from tests.support.commands import summary
from tests.support.faults import FAULTS, plan_fault

# At the rate 0.01, the model learns the one answer that these rows prefer.
HABIT = ["rl_method=sft", "adapter=none", "data.eval_fraction=0.4", "train.batch_size=2", "train.max_steps=null"]


def habit(tiny, *overrides):
    task = [*HABIT, f"model.path={tiny.terse_model}", f"data.path={tiny.habit}", "retain.limit=5"]
    return tiny.overrides(*task, *overrides)


def assert_agrees_with_summary(result):
    """Compare with summary.csv as pandas reads it, so that a number given as text would differ."""
    stored = pd.read_csv(Path(result.folder) / "summary.csv").set_index("run")
    rows = [*result.rows, *result.starts]
    assert sorted(row["run"] for row in rows) == sorted(stored.index)
    for row in rows:
        expected = {key: None if pd.isna(value) else value for key, value in stored.loc[row["run"]].items()}
        assert {key: row[key] for key in expected} == expected
        assert row.keys() == rows[0].keys()
        assert {type(value) for value in row.values()} <= {str, int, float, bool, type(None)}


@pytest.mark.full
def test_a_sweep_returns_its_failed_job_and_a_second_call_finishes_it(tiny, tmp_path):
    overrides = habit(tiny, FAULTS, "train.lr=1e-6,0.01", "rl_method=choice(sft)", f"output_dir={tmp_path}")
    good = tmp_path / "rl_method-sft+train.lr-0.01"
    plan_fault(good, 1, "crash")

    result = runner.multirun(overrides)
    slow, failed = result.rows
    assert (slow["status"], slow["train.lr"], slow["rl_method"]) == ("finished", 1e-6, "sft")
    assert (failed["status"], failed["train.lr"], failed["score"], failed["folder"]) == (
        "failed",
        0.01,
        None,
        str(good),
    )
    assert "the planned crash" in failed["problem"]
    assert result.best is None and result.verdict.startswith("Nothing beat the start.")
    assert_agrees_with_summary(result)
    with pytest.raises(runner.Refusal, match="`best` is None if no run beats"):
        runner.generate(result.best, "wca")

    result = runner.multirun(overrides)
    table = pd.DataFrame(result.rows)
    assert table["train.lr"].tolist() == [0.01, 1e-6] and table["rank"].tolist() == [1, 2]
    assert table["train_seconds"][1] == slow["train_seconds"]  # it was not trained again
    assert result.best == str(good) and f"The run to use is {good.name}." in result.verdict
    assert runner.generate(result.best, "wca")[0].strip() == "waa wab"
    assert_agrees_with_summary(result)
    assert repr(result).splitlines()[1].split()[:4] == ["1", good.name, "finished", "1"]


@pytest.mark.full
def test_a_race_returns_its_choice_and_the_job_that_it_stopped(tiny, tmp_path):
    result = runner.race(habit(tiny, "train.lr=1e-6,0.01", f"output_dir={tmp_path}"))
    assert [(row["train.lr"], row["status"]) for row in result.rows] == [(0.01, "finished"), (1e-6, "stopped")]
    assert result.best == str((tmp_path / "best").resolve()) == result.rows[0]["folder"]
    assert any(note.startswith("The race trained on") for note in result.notes)
    assert_agrees_with_summary(result)


@pytest.mark.full
def test_a_sweep_whose_jobs_all_fail_has_their_rows(tiny, tmp_path):
    for seed in (1, 2):
        plan_fault(tmp_path / f"train.seed-{seed}", 1, "crash")
    result = runner.multirun(tiny.overrides(FAULTS, "train.seed=1,2", f"output_dir={tmp_path}"))
    assert [(row["train.seed"], row["status"], row["score"]) for row in result.rows] == [
        (1, "failed", None),
        (2, "failed", None),
    ]
    assert all("the planned crash" in row["problem"] for row in result.rows)
    assert (result.best, result.verdict) == (None, "No job finished.") and "failed" in repr(result)


@pytest.mark.broad
def test_a_search_returns_each_trial_with_its_metric_and_those_that_were_refused(tiny, tmp_path):
    pytest.importorskip("optuna")
    search = [
        "hydra/sweeper=optuna",
        "hydra/sweeper/sampler=grid",
        "hydra.sweeper.n_trials=3",
        "sweep_metric=eval/loss",
    ]
    # A search checks only the ends of a range beforehand, and the middle trial's folder holds another run.
    taken = tiny.train("train.seed=7", "train.max_steps=1", f"output_dir={tmp_path / 'train.seed-2'}")
    result = runner.multirun(
        tiny.overrides(*search, "train.seed=range(1,4)", "data.eval_fraction=0.2", f"output_dir={tmp_path}")
    )
    rows = {row["train.seed"]: row for row in result.rows}
    for seed in (1, 3):
        assert rows[seed]["sweep_metric"] == RunFolder(Path(rows[seed]["folder"])).read_result()["eval"]["eval/loss"]
    assert (rows[2]["status"], rows[2]["sweep_metric"], rows[2]["folder"]) == ("failed", None, str(taken.path))
    assert "train.seed was 7" in rows[2]["problem"]
    chosen = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert chosen["best_value"] == pd.DataFrame(result.rows)["sweep_metric"].min()


def test_compare_writes_where_the_command_line_does_and_returns_text_as_it_is(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, method in (("=1+1", "dpo"), ("other", "simpo")):
        tiny.train(f"rl_method={method}", "data.eval_fraction=0.2", f"output_dir='{tmp_path / name}'")

    result = runner.compare(["=1+1", tmp_path / "other"])
    rows = {row["run"]: row for row in result.rows}
    assert result.folder == str(tmp_path) and "'=1+1" in summary(tmp_path) and rows.keys() == {"=1+1", "other"}
    assert (rows["=1+1"]["rl_method.gamma"], rows["other"]["rl_method.gamma"]) == (None, runner.SimPO().gamma)

    result = runner.compare("other")
    assert result.folder == str(tmp_path / "other")
    assert_agrees_with_summary(result)


@pytest.mark.parametrize("folders", [[], None, [None], [{"output_dir": "run"}]])
def test_compare_refuses_what_names_no_folder(folders):
    with pytest.raises(runner.Refusal, match="Name the folders"):
        runner.compare(folders)


def test_a_resumed_run_returns_each_step_once(tiny):
    settings = [FAULTS, "train.max_steps=4", "train.save_every=2", "data.eval_fraction=0.2"]
    whole = runner.run(tiny.config(*settings))
    config = tiny.config(*settings)
    plan_fault(config.output_dir, 3, "crash")  # after the checkpoint, so step 3 is taken twice
    with pytest.raises(runner.RunFailed):
        runner.run(config)
    result = runner.run(config)

    table = pd.DataFrame(result.metrics)
    assert table["step"].tolist() == [0, 1, 2, 3, 4]
    assert table["loss"].tolist()[1:] == pytest.approx([row["loss"] for row in whole.metrics[1:]], rel=1e-4)
    assert table["eval/loss"].dropna().tolist() == [result["eval_before"]["eval/loss"], result["eval"]["eval/loss"]]
    assert result["metrics"] is result.metrics and result.output_dir == config.output_dir
    assert json.loads(json.dumps(result)) == runner.run(config) and "metrics=<5 rows>" in repr(result)
