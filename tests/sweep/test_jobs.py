"""A sweep's jobs: side by side, known by their config, on the same data, and stopped at any moment."""

import json
import signal

import psutil
import pytest

from runner.check.resolve import resolve
from runner.core.errors import Refusal, RunInterrupted
from runner.core.machine import usable_cpus
from runner.evaluation.answers import collect
from runner.launch import run as launcher
from runner.launch.claim import input_hashes
from runner.rendering import tokenizer
from runner.runs.folder import RunFolder
from runner.sweep.grid import Grid
from runner.sweep.jobs import compose_jobs
from runner.sweep.run import sweep
from runner.sweep.setup import prepare_sweep, read_grid
from tests.launch.test_workers import command as started_command
from tests.launch.test_workers import is_alive
from tests.support.commands import command, summary
from tests.support.faults import FAULTS, plan_fault, wait_for_hold, wait_until
from tests.support.tiny import folder_of, pair_rows, write_jsonl
from tests.sweep.support import InProcess

HELD = "data.eval_fraction=0.2"


def checked(tiny, folder, *overrides):
    grid, _ = read_grid(tiny.overrides(HELD, f"output_dir={folder}", *overrides))
    return prepare_sweep(grid, compose_jobs(grid, False)).jobs


@pytest.mark.full
def test_a_job_finds_its_run_under_any_name(tiny, tmp_path):
    for name, method in (("rl_method-dpo", "dpo"), ("0", "simpo")):
        tiny.train(HELD, f"rl_method={method}", f"output_dir={tmp_path / name}")

    def folders(*overrides):
        return [(job.folder.path.name, job.is_done) for job in checked(tiny, tmp_path, *overrides)]

    assert folders("rl_method=dpo,simpo", "train.lr=3e-3,1e-4") == [
        ("rl_method-dpo", True),
        ("0", True),
        ("rl_method-dpo+train.lr-0.0001", False),
        ("rl_method-simpo+train.lr-0.0001", False),
    ]
    numbered = folders("rl_method=ipo,simpo", "hydra.sweep.subdir=${hydra.job.num}")
    assert numbered == [("0-2", False), ("0", True)]
    # What does not change the learning still tells two jobs apart, where the sweep varies it.
    assert folders("train.save_every=7,500") == [("train.save_every-7", False), ("rl_method-dpo", True)]


def test_jobs_that_differ_in_rate_or_seed_are_resolved_once(tiny, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "runner.launch.conversion.resolve", lambda config, **more: calls.append(1) or resolve(config, **more)
    )
    jobs = checked(tiny, tmp_path, "rl_method=dpo,kto", "train.lr=0.1,0.01", "train.seed=1,2", "train.max_steps=null")
    assert len(calls) == 2 and sorted(job.steps for job in jobs) == [4] * 4 + [7] * 4


def test_jobs_that_share_a_models_files_are_checked_as_they_are_alone(tiny, tmp_path, monkeypatch):
    loads, load = [], tokenizer.load_tokenizer
    monkeypatch.setattr(tokenizer, "load_tokenizer", lambda model: loads.append(1) or load(model))
    models = f"model.path={tiny.model()},{tiny.model(hidden_size=64)}"
    jobs = checked(tiny, tmp_path, models, "model.chat_template=null,chatml", "rl_method=dpo,reward", "adapter.r=2,8")
    assert (len(jobs), len(loads)) == (16, 4)
    for job in jobs:
        alone = resolve(job.config, launching=True)
        assert job.spec.inputs == input_hashes(alone)
        assert job.resources.memory_gib == alone.memory.estimate.total / 2**30


def test_a_value_that_refers_to_the_seed_follows_it(tiny):
    for more, names in (([], [None] * 3), (["wandb.mode=offline", "wandb.name=s${train.seed}"], ["s1", "s2", "s3"])):
        configs = compose_jobs(read_grid(tiny.overrides("train.seed=1,2,3", *more))[0], False)
        assert [(config.train.seed, config.wandb.name) for _, config in configs] == list(enumerate(names, 1))


@pytest.mark.full
def test_data_that_is_edited_reaches_no_ranking(tiny, tmp_path, capsys):
    data, root = write_jsonl(tmp_path / "rows.jsonl", pair_rows()), tmp_path / "sweep"
    first, second = checked(tiny, root, f"data.path={data}", "rl_method=dpo,simpo")
    here = InProcess()
    here.start([first])
    write_jsonl(data, pair_rows()[:-1])
    with pytest.raises(Refusal, match="Since the sweep began, the data has other rows"):
        launcher.run(second.config, inputs=second.spec.inputs)

    launcher.run(second.config)  # as a run of its own
    assert "The data was edited between these runs" in command(capsys, "compare", root)[1]
    assert summary(root)["rl_method-dpo"]["table"] != summary(root)["rl_method-simpo"]["table"]
    before = summary(root)
    command(capsys, "compare", root, "--data", write_jsonl(tmp_path / "other.jsonl", pair_rows()[:4]))
    assert summary(root) != before
    command(capsys, "compare", root)
    assert summary(root) == before
    (first.folder.path / "scores.json").unlink()
    for stored in (json.loads(first.folder.inputs_file.read_text()),) * 2:
        command(capsys, "compare", first.folder.path)
        assert "Its data has changed since" in summary(first.folder.path)["rl_method-dpo"]["problem"]
        stored.pop("sources", None)  # as the release wrote it
        first.folder.inputs_file.write_text(json.dumps(stored))


def test_a_signal_during_the_comparison_says_how_to_go_on(tiny, tmp_path, monkeypatch):
    tiny.train(HELD, f"output_dir={tmp_path / 'run'}")

    def interrupted(*_):
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(collect, "_make_evaluator", interrupted)
    with pytest.raises(RunInterrupted, match=f"comparison.*was stopped.*hydra.sweep.dir={tmp_path}"):
        sweep(tiny.overrides(HELD, f"output_dir={tmp_path}"))


def test_an_interrupt_that_a_library_turns_into_an_error_is_no_crash(tiny, monkeypatch):
    def importing(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("could not load the extension") from None

    monkeypatch.setattr("runner.engines.job.run_job", importing)
    config = tiny.config()
    with pytest.raises(RunInterrupted):
        launcher.run(config)
    assert folder_of(config).read_result()["status"] == "interrupted"


@pytest.mark.full
@pytest.mark.skipif(usable_cpus() < 2, reason="needs two cores")
def test_two_jobs_run_at_once_on_their_own_cores_and_end_with_a_killed_sweep(tiny, tmp_path, capsys):
    runs = [tmp_path / f"train.seed-{seed}" for seed in (1, 2)]
    for run in runs:
        plan_fault(run, 1, "hold")
    overrides = tiny.overrides(FAULTS, "train.seed=1,2,3", "sweep_parallel=2", f"output_dir={tmp_path}")
    with started_command(["-m", *overrides]) as process:
        try:
            first, second = (psutil.Process(wait_for_hold(run)) for run in runs)
            assert not set(first.cpu_affinity()) & set(second.cpu_affinity())
            family = psutil.Process(process.pid).children(recursive=True)
            out = command(capsys, "status", tmp_path)[1]
        finally:
            process.kill()
    assert (out.count("running"), out.count("1/2"), out.count("waiting")) == (2, 2, 1) and "of training is left" in out
    wait_until(lambda: not any(map(is_alive, family)), "the jobs and their server to leave")
    assert "repeat the command" in command(capsys, "status", tmp_path)[1]


def test_status_of_a_run(tiny, tmp_path, capsys):
    with pytest.raises(RunInterrupted):
        tiny.train("train.max_steps=null", "train.pause_at=3", f"output_dir={tmp_path}")
    seen = json.loads(command(capsys, "status", tmp_path, "--json")[1])
    seconds = [line["seconds"] for line in RunFolder(tmp_path).read_metrics()]
    assert [(job["state"], job["step"], job["steps"]) for job in seen["jobs"]] == [("interrupted", 3, 4)]
    assert seen["seconds_left"] == pytest.approx(sum(seconds) / 3)
    assert command(capsys, "status", tmp_path / "checkpoints")[0] == 2


def test_a_login_in_a_swept_address_names_no_folder():
    grid, overrides = Grid({}, frozenset({"data.path"})), ["data.path='https://me:hush@files.test/a.jsonl?key=hush'"]
    assert "hush" not in grid.folder_name(overrides) + grid.label(overrides)
