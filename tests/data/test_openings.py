"""Evaluation asks chats that open alike their own questions, and other chats their first."""

import pytest

from runner.data.prepare import held_out, training_sample
from runner.specs.from_config import data_spec
from tests.data.tiny import assistant, config, jsonl, tokenizer, user

GREETING = [user("Hi"), assistant("How can I help?")]
SYSTEM = {"role": "system", "content": "Be brief."}


def spec_of(tmp_path, opening, *, is_stored=False, column="messages", **data):
    """Return the spec of 80 chats that open alike, then ask a numbered question, and end with a follow-up."""
    ending = [user("Why?"), assistant("Because.")]
    chats = [{column: [*opening, user(f"question {n}"), assistant(f"answer {n}"), *ending]} for n in range(80)]
    run = config(jsonl(tmp_path / "chats.jsonl", chats), "completions", eval_fraction=0.25, **data)
    run.compat.literal_chats = is_stored
    return data_spec(run)


@pytest.mark.parametrize(
    ("opening", "data"),
    [
        ([], {}),
        (GREETING, {}),
        (GREETING, {"streaming": True}),
        (GREETING, {"column": "Log", "columns": {"messages": "Log"}, "system": SYSTEM["content"]}),
        ([*GREETING, user("Are you there?"), assistant("Yes.")], {"history": "per_turn"}),
        ([SYSTEM, assistant("Welcome!")], {}),
    ],
)
def test_a_chat_is_asked_its_first_question_of_its_own(tmp_path, opening, data):
    spec = spec_of(tmp_path, opening, **data)
    if "system" in data:
        opening = [SYSTEM, *opening]
    for groups in (held_out(spec, tokenizer()), training_sample(spec, tokenizer())):
        assert len(groups) > 10
        for group in groups:
            *before, question = group.extras["prompt"]
            assert before == opening and question["content"].startswith("question ")
            rendered = tokenizer().apply_chat_template([*opening, question], tokenize=False, add_generation_prompt=True)
            assert tokenizer().decode(group.prompt.ids) == rendered
            answer = question["content"].replace("question", "answer")
            assert tokenizer().decode(group.completions[0].ids).startswith(f"{answer}<|im_end|>")


def test_a_stored_run_is_asked_what_it_was(tmp_path):
    groups = held_out(spec_of(tmp_path, GREETING, is_stored=True), tokenizer())
    assert groups and all(group.extras["prompt"] == GREETING[:1] for group in groups)
