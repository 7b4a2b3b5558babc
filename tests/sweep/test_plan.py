"""`plan -m` and `plan race`. test_slurm.py compares the planned batch scripts with those that a real SLURM gets."""

import re
import tempfile

import pytest

from runner.core.console import logging_to
from runner.sweep.race.run import prepare_race
from tests.launch.support import snapshot
from tests.support.commands import command
from tests.support.tiny import column
from tests.sweep.support import InProcess, planned_scripts

SLURM = "hydra/launcher=submitit_slurm"
RACE = ["adapter=none", "data.eval_fraction=0.4", "train.batch_size=2", "train.max_steps=null", "retain.limit=5"]


def race_overrides(tiny, folder, *overrides):
    task = [f"model.path={tiny.terse_model}", f"data.path={tiny.habit}", f"output_dir={folder}"]
    return tiny.overrides(*RACE, *task, *overrides)


def bounds(text):
    """The ends of "A to B", or of a single number."""
    numbers = [float(number.replace(",", "")) for number in text.split(" to ")]
    return numbers[0], numbers[-1]


def planned_rounds(output):
    """Each round's bounds on its jobs, and its last step by method. None stands for all methods."""
    rounds = {}
    for line in re.findall(r"^ +\d +\d+%  .*", output, re.MULTILINE):
        number, _, jobs, _, steps = re.split(r" {2,}", line.strip())
        by_method = {method or None: int(step) for step, method in re.findall(r"(\d+)(?: \((\w+)\))?", steps)}
        rounds[int(number)] = bounds(jobs), by_method
    return rounds


def planned_cost(output, unit):
    """The bounds of the race's cost, and the cost of the grid."""
    race, grid = re.search(rf"^{unit} +([\d.,]+(?: to [\d.,]+)?) +([\d.,]+)$", output, re.MULTILINE).groups()
    return bounds(race), bounds(grid)[0]


def test_each_submission_is_shown_without_slurm_and_nothing_is_left_behind(tiny, tmp_path, monkeypatch, capsys):
    launcher = ["partition=big", "timeout_min=90", "array_parallelism=1", "max_num_timeout=3"]
    launcher.append("""setup=['module load cuda','export MY_TOKEN="s3cret a"','wandb login s3cret']""")
    overrides = tiny.overrides(
        SLURM,
        "hardware=cpu,2x8xa100",
        "train.seed=1,2",
        "train.batch_size=16",
        *(f"hydra.launcher.{key}" for key in launcher),
    )
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("PATH", "")
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        status, out, _ = command(capsys, "plan", "-m", *overrides, f"hydra.sweep.dir={tmp_path}/sweep")
    assert status == 0 and "s3cret" not in out and "espalier-plan" not in out
    assert not [path for path in tmp_path.iterdir() if path.name.startswith(("espalier", "sweep", "outputs"))]

    on_cpus, on_gpus = planned_scripts(out)
    assert "--gpus" not in on_cpus and "module load cuda" in on_cpus
    for option in ("nodes=2", "gpus-per-node=8", "mem=256G", "time=90", "array=0-1%1", f"output={tmp_path}/sweep/"):
        assert f"#SBATCH --{option}" in on_gpus
    request = " ".join(out.split("submission 2 of 2")[1].split())
    assert "partition big nodes 2 GPUs per node 8 CPUs per node 32 memory per node 256G time limit 90 min" in request
    assert "2 jobs, up to 1 at a time requeues up to 3 at the time limit" in request


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", SLURM, "hardware=auto"], "leaves open what to ask SLURM for"),
        (["-m", SLURM, "hardware=1xa100", "hydra.launcher.gpus_per_node=4"], "contradicts"),
        (["-m", "race.rates=3"], "read by races only"),
        (["hydra.sweep.dir=elsewhere"], "Add -m"),
        (["race", "rl_method=dpo", "train.lr=1e-4", "data.eval_fraction=0"], "needs held-out rows"),
        (["race", "rl_method=dpo", "train.lr=1e-4", "hardware.nodes=2"], "cannot span 2 nodes"),
    ],
)
def test_a_plan_is_refused_in_the_words_of_the_command_itself(tiny, tmp_path, capsys, arguments, message):
    words = [word for word in arguments if "=" not in word]
    words += tiny.overrides(*(word for word in arguments if "=" in word), f"output_dir={tmp_path}/out")
    status, _, error = command(capsys, "plan", *words)
    assert status == 2 and message in error
    assert command(capsys, *words)[2] == error


def test_one_job_on_slurm_is_planned_without_m_and_its_step_has_no_more_rows_than_the_data(tiny, capsys):
    status, out, error = command(capsys, "plan", *tiny.overrides(SLURM, "hardware=1xa100", "train.batch_size=1000"))
    (script,) = planned_scripts(out)
    assert status == 0 and "#SBATCH --gpus-per-node=1" in script and "write -m in place of plan" in error
    assert f"of {len(tiny.pairs.read_text().splitlines())} rows each" in out


def test_a_job_that_would_outlast_its_time_limit_and_requeues_is_pointed_out(tiny, capsys):
    limits = ["hydra.launcher.timeout_min=10", "hydra.launcher.max_num_timeout=2"]
    words = tiny.overrides(SLURM, "hardware=1xa100", "train.max_steps=2,1000000", *limits)
    printed = "".join(command(capsys, "plan", "-m", *words)[1:])
    assert re.findall(r"(\S+) needs roughly .* requeues allow (\d+) min", printed) == [
        ("train.max_steps=1000000", "30")
    ]


def test_a_sweep_says_which_folder_it_takes_if_its_jobs_differ_in_output_dir(tiny, tmp_path, capsys):
    words = tiny.overrides("train.seed=1,2", f"output_dir='{tmp_path}/${{train.seed}}'")
    assert f"takes the first job's: {tmp_path}/1." in "".join(command(capsys, "plan", "-m", *words)[1:])


def test_a_race_on_slurm_shows_its_rates_its_gpu_hours_and_its_first_round(tiny, tmp_path, capsys):
    keys = ("rl_method=simpo", "train.lr=null", SLURM, "hardware=8xa100", "train.batch_size=8", "train.epochs=1000")
    status, out, _ = command(capsys, "plan", "race", *race_overrides(tiny, tmp_path / "race", *keys))
    assert status == 0 and not (tmp_path / "race").exists()
    assert "3e-07, 1e-06, 3e-06, 1e-05, 3e-05" in out and "up to 3 more learning rates" in out
    assert [jobs for jobs, _ in planned_rounds(out).values()] == [(5, 5), (1, 3), (1, 2), (1, 1)]
    # One job goes to the end in any case. At most, 5 train 10% of the steps, 3 the next 15%, 2 25% and 1 the last 50%.
    assert planned_cost(out, "steps") == ((2800, 3900), 5 * 2000)
    (script,) = planned_scripts(out)
    assert "--array=0-4%5" in script

    seconds = int(re.search(r"GiB +(\d+) s$", out, re.MULTILINE)[1])
    assert planned_cost(out, "GPU hours")[1] == pytest.approx(5 * 8 * seconds / 3600, rel=0.05)


@pytest.mark.full
def test_a_race_does_what_its_plan_said_and_a_begun_one_plans_what_is_left(tiny, tmp_path, capsys):
    folder = tmp_path / "race"
    overrides = race_overrides(tiny, folder, "rl_method=sft,kto", "train.lr=1e-6,1e-3,0.01", "race.by=logp")
    first_plan = command(capsys, "plan", "race", *overrides)[1]
    assert not folder.exists()
    race = prepare_race(overrides)
    rounds = {}

    def steps_taken():
        return sum(len(column(job.folder, "loss")) for job in race.sweep.jobs if job.folder.metrics_file.exists())

    class Watching(InProcess):
        def start(self, jobs):
            before = snapshot(folder)
            plan = command(capsys, "plan", "race", *overrides)[1]
            assert snapshot(folder) == before
            rounds.setdefault(race.record.round, (jobs, plan, steps_taken()))
            super().start(jobs)

    race.sweep.executor = Watching()
    with logging_to():
        race.run()

    assert list(rounds) == list(planned_rounds(first_plan)) == [1, 2, 3, 4]
    for number, (jobs, plan, taken) in rounds.items():
        (fewest, most), last_steps = planned_rounds(first_plan)[number]
        assert fewest <= len(jobs) <= most
        for job in jobs:
            planned = last_steps.get(job.config.rl_method.name, last_steps.get(None))
            assert (job.config.train.pause_at or job.steps) == planned
        assert min(planned_rounds(plan)) == number and planned_rounds(plan)[number][0] == (len(jobs), len(jobs))
        (least, most), _ = planned_cost(plan, "steps")
        assert least <= steps_taken() - taken <= most
    assert least == most  # of the last round
    assert planned_cost(first_plan, "steps")[1] == sum(job.steps for job in race.sweep.jobs)
    assert "The race has ended" in command(capsys, "plan", "race", *overrides)[1]
