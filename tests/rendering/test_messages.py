"""Templates, reward functions and files get a message as the plain dict that it came as."""

import json

import pytest

from runner.data.layouts.turns import parse_turns
from runner.rendering.messages import JsonResult, Message, Parts, TextPart, as_plain
from runner.rendering.renderer import Renderer
from tests.data.tiny import tokenizer

CALL = {"id": "c1", "function": {"strict": True, "arguments": {"b": 1, "a": 2}, "name": "add"}, "type": "function"}
ODD = {"mood": "calm", "content": "Hi", "thinking": "Hm", "weight": "1", "tool_calls": [CALL], "role": "assistant"}


@pytest.mark.parametrize(
    "given",
    [
        ODD,
        {"role": "assistant", "content": "", "tool_calls": [], "reasoning": {"effort": "low"}},
        {"role": "assistant", "content": "", "tool_calls": [{"function": "as a model may write it"}]},
    ],
)
def test_a_message_gives_back_its_keys_in_their_order(given):
    assert json.dumps(Message.from_dict(given).as_dict()) == json.dumps(given)


def test_a_template_gets_unknown_keys_in_their_order():
    tok = tokenizer("{% for message in messages %}{{ message | tojson }}{% endfor %}")
    question = {"lang": "en", "content": "Hi", "role": "user"}
    assert Renderer(tok).prompt_text([Message.from_dict(question)]) == json.dumps(question)


def test_a_message_has_typed_fields():
    message = Message.from_dict(ODD)
    assert message.reasoning == {"thinking": "Hm"} and message.weight == 1
    assert [(call.name, call.arguments) for call in message.tool_calls] == [("add", {"b": 1, "a": 2})]
    assert Message.from_dict(ODD | {"masked": True}).weight == 0


def test_parts_and_objects_are_plain_strings_outside():
    parts = [{"type": "text", "text": "One ", "weight": 0}, {"type": "text", "text": "two"}]
    chat = parse_turns([{"role": "assistant", "content": parts}, {"role": "tool", "content": {"é": 1}}], "user", "chat")
    assert chat[0].content == Parts((TextPart("One ", trained=False), TextPart("two")))
    assert chat[1].content == JsonResult({"é": 1})
    assert as_plain(chat) == [{"role": "assistant", "content": "One two"}, {"role": "tool", "content": '{"é": 1}'}]
    # Chosen and rejected share a turn however each of them splits it into parts.
    assert chat[0] == Message("assistant", "One two")
