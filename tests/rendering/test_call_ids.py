"""Ids are made up for tool calls where a template needs them, and nowhere else."""

import re

import pytest

from runner.core.errors import RowError
from runner.data.layouts.turns import parse_turns
from runner.rendering.renderer import Renderer
from runner.specs.rendering import RenderingSpec
from tests.data.chats import EVERY_TEMPLATE, family, prepared, shown
from tests.data.tiny import assistant, tokenizer, user

FRAME = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }}"
    "{{ c.function.arguments | tojson }} ID(c.id){% endfor %}"
    "{% if m.role == 'tool' %} FOR ID(m.tool_call_id){% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def template(of_id):
    return tokenizer(re.sub(r"ID\((.*?)\)", lambda found: of_id.replace("X", found[1]), FRAME))


# As Mistral's templates do.
NINE = template("{% if X is not defined or X | length != 9 %}{{ raise_exception('nine') }}{% endif %}<{{ X }}>")
BLANK = template("<{{ X }}>")
OPTIONAL = template("{% if X is defined %}<{{ X }}>{% endif %}")


def call(name, **more):
    return {"function": {"name": name, "arguments": {"k": 1}}, **more}


def result(content, **more):
    return {"role": "tool", "content": content, **more}


def rendered(tok, *turns, **settings):
    renderer = Renderer(tok, RenderingSpec(**settings))
    return renderer.prompt_text(parse_turns([user("Go"), *turns], "user", "messages"))


def ids_in(text):
    return re.findall(r"<([\w-]+)>", text)


@pytest.mark.parametrize("tok", [NINE, BLANK], ids=["rejects", "leaves a gap"])
def test_results_get_the_ids_of_their_calls(tok):
    first = assistant("", tool_calls=[call("a"), call("b"), call("b")])
    results = [result("1", name="b"), result("2"), result("3")]
    a, b, b_again, *answered, later, last = ids_in(
        rendered(tok, first, *results, assistant("", tool_calls=[call("a")]), result("4"))
    )
    assert answered == [b, a, b_again] and last == later
    assert len({a, b, b_again, later}) == 4 and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in answered)


def test_only_the_ids_that_the_template_rejects_are_replaced():
    calls = assistant("", tool_calls=[call("a", id="toolu_0123456789"), call("a", id="abcdefghi")])
    turns = [calls, result("2", tool_call_id="abcdefghi"), result("1", tool_call_id="toolu_0123456789")]
    made_up, kept, *answered = ids_in(rendered(NINE, *turns))
    assert (len(made_up), kept, answered) == (9, "abcdefghi", [kept, made_up])
    assert ids_in(rendered(BLANK, *turns))[0] == "toolu_0123456789"


def test_a_template_that_does_without_ids_gets_none():
    assert ids_in(rendered(OPTIONAL, assistant("", tool_calls=[call("a")]), result("1"))) == []


def test_a_stored_run_makes_up_none():
    assert ids_in(rendered(BLANK, assistant("", tool_calls=[call("a")]), result("1"), makes_up_call_ids=False)) == []


def test_both_answers_of_a_pair_go_on_from_the_same_ids(tmp_path):
    step = [assistant("", tool_calls=[call("a")]), result("1")]
    row = {"prompt": [user("Go"), *step], "chosen": [*step, assistant("Yes")], "rejected": [*step, assistant("No")]}
    (group,), _ = prepared(tmp_path, row, NINE, "pairs")
    chosen, rejected = (ids_in(shown(group, NINE, index)) for index in (0, 1))
    assert chosen == rejected and len(chosen) == 4 and len(set(chosen)) == 2


def test_a_sampled_episode_shows_its_results():
    results = [result("1", name="a"), result("2", name="a", tool_call_id="model0001")]
    made_up, own = ids_in(NINE.decode(Renderer(NINE).tool_result_ids(results)))
    assert (len(made_up), own) == (9, "model0001")


@pytest.mark.full
def test_real_templates_render_one_call_as_they_did():
    turns = [assistant("", tool_calls=[call("a")]), result("1", name="a")]
    compared = 0
    for name in EVERY_TEMPLATE:
        try:
            before = rendered(family(name), *turns, makes_up_call_ids=False)
        except RowError:
            continue
        assert rendered(family(name), *turns) == before, name
        compared += 1
    assert compared > 50
