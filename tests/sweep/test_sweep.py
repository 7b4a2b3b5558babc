"""Sweeps on this machine."""

import csv
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from runner.config.composition.compose import parse
from runner.core.errors import Refusal, RunInterrupted
from runner.runs.folder import RunFolder
from runner.sweep.grid import Grid
from runner.sweep.run import sweep
from tests.launch.support import assert_same_run, snapshot
from tests.support.commands import summary
from tests.support.faults import FAULTS, plan_fault, wait_for_hold


def finish_beforehand(tiny, folder, *overrides):
    """In this process, which is quicker than a sweep's own."""
    return tiny.train("data.eval_fraction=0.2", f"output_dir='{folder}'", *overrides)


@pytest.mark.full
def test_a_failed_job_stops_no_other_and_repeating_resumes_it(tiny, tmp_path, capfd):
    shared = [FAULTS, "data.eval_fraction=0.2", "train.save_every=1"]
    overrides = tiny.overrides(*shared, "rl_method=dpo,simpo", f"output_dir={tmp_path}")
    dpo, simpo = RunFolder(tmp_path / "rl_method-dpo"), RunFolder(tmp_path / "rl_method-simpo")
    plan_fault(dpo.path, 1, "crash")

    assert sweep(overrides) == 1
    assert [run.read_result()["status"] for run in (dpo, simpo)] == ["failed", "finished"]
    assert Path(f"{simpo.path}.sweep").read_text() == str(tmp_path)
    output = "".join(capfd.readouterr())
    assert output.count("the planned crash") == 2  # when it happens, and in the comparison
    assert "Traceback" not in output
    assert "INFO:root:" not in simpo.log_file.read_text()  # importing gptqmodel makes every library's notes appear
    assert "rl_method-dpo" in (tmp_path / "report.html").read_text()
    untouched = snapshot(simpo.path)

    assert sweep(overrides) == 0
    assert untouched.items() <= snapshot(simpo.path).items()
    assert "Resuming after step 1" in dpo.log_file.read_text()
    assert_same_run(dpo, tiny.train(*shared))
    assert len(list(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))) >= 2
    assert "rl_method-simpo" in (tmp_path / "report.html").read_text()


@pytest.mark.full
def test_a_signal_stops_the_whole_sweep(tiny, tmp_path):
    first = RunFolder(tmp_path / "train.seed-1")
    plan_fault(first.path, 1, "hold")
    with ThreadPoolExecutor(1) as pool, pytest.raises(RunInterrupted, match=f"hydra.sweep.dir={tmp_path}"):
        pool.submit(lambda: wait_for_hold(first.path) and os.kill(os.getpid(), signal.SIGINT))
        sweep(tiny.overrides(FAULTS, "train.seed=1,2", "sweep_parallel=1", f"output_dir={tmp_path}"))
    assert first.checkpoint_steps() == [1]
    assert not (tmp_path / "train.seed-2").exists()


@pytest.mark.full
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["rl_method=ipo,orpa", "train.lr=0.001,-1"], ["3 of 4 jobs", "* train.lr=-1 rl_method=ipo", "orpo?"]),
        (["data.max_length=4,200"], ["1 of 2 jobs", "* data.max_length=4", "to keep them all"]),
        (["hardware=cpu,8xa100", "train.batch_size=8"], ["1 of 2 jobs", "needs 8 x A100"]),
        (["hardware.nodes=1,2"], ["cannot span 2 nodes"]),
        (["rl_method=glob(*po)", "rl_method.gamma=1"], ["* rl_method=dpo", "* rl_method=orpo"]),
        (["train.lr=interval(0.001,0.01)"], ["hydra/sweeper=optuna"]),
        (["train.seed=range(0)"], ["no values"]),
        (["adapter=none", "train.seed=1,2", "adapter.r=4"], ["2 of 2 jobs", "adapter.r has no effect"]),
        (["output_dir=a,b"], ["whole sweep"]),
        (["train.seed=1,2", "hydra.sweep.subdir=same"], ["would share"]),
        (["train.seed=1,2", "hydra.sweep.subdir=${nothing}"], ["hydra.sweep.subdir"]),
        (["train.seed=1,2", "sweep_metric=eval/loss"], ["needs held-out rows"]),
        (["train.seed=1,2", "hydra/launcher=submitit_local"], ["not supported"]),
        (["train.seed=1,2", "hydra.job.chdir=true"], ["no effect"]),
    ],
)
def test_every_bad_job_is_listed_and_none_starts(tiny, tmp_path, overrides, expected):
    with pytest.raises(Refusal) as refusal:
        sweep(tiny.overrides(f"output_dir={tmp_path / 'sweep'}", *overrides))
    for text in expected:
        assert text in str(refusal.value)
    assert "schema" not in str(refusal.value)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.full
def test_a_key_for_some_jobs_is_left_out_of_the_others(tiny, tmp_path, capsys):
    finish_beforehand(tiny, tmp_path / "adapter-none", "adapter=none")
    finish_beforehand(tiny, tmp_path / "adapter-lora", "adapter.r=4")
    assert (
        sweep(
            tiny.overrides("data.eval_fraction=0.2", "adapter=none,lora", "adapter.r=4", f"hydra.sweep.dir={tmp_path}")
        )
        == 0
    )
    output = capsys.readouterr().out
    assert "adapter=none: left out adapter.r=4" in output
    assert output.count("already finished") == 2
    assert "go under hydra.sweep.dir" in output


def test_a_folder_that_holds_other_settings_is_refused_before_any_job(tiny, tmp_path):
    tiny.train(f"output_dir={tmp_path / 'train.seed-2'}", "train.seed=2", "train.lr=0.001")
    with pytest.raises(Refusal, match=r"(?s)\* train.seed=2.*train.lr was 0.001"):
        sweep(tiny.overrides("train.seed=1,2", f"output_dir={tmp_path}"))
    assert not (tmp_path / "train.seed-1").exists()


@pytest.mark.full
def test_an_experiment_file_holds_the_axes_and_the_user_names_the_folders(tiny, tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "seeds.yaml").write_text(
        "# @package _global_\nhydra:\n  sweeper:\n    params:\n      train.seed: 7,8\n"
    )
    folder = tmp_path / "a $(b); ${c}"
    escaped = str(folder).replace("${", r"\${")
    runs = [finish_beforehand(tiny, f"{escaped}/{n}-{7 + n}", f"train.seed={7 + n}") for n in range(2)]
    overrides = [f"hydra.searchpath=[{tmp_path}]", "+experiment=seeds", "data.eval_fraction=0.2", "sweep_metric=loss"]
    places = ["output_dir=null", f"hydra.sweep.dir='{escaped}'", "hydra.sweep.subdir=${hydra.job.num}-${train.seed}"]
    assert sweep(tiny.overrides(*overrides, *places)) == 0
    output = capsys.readouterr().out
    assert "train.seed=7: already finished\ntrain.seed=8: already finished" in output
    assert f"train.seed=8: loss {runs[1].read_result()['eval']['eval/loss']:.6g}" in output
    assert (folder / "report.html").exists()


def test_folder_names_are_safe_and_distinct_for_any_value():
    values = ["a", "A", "'a b'", "a_b", "a/b", "../..", "'..'", "''", "null", "'null'", "1", "'1'", "[a,b]", "'[a,b]'"]
    values += ["x" * 300 + "1", "1" + "x" * 300, "2" + "x" * 300, "'é'", "'è'", "'$(x)'", "'a+key-b'"]
    grid = Grid({}, frozenset({"data.path", "key"}))
    names = [grid.folder_name([f"data.path={value}", "train.seed=1"]) for value in values]
    names.append(grid.folder_name(["key=b", "data.path=a"]))
    assert (names[0], names[-1]) == ("data.path-a", "data.path-a+key-b")
    assert len({name.lower() for name in names}) == len(names)
    for name in names:
        assert Path(name).name == name and len(name.encode()) < 255
        assert parse([f"init_from={name}"])[0].value() == name


@pytest.mark.full
def test_optuna_seeks_the_best_answers_and_a_flagged_trial_gains_nothing(tiny, tmp_path):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.seed=0", "sweep_metric=score"]
    search += ["rl_method=sft", f"data.path={tiny.habit}", "adapter=none", "train.max_steps=8", "train.lr=1e-9,0.01"]
    search += ["data.eval_fraction=0.3", f"output_dir={tmp_path}"]

    def best(limit):
        assert sweep(tiny.overrides(*search, f"retain.limit={limit}")) == 0
        return yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]

    value, scores = best(50), {name: float(row["score"]) for name, row in summary(tmp_path).items()}
    assert value == pytest.approx(scores["train.lr-0.01"], abs=1e-5) and value > scores["train.lr-1e-09"] + 0.3
    assert best(0.001) == pytest.approx(scores["untrained"], abs=1e-5)


@pytest.mark.full
def test_optuna_searches_an_interval_for_the_chosen_metric(tiny, tmp_path, capfd):
    pytest.importorskip("optuna")
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.sampler.seed=0"]
    search += ["train.lr=tag(log,interval(0.0001,0.01))", "data.eval_fraction=0.2", f"output_dir={tmp_path}"]
    with pytest.raises(Refusal, match="Set sweep_metric"):
        sweep(tiny.overrides(*search))
    with pytest.raises(Refusal, match="1 of 2 jobs"):
        sweep(tiny.overrides(*search, "sweep_metric=eval/loss", "train.lr=interval(0.1,2.0)"))
    arguments = sys.argv

    assert sweep(tiny.overrides(*search, "sweep_metric=eval/loss")) == 0

    runs = [RunFolder(path) for path in tmp_path.glob("train.lr-*")]
    losses = {run.read_result()["eval"]["eval/loss"]: run.read_config().train.lr for run in runs}
    assert len(losses) == 2
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (best["best_value"], best["best_params"]) == (min(losses), {"train.lr": losses[min(losses)]})
    assert capfd.readouterr().err == ""
    assert sys.argv is arguments
    with pytest.raises(Refusal, match="Did you mean eval/loss"):
        sweep(tiny.overrides(*search, "sweep_metric=eval/los"))
    assert sweep(tiny.overrides(*search, "sweep_metric=eval/loss", "train.seed=5")) == 1
    assert "train.seed was 42 and is 5" in capfd.readouterr().out
