"""Comparing what is not a finished run, benchmarks, and what the files may not give away."""

import pytest
import torch
import yaml

from runner.core.installation import extra_command
from runner.runs.folder import RunFolder
from tests.support.commands import command, plain_model, summary
from tests.support.tiny import WORDS, make_tokenizer, pair_rows, write_jsonl


@pytest.fixture(scope="module")
def run(tiny):
    return tiny.train("data.eval_fraction=0.3", "train.save_every=1", "train.lr=0.02")


@pytest.mark.full
def test_a_checkpoint_and_an_export_score_as_their_run(tiny, run, tmp_path, capsys):
    command(capsys, "export", run.path, tmp_path / "merged", "--dtype=fp32")
    models = [run.path, run.checkpoint(1), run.checkpoint(2), tmp_path / "merged"]
    assert "It is not a run" in command(capsys, "compare", *models, "--out", tmp_path, "--answers=0")[1]
    command(capsys, "compare", *models, "--out", tmp_path, "--answers=0", "--data", tiny.pairs)
    by_folder = {row["folder"]: row for row in summary(tmp_path).values()}
    final, first, last, merged = (float(by_folder[str(path)]["logp"]) for path in models)
    assert (last, merged) == pytest.approx((final, final), abs=1e-4) and abs(first - final) > 1e-3
    assert not by_folder[str(models[-1])]["drift"]


@pytest.mark.full
def test_other_data_is_not_read_with_the_columns_of_a_mix_entry(tiny, tmp_path, capsys):
    rows = [{"ask": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in pair_rows()]
    entry = f"path:{write_jsonl(tmp_path / 'own.jsonl', rows)},columns:{{prompt:ask,chosen:good,rejected:bad}}"
    run = tiny.train("data.path=builtin:demo", f"data.mix=[{{{entry}}}]")
    status, _, error = command(capsys, "compare", run.path, "--out", tmp_path, "--rows=4", "--data", tiny.pairs)
    assert status == 0, error
    assert summary(tmp_path)[run.path.name]["rows"] == "4"


def test_no_credential_reaches_the_files(run, tmp_path, capsys):
    for name in ("one", "two"):
        config, copy = run.read_config(), RunFolder(tmp_path / name)
        config.data.path = f"https://me:hush@files.test/{name}.jsonl?signature=hush"
        config.engine.args = {"hub_token": f"hush-{name}"}
        copy.path.mkdir()
        copy.write_config(config)
        copy.write_result({"status": "failed", "error": f"Cannot read {config.data.path}"})
    out = command(capsys, "compare", tmp_path)[1]
    for text in (out, (tmp_path / "report.html").read_text(), (tmp_path / "summary.csv").read_text()):
        assert "files.test/two.jsonl" in text and "hush" not in text


@pytest.mark.full
def test_a_local_lm_eval_task_equals_a_plain_computation(tiny, run, tmp_path, capsys, monkeypatch):
    pytest.importorskip("lm_eval")
    rows = [{"question": f"{WORDS[n]} {WORDS[-n]}", "choices": [WORDS[n + 3], WORDS[n + 24]]} for n in range(20)]
    task = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "words.yaml").write_text(yaml.safe_dump(task))
    arguments = ["compare", run.path, "--out", tmp_path, "--tasks", tmp_path / "words.yaml"]
    status, out, _ = command(capsys, *arguments)
    assert status == 0 and "words/acc" in out and "words/acc" in (tmp_path / "report.html").read_text()

    ids = make_tokenizer().get_vocab()
    for name, adapter in ((run.path.name, run.final), ("untrained", None)):
        prompts = torch.tensor([[ids[word] for word in row["question"].split()] for row in rows])
        logits = plain_model(tiny.model(), adapter)(input_ids=prompts).logits[:, -1]
        right = [
            own[ids[row["choices"][0]]] > own[ids[row["choices"][1]]] for own, row in zip(logits, rows, strict=True)
        ]
        assert float(summary(tmp_path)[name]["words/acc"]) == pytest.approx(float(sum(right)) / len(rows))
    assert "Running lm-eval" not in command(capsys, *arguments)[1]
    assert "no such file" in command(capsys, *arguments[:-1], tmp_path / "absent.yaml")[2]
    monkeypatch.setattr("runner.evaluation.answers.benchmarks.find_spec", lambda name: None)
    assert extra_command("eval") in command(capsys, *arguments)[2]
