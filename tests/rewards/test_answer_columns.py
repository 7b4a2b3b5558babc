"""Built-in rewards pay the right answer however the data holds it, and a column that they cannot read is refused."""

import json
import shlex

import pytest

import runner
from runner.check.online import check_race_rewards
from runner.check.resolve import resolve
from runner.core.errors import Refusal
from runner.rewards.builtin import BUILT_IN
from tests.support.commands import summary
from tests.support.tiny import WORDS, write_jsonl

ONLINE = ("rl_method=grpo", "rl_method.max_completion_length=1", "rl_method.num_generations=8", "train.max_steps=1")
# Each holds the answer 27. The other numbers in them are wrong answers.
SHAPES = [
    ("a", ["27"]),
    ("a", ["twenty-seven", "$27$"]),
    ("a", 27.0),
    ("a", 27),
    ("a", "27.0"),
    ("a", [27.0]),
    ("a", "Three nines, so 3 * 9 = <<3*9=27>>27\n#### 27"),
    ("a", r"We get $\boxed{27}$ in 3 steps."),
    ("a", r"<think>\boxed{3}?</think>27"),
    ("a", {"style": "rule 3", "ground_truth": "27"}),
    ("a", {"ground_truth": {"target": ["27"]}}),
    ("a", {"value": "XXVII", "aliases": ["27"], "type": "Numerical", "matched_wiki_entity_name": "3"}),
    ("a", {"text": ["27", "27 days"], "answer_start": [3, 3]}),
    ("a", [{"text": "27", "answer_start": 3}]),
    ("a", [{"role": "user", "content": "3"}, {"role": "assistant", "content": "27"}]),
    ("a", '["27", "twenty-seven"]'),
    ("a", "['twenty-seven' '27']"),
    ("a", '{"ground_truth": "27", "index": 3}'),
    ("a.b.c", {"b": {"c": 27, "d": 3}}),
    ("a.b", "{'b': '27', 'c': 3}"),
    ("a.-1", ["3", "27"]),
    ("a.b", [{"b": "27", "c": "3"}]),
]


def paid(name, path, cell, *completions):
    return BUILT_IN[name](path)(list(completions), a=[cell] * len(completions))


@pytest.mark.parametrize("name", ["exact_match", "final_number", "math"])
def test_every_shape_pays_its_answer_and_no_other(name):
    assert [shape for shape in SHAPES if paid(name, *shape, "27", "3") != [1, 0]] == []
    for empty in (None, [], float("nan"), {"text": [], "answer_start": []}, {"ground_truth": None, "style": "rule"}):
        assert paid(name, "a", empty, "27") == [None]


@pytest.mark.parametrize(
    ("name", "cell", "right", "wrong"),
    [
        ("final_number", "[7]", "It is 7.", "It is 8."),
        ("final_number", [r"$\frac{1}{2}$"], r"So \boxed{0.5}", r"\boxed{2}"),
        ("math", [r"$\frac{1}{2}$"], r"So \boxed{0.5}", r"\boxed{2}"),
        ("final_number", ["$2 n$"], r"\boxed{2n}", r"\boxed{2}"),
        ("final_number", 1 / 3, "It is 1/3", "It is 0.33"),
        ("final_number", 0.10000000149011612, "0.1", "0.11"),
        ("math", "[0, 1]", r"\boxed{[0, 1]}", r"\boxed{1}"),
        ("exact_match", ["Paris", "City of Light"], "City of Light", "Light"),
        ("exact_match", "007", "007", "7"),
        ("exact_match", "1.10", "1.10", "1.1"),
        ("exact_match", True, "true", "false"),
        ("exact_match", "So it is\n#### 1,250", "1250", "250"),
        ("exact_match", ['["a", "b"]'], '["a", "b"]', "a"),
    ],
)
def test_numbers_are_numbers_and_text_is_text(name, cell, right, wrong):
    assert paid(name, "a", cell, right, wrong) == [1, 0]


def test_a_column_whose_name_has_a_dot_comes_before_a_path():
    assert BUILT_IN["exact_match"]("a.b")(["1"], **{"a.b": ["1"], "a": [{"b": "2"}]}) == [1]


def data_with(folder, cells):
    """One prompt for each of `cells`, which are its other columns."""
    prompts = ([{"role": "user", "content": f"{WORDS[i % 48]} {WORDS[i // 48]}"}] for i in range(len(cells)))
    rows = [{"prompt": prompt} | columns for prompt, columns in zip(prompts, cells, strict=True)]
    return f"data.path={write_jsonl(folder / 'rows.jsonl', rows)}"


@pytest.mark.parametrize(
    ("entry", "columns", "message", "fixed"),
    [
        ("math", {"reward_model": {"style": "rule", "ground_truth": "7"}}, "needs a", "math:reward_model.ground_truth"),
        ("final_number:key", {"key": {"mine": "7", "why": "sum"}}, "an object with", "final_number:key.mine"),
        ("final_number:key.mien", {"key": {"level": 2, "mine": "7"}}, "finds nothing", "final_number:key.mine"),
        ("final_number", {"answer": "Paris"}, "cannot read 100", "exact_match:answer"),
        ("exact_match", {"answer": None, "solution": "7"}, "finds nothing", "exact_match:solution"),
    ],
)
def test_an_unreadable_column_is_refused_with_a_fix_that_works(tiny, tmp_path, entry, columns, message, fixed):
    data = data_with(tmp_path, [columns] * 6)
    with pytest.raises(Refusal, match=message) as refusal:
        resolve(tiny.config(*ONLINE, data, f"rl_method.rewards=['regex:7','{entry}']"), launching=True)
    (fix,) = shlex.split(str(refusal.value).rpartition(" ")[2])
    assert resolve(tiny.config(*ONLINE, data, fix), launching=True).config.rl_method.rewards == ["regex:7", fixed]


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("cell", [{"x": 1}, [[1, 2], [3, 4]], [{"answer": "7", "correct": False}]])
def test_a_late_row_is_checked_too(tiny, tmp_path, streaming, cell):
    data = data_with(tmp_path, [{"answer": "7"}] * 50 + [{"answer": cell}])
    config = tiny.config(*ONLINE, data, f"data.streaming={streaming}", "rl_method.rewards=[final_number]")
    with pytest.raises(Refusal, match="cannot tell the answer in answer"):
        resolve(config, launching=True)


def test_a_race_is_refused_a_reward_that_cannot_read_its_rows(tiny):
    config = tiny.config("rl_method=sft", "data.eval_fraction=0.3", "race.rewards=[exact_match]")
    with pytest.raises(Refusal, match=r"needs a column answer.*race\.rewards=\['exact_match:chosen'\]"):
        check_race_rewards(config)


@pytest.mark.parametrize("engine", ["packed", pytest.param("trl", marks=pytest.mark.full)])
def test_a_run_and_its_comparison_read_paths_lists_and_a_column_called_completion(tiny, tmp_path, engine):
    columns = {"reward_model": {"ground_truth": WORDS[:24]}, "completion": "waa", "any": WORDS}
    rewards = "rl_method.rewards=[exact_match:reward_model.ground_truth,exact_match:completion]"
    run = tiny.train(
        *ONLINE, data_with(tmp_path, [columns] * 20), rewards, f"engine={engine}", "data.eval_fraction=0.3"
    )
    samples = json.loads(run.samples_file.read_text().splitlines()[0])["completions"]
    expected = [[float(each["text"] in WORDS[:24]), float(each["text"] == "waa")] for each in samples]
    assert [list(each["rewards"].values()) for each in samples] == expected and any(map(any, expected))

    runner.compare([run.path], tmp_path / "report", rewards=["exact_match:any"])
    answers = json.loads((run.path / "scores.json").read_text())["trained"]["answers"].values()
    share = sum(answer["text"] in WORDS for answer in answers) / len(answers)
    assert float(summary(tmp_path / "report")[run.path.name]["reward"]) == pytest.approx(share, abs=1e-3) and share
