"""A run that is given another length, against a run that had that length from the start."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.config.schema import RunConfig
from runner.core.errors import Refusal, RunInterrupted
from runner.launch.job import JobSpec, train_and_score
from runner.models.start import find_run_start, saved_model_spec
from runner.runs.folder import RunFolder
from runner.runs.memory_limits import MemoryLimits, OutOfMemoryRecord
from runner.runs.opening import open_model
from runner.sweep.race.run import race
from runner.sweep.run import sweep
from tests.launch.support import assert_same_run, snapshot
from tests.support.commands import command, summary
from tests.support.tiny import column, final_weights, pair_rows

CONSTANT = "train.schedule=constant"
WSD = "train.schedule=wsd train.decay=0.4"  # a run of five steps decays in the last two
GRPO = (
    "rl_method=grpo rl_method.rewards=['regex:wa','regex:wb'] rl_method.max_completion_length=6 "
    "rl_method.num_generations=3 rl_method.num_iterations=2"
)
STREAM = "data.streaming=true data.shuffle_buffer=4"
EVALUATED = "data.eval_fraction=0.2"


def train(tiny, settings, steps, folder=None, *more):
    """Train for that many steps, in a new folder or in that of an earlier run."""
    place = [f"output_dir={folder.path}"] if folder else []
    return tiny.train("rl_method=sft", *settings.split(), f"train.max_steps={steps}", *place, *more)


def paused(tiny, tmp_path, settings, steps, pause):
    folder = RunFolder(tmp_path / "run")
    with pytest.raises(RunInterrupted):
        train(tiny, settings, steps, folder, f"train.pause_at={pause}")
    return folder


def advice(tiny, settings, steps, folder, match):
    """Return the overrides that the refusal ends with. The folder must be as it was."""
    before = snapshot(folder.path)
    with pytest.raises(Refusal, match=match) as refused:
        train(tiny, settings, steps, folder)
    assert snapshot(folder.path) == before
    return shlex.split(str(refused.value).rpartition(" add ")[2])


def broad(*values):
    return pytest.param(*values, marks=pytest.mark.broad)


@pytest.mark.parametrize(
    ("settings", "resumed"),
    [
        (f"{CONSTANT} {EVALUATED} train.warmup=2 adapter.dropout=0.1", 5),
        (f"{WSD} {EVALUATED} rl_method=kto train.save_every=2 train.keep_checkpoints=1", 4),
        (f"{CONSTANT} {EVALUATED} engine=trl", 5),
        (f"{WSD} engine=trl train.warmup=1 train.min_lr_ratio=0.1", 3),
        (f"{CONSTANT} {GRPO}", 5),  # in the middle of a rollout's updates
        (f"{WSD} {STREAM}", 3),
        broad(f"{WSD} {GRPO} {EVALUATED}", 3),
        broad(f"{WSD} {GRPO} engine=trl", 3),
        broad(f"{CONSTANT} {STREAM} engine=trl", 5),
        broad(f"{WSD} rl_method=dpo precompute_reference=true adapter=none", 3),
        broad(f"{WSD} adapter=none qat.enabled=true qat.start_step=2 qat.group_size=16", 3),
        broad(f"{WSD} adapter=none hardware.processes=2 hardware.strategy=fsdp", 3),
    ],
)
def test_a_finished_run_ends_as_one_that_was_longer_from_the_start(tiny, settings, resumed):
    folder = train(tiny, settings, 5)
    first_weights = final_weights(folder)
    train(tiny, settings, 8, folder)
    assert_same_run(folder, train(tiny, settings, 8))
    assert f"Resuming after step {resumed} of 8" in folder.log_file.read_text()
    assert (f"It redoes {5 - resumed} step" in folder.log_file.read_text()) == (resumed < 5)
    assert folder.read_result()["steps"] == 8
    torch.testing.assert_close(final_weights(folder.earlier_run(5)), first_weights, rtol=0, atol=0)


def test_epochs_are_raised_twice_past_a_short_last_batch(tiny):
    settings = ["rl_method=sft", "train.schedule=wsd", "train.batch_size=10", "train.max_steps=null"]
    folder = tiny.train(*settings, "train.epochs=1")
    for epochs in (1.5, 3):
        tiny.train(*settings, f"train.epochs={epochs}", f"output_dir={folder.path}")
    assert column(folder, "rows") == [10, 10, 4] * 3
    assert_same_run(folder, tiny.train(*settings, "train.epochs=3"))
    assert folder.earlier_lengths() == [3, 5] and folder.checkpoint_steps()[-1] == 7


@pytest.mark.parametrize(
    ("before", "pause", "after", "steps"),
    [
        (f"{WSD} train.decay=5", 7, f"{WSD} train.decay=5", 10),  # in its decay
        (WSD, 2, WSD, 4),  # shorter
        (CONSTANT, 3, WSD, 5),
        broad("train.warmup=3", 2, "train.warmup=3", 10),  # a cosine schedule, still in its warm-up
    ],
)
def test_a_stopped_run_takes_another_length(tiny, tmp_path, before, pause, after, steps):
    folder = paused(tiny, tmp_path, before, 8, pause)
    assert_same_run(train(tiny, after, steps, folder), train(tiny, after, steps))


@pytest.mark.parametrize(
    ("settings", "changed", "reason", "fix"),
    [
        (f"{CONSTANT} train.warmup=0.4", "", "warm-up that is given as a fraction", "train.warmup=2"),
        (WSD, "train.decay=7", "From step 3 on", "train.decay=0.4"),
        broad(CONSTANT, "train.schedule=wsd train.decay=6", "From step 4 on", "train.decay=3"),
        (f"{CONSTANT} {EVALUATED} train.keep_best=true train.eval_every=0.4", "", "eval_every", "train.eval_every=2"),
        broad(f"{WSD} {EVALUATED} train.patience=9 train.eval_every=0.3", "", "eval_every", "train.eval_every=0.1875"),
    ],
)
def test_the_advice_of_a_refusal_keeps_the_steps_so_far(tiny, settings, changed, reason, fix):
    folder = train(tiny, settings, 5)
    assert advice(tiny, f"{settings} {changed}", 8, folder, reason) == [fix]
    fixed = f"{settings} {changed} {fix}"
    assert_same_run(train(tiny, fixed, 8, folder), train(tiny, fixed, 8))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("train.schedule=cosine", "From step 2 on.*cosine schedule is stretched"),
        broad("train.schedule=linear", "linear schedule is stretched"),
        (f"{CONSTANT} train.save_every=0", "no checkpoint of step 3"),
    ],
)
def test_a_run_that_cannot_go_on_keeps_no_checkpoint_and_starts_a_new_run(tiny, settings, reason):
    folder = train(tiny, settings, 3)
    assert folder.checkpoint_steps() == []
    following = train(tiny, settings, 5, folder, *advice(tiny, settings, 5, folder, reason))
    assert following.read_config().init_from.startswith(str(folder.path)) and following.read_result()["steps"] == 2


def test_fewer_steps_and_other_changes_are_refused(tiny, tmp_path):
    finished = train(tiny, CONSTANT, 3)
    advice(tiny, CONSTANT, 2, finished, "shorter than the 3 steps")
    advice(tiny, f"{CONSTANT} train.lr=0.001", 5, finished, "train.lr was 0.003 and is 0.001")
    advice(tiny, WSD, 3, finished, 'train.schedule was "constant" and is "wsd"')
    advice(tiny, CONSTANT, 2, paused(tiny, tmp_path, CONSTANT, 8, 3), "shorter than the 3 steps")


def test_the_closing_evaluation_does_not_count_for_the_best_of_a_longer_run(tiny):
    settings = f"{CONSTANT} {EVALUATED} train.keep_best=true train.eval_every=2 train.keep_checkpoints=1"
    folder = train(tiny, settings, 3)
    assert folder.read_result()["best_step"] == 3 and folder.checkpoint_steps() == [2, 3]
    assert_same_run(train(tiny, settings, 5, folder), train(tiny, settings, 5))


def test_a_run_that_patience_ended_is_not_made_longer(tiny):
    settings = f"{CONSTANT} {EVALUATED} train.eval_every=1 train.patience=1 train.lr=1e-30"
    advice(tiny, settings, 9, train(tiny, settings, 5), "train.patience ended it after step 2")


def test_a_damaged_checkpoint_is_refused_while_the_run_is_still_finished(tiny):
    folder = train(tiny, WSD, 5)
    next(folder.checkpoint(3).glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(Refusal, match="damaged"):
        train(tiny, WSD, 8, folder)
    assert folder.read_result()["status"] == "finished" and folder.read_config().train.max_steps == 5


def test_code_that_reads_the_length_gets_a_warning(tiny, tmp_path):
    (tmp_path / "annealed.py").write_text(
        "def reward(completions, trainer_state, **_):\n"
        "    return [len(str(text)) / trainer_state.max_steps for text in completions]\n"
    )
    settings = f"{CONSTANT} {GRPO} rl_method.rewards=['{tmp_path}/annealed.py:reward']"
    folder = train(tiny, settings, 2, train(tiny, settings, 1))
    assert "annealed.py reads max_steps" in folder.log_file.read_text()


def test_the_finished_model_and_its_scores_outlive_the_further_steps(tiny, tmp_path, capsys):
    def espalier(*words):
        overrides = tiny.overrides("rl_method=sft", *WSD.split(), EVALUATED, f"output_dir={folder.path}", *words[1:])
        return command(capsys, *words[0].split(), *overrides)

    folder = train(tiny, f"{WSD} {EVALUATED}", 5)
    earlier = folder.earlier_run(5)
    assert command(capsys, "compare", folder.path, "--out", tmp_path)[0] == 0
    scores = (folder.path / "scores.json").read_text()
    assert "have not been scored" not in (folder.final / "README.md").read_text()
    before, final = snapshot(folder.path), snapshot(folder.final)

    status, out, _ = espalier("plan", "train.max_steps=8")
    assert status == 0 and "from the checkpoint of step 3. It redoes 2 steps" in out
    assert espalier("plan", "train.max_steps=4")[0] == 2
    assert "already finished" in espalier("plan", "train.max_steps=5")[1]
    assert snapshot(folder.path) == before

    status, _, err = espalier("", "train.max_steps=8", "train.pause_at=6")
    assert status == 1 and err.startswith("The run is paused after step 6 of 8.")
    assert snapshot(folder.final) == final
    assert open_model(folder.path).config.train.max_steps == 5

    assert espalier("", "train.max_steps=8")[0] == 0
    card = (folder.final / "README.md").read_text()
    assert "have not been scored" in card and "max_steps: 8" in card
    assert open_model(folder.path).path == folder.final
    assert command(capsys, "compare", folder.path, earlier.path, "--out", tmp_path)[0] == 0
    assert (earlier.path / "scores.json").read_text() == scores != (folder.path / "scores.json").read_text()


def test_a_report_moves_with_its_model_and_a_users_file_stays(tiny, capsys):
    folder = train(tiny, f"{CONSTANT} {EVALUATED}", 2)
    assert command(capsys, "compare", folder.path)[0] == 0
    (folder.path / "benchmarks.json").write_text("my notes")
    weights = next(folder.final.glob("*.safetensors"))
    inode = weights.stat().st_ino
    train(tiny, f"{CONSTANT} {EVALUATED}", 3, folder)

    earlier = folder.earlier_run(2)
    for name in ("report.html", "summary.csv"):
        assert (earlier.path / name).exists() and not (folder.path / name).exists()
    assert (folder.path / "benchmarks.json").read_text() == "my notes"
    assert (earlier.final / weights.name).stat().st_ino == inode != weights.stat().st_ino


@pytest.mark.parametrize(
    "killed_in",
    [
        "runner.launch.extension.link_or_copy",
        broad("runner.launch.extension.remove_folder"),
        broad("runner.runs.folder.RunFolder.rewind"),
        "runner.runs.folder.RunFolder.write_config",
        broad("runner.launch.claim.atomic_write"),
    ],
)
def test_a_change_that_is_cut_short_loses_nothing(tiny, monkeypatch, killed_in):
    def kill(*_):
        raise SystemExit

    settings = f"{WSD} {EVALUATED} train.save_every=1"
    folder = train(tiny, settings, 5)
    first_weights = final_weights(folder)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(killed_in, kill)
        train(tiny, settings, 8, folder)
    assert open_model(folder.path).config.train.max_steps == 5

    assert_same_run(train(tiny, settings, 8, folder), train(tiny, settings, 8))
    torch.testing.assert_close(final_weights(folder.earlier_run(5)), first_weights, rtol=0, atol=0)


def test_a_second_model_of_one_length_does_not_replace_the_first(tiny):
    folder = train(tiny, WSD, 5)
    first_weights = final_weights(folder)
    with pytest.raises(RunInterrupted):
        train(tiny, WSD, 8, folder, "train.pause_at=5")
    second_weights = final_weights(train(tiny, CONSTANT, 5, folder))
    train(tiny, CONSTANT, 6, folder)
    torch.testing.assert_close(final_weights(folder.earlier_run(5)), second_weights, rtol=0, atol=0)
    torch.testing.assert_close(final_weights(RunFolder(folder.earlier / "step-5-2")), first_weights, rtol=0, atol=0)


def test_the_earlier_run_has_its_own_rows_from_python(tiny, tmp_path):
    for steps in (1, 2):
        config = tiny.config("rl_method=sft", CONSTANT, f"train.max_steps={steps}", f"output_dir={tmp_path / 'run'}")
        config.data.path = RunConfig().data.path
        runner.run(config, train_data=pair_rows())
    moved = RunFolder((tmp_path / "run").rename(tmp_path / "moved"))
    assert Path(moved.earlier_run(1).read_config().data.path).is_file()


def test_the_limits_of_a_run_that_ran_out_of_memory_stay(tiny):
    folder = train(tiny, CONSTANT, 1)
    OutOfMemoryRecord(MemoryLimits(pack_tokens=64)).write(folder)
    train(tiny, CONSTANT, 2, folder)
    assert OutOfMemoryRecord.read(folder).limits.pack_tokens == 64


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_a_run_that_began_from_the_finished_model_keeps_its_start(tiny, adapter):
    parent = train(tiny, f"{CONSTANT} adapter={adapter}", 2)
    child = tiny.train("rl_method=dpo", f"init_from={parent.path}")

    def identities():
        saved = open_model(child.path)
        return find_run_start(saved).identity(), saved_model_spec(saved).identity()

    before = identities()
    train(tiny, f"{CONSTANT} adapter={adapter}", 3, parent)
    assert identities() == before


def test_a_run_says_when_the_adapter_that_it_began_from_is_gone(tiny, tmp_path, capsys):
    parent = train(tiny, CONSTANT, 1)
    child = tiny.train("rl_method=sft", f"init_from={parent.path}")
    shutil.rmtree(train(tiny, CONSTANT, 2, parent).earlier)
    _, out, err = command(capsys, "export", child.path, tmp_path / "out")
    assert f"{parent.final} has changed since" in out + err


def test_looking_at_a_folder_does_not_import_torch():
    code = "import sys, runner.launch.plan, runner.launch.run, runner.sweep.status; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_paused_job_takes_on_the_new_length(tiny, tmp_path):
    folder = paused(tiny, tmp_path, CONSTANT, 3, 2)
    settings = ["rl_method=sft", CONSTANT, "train.max_steps=5", "train.pause_at=2", f"output_dir={folder.path}"]
    train_and_score(tiny.config(*settings), JobSpec())
    assert folder.read_config().train.max_steps == 5


@pytest.mark.full
def test_a_job_that_fails_to_become_longer_is_not_ranked_with_the_others(tiny, tmp_path, capsys):
    settings = f"{WSD} {EVALUATED}"
    jobs = [RunFolder(tmp_path / f"train.seed-{seed}") for seed in (1, 2)]
    train(tiny, settings, 8, jobs[0], "train.seed=1")
    train(tiny, settings, 5, jobs[1], "train.seed=2")
    next(jobs[1].checkpoint(3).glob("*.safetensors")).write_bytes(b"cut")
    longer = ["rl_method=sft", *settings.split(), "train.max_steps=8", f"output_dir={tmp_path}", "train.seed=1,2"]

    assert "length changes from 5 to 8" in command(capsys, "plan", "-m", *tiny.overrides(*longer))[1]
    assert command(capsys, "plan", "race", *tiny.overrides(*longer))[0] == 2
    assert sweep(tiny.overrides(*longer)) == 1
    assert list(summary(tmp_path)) == ["train.seed-1", "untrained"]
    shown = json.loads(command(capsys, "status", tmp_path, "--json")[1])["jobs"]
    assert [(job["state"], job["step"], job["steps"]) for job in shown] == [("finished", 8, 8), ("waiting", 5, 8)]


@pytest.mark.full
def test_a_sweep_makes_its_jobs_longer_and_a_race_refuses(tiny, tmp_path):
    settings = f"{WSD} {EVALUATED}"
    jobs = [RunFolder(tmp_path / f"train.seed-{seed}") for seed in (1, 2)]
    train(tiny, settings, 8, jobs[0], "train.seed=1")  # which spares the sweep a process
    train(tiny, settings, 5, jobs[1], "train.seed=2")
    longer = ["rl_method=sft", *settings.split(), "train.max_steps=8", f"output_dir={tmp_path}"]
    with pytest.raises(Refusal, match="a race cannot change its length"):
        race(tiny.overrides(*longer, "train.seed=1,2"))
    assert sweep(tiny.overrides(*longer, "train.seed=1,2")) == 0
    assert [job.read_result()["steps"] for job in jobs] == [8, 8]
    assert_same_run(jobs[1], train(tiny, settings, 8, None, "train.seed=2"))
