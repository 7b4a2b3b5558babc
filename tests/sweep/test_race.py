"""Races, from the command to the winner."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import runner
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunInterrupted
from runner.runs.folder import RunFolder
from runner.runs.race_record import read_race
from runner.sweep.race import budget
from runner.sweep.race.entrants import with_every_method
from runner.sweep.race.run import prepare_race, race
from runner.sweep.setup import read_grid
from scripts.study_race import stored_trial
from tests.launch.support import assert_same_run, snapshot
from tests.support.commands import command, summary
from tests.support.faults import FAULTS, plan_fault, wait_for_hold
from tests.support.tiny import column, pair_rows, write_jsonl
from tests.sweep.support import InProcess

RUN = ["rl_method=sft", "adapter=none", "data.eval_fraction=0.4", "train.batch_size=2", "train.max_steps=null"]


def task(tiny):
    """The model has no skill to keep, so its limit is wide."""
    return [*RUN, f"model.path={tiny.terse_model}", f"data.path={tiny.habit}", "retain.limit=5"]


def settings(tiny, *overrides):
    return tiny.overrides(*task(tiny), *overrides)


def alone(tiny, *overrides):
    return tiny.train(*task(tiny), "train.lr=0.01", *overrides)


def prepared(tiny, folder, *overrides):
    contest = prepare_race(settings(tiny, f"output_dir={folder}", *overrides))
    contest.sweep.executor = InProcess()
    return contest


def raced(tiny, folder, *overrides):
    with logging_to():
        prepared(tiny, folder, *overrides).run()
    return read_race(folder)


@pytest.mark.full
def test_the_winner_is_the_run_that_it_would_be_alone_and_repeating_trains_nothing(tiny, tmp_path, capsys):
    rates = "train.lr=1e-6,0.01,0.5"
    record = raced(tiny, tmp_path, rates)
    slow, good, wild = (RunFolder(tmp_path / f"train.lr-{rate}") for rate in ("1e-06", "0.01", "0.5"))
    assert (tmp_path / "best").resolve() == good.path
    assert_same_run(good, alone(tiny))
    # Of 7 steps. The rate below the best one stays until the last cut, and the one that wrecks the model does not.
    assert (wild.checkpoint_steps()[-1], slow.checkpoint_steps()[-1]) == (1, 4)
    assert record.why_stopped(wild.path.name).startswith("flagged")
    assert record.tokens == sum(sum(column(run, "tokens")) for run in (slow, good, wild))
    assert record.grid_tokens == pytest.approx(3 * sum(column(good, "tokens")), rel=0.15)
    assert [summary(tmp_path)[run.path.name]["status"] for run in (slow, good)] == ["stopped", "finished"]

    before = {run: snapshot(run.path) for run in (slow, good, wild)}
    assert raced(tiny, tmp_path, rates).lanes == record.lanes
    assert {run: snapshot(run.path) for run in before} == before
    out = command(capsys, "status", tmp_path)[1]
    assert out.count("stopped") == 2 and "7/7" in out and "full grid of 3" in out
    command(capsys, "compare", tmp_path)
    assert "best" not in summary(tmp_path) and "flagged: 100% of its answers" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("length", "pauses"), [("train.epochs=2", (3, 7, 14)), ("train.max_steps=28", (3, 7, 14))])
def test_a_round_is_the_same_pairs_for_a_method_that_takes_them_apart(tiny, tmp_path, length, pauses):
    contest = prepared(tiny, tmp_path, "rl_method=simpo,kto", "train.batch_size=1", length)
    simpo, kto = contest.sweep.jobs
    assert tuple(contest.schedule.last_step(simpo, cut) for cut in (1, 2, 3)) == pauses
    assert tuple(contest.schedule.last_step(kto, cut) for cut in (1, 2, 3)) == (6, 14, 28)


@pytest.mark.full
def test_rates_lie_around_the_default_and_grow_past_an_edge(tiny, tmp_path):
    tuned = ("rl_method=simpo", "train.lr=null")
    first = [job.config.train.lr for job in prepared(tiny, tmp_path / "five", *tuned).sweep.jobs]
    assert first == [3e-7, 1e-6, 3e-6, 1e-5, 3e-5]
    record = raced(tiny, tmp_path, *tuned, "race.rates=1", "race.extensions=2", "train.max_steps=1")
    assert [lane.rate for lane in record.lanes] == [1e-6, 3e-6, 1e-5]
    assert not (tmp_path / "best").exists() and "Keep the start, or try" in (tmp_path / "report.html").read_text()


@pytest.mark.broad
@pytest.mark.full
def test_a_budget_that_is_spent_still_gives_an_answer_and_a_larger_one_goes_on(tiny, tmp_path, monkeypatch, capsys):
    overrides = settings(tiny, "train.lr=0.005,0.01", "race.by=logp", f"output_dir={tmp_path}", FAULTS)
    leader = RunFolder(tmp_path / "train.lr-0.01")
    plan_fault(leader.path, 2, "hold")
    with monkeypatch.context() as patch:
        patch.setattr(budget, "GRACE_SECONDS", 0)
        patch.setattr(budget, "GRACE_SHARE", 0)
        assert race([*overrides, "race.budget=0.001s"]) == 0
    assert (tmp_path / "best").resolve().parent == leader.checkpoints
    assert read_race(tmp_path).ran_out and not (tmp_path / "train.lr-0.005").exists()
    out = " ".join(command(capsys, "status", tmp_path)[1].split())
    assert "0 of 2 finished" in out and "Never started, and so not part of the verdict: sft (train.lr=0.005)" in out
    (tmp_path / "train.lr-0.01.fault").unlink(missing_ok=True)

    assert race([*overrides, "race.budget=0.001s"]) == 0  # what is left of its leader is within the grace
    assert (tmp_path / "best").resolve() == leader.path
    assert_same_run(leader, alone(tiny))
    spent = read_race(tmp_path).seconds
    record = raced(tiny, tmp_path, "train.lr=0.005,0.01", "race.by=logp", FAULTS, "race.budget=1h")
    assert not record.ran_out and record.seconds > spent and all(len(lane.values) == 3 for lane in record.lanes)


@pytest.mark.broad
@pytest.mark.full
def test_a_job_that_is_already_finished_is_not_ranked_against_early_weights(tiny, tmp_path):
    rates = "train.lr=1e-6,0.005,0.01"
    runner.run(tiny.config(*task(tiny), "train.lr=0.005", f"output_dir={tmp_path / 'mixed' / 'mine'}"))
    first, done, last = raced(tiny, tmp_path / "mixed", rates).lanes
    assert (done.jobs, done.values, done.stopped) == (["mine"], [None] * 3, None)
    assert [first, last] == raced(tiny, tmp_path / "without", "train.lr=1e-6,0.01").lanes
    assert summary(tmp_path / "mixed")["mine"]["rank"]

    runner.run(tiny.config(*task(tiny), "train.lr=0.01", f"output_dir={tmp_path / 'alone' / 'mine'}"))
    raced(tiny, tmp_path / "alone", "train.lr=0.01")
    assert (tmp_path / "alone" / "best").resolve().name == "mine"


@pytest.mark.full
def test_a_race_outlives_a_signal_and_a_killed_job(tiny, tmp_path, capsys):
    overrides = settings(tiny, "train.lr=1e-6,0.01", f"output_dir={tmp_path}", FAULTS)
    winner = RunFolder(tmp_path / "train.lr-0.01")
    plan_fault(winner.path, 3, "hold")

    def interrupt():
        wait_for_hold(winner.path)
        try:
            return json.loads(command(capsys, "status", tmp_path, "--json")[1].splitlines()[-1])
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool, pytest.raises(RunInterrupted, match="To continue"):
        asking = pool.submit(interrupt)
        race(overrides)
    seen = asking.result()
    (job,) = (job for job in seen["jobs"] if job["name"] == winner.path.name)
    assert (job["state"], job["step"], job["steps"], seen["race"]["round"]) == ("running", 3, 4, 3)
    assert seen["seconds_left"] > 0

    plan_fault(winner.path, 4, "SIGKILL")
    assert race(overrides) == 0
    assert "SIGKILL" in winner.read_result()["error"] and (tmp_path / "best").resolve() != winner.path
    raced(tiny, tmp_path, "train.lr=1e-6,0.01", FAULTS)
    assert (tmp_path / "best").resolve() == winner.path
    assert_same_run(winner, alone(tiny))


@pytest.mark.parametrize(
    ("columns", "more", "expected"),
    [
        (["chosen", "rejected"], [], "cpo dpo ipo kto orpo sft simpo"),
        (["chosen", "rejected"], ["rl_method.gamma=1"], "simpo"),
        (["completion", "label"], [], "kto sft"),
        (["completion"], [], "sft"),
    ],
)
def test_without_a_method_all_take_part_that_the_data_and_the_keys_allow(tiny, tmp_path, columns, more, expected):
    values = {"chosen": " waa", "rejected": " wab", "completion": " waa", "label": True}
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1"} | {name: values[name] for name in columns}])
    grid = with_every_method(read_grid(tiny.overrides(f"data.path={data}", *more))[0])
    assert sorted(grid.axes["rl_method"]) == [f"rl_method={name}" for name in expected.split()]


@pytest.mark.full
def test_a_rate_that_only_forgetting_stops_is_tried_with_retention(tiny, tmp_path):
    prompts = write_jsonl(tmp_path / "retain.jsonl", [{"prompt": f"{n} {m}"} for n in range(10) for m in range(10)])
    keys = ("train.lr=1e-6,0.01", "train.epochs=8", f"retain.path={prompts}", "retain.limit=0.3")
    record = raced(tiny, tmp_path / "race", *keys)
    _, forgetful, retried = record.lanes
    assert "its forgetting" in forgetful.stopped and retried.label == "train.lr=0.01 retain.weight=0.1"
    assert retried.forgetting < forgetful.forgetting
    assert record.grid_tokens < 2.1 * sum(column(alone(tiny, "train.epochs=8"), "tokens"))


@pytest.mark.broad
@pytest.mark.full
def test_a_clear_leader_and_its_rival_are_repeated_before_one_is_named(tiny, tmp_path):
    data = write_jsonl(
        tmp_path / "rows.jsonl",
        [row | {"chosen": [{"role": "assistant", "content": "waa wab"}]} for row in pair_rows(60)],
    )
    keys = ("rl_method=orpo,ipo", f"data.path={data}", "train.lr=0.005", "train.seed=7")
    keys += ("rl_method.beta=100",)  # which holds IPO at the start
    record = raced(tiny, tmp_path / "race", *keys)
    table = summary(tmp_path / "race")
    runs = {(row["method"], row["train.seed"], row["winner"]) for row in table.values() if row["method"]}
    assert runs == {(method, seed, str(method == "orpo")) for method in ("orpo", "ipo") for seed in "789"}
    assert record.repeat_tokens > record.tokens and "4 repeats with other seeds" in " ".join(record.summary)
    assert table[(tmp_path / "race/best").resolve().name]["choice"] == "True"
    assert raced(tiny, tmp_path / "race", *keys).lanes == record.lanes


@pytest.mark.broad
@pytest.mark.full
def test_the_choice_sorts_better_by_a_checker_that_the_race_never_sees(tmp_path):
    trial = stored_trial(tmp_path, "one-answer", seed=1)
    assert trial.share_of_gain >= 0.7 and trial.choice.skill >= trial.start.skill - 0.05 and trial.cost <= 0.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval_fraction=0"], "A race needs held-out rows"),
        (["race.budget=soon"], "race.budget=2h"),
        (["race.rates=0"], "race.rates is 0"),
        (["race.rates=3"], "has no effect"),
        (["race.by=reward"], "needs a reward"),
        (["race.by=logp,accuracy"], "whole sweep"),
        (["rl_method=dpo,reward"], "cannot be ranked together"),
        (["train.pause_at=1"], "itself"),
        (["data.path=builtin:demo,other.jsonl"], "different rows"),
    ],
)
def test_refusals(tiny, tmp_path, overrides, message):
    with pytest.raises(Refusal, match=message):
        race(settings(tiny, f"output_dir={tmp_path / 'race'}", *overrides))
    assert not (tmp_path / "race").exists()
