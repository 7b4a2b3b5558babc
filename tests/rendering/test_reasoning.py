"""By default, a trained turn keeps its reasoning."""

import pytest

from runner.core.errors import Refusal
from tests.data.chats import calling, family, result, shown
from tests.data.test_trees import THINKING, apart, chat, targets
from tests.data.tiny import assistant, jsonl, load, rows, user
from tests.engines.trl.support import assert_same, on_both


def agent_chat():
    turns = []
    for request in "12":
        turns.append(user(f"Request {request}"))
        for step in "ab":
            turns += [calling("Oslo", reasoning_content=f"Step {request}{step}"), result("Rain")]
        turns.append(assistant("It rains.", reasoning_content=f"Done {request}"))
    return turns


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "deepseek_r1_distill"])
def test_each_turn_is_trained_as_it_would_be_alone(tmp_path, name, streaming):
    turns, tok = chat(3), family(name)
    groups = rows(jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), "completions", tok, streaming=streaming)
    assert len(groups) == 1
    assert targets(groups) == targets(rows(jsonl(tmp_path / "b.jsonl", apart(turns)), "completions", tok))
    for index, turn in enumerate(turns[1::2]):
        assert turn["reasoning_content"] in shown(groups[0], tok, index).partition("«")[2]


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_an_agents_steps_are_trained_as_they_would_be_alone(tmp_path, name):
    turns, tok = agent_chat(), family(name)
    groups = rows(jsonl(tmp_path / "a.jsonl", [{"messages": turns}]), "completions", tok, max_length=9000)
    alone = rows(jsonl(tmp_path / "b.jsonl", apart(turns)), "completions", tok, max_length=9000)
    # The line break after a stop token is trained only at the end of a rendering.
    line_break = tok.encode("<|im_end|>\n")
    ours, expected = ([each for each in targets(g) if each[-2:] != line_break] for g in (groups, alone))
    assert ours == expected


def test_other_chats_keep_their_one_rendering(tmp_path):
    plain = [user("1"), assistant("A"), user("2"), assistant("B", reasoning_content="Only the last thinks.")]
    mixed, tok = jsonl(tmp_path / "data.jsonl", [{"messages": plain}, {"messages": chat(2)}]), family("qwen3")
    default, final = rows(mixed, "completions", tok), rows(mixed, "completions", tok, history="final")
    assert default[0] == final[0]
    assert [len(group.completions) for group in default] == [1, 2]


def test_with_prompts_trained_each_text_is_trained_once(tmp_path):
    turns = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2", reasoning_content="R2")]
    tok = family("qwen3")
    (group,) = rows(jsonl(tmp_path / "data.jsonl", [{"messages": turns}]), "completions", tok, train_on_prompts=True)
    assert [shown(group, tok, index) for index in range(2)] == [
        "<|im_start|>«user\nQ1<|im_end|>\n<|im_start|>assistant\n<think>\nR1\n</think>\n\nA1<|im_end|>\n»",
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>«\n<|im_start|>user\nQ2<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nR2\n</think>\n\nA2<|im_end|>\n»",
    ]


@pytest.mark.parametrize(
    "answer",
    [assistant("<think>\nR\n</think>\n\nA"), assistant("R\n</think>\n\nA"), assistant("A", reasoning_content="R")],
)
def test_a_template_that_never_prints_reasoning_is_given_it_after_its_prompt(tmp_path, answer):
    tok, path = family("deepseek_r1_distill"), jsonl(tmp_path / "data.jsonl", [{"messages": [user("Q"), answer]}])
    prompt = tok.apply_chat_template([user("Q")], tokenize=False, add_generation_prompt=True)
    (group,) = rows(path, "completions", tok)
    assert shown(group, tok) == f"{prompt}«R\n</think>\n\nA<｜end▁of▁sentence｜>»"
    (as_stored,) = rows(path, "completions", tok, history="final")
    assert "R" not in shown(as_stored, tok)


def test_reasoning_that_has_no_place_in_a_thinking_template_is_refused(tmp_path):
    path, tok = jsonl(tmp_path / "data.jsonl", [{"messages": chat(1)}]), family("deepseekv3_v6")
    with pytest.raises(Refusal, match=r"even as the last one.*data\.history=final"):
        load(path, "completions", tok)
    assert rows(path, "completions", tok, history="final")


@pytest.mark.parametrize("kind", ["pairs", "labels"])
def test_methods_that_need_one_sequence_refuse_to_lose_it(tmp_path, kind):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": [user("Q")], "chosen": "Yes.", "rejected": chat(2)[1:]}])
    with pytest.raises(Refusal, match=r"line 1: .*drops the reasoning.*data\.history=final"):
        load(path, kind, family("qwen3"))
    assert rows(path, kind, family("qwen3"), history="final")
    assert rows(path, "completions", family("qwen3"))  # which reads only the chosen side


@pytest.mark.full
def test_both_engines_take_the_same_steps_by_default(tiny, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(THINKING)
    path = jsonl(tmp_path / "chats.jsonl", [{"messages": chat(1 + seed % 3, seed)} for seed in range(8)])
    settings = ["rl_method=sft", f"model.chat_template={template}", f"data.path={path}", "data.eval_fraction=0.2"]
    assert_same(*on_both(tiny, *settings), keys=("loss", "grad_norm", "eval/loss"))
