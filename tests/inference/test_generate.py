"""`generate` gives the model what training gave it."""

import csv
import json

import pytest

import runner
from runner.data.prepare import prepare
from runner.inference.prompting import Prompter
from runner.rendering.tokenizer import load_tokenizer
from runner.rollout.generator import Episode
from runner.specs.from_config import data_spec, tokenizer_spec
from tests.support.commands import command
from tests.support.tiny import TEMPLATE, pair_rows, write_jsonl


@pytest.fixture
def given(monkeypatch):
    """The prompts that reach the model, which answers each with `<system> waa` and its stop."""
    prompts = []

    def answer(_, asked, *rest, **options):
        prompts.extend(prompt.ids for prompt in asked)
        return [Episode(0, 0, [5, 6, 2], ending="stop") for _ in asked]

    monkeypatch.setattr(Prompter, "answer", answer)
    return prompts


@pytest.fixture(scope="module")
def run(tiny):
    return tiny.train("rl_method=sft", "train.save_every=1")


def trained_prompts(run):
    config = run.read_config()
    return [
        group.prompt.ids for group in prepare(data_spec(config), load_tokenizer(tokenizer_spec(config.model))).rows()
    ]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_prompts_have_the_tokens_of_training_also_with_a_date_and_several_turns(tiny, tmp_path, given):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%Y') | list | join(' ') }} {{ mood }} " + TEMPLATE)
    overrides = [f"model.chat_template={template}", "data.chat_template_kwargs.mood=wfa", "train.max_steps=1"]
    run = tiny.train("rl_method=sft", *overrides)
    first, second, *_ = trained_prompts(run)
    turns, (question,) = (row["prompt"] for row in pair_rows()[:2])
    runner.export(run.path, tmp_path / "export")
    for model in (run.path, tmp_path / "export"):
        given.clear()
        assert runner.generate(model, [turns, question["content"]]) == ["<system> waa"] * 2  # a special tag stays
        runner.generate(model, turns)
        assert len(turns) == 2 and given == [first, second, first]


def test_a_file_of_any_layout_gives_the_prompts_of_training(run, tmp_path, capsys, given):
    rows = [row for row in pair_rows() if len(row["prompt"]) == 1][:3]
    expected = [ids for ids in trained_prompts(run) if ids[0] == 3][:3]
    texts = [row["prompt"][0]["content"] for row in rows]
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Ticket", "Team"], *([text, "a"] for text in texts)])
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    for arguments in [
        [write_jsonl(tmp_path / "pairs.jsonl", rows)],
        [write_jsonl(tmp_path / "chats.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in rows])],
        [
            write_jsonl(
                tmp_path / "alpaca.jsonl", [{"instruction": text, "input": "", "output": "wab"} for text in texts]
            )
        ],
        [tmp_path / "table.csv", "data.columns.prompt=ticket"],
        [tmp_path / "lines.txt"],
    ]:
        given.clear()
        status, out, error = command(capsys, "generate", run.path, "--input", *arguments)
        assert status == 0 and given == expected, error
        assert [line["prompt"] for line in lines(out)] == [row["prompt"] for row in rows]


def test_a_file_gets_the_answers_of_single_prompts_from_a_run_its_checkpoint_and_its_export(run, tmp_path, capsys):
    prompts = [f"waa {number // 10} {number % 10}" for number in range(70)]
    source, output = write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in prompts]), tmp_path / "out.jsonl"
    expected = runner.generate(run.path, prompts, max_new_tokens=4, temperature=0.5, seed=1)
    runner.export(run.path, tmp_path / "export")
    for model in (run.path, run.checkpoint(2), tmp_path / "export"):
        flags = ["--output", output, "--max-new-tokens=4", "--temperature=0.5", "--seed=1"]
        status, out, error = command(capsys, "generate", model, "--input", source, *flags)
        assert (status, out) == (0, "") and "Answered 64/70" in error
        assert [(line["row"], line["answer"]) for line in lines(output.read_text())] == list(enumerate(expected, 1))
    assert len(set(expected)) > 10


@pytest.mark.full
def test_the_separator_of_training_joins_an_input_and_does_not_require_one(tiny, tmp_path, capsys, given):
    rows = [{"instruction": f"waa {number}", "input": "wab", "output": "wac"} for number in range(10)]
    with_input = write_jsonl(tmp_path / "alpaca.jsonl", rows)
    mix = f"data.mix=[{{path:{with_input},input_separator:' wfa '}}]"
    run = tiny.train("rl_method=sft", "data.path=builtin:demo", mix, "data.eval_fraction=0", "train.max_steps=1")
    assert command(capsys, "generate", run.path, "--input", with_input)[0] == 0
    assert sorted(given) == sorted(trained_prompts(run))

    arguments = ["generate", run.path, "--input", write_jsonl(tmp_path / "plain.jsonl", [{"prompt": "waa"}])]
    status, _, error = command(capsys, *arguments)
    assert status == 0, error
    status, _, error = command(capsys, *arguments, "data.input_separator=wfa")
    assert status == 2 and "input_separator has no effect" in error


def test_a_bad_row_is_named_before_any_answer_and_can_be_skipped(run, tmp_path, capsys, given):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "waa"}, {"prompt": "wab " * 300}, {"prompt": "wac"}])
    arguments = ["generate", run.path, "--input", source, "--output", tmp_path / "out.jsonl"]
    status, _, error = command(capsys, *arguments)
    assert status == 2 and "line 2: its prompt has 303 tokens" in error and not given
    assert list(tmp_path.iterdir()) == [source]
    assert command(capsys, *arguments, "data.skip_bad_rows=true")[0] == 0
    assert [line["row"] for line in lines((tmp_path / "out.jsonl").read_text())] == [1, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a PROMPT"),
        (["waa", "--output=a"], "Give a PROMPT"),
        (["waa", "--input=a"], "Remove one"),
        (["--input=a", "--output=a"], "would overwrite"),
        (["--input=a", "data.max_length=9"], "no effect"),
        (["waa", "--top-p=0.5"], "needs a --temperature"),
    ],
)
def test_flags_that_do_not_go_together(run, capsys, arguments, message):
    status, _, error = command(capsys, "generate", run.path, *arguments)
    assert status == 2 and message in error
