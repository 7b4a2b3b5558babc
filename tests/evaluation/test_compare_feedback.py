"""`compare` on files of lists and rated rows, on other files than a run's, and on rows that were trained on."""

import json
import random
import shutil
from itertools import permutations

import numpy as np
import pytest
import torch

from tests.support.commands import command, plain_model, summary
from tests.support.tiny import WORDS, make_tokenizer, pair_rows, write_jsonl

HELD = "data.eval_fraction=0.5"


def list_rows(count, seed=0):
    """Return prompts with two to four answers each, whose scores from 0 to 4 may tie."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        openings = rng.sample(WORDS, rng.randint(2, 4))
        answers = [{"completion": f" {word} {rng.choice(WORDS)}", "score": rng.randrange(5)} for word in openings]
        rows.append({"prompt": " ".join(rng.choices(WORDS, k=6)), "answers": answers})
    return rows


def compared(capsys, *arguments):
    status, out, error = command(capsys, "compare", *arguments)
    assert status == 0, error
    return " ".join(out.split())


def plain_accuracy(model, rows):
    tokenizer = make_tokenizer()

    def logp(prompt, answer):
        ids = tokenizer.encode(f"{answer} <eos>")
        logits = model(input_ids=torch.tensor([tokenizer.encode(prompt) + ids])).logits[0, -len(ids) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(ids)), ids].mean())

    shares = []
    for row in rows:
        scored = [(answer["score"], logp(row["prompt"], answer["completion"])) for answer in row["answers"]]
        wins = [one[1] > other[1] for one, other in permutations(scored, 2) if one[0] > other[0]]
        if wins:
            shares.append(np.mean(wins))
    return np.mean(shares)


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("lists") / "lists.jsonl", list_rows(24))


@pytest.fixture(scope="module")
def dpo(tiny, lists):
    return tiny.train(f"data.path={lists}", HELD).path


def test_a_list_and_the_same_answers_as_rated_rows_give_the_plain_accuracy(tiny, dpo, tmp_path, capsys):
    rows = list_rows(12, seed=1)
    rated = [{"prompt": row["prompt"], **answer} for row in rows for answer in row["answers"]]
    random.Random(0).shuffle(rated)
    expected = plain_accuracy(plain_model(tiny.model(), dpo / "final"), rows)
    for name, content in (("lists", rows), ("rated", rated)):
        compared(capsys, dpo, "--data", write_jsonl(tmp_path / f"{name}.jsonl", content), "--out", tmp_path)
        found = summary(tmp_path)[dpo.name]
        assert (found["rows"], float(found["accuracy"])) == ("12", pytest.approx(expected))


@pytest.mark.full
def test_runs_with_and_without_a_threshold_have_the_same_references(tiny, dpo, lists, tmp_path, capsys):
    kto = tiny.train("rl_method=kto", "data.threshold=4", f"data.path={lists}", HELD).path
    out = compared(capsys, dpo, kto, "--out", tmp_path)
    questions = [json.loads((run / "scores.json").read_text())["questions"] for run in (dpo, kto)]
    assert questions[0] == questions[1] and "different" not in out
    best = {
        row["prompt"]: [answer["completion"].strip() for answer in row["answers"] if answer["score"] == 4]
        for row in list_rows(24)
    }
    assert questions[0] and all(question["chosen"] == best[question["text"]] for question in questions[0].values())

    pairs = write_jsonl(tmp_path / "pairs.jsonl", pair_rows(4))
    assert "without the run's data.threshold" in compared(capsys, kto, "--data", pairs, "--out", tmp_path)


def test_a_transform_runs_only_if_trusted_and_an_edit_of_it_is_seen(tiny, tmp_path, capsys):
    code = tmp_path / "unwrap.py"
    code.write_text("def unwrap(row):\n    return row['payload']\n")
    wrapped = write_jsonl(tmp_path / "wrapped.jsonl", [{"payload": row} for row in list_rows(12)])
    run = tiny.train(f"data.path={wrapped}", f"data.transform={code}:unwrap", HELD).path
    status, _, error = command(capsys, "compare", run)
    assert status == 2 and "Add --trust-code" in error and not (run / "summary.csv").exists()
    other = write_jsonl(tmp_path / "other.jsonl", [{"payload": row} for row in list_rows(3, seed=1)])
    assert "Add --trust-code" in command(capsys, "compare", run, "--data", other)[2]
    compared(capsys, run, "--data", other, "--trust-code")
    assert summary(run)[run.name]["rows"] == "3"

    code.write_text("def unwrap(row):\n    return row['payload'] | {'prompt': row['payload']['prompt'] + ' waa'}\n")
    assert "Its data has changed" in compared(capsys, run, "--trust-code")


@pytest.mark.parametrize(
    ("row", "end"),
    [
        ({"ticket": "waa", "reply": "wab"}, "Its columns are 'ticket', 'reply'."),
        ({"Q. No": "waa", "data.path=x": "wab"}, "Its columns are 'Q. No', 'data.path=x'."),
        ({"prompt": "waa", "response": "wab", "output": "wac"}, "Its columns are 'prompt', 'response', 'output'."),
        ({"prompt": "waa", "completion": "wab", "label": "splendid"}, "such as good, bad or thumbs_up."),
        ({"prompt": "waa", "completion": "wab", "label": "Bad. Use data.x=1"}, "such as good, bad or thumbs_up."),
        ({"prompt": "waa", "completion": "wab", "label": "It's bad. See data.x " * 9}, "bad or thumbs_up."),
        ({"prompt": "waa", "completion": "wab", "meta": {"rating": 2}}, "would be trained as good ones."),
        ({"chosen": "waa", "rejected": "0"}, "chosen and rejected share no prompt."),
    ],
)
def test_a_refusal_of_other_data_keeps_its_cause_whole_and_offers_no_key(dpo, tmp_path, capsys, row, end):
    file = write_jsonl(tmp_path / "No. Two data.jsonl", [row])
    status, _, error = command(capsys, "compare", dpo, "--data", file)
    cause, _, fix = " ".join(error.split()).partition(" `compare` takes no keys")
    assert status == 2 and file.name in cause and cause.endswith(end) and "change the file" in fix


def test_other_data_is_scored_without_the_rows_that_were_trained_on(dpo, tmp_path, capsys):
    respelled = [row | {"prompt": row["prompt"].upper() + "?"} for row in list_rows(24)]
    other = write_jsonl(tmp_path / "other.jsonl", respelled + list_rows(5, seed=1))
    out = compared(capsys, dpo, "--data", other, "--out", tmp_path)
    assert summary(tmp_path)[dpo.name]["rows"] == "17" and "12 of the 29 rows" in out


@pytest.mark.full
def test_a_run_is_not_scored_on_what_the_run_before_it_was_trained_on(tiny, dpo, lists, capsys):
    second = tiny.train(f"data.path={lists}", "data.eval_fraction=0.75", f"init_from={dpo}").path
    assert "6 of the 18 rows" in compared(capsys, second)
    assert summary(second)[second.name]["rows"] == "12"


@pytest.mark.full
def test_a_model_card_says_if_every_row_was_trained_on_before(tiny, lists, capsys):
    first = tiny.train(f"data.path={lists}").path
    second = tiny.train(f"data.path={lists}", HELD, f"init_from={first}").path
    assert "look better than they are" in compared(capsys, second)
    assert "earlier training saw 12 scored rows" in (second / "final/README.md").read_text()


@pytest.mark.full
def test_a_stored_split_loses_its_leaks_beside_a_new_run_only(tiny, tmp_path, capsys):
    rows = [{"prompt": row["prompt"], "chosen": " waa", "rejected": " wab"} for row in list_rows(40)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows + [row | {"prompt": row["prompt"].upper()} for row in rows[:20]])
    stored = tiny.train(f"data.path={data}", HELD, "compat.exact_split=true", "compat.unread_feedback=true").path
    assert "training data" not in compared(capsys, stored) and summary(stored)[stored.name]["rows"] == "30"

    new = tiny.train(f"data.path={data}", "data.eval_fraction=0.9").path
    out = compared(capsys, stored, new, "--out", tmp_path)
    assert f"are in the training data of {stored.name}" in out and "left out" in out


@pytest.mark.full
def test_runs_that_differ_in_their_system_text_share_a_table(tiny, tmp_path, capsys):
    for word in ("waa", "wab"):
        shutil.copytree(tiny.train(f"data.system={word}", HELD).path, tmp_path / word)
    compared(capsys, tmp_path)
    assert {row["table"] for row in summary(tmp_path).values()} == {"1"}


@pytest.mark.full
def test_chats_that_open_alike_are_asked_their_own_questions(tiny, tmp_path, capsys):
    answers = {row["prompt"]: row["answers"][0]["completion"].strip() for row in list_rows(40)}
    roles = ("user", "assistant") * 2
    chats = [zip(roles, ("waa", "wab", *exchange), strict=True) for exchange in answers.items()]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    run = tiny.train("rl_method=sft", f"data.path={write_jsonl(tmp_path / 'chats.jsonl', rows)}", HELD).path
    compared(capsys, run)
    questions = json.loads((run / "scores.json").read_text())["questions"].values()
    assert len(questions) == 20
    for question in questions:
        assert question["chosen"] == [answers[question["text"].removeprefix("user: waa\nassistant: wab\nuser: ")]]


@pytest.mark.full
def test_trust_code_checks_the_rows_against_an_earlier_run_that_has_a_transform(tiny, lists, tmp_path, capsys):
    (tmp_path / "same.py").write_text("def same(row):\n    return row\n")
    first = tiny.train(f"data.path={lists}", f"data.transform={tmp_path}/same.py:same", HELD).path
    second = tiny.train(f"data.path={lists}", "data.eval_fraction=0.75", f"init_from={first}").path
    assert "--trust-code runs it" in compared(capsys, second)
    assert "6 of the 18 rows" in compared(capsys, second, "--trust-code")
