"""Runs that the release wrote still resume, answer, export, compare and chain, with the results that it gave.

Only the public surface is used here, so that these tests need no edit when modules move.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import runner
from runner.cli.compose import compose
from runner.cli.main import main
from tests.released import stored

EXPECTED = stored.read_json(stored.FIXTURES / "expected.json")
TOLERANCE = 1e-4  # another CPU rounds differently


@pytest.fixture
def root(tmp_path):
    """A copy of the stored runs, whose paths point into the copy."""
    root = shutil.copytree(stored.FIXTURES / "root", tmp_path.resolve() / "root")
    for file in (*root.rglob("*.json"), *root.rglob("*.yaml")):
        file.write_bytes(file.read_bytes().replace(stored.WRITTEN_AT.encode(), bytes(root)))
    return root


def close_to(expected):
    return pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


def assert_measures(folder, name):
    found, expected = stored.measures(folder), EXPECTED["measures"][name]
    assert {key: found.get(key) for key in expected} == close_to(expected)


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", stored.INTERRUPTED)
def test_an_interrupted_run_ends_as_the_uninterrupted_one(root, name):
    run = root / f"{name}-interrupted"
    before = stored.read_lines(run / "metrics.jsonl")
    assert len(stored.losses(run)) == 2

    assert main(stored.command(root, stored.RUNS[name], run.name)) == 0

    # The lines hold timings, so a run that started again would not have the same ones.
    assert stored.read_lines(run / "metrics.jsonl")[: len(before)] == before
    assert stored.losses(run) == close_to(EXPECTED["losses"][name])
    assert_close(stored.final_weights(run), stored.final_weights(root / name))
    assert stored.read_json(run / "result.json")["status"] == "finished"


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_finished_run_is_left_as_it_is(root, name):
    before = snapshot(root / name)
    result = runner.run(compose(stored.command(root, stored.RUNS[name], name)))
    assert snapshot(root / name) == before
    assert result.items() >= stored.read_json(root / name / "result.json").items()


def test_a_finished_sweep_is_compared_and_not_trained_again(root):
    sweep = root / "sweep"
    before, jobs = snapshot(sweep), set(sweep.glob("*/config.yaml"))
    assert main(["-m", *stored.command(root, stored.SWEEP, "sweep")]) == 0
    assert snapshot(sweep).items() >= before.items()
    assert set(sweep.glob("*/config.yaml")) == jobs
    assert_measures(sweep, "sweep")


@pytest.mark.parametrize("name", stored.LANGUAGE_MODELS)
def test_greedy_answers(root, name, capsys):
    expected = EXPECTED["answers"][name]
    assert runner.generate(root / name, stored.PROMPTS, max_new_tokens=6) == expected
    capsys.readouterr()
    assert main(["generate", str(root / name), stored.PROMPTS[0], "--max-new-tokens", "6"]) == 0
    assert capsys.readouterr().out == f"{expected[0]}\n"


@pytest.mark.parametrize("name", stored.RUNS)
def test_an_export_has_the_logits_of_plain_peft(root, name):
    out = root / "exported"
    assert main(["export", str(root / name), str(out), "--dtype", "fp32"]) == 0
    assert not (out / "adapter_config.json").exists()
    exported, plain = (
        stored.logits(stored.plain_model(folder, scalar_head=name == "reward"))
        for folder in (out, root / name / "final")
    )
    assert_close(exported, plain)
    assert_close(exported, load_file(stored.FIXTURES / "logits.safetensors")[name])
    assert AutoTokenizer.from_pretrained(out).chat_template == (root / "llama/chat_template.jinja").read_text()


@pytest.mark.parametrize("name", ["runs", "judged"])
def test_compare_gives_the_same_measures(root, name, monkeypatch):
    # The release hid special tags from rewards, which was a fault. With them hidden again, all else must be the same.
    decode = PreTrainedTokenizerBase.decode
    monkeypatch.setattr(
        PreTrainedTokenizerBase, "decode", lambda self, ids, **_: decode(self, ids, skip_special_tokens=True)
    )
    assert main(["compare", *stored.comparisons(root)[name], "--out", str(root / "compared")]) == 0
    assert_measures(root / "compared", name)
    assert (root / "compared/report.html").is_file()


def test_the_reward_run_scores_an_online_run(root):
    """Samples may differ between machines, so their rewards are checked against plain peft."""
    (root / "prompts.jsonl").write_text('{"prompt": [{"role": "user", "content": "waa wbc"}]}\n' * 4)
    overrides = [
        *("rl_method=grpo", "rl_method.rewards=['{root}/reward']", "rl_method.num_generations=4"),
        *("rl_method.max_completion_length=4", "data.path={root}/prompts.jsonl", "data.eval_fraction=0"),
        "train.max_steps=1",
    ]
    assert main(stored.command(root, overrides, "online")) == 0

    model = stored.plain_model(root / "reward/final", scalar_head=True)
    tokenizer = AutoTokenizer.from_pretrained(root / "reward/final")
    samples = stored.read_lines(root / "online/samples.jsonl")[0]["completions"]
    assert len(samples) == 4
    for sample in samples:
        turns = [{"role": "user", "content": "waa wbc"}, {"role": "assistant", "content": sample["text"]}]
        tokens = tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
        assert list(sample["rewards"].values()) == close_to([stored.logits(model, [tokens]).item()])


@pytest.mark.parametrize("name", stored.NEW_RUNS)
def test_a_chained_run_has_the_same_first_loss(root, name):
    assert main(stored.command(root, [*stored.NEW_RUNS[name], "train.max_steps=1"], name)) == 0
    assert stored.losses(root / name) == close_to([EXPECTED["first_loss"][name]])
    if name == "plugin":  # the example plugin as it was released, whose hooks keep a journal
        assert (root / name / "journal.txt").read_text().endswith("saved final\nfinished after 1 steps\n")
