"""A row's cells become the prompt and the answers that its author meant."""

import json

import pytest

from runner.core.errors import Refusal
from tests.data.tiny import (
    assistant,
    jsonl,
    load,
    rows,
    saved,
    texts,
    tokenizer,
    user,
)


def test_nan_is_an_empty_cell(tmp_path):
    empty = dict.fromkeys(("input", "system", "history", "tools"), float("nan"))
    path = jsonl(tmp_path / "data.jsonl", [{"instruction": "q", "output": "a", **empty}])
    assert texts(path) == [("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "a<|im_end|>\n")]


def test_answers_that_are_dialogues_keep_their_prompt(tmp_path):
    row = {"prompt": "Write a scene.\n", "chosen": "Human: x\nAssistant: a", "rejected": "Human: x\nAssistant: b"}
    ((prompt, chosen, _),) = texts(jsonl(tmp_path / "data.jsonl", [row]), "pairs")
    assert (prompt, chosen) == (row["prompt"], row["chosen"] + "</s>")


@pytest.mark.parametrize("is_repeated", [False, True])
def test_answers_that_go_on_from_the_prompt_keep_it(tmp_path, is_repeated):
    earlier = [user("one"), assistant("two")]
    start = [*earlier * is_repeated, user("three")]
    row = {"prompt": earlier, "chosen": [*start, assistant("a")], "rejected": [*start, assistant("b")]}
    ((prompt, _, _),) = texts(jsonl(tmp_path / "data.jsonl", [row]), "pairs")
    assert prompt == tokenizer().apply_chat_template(
        [*earlier, user("three")], tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("kind", ["completions", "prompts"])
def test_chats_that_open_with_one_greeting_have_their_own_prompts(tmp_path, kind):
    opening = [{"role": "system", "content": "Rules"}, assistant("Welcome")]
    chats = [{"messages": [*opening, user(f"q{i}"), assistant("a")]} for i in range(10)]
    data = load(jsonl(tmp_path / "data.jsonl", chats), kind, eval_fraction=0.2)
    assert (data.train_rows, len(data.eval)) == (8, 2)


def test_tools_beside_plain_strings_are_not_dropped(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "q", "completion": " a", "tools": [{"name": "lookup"}]}])
    with pytest.raises(Refusal, match=r"line 1.*data\.as_chat=true.*data\.columns\.tools=null"):
        load(path, "completions")
    assert texts(path, columns={"tools": None}) == [("q", " a</s>")]


def test_rewards_find_a_column_whatever_its_case(tmp_path):
    (group,) = rows(saved(tmp_path / "data.csv", "Question,Gold Answer\nq,007\n"), "prompts")
    assert (group.extras["gold_answer"], group.extras["Gold Answer"]) == ("007", "007")


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_turns_saved_as_strings_are_turns(tmp_path, spell):
    row = {"prompt": spell([user("q")]), "completion": spell([assistant("a")])}
    asked = {"prompt": "Write a chat: ", "completion": row["prompt"]}
    chat, plain = texts(jsonl(tmp_path / "data.jsonl", [row, asked]))
    assert chat == ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "a<|im_end|>\n")
    assert "".join(plain) == f"Write a chat: {row['prompt']}</s>"
