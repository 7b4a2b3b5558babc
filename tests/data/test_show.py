import json

import pytest

from runner.core.console import logging_to
from runner.data.show import show
from runner.specs.from_config import data_spec
from runner.specs.rendering import TokenizerSpec
from tests.data.tiny import assistant, config, jsonl, load, text_pairs, tokenizer, user


@pytest.fixture
def shown(tmp_path, capsys):
    tokenizer().save_pretrained(tmp_path / "model")

    def run(records, kind, as_json=False, **data):
        settings = config(jsonl(tmp_path / "data.jsonl", records), kind, **data)
        show(data_spec(settings), TokenizerSpec(model_path=str(tmp_path / "model")), as_json=as_json)
        output = capsys.readouterr().out
        return [json.loads(line) for line in output.splitlines()] if as_json else output

    return run


@pytest.mark.parametrize("streaming", [False, True])
def test_json_has_every_kept_row_in_file_order(shown, streaming):
    encode, records = tokenizer().encode, text_pairs(6)
    printed = shown(records, "pairs", as_json=True, eval_fraction=0.5, streaming=streaming)
    assert sorted(row.pop("split") for row in printed) == ["eval"] * 3 + ["train"] * 3
    assert printed == [
        {
            "line": line,
            "prompt_ids": encode(row["prompt"]),
            "completions": [{"ids": encode(row[side] + "</s>")} for side in ("chosen", "rejected")],
        }
        for line, row in enumerate(records, start=1)
    ]


@pytest.mark.parametrize("streaming", [False, True])
def test_json_has_the_lines_scores_and_pairs_of_gathered_rows(shown, streaming, tmp_path):
    records = [{"prompt": "Q", "completion": str(score), "score": score} for score in (2, 5, 3)]
    held = jsonl(tmp_path / "held.jsonl", [{"prompt": "Something else", "chosen": "a", "rejected": "b"}])
    trained, evaluated = shown(records, "pairs", as_json=True, streaming=streaming, eval_path=str(held))
    assert [each["score"] for each in trained["completions"]] == [5, 3, 2]
    assert (trained["line"], trained["lines"], trained["pairs"]) == (1, [1, 2, 3], [[0, 1], [0, 2], [1, 2]])
    assert trained["file"].endswith("data.jsonl") and evaluated["file"].endswith("held.jsonl")
    assert (trained["split"], evaluated["split"]) == ("train", "eval")


@pytest.mark.parametrize("streaming", [False, True])
def test_json_has_the_lines_of_the_documents_in_a_bin(shown, streaming):
    printed = shown([{"text": f"Document {n}"} for n in range(6)], "text", True, eval_fraction=0.5, streaming=streaming)
    assert sorted(row["split"] for row in printed) == ["eval", "train"]
    for row in printed:
        documents = [tokenizer().decode(each["ids"]) for each in row["completions"]]
        assert documents == [f"Document {line - 1}</s>" for line in row["lines"]]


def test_report_on_lists(shown):
    answers = [{"completion": str(score), "score": score} for score in range(4)]
    report = shown([{"prompt": "12345678", "answers": answers}], "pairs")
    assert "Lists: 4 answers make 6 pairs" in report
    assert f"saves {12 * 10 - (8 + 4 * 2)} tokens against separate pairs: 7.50 times fewer" in report
    assert "score 3     «3</s>»" in report


def test_json_has_labels_and_masks_only_where_there_are_any(shown):
    assert [row["completions"][0]["label"] for row in shown(text_pairs(1), "labels", as_json=True)] == [True, False]
    (row,) = shown([{"messages": [user("1"), assistant("2"), user("3"), assistant("4")]}], "completions", as_json=True)
    between = len(tokenizer().encode("\n<|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n"))
    assert json.dumps(row["completions"][0]["trained"]) == json.dumps([1, 1] + [0] * between + [1, 1, 1])


def test_report(shown):
    records = [
        {"prompt": "1234", "chosen": "5", "rejected": "6"},
        {"prompt": "12", "chosen": "345678", "rejected": "9"},
    ]
    report = shown(records, "pairs")
    assert "Layout: preference pairs" in report
    assert "2 rows: 19 tokens, of which 13 are trained" in report
    assert "Sharing prompts saves 6 tokens: 1.32 times fewer" in report
    assert [line.split()[:4] for line in report.splitlines() if "█" in line] == [
        ["6", "-", "6", "1"],
        ["9", "-", "9", "1"],
    ]
    assert "chosen      «345678</s>»" in report
    assert "Labels: 2 desirable (50%), 2 undesirable" in shown(records, "labels")


def test_text_from_the_data_stays_text(shown):
    report = shown([{"prompt": "[red]a[/] :smile:", "completion": "\x1b[2J\x9b\u202e", "\x1b]0;": 1}], "completions")
    assert "[red]a[/] :smile:" in report and r"«\x1b[2J\x9b\u202e</s>»" in report
    assert not set(report) & set("\x1b\x9b\u202e")


def test_the_demo_set_is_usable_in_full(tmp_path):
    data = load("builtin:demo", "pairs", eval_fraction=0.1, cache_dir=tmp_path)
    assert (data.train_rows, len(data.eval)) == (180, 20)


def test_progress_does_not_get_between_the_lines_of_json(shown, monkeypatch):
    monkeypatch.setattr("runner.data.cache.tokens._PROGRESS_SECONDS", -1)
    with logging_to():
        assert len(shown(text_pairs(3), "pairs", as_json=True)) == 3
