"""Weights, winners and histories mean what they say, or are refused or reported."""

import pytest

from runner.core.errors import Refusal
from tests.data.chats import call, result
from tests.data.tiny import assistant, jsonl, load, rows, texts, user

ASKED = user("Why?")
CALL = '{"name": "weather", "arguments": {}}'


def part(**more):
    return {"type": "text", "text": "So.", **more}


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [ASKED, assistant("So.", weight=value)]} for value in (0.01, "0,5", "1e-3", 2)),
        *({"messages": [ASKED, assistant("So.", **{key: 0.5})]} for key in ("Loss-Scale", "loss_mask", "masked")),
        {"messages": [ASKED, assistant([part(), part(loss_weight=0.5)])]},
        {"messages": [ASKED, assistant([{"type": "reasoning", "text": "Hm.", "weight": 0.5}, part()])]},
        {"messages": [ASKED, assistant([{"type": "tool_use", "name": "weather", "input": {}, "weight": 0.5}])]},
        {"messages": [ASKED, assistant("", tool_calls=[{**call("Oslo"), "weight": 0.5}]), result("1"), assistant("2")]},
        {"messages": [ASKED, assistant("So.", weight=1), {"role": "tool_call", "content": CALL, "weight": 0.5}]},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So.", "weight": 0.5}]},
        {"prompt": [ASKED, assistant("Well,")], "completion": [assistant([part(weight=0.5)])]},
        {"prompt": [ASKED], "chosen": [assistant("So.")], "rejected": [assistant("No.", weight=0.5)]},
        {"messages": [assistant("A document.", loss_scale=0.5)]},
    ],
    ids=range(16),
)
def test_a_weight_between_on_and_off_is_refused(tmp_path, row):
    path = jsonl(tmp_path / "data.jsonl", [row])
    with pytest.raises(Refusal, match=r"line 1: \w+ is [\d.]+, but .*data\.fractional_weights=ignore"):
        load(path, "completions")


def test_an_ignored_weight_counts_as_one_and_sampling_reads_none(tmp_path):
    path = jsonl(tmp_path / "half.jsonl", [{"messages": [ASKED, assistant("So.", weight=0.5)]}])
    whole = jsonl(tmp_path / "whole.jsonl", [{"messages": [ASKED, assistant("So.", weight=1.0)]}])
    assert rows(path, "completions", fractional_weights="ignore") == rows(whole, "completions")
    assert len(rows(path, "prompts")) == 1


def test_a_document_that_is_switched_off_is_not_trained(tmp_path):
    documents = [{"messages": [assistant(text, loss=loss)]} for text, loss in (("Kept.", True), ("Off.", False))]
    assert texts(jsonl(tmp_path / "data.jsonl", documents)) == [("", "Kept.</s>")]


def judged(folder, winners):
    answers = {"prompt": "p", "response1": "one", "response2": "two"}
    return jsonl(folder / "data.jsonl", [{**answers, "preference": winner} for winner in winners])


@pytest.mark.parametrize("winner", [-1, -2.0, "-2", "\u22122", "\u20131", "- 2", "+1", -0.2, "-1,5"])
def test_a_signed_winner_is_refused_even_where_bad_rows_are_skipped(tmp_path, winner):
    with pytest.raises(Refusal, match=r"line 2.*'data\.winner_values=\[negative,positive\]'"):
        load(judged(tmp_path, [1, winner]), "pairs", skip_bad_rows=True)


@pytest.mark.parametrize("winner", [0.2, "1>2", "2-1", "response1 > response2", "not 2", "score -2", "vote_-1"])
def test_a_winner_is_not_read_from_its_last_character(tmp_path, winner):
    with pytest.raises(Refusal, match="names neither"):
        load(judged(tmp_path, [winner]), "pairs")


def test_the_sign_decides_where_it_is_told_to(tmp_path):
    path = judged(tmp_path, [-3, "\u22121", -0.5, 0, "+1", 2, "tie"])

    def chosen(*values):
        return [pair[1].removesuffix("</s>") for pair in texts(path, "pairs", winner_values=list(values))]

    assert chosen("negative", "positive") == ["one", "one", "one", "two", "two"]
    assert chosen("positive", "negative") == ["two", "two", "two", "one", "one"]


def test_names_of_a_side_are_still_read(tmp_path):
    path = judged(tmp_path, [2, 2.0, "Response 2", "response2", "model-2", "Answer #2"])
    assert [pair[1] for pair in texts(path, "pairs")] == ["two</s>"] * 6


@pytest.mark.parametrize(
    ("row", "settings", "is_told"),
    [
        ({"instruction": "q", "output": "a", "history": [["Why?", "So."]]}, {}, True),
        ({"prompt": [ASKED, assistant("So."), user("And?")], "completion": "a"}, {}, True),
        ({"instruction": "q", "output": "a", "history": [["Why?", "So."]]}, {"train_on_prompts": True}, False),
        ({"instruction": "q", "output": "a", "history": []}, {}, False),
        ({"messages": [ASKED, assistant("So."), user("And?"), assistant("a")]}, {}, False),
    ],
)
def test_the_report_says_when_earlier_answers_are_context(tmp_path, row, settings, is_told):
    notes = load(jsonl(tmp_path / "data.jsonl", [row]), "completions", **settings).notes
    assert any("history" in note and "context only" in note for note in notes) == is_told
