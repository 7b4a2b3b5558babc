"""The formats that other tools document, and the overrides that a refusal offers."""

import json
import re
import shlex

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.core.errors import Refusal
from tests.data.chats import SCHEMA, TOOLS, family, prepared, system
from tests.data.tiny import assistant, jsonl, load, saved, texts, tokenizer, user

EARLIER = [system("Be brief."), user("Hi"), assistant("Hello"), user("Is it dry?")]
PAIR = {"prompt": EARLIER, "chosen": [assistant("Yes.")], "rejected": [assistant("Blue.")], "tools": TOOLS}
REQUEST = {"messages": EARLIER, "tools": TOOLS, "parallel_tool_calls": True}
ANSWERED = {"messages": [*EARLIER, assistant("Yes.")], "tools": json.dumps([SCHEMA])}
QUERY = {"system": "Be brief.", "history": [["Hi", "Hello"]], "query": "Is it dry?", "tools": TOOLS}
PAIRS = {
    "openai": {"input": REQUEST, "preferred_output": PAIR["chosen"], "non_preferred_output": PAIR["rejected"]},
    "openai in a table": {"input": json.dumps(REQUEST), "preferred_output": "Yes.", "non_preferred_output": "Blue."},
    "swift": {**ANSWERED, "rejected_response": "Blue."},
    "swift in a table": {**ANSWERED, "messages": json.dumps(ANSWERED["messages"]), "rejected_response": "Blue."},
    "swift with turns": {**ANSWERED, "rejected_response": [assistant("Blue.")]},
    "swift with messages": {**ANSWERED, "rejected_messages": [*EARLIER, assistant("Blue.")]},
    "swift with a query": {**QUERY, "response": "Yes.", "rejected_response": "Blue."},
    "arena": {
        "conversation_a": [*EARLIER, assistant("Blue.")],
        "conversation_b": [*EARLIER, assistant("Yes.")],
        "winner": "model_b",
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs(tmp_path, name):
    tok = family("qwen2_5")
    for kind in ("pairs", "completions"):
        assert prepared(tmp_path, PAIRS[name], tok, kind)[0] == prepared(tmp_path, PAIR, tok, kind)[0]
    (asked,), (pair,) = (prepared(tmp_path, PAIRS[name], tok, kind)[0] for kind in ("prompts", "pairs"))
    assert asked.prompt.ids == pair.prompt.ids


CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Bergen")]
RESULTS = [{"role": "tool", "content": sky} for sky in ("Rain", "Snow")]
CHATS = {
    "swift": [
        assistant("Wait."),
        *({"role": "tool_call", "content": json.dumps(call)} for call in CALLS),
        *({**each, "role": "tool_response"} for each in RESULTS),
    ],
    "parts": [
        assistant(
            [{"type": "text", "value": "Wait."}, *({"type": "tool_call", "value": json.dumps(c)} for c in CALLS)]
        ),
        *({**each, "content": [{"type": "text", "value": each["content"]}]} for each in RESULTS),
    ],
    "parameters": [
        assistant("Wait.", tool_calls=[{"name": "weather", "parameters": call["arguments"]} for call in CALLS]),
        *RESULTS,
    ],
}


@pytest.mark.parametrize("name", CHATS)
def test_tool_calls(tmp_path, name):
    def groups(middle):
        return prepared(tmp_path, {"messages": [user("Is it dry?"), *middle, assistant("No.")]}, family("qwen2_5"))[0]

    assert groups(CHATS[name]) == groups([assistant("Wait.", tool_calls=[{"function": c} for c in CALLS]), *RESULTS])


def test_llama_factory_calls_after_a_thought(tmp_path):
    said = [("human", "Is it dry?"), ("function_call", f"<think>\nAsk.\n</think>\n\n{json.dumps(CALLS)}")]
    row = {"conversations": [{"from": who, "value": text} for who, text in said]}
    plain = {"messages": [user("Is it dry?"), assistant("", reasoning_content="Ask.", tool_calls=CALLS)]}
    assert prepared(tmp_path, row, family("qwen3"))[0] == prepared(tmp_path, plain, family("qwen3"))[0]


def test_swift_exchanges_and_documents(tmp_path):
    row = {
        "system": "Be brief.",
        "conversation": [{"human": "Hi", "assistant": "Hello"}, {"assistant": "Yes.", "human": "Is it dry?"}],
    }
    assert (
        prepared(tmp_path, row, tokenizer())[0]
        == prepared(tmp_path, {"messages": ANSWERED["messages"]}, tokenizer())[0]
    )
    assert texts(jsonl(tmp_path / "text.jsonl", [{"messages": [assistant("A tale.")]}]), "text") == [
        ("", "A tale.</s>")
    ]


def test_the_text_between_a_question_and_its_input(tmp_path):
    row = {"instruction": "Add.", "input": "1, 2", "output": "3"}
    (group,), _ = prepared(tmp_path, row, tokenizer(), "prompts", input_separator=" -> ")
    assert group.extras["prompt"] == [user("Add. -> 1, 2")]


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("output_1,output_2,label", "1", "2.0"),
        ("Response A,Response B,Winner", "A", "Response B"),
        ("response_0,response_1,better_response_id", "0", "1"),
        ("answer1,answer2,preference", "answer1", "2"),
    ],
)
def test_a_column_says_which_answer_is_better(tmp_path, header, first, second):
    path = saved(tmp_path / "data.csv", f"prompt,{header}\np,g,b,{first}\nq,b,g,{second}\nr,x,y,tie (bothbad)\n")
    assert texts(path, "pairs") == [("p", "g</s>", "b</s>"), ("q", "g</s>", "b</s>")]
    assert any("Dropped 1 row: neither answer" in note for note in load(path, "pairs").notes)


@pytest.mark.parametrize("header", ["output_1,output_2,label", "response_a,response_b,label"])
def test_a_winner_that_could_mean_either_side_is_never_guessed_or_skipped(tmp_path, header):
    path = saved(tmp_path / "data.csv", f"prompt,{header}\np,b,g,1\nq,g,b,0\n")
    with pytest.raises(Refusal, match=r"names neither.*data\.winner_values"):
        load(path, "pairs", skip_bad_rows=True)
    assert texts(path, "pairs", winner_values=["0", "1"]) == [("p", "g</s>", "b</s>"), ("q", "g</s>", "b</s>")]


def offered(message):
    (word,) = shlex.split(re.search(r"""(['"])data\.columns=.*\}\1""", message)[0])
    return OverridesParser.create().parse_override(word).value()


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"reply": "g", "src": "p"}, "completions"),
        ({"prompt": "p", "Worse one": "b", "the user's pick": "g"}, "pairs"),
        ({"prompt": "p", "not_preferred": "b", "preferred_text": "g"}, "pairs"),
        ({"prompt": "p", "draft": "b", "edit": "g", "winner": "edit"}, "pairs"),
        ({"instruction": "p", "input": "more", "reply": "g"}, "completions"),
    ],
)
def test_an_offered_override_works_and_keeps_the_meaning(tmp_path, row, kind):
    path = jsonl(tmp_path / "data.jsonl", [row])
    with pytest.raises(Refusal) as refusal:
        load(path, kind)
    ((prompt, good, *_),) = texts(path, kind, columns=offered(str(refusal.value)))
    assert good.startswith("g") and ("user\np\n\nmore" in prompt if "input" in row else prompt == "p")


@pytest.mark.parametrize("asked", ["Customer Message", "Ticket"])
def test_the_offer_for_a_support_export_skips_its_bookkeeping_and_keeps_the_chat_template(tmp_path, asked):
    header = f"Ticket ID,Customer Name,{asked},Bot Reply,Rating,Response Time (s)"
    path = saved(tmp_path / "export.csv", f"{header}\n41,Ann,p,g,Thumbs Up,1.5\n42,Bo,q,b,Thumbs Down,2\n")
    with pytest.raises(Refusal) as refusal:
        load(path, "labels")
    columns = offered(str(refusal.value))
    assert columns == {"question": asked.lower().replace(" ", "_"), "completion": "bot_reply", "label": "rating"}
    ((prompt, good),) = texts(path, "completions", columns=columns)
    assert "user\np" in prompt and good.startswith("g")


def test_an_id_is_not_offered_as_the_prompt(tmp_path):
    with pytest.raises(Refusal, match="question:COLUMN,completion:reply"):
        load(
            jsonl(tmp_path / "data.jsonl", [{"ticket_id": "T-1", "one": "p", "two": "q", "reply": "g"}]), "completions"
        )


@pytest.mark.parametrize("spare", [{"row_id": "a7"}, {"score": 0.5}])
def test_a_column_is_not_offered_only_because_it_is_left_over(tmp_path, spare):
    with pytest.raises(Refusal, match="completion:COLUMN"):
        load(jsonl(tmp_path / "data.jsonl", [{"prompt": "p", **spare}]), "completions")


def test_the_order_of_columns_is_no_reason_to_call_one_better(tmp_path):
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "p", "output_1": "b", "output_2": "g"}])
    with pytest.raises(Refusal, match="chosen:COLUMN,rejected:COLUMN"):
        load(path, "pairs")
    path = jsonl(tmp_path / "data.jsonl", [{"prompt": "p", "output_1": "b", "output_2": "g", "label": 2}])
    notes = "".join(load(path, "pairs", columns={"chosen": "output_1", "rejected": "output_2"}).notes)
    assert "better answer in every row" in notes and texts(path, "pairs", columns=offered(notes))[0][1] == "g</s>"
