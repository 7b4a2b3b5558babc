"""Races and sweeps on lists, rated rows and thumbs, and the new jobs of a sweep that an earlier release began."""

import random
import shutil

import pytest

from runner.cli.main import main
from runner.config.composition.experiments import register_file
from runner.core.console import logging_to
from runner.runs.folder import RunFolder
from runner.sweep.race.entrants import with_every_method
from runner.sweep.race.run import prepare_race
from runner.sweep.setup import read_grid
from tests.released.test_runs import Release
from tests.support.commands import summary
from tests.support.tiny import WORDS, write_jsonl
from tests.sweep.support import InProcess

EVERY = "cpo dpo ipo kto orpo sft simpo"
THUMBS = [{"label": "thumbs_up"}, {"label": "thumbs_down"}]
RATINGS = [{"score": score} for score in (4, 3, 1, 0)]


def judged_rows(judgements, *, prompts=20, share_prompts=True):
    """Return a row for each judgement of each prompt. Without `share_prompts`, each row has a prompt of its own."""
    rng = random.Random(0)
    rows = []
    for _ in range(prompts):
        prompt = " ".join(rng.choices(WORDS, k=6))
        for word, judgement in zip(WORDS, judgements, strict=False):
            if not share_prompts:
                prompt = " ".join(rng.choices(WORDS, k=6))
            rows.append({"prompt": prompt, "completion": f" {word} {rng.choice(WORDS)}", **judgement})
    return rows


@pytest.mark.parametrize(
    ("judgements", "share_prompts", "keys", "expected"),
    [
        pytest.param(THUMBS, True, [], EVERY, marks=pytest.mark.full),
        pytest.param(THUMBS, False, [], "kto sft", marks=pytest.mark.full),
        (RATINGS, True, ["data.threshold=3", "data.pairs=best_worst"], EVERY),
        pytest.param(RATINGS, False, ["data.threshold=3"], "kto sft", marks=pytest.mark.full),
    ],
)
def test_every_method_enters_that_the_rows_serve(tiny, tmp_path, judgements, share_prompts, keys, expected):
    data = write_jsonl(tmp_path / "rows.jsonl", judged_rows(judgements, share_prompts=share_prompts))
    grid = with_every_method(read_grid(tiny.overrides(f"data.path={data}", *keys))[0])
    assert sorted(grid.axes["rl_method"]) == [f"rl_method={name}" for name in expected.split()]


@pytest.mark.full
def test_a_threshold_in_an_experiment_file_reaches_only_the_methods_that_read_it(tiny, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", judged_rows(RATINGS))
    (tmp_path / "mine.yaml").write_text(f"# @package _global_\ndata:\n  path: {data}\n  threshold: 3\n")
    overrides = tiny.overrides(f"data.path={data}", "data.eval_fraction=0.2")
    jobs = prepare_race([f"experiment={register_file(tmp_path / 'mine.yaml')}", *overrides]).sweep.jobs
    thresholds = {job.config.rl_method.name: job.config.data.threshold for job in jobs}
    assert thresholds == dict.fromkeys(EVERY.split()) | {"kto": 3, "sft": 3}


@pytest.mark.parametrize("keys", [["train.epochs=1"], pytest.param(["data.streaming=true"], marks=pytest.mark.full)])
def test_a_round_is_the_same_prompts_for_every_method(tiny, tmp_path, keys):
    data = write_jsonl(tmp_path / "rows.jsonl", judged_rows(RATINGS, prompts=100))
    common = [f"data.path={data}", "data.threshold=3", "data.eval_fraction=0.2", "train.batch_size=1"]
    contest = prepare_race(tiny.overrides("rl_method=dpo,kto,sft", *common, "train.max_steps=320", *keys))
    # A prompt is one row for DPO and SFT, and four for KTO.
    assert [contest.schedule.last_step(job, 1) for job in contest.sweep.jobs] == [32, 128, 32]
    assert {contest.schedule.job_paused_at(job, 2).spec.scoring.round_prompts for job in contest.sweep.jobs} == {16}


@pytest.mark.broad
@pytest.mark.full
@pytest.mark.parametrize(("judgements", "keys"), [(THUMBS, []), (RATINGS, ["data.threshold=3"])])
def test_one_export_races_every_method_on_the_same_prompts(tiny, tmp_path, judgements, keys):
    lone = judged_rows(judgements, prompts=25, share_prompts=False)[-10:]
    data = write_jsonl(tmp_path / "rows.jsonl", judged_rows(judgements) + lone)
    folder = tmp_path / "race"
    with logging_to():
        contest = prepare_race(
            tiny.overrides(f"data.path={data}", "data.eval_fraction=0.4", f"output_dir={folder}", *keys)
        )
        contest.sweep.executor = InProcess()
        contest.run()
    assert not contest.sweep.executor.failed
    assert sorted(lane.method for lane in contest.record.lanes) == EVERY.split()
    assert all(lane.values[0] is not None for lane in contest.record.lanes)
    assert {(row["table"], row["rows"]) for row in summary(folder).values() if row["rank"]} == {("1", "12")}


@pytest.mark.full
def test_a_job_of_a_stored_sweep_that_never_started_reads_the_data_as_the_others_did(tmp_path):
    release = Release("43b4b5a", tmp_path.resolve() / "root")
    job = release.root / "sweep/rl_method-simpo"
    shutil.rmtree(job)
    assert main(release.command("sweep")) == 0
    compat = RunFolder(job).read_config().compat
    assert compat.exact_split and compat.unread_feedback
    release.assert_same_measures("sweep")


@pytest.mark.full
@pytest.mark.parametrize("verb", ["-m", "race"])
def test_a_transform_needs_no_flag_for_the_verdict(tiny, tmp_path, verb):
    (tmp_path / "unwrap.py").write_text("def unwrap(row):\n    return row['payload']\n")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"payload": row} for row in judged_rows(THUMBS)])
    keys = [f"data.path={data}", f"data.transform={tmp_path}/unwrap.py:unwrap", "data.eval_fraction=0.4"]
    folder = tmp_path / "jobs"
    assert main([verb, *tiny.overrides("rl_method=dpo,sft", *keys, f"output_dir={folder}")]) == 0
    rows = summary(folder).values()
    assert {row["rows"] for row in rows if row["rank"]} == {"8"}
    assert not any("--trust-code" in row["problem"] for row in rows)
