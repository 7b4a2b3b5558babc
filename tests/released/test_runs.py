"""What each release stored still opens, goes on and ends with the results that the release itself computed.

write_fixtures.py wrote the folders, and record.json holds their commands and results. Only the command line and the
public API are used here, so that these tests need no edit when modules move.
"""

import json
import os
import shutil

import pytest
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer

import runner
from runner.cli.main import main
from tests.released import stored
from tests.released.stored import assert_close, close_to, snapshot
from tests.support.commands import command, summary

RECORDS = {file.parent.name: stored.read_json(file) for file in sorted(stored.FIXTURES.glob("*/record.json"))}
ON_ONE_PROCESS = ["hardware=cpu", "hardware.strategy=ddp"]


class Release:
    """A copy of one release's runs, with what that release computed from them."""

    def __init__(self, commit, root):
        self.record = RECORDS[commit]
        self.logits = load_file(stored.FIXTURES / commit / "logits.safetensors")
        self.original = stored.FIXTURES / commit / "root"
        self.root = stored.copy_runs(commit, root)

    def restore_final(self, run):
        """Undo the copy's edit of a run's final/, for a test in which something has stored its hash or its sizes."""
        shutil.copytree(self.original / run.relative_to(self.root) / "final", run / "final", dirs_exist_ok=True)

    def command(self, name, changes=()):
        """Return the command that wrote the folder `name`, with `changes` in place of its overrides of those keys."""
        words = [*stored.in_root(self.record["commands"][name], self.root), *changes]
        return list({word.partition("=")[0]: word for word in words}.values())

    def assert_same_steps(self, path):
        expected, found = self.record["steps"][path], stored.step_metrics(self.root / path)
        assert {key: found.get(key) for key in expected} == close_to(expected)

    def assert_same_model(self, path):
        answers = runner.generate(self.root / path, self.record["prompts"], max_new_tokens=8)
        assert answers == self.record["answers"][path]
        out = self.root / "exported"
        assert main(["export", str(self.root / path), str(out), "--dtype", "fp32"]) == 0
        assert_close(stored.last_logits(out), self.logits[path])

    def assert_same_measures(self, name):
        expected, found = self.record["measures"][name], stored.measures(self.root / name)
        assert {key: found.get(key) for key in expected} == close_to(expected)

    def assert_resumes(self, name, changes=()):
        run = self.root / name
        before = stored.read_lines(run / "metrics.jsonl")
        assert len(stored.losses(run)) == 2
        start = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))["init_from"]
        if start:
            self.restore_final(self.root / start)

        assert main(self.command(name, changes)) == 0

        # The lines hold timings, so a run that started again would not have the same ones.
        assert stored.read_lines(run / "metrics.jsonl")[: len(before)] == before
        assert stored.read_json(run / "result.json")["status"] == "finished"
        self.assert_same_steps(name)
        self.assert_same_model(name)


def runs_of(kind):
    """Return (commit, name) for the finished or the paused runs of every release."""
    pairs = []
    for commit, record in RECORDS.items():
        pairs += [(commit, name) for name in record[kind]]
    return pairs


every_release = pytest.mark.parametrize("commit", RECORDS)


@pytest.fixture
def release(commit, tmp_path):
    return Release(commit, tmp_path.resolve() / "root")


def job_states(capsys, folder):
    status, out, _ = command(capsys, "status", folder, "--json")
    assert status == 0
    return {job["name"]: (job["state"], job["step"]) for job in json.loads(out)["jobs"]}


@pytest.mark.parametrize(("commit", "name"), runs_of("paused"))
def test_a_paused_run_ends_as_it_did_in_the_release(release, name):
    release.assert_resumes(name, ON_ONE_PROCESS)


@pytest.mark.full
@pytest.mark.parametrize("commit", ["43b4b5a"])
@pytest.mark.parametrize("name", ["windows-1252", "grpo", "after-qlora", "stream"])
def test_a_run_keeps_its_former_behaviour_after_a_resume_has_rewritten_its_config(release, name):
    config_file = release.root / name / "config.yaml"
    start = yaml.safe_load(config_file.read_text(encoding="utf-8"))["init_from"]
    if start:
        release.restore_final(release.root / start)
    main(release.command(name, [*ON_ONE_PROCESS, "train.pause_at=3"]))
    assert len(stored.losses(release.root / name)) == 3
    assert "compat" in yaml.safe_load(config_file.read_text(encoding="utf-8"))

    assert main([str(config_file), "train.pause_at=null"]) == 0
    release.assert_same_steps(name)


@pytest.mark.full
@every_release
def test_a_sharded_run_goes_on_in_two_processes(release):
    release.assert_resumes("sharded")
    assert stored.read_json(release.root / "sharded/result.json")["world_size"] == 2


@pytest.mark.full
@pytest.mark.parametrize(("commit", "name"), runs_of("paused"))
def test_a_checkpoint_answers_and_exports(release, name):
    release.assert_same_model(f"{name}/checkpoints/step-2")


@pytest.mark.parametrize(("commit", "name"), runs_of("finished"))
def test_a_finished_run_answers_and_exports_and_is_left_as_it_is(release, name):
    before = snapshot(release.root / name)
    assert main(release.command(name)) == 0
    release.assert_same_model(name)
    assert snapshot(release.root / name) == before


@every_release
def test_new_tokens_are_in_the_export(release):
    runner.export(release.root / "new-tokens-finished", release.root / "exported")
    tokenizer = AutoTokenizer.from_pretrained(release.root / "exported")
    assert tokenizer.tokenize("<plan></plan>") == ["<plan>", "</plan>"]


@every_release
def test_the_status_of_a_sweep_and_a_race(release, capsys):
    assert job_states(capsys, release.root / "sweep") == {
        "rl_method-dpo": ("finished", 4),
        "rl_method-simpo": ("interrupted", 2),
    }
    states = job_states(capsys, release.root / "race")
    for lane in stored.read_json(release.root / "race/race.json")["lanes"]:
        (job,) = lane["jobs"]
        expected = "stopped" if lane["stopped"] else "finished"
        assert states.pop(job) == (expected, len(stored.losses(release.root / "race" / job)))
    assert not states


@pytest.mark.full
@every_release
def test_a_sweep_trains_only_what_is_missing(release):
    sweep = release.root / "sweep"
    finished = snapshot(sweep / "rl_method-dpo/final")
    paused = stored.read_lines(sweep / "rl_method-simpo/metrics.jsonl")

    assert main(release.command("sweep")) == 0

    assert len(list(sweep.glob("*/config.yaml"))) == 2
    assert snapshot(sweep / "rl_method-dpo/final") == finished
    assert stored.read_lines(sweep / "rl_method-simpo/metrics.jsonl")[: len(paused)] == paused
    release.assert_same_steps("sweep/rl_method-simpo")
    release.assert_same_measures("sweep")


@pytest.mark.full
@every_release
def test_a_race_is_compared_and_its_choice_answers(release):
    race = release.root / "race"
    assert main(["compare", str(race), "--by", "accuracy"]) == 0
    release.assert_same_measures("race")
    assert (race / "best").resolve().name == release.record["best"]
    release.assert_same_model("race/best")


@pytest.mark.full
@every_release
def test_a_race_is_ranked_anew_and_keeps_its_rounds_and_its_link(release, capsys):
    race = release.root / "race"
    out = " ".join(command(capsys, "compare", race, "--retain-limit=1e-12")[1].split())
    assert summary(race)[release.record["best"]]["ranked_by"] == "score"
    assert "this ranking chooses the start" in out
    assert (race / "best").resolve().name == release.record["best"]
    leader = stored.read_json(race / "race.json")["lanes"][0]
    assert f"{leader['values'][-1]:.1%}" in (race / "report.html").read_text(encoding="utf-8")


@every_release
def test_a_race_whose_data_is_gone_keeps_its_stored_scores(release, capsys):
    race = release.root / "race"
    for scores in race.glob("*/scores.json"):
        release.restore_final(scores.parent)
        restore_times(scores)
    (release.root / "pairs.jsonl").unlink()
    assert "ranked by its stored scores" in command(capsys, "compare", race)[1]
    assert summary(race)[release.record["best"]]["ranked_by"] == "accuracy"
    release.assert_same_measures("race")


def restore_times(scores):
    """Give the files of final/ the times that the scores were made with, which git does not keep."""
    _, (marks, *_) = json.loads(stored.read_json(scores)["key"])
    for name, _, modified in marks:
        os.utime(scores.parent / "final" / name, (modified, modified))


@pytest.mark.full
@every_release
def test_repeating_a_race_keeps_its_jobs_and_its_choice(release):
    race = release.root / "race"
    before = {file: stored.read_lines(file) for file in race.glob("rl_method-*/metrics.jsonl")}

    # The race was run before answers and forgetting were measured.
    assert main(release.command("race", ["race.by=accuracy", "retain.limit=100", "race.allow_flagged=true"])) == 0

    for file, lines in before.items():
        assert stored.read_lines(file)[: len(lines)] == lines
    assert (race / "best").resolve().name == release.record["best"]
    release.assert_same_model("race/best")


@pytest.mark.full
@every_release
def test_a_sweep_finishes_the_jobs_that_a_race_stopped(release):
    _, *overrides = release.command("race")
    assert main(["-m", *overrides]) == 0
    jobs = [path for path in release.record["steps"] if path.startswith("race/")]
    assert len(jobs) == 4
    for path in jobs:
        release.assert_same_steps(path)
