"""Sweeps on a real SLURM."""

import json
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from runner.core.errors import Refusal, RunInterrupted
from runner.runs.folder import RunFolder
from runner.runs.race_record import read_race
from runner.sweep.race.budget import TimeBudget
from runner.sweep.race.run import race
from runner.sweep.run import sweep
from tests.launch.support import assert_same_run
from tests.support.commands import command
from tests.support.faults import FAULTS, plan_fault, wait_for_hold, wait_until
from tests.sweep.cluster import is_available, running_cluster, slurm
from tests.sweep.support import planned_scripts

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not is_available(), reason="needs root, and Debian's slurmctld slurmd slurm-client munge"),
]

RUN = [FAULTS, "train.max_steps=4", "train.batch_size=8"]
SLURM = "hydra/launcher=submitit_slurm"
HELD = "+hydra.launcher.additional_parameters.hold=true"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with running_cluster() as root:
        yield root


@pytest.fixture(scope="module")
def uninterrupted(tiny):
    return tiny.train(*RUN)


@pytest.fixture
def said(caplog):
    """Whether the sweep has said something yet. Unlike capsys, it can be asked from another thread."""
    logger = logging.getLogger("runner.sweep.slurm")
    logger.addHandler(caplog.handler)
    yield lambda text: any(text in record.getMessage() for record in list(caplog.records))
    logger.removeHandler(caplog.handler)


def job_id(folder):
    record = folder.path / ".slurm" / "job.json"
    return json.loads(wait_until(lambda: record.exists() and record.read_text(), "the submission"))["id"]


def described(folder):
    return slurm("scontrol", "show", "job", job_id(folder))


def submitted_script(folder):
    """SLURM's own copy of the script."""
    return slurm("scontrol", "write", "batch_script", job_id(folder), "-").strip()


@contextmanager
def meanwhile(action):
    def or_end_the_jobs():
        try:
            action()
        except BaseException:
            slurm("scancel", "--user=root")  # or the sweep would wait for ever
            raise

    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(or_end_the_jobs)
        yield
    acting.result()


def start_again_now(folder):
    """SLURM holds a requeued job back for two minutes."""
    wait_until(lambda: "JobState=PENDING" in described(folder), "the requeue")
    slurm("scontrol", "update", f"JobId={job_id(folder)}", "StartTime=now")


def test_a_sweep_asks_for_each_jobs_hardware_and_checks_it_on_the_node(tiny, uninterrupted, tmp_path, capsys):
    root = tmp_path / 'a b; $(touch x) "c" `d` #e'
    axes = ["hardware=cpu,8xa100", "rl_method=dpo,kto"]
    names = [f"hardware-{hardware}+rl_method-{method}" for hardware in ("cpu", "8xa100") for method in ("dpo", "kto")]
    dpo, kto, on_gpus, _ = (RunFolder(root / name) for name in names)
    comment = "hydra.launcher.comment='$(touch y) z'"
    # In one cache, whichever job is first would decide the last bits of the other's reference.
    caches = f"cache_dir={tmp_path}/cache-${{rl_method.name}}"

    overrides = tiny.overrides(*RUN, *axes, SLURM, comment, caches, f"output_dir='{root}'")
    planned = planned_scripts(command(capsys, "plan", "-m", *overrides)[1])
    assert not root.exists() and not slurm("squeue", "--noheader")

    assert sweep(overrides) == 1

    assert planned == [submitted_script(dpo), submitted_script(on_gpus)]
    assert_same_run(dpo, uninterrupted)
    assert kto.read_result()["status"] == "finished"
    assert Path(f"{kto.path}.sweep").read_text() == str(root)
    assert job_id(dpo).partition("_")[0] == job_id(kto).partition("_")[0] != job_id(on_gpus).partition("_")[0]
    for asked in ("NumNodes=1", "CPUs/Task=32", "MinMemoryNode=256G", "gres:gpu:8", "Comment=$(touch y) z"):
        assert asked in described(on_gpus).replace("gres/gpu", "gres:gpu")
    output = capsys.readouterr().out
    assert output.count("needs 8 x A100 on this machine, which has no GPU") == 2
    assert output.count("Kept 24 rows for training") == 1


def test_a_two_node_job_saves_at_its_time_limit_and_finishes_after_a_requeue(tiny, uninterrupted, tmp_path):
    folder = RunFolder(tmp_path / "run")
    plan_fault(folder.path, 2, "hold")

    def warn():
        wait_for_hold(folder.path)
        slurm("scancel", "--signal=USR2", job_id(folder))  # what SLURM sends ahead of the limit
        start_again_now(folder)

    with meanwhile(warn):
        assert sweep(tiny.overrides(*RUN, "hardware.nodes=2", SLURM, f"output_dir={tmp_path}")) == 0
    assert "Restarts=1" in described(folder) and "NodeList=n[1-2]" in described(folder)
    assert folder.read_result()["world_size"] == 2
    assert "Resuming after step 2" in folder.log_file.read_text()
    assert_same_run(folder, uninterrupted, 1e-4)


def test_a_preempted_job_resumes_and_a_repeated_sweep_follows_it(tiny, uninterrupted, tmp_path, said, capsys, caplog):
    folder = RunFolder(tmp_path / "run")
    overrides = tiny.overrides(*RUN, SLURM, f"output_dir={tmp_path}")
    planned = planned_scripts(command(capsys, "plan", "-m", *overrides)[1])
    plan_fault(folder.path, 2, "hold")

    with meanwhile(lambda: wait_for_hold(folder.path) and os.kill(os.getpid(), signal.SIGINT)):  # noqa: SIM117
        with pytest.raises(RunInterrupted, match="The jobs go on"):
            sweep(overrides)
    first_id = job_id(folder)
    assert planned == [submitted_script(folder)]
    out = command(capsys, "plan", "-m", *overrides)[1]
    assert f"already submitted, as job {first_id}" in out and not planned_scripts(out)
    caplog.clear()

    def preempt():
        wait_until(lambda: said("already submitted"), "the second sweep")
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        start_again_now(folder)

    with meanwhile(preempt):
        assert sweep(overrides) == 0
    assert job_id(folder) == first_id and "Restarts=1" in described(folder)
    assert "Resuming after step 2" in folder.log_file.read_text()
    assert_same_run(folder, uninterrupted)


def test_a_cancelled_job_saves_and_stays_cancelled(tiny, tmp_path):
    folder = RunFolder(tmp_path / "run")
    plan_fault(folder.path, 2, "hold")
    with meanwhile(lambda: wait_for_hold(folder.path) and slurm("scancel", job_id(folder))):
        assert sweep(tiny.overrides(*RUN, SLURM, f"output_dir={tmp_path}")) == 1
    assert "JobState=CANCELLED" in described(folder)
    assert (folder.read_result()["status"], folder.checkpoint_steps()) == ("interrupted", [2])


def test_a_job_that_cannot_start_says_why_and_its_end_is_noticed(tiny, tmp_path, capsys, said):
    def cancel():
        wait_until(lambda: said("in the queue, because of JobHeld"), "the reason")
        slurm("scancel", job_id(RunFolder(tmp_path / "run")))

    with meanwhile(cancel):
        assert sweep(tiny.overrides(*RUN, SLURM, HELD, f"output_dir={tmp_path}")) == 1
    assert "ended without a result" in capsys.readouterr().out


def test_a_request_that_the_cluster_rejects_takes_the_others_back(tiny, tmp_path):
    with pytest.raises(Refusal, match=r"SLURM did not accept hardware\.cpus=1000: sbatch: error"):
        sweep(tiny.overrides(*RUN, "hardware.cpus=1,1000", SLURM, HELD, f"output_dir={tmp_path}"))
    assert "JobState=CANCELLED" in described(RunFolder(tmp_path / "hardware.cpus-1"))


@pytest.mark.broad
def test_a_race_pauses_and_scores_its_job_on_the_node(tiny, tmp_path):
    run = ["rl_method=sft", f"data.path={tiny.habit}", "data.eval_fraction=0.4", "adapter=none", "train.lr=0.02"]
    assert race(tiny.overrides(*run, SLURM, "race.by=logp", "race.allow_flagged=true", f"output_dir={tmp_path}")) == 0
    assert_same_run(RunFolder(tmp_path / "best"), tiny.train(*run))
    assert any((tmp_path / "best").glob("scores-step-1-*.json"))
    assert "Resuming after step 1" in (tmp_path / "best" / "train.log").read_text()


def test_a_race_cancels_its_jobs_when_the_budget_ends_and_still_answers(tiny, tmp_path, monkeypatch):
    folder, run = RunFolder(tmp_path / "run"), ["rl_method=sft", f"data.path={tiny.habit}", "data.eval_fraction=0.4"]
    run += [
        "adapter=none",
        "train.lr=0.02",
        "train.max_steps=30",
        "train.warmup=0",
        "race.by=logp",
        "race.allow_flagged=true",
    ]
    plan_fault(folder.path, 2, "hold")
    held = []  # the budget ends while the job is at its second step, however slow the machine is
    monkeypatch.setattr(TimeBudget, "has_time", lambda self, needed=None: not held)
    monkeypatch.setattr(TimeBudget, "allows_overrun", lambda self, needed: False)
    with meanwhile(lambda: held.append(wait_for_hold(folder.path))):
        assert race(tiny.overrides(*run, FAULTS, SLURM, "race.budget=1h", f"output_dir={tmp_path}")) == 0
    assert "JobState=CANCELLED" in described(folder)
    assert read_race(tmp_path).ran_out
    assert (tmp_path / "best").resolve() == folder.checkpoint(2)
