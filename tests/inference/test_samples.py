"""`generate --samples --reward` writes scored answers that training reads as the tokens that were sampled."""

import json
import math
from pathlib import Path

import pytest

import runner
from runner.core.errors import Refusal, RunFailed
from runner.data.prepare import prepare
from runner.inference import generate, prompting
from runner.inference.prompting import Prompter
from runner.rendering.tokenizer import load_tokenizer
from runner.rollout.generator import Episode
from runner.specs.from_config import data_spec, tokenizer_spec
from tests.data.tiny import CONTROL, tokenizer, trl_template
from tests.support.commands import command
from tests.support.tiny import make_model, write_jsonl

REWARDS = """
def words(completions, **_):
    return [len(completion[0]["content"].split()) for completion in completions]

def even_rows(completions, id, **_):
    return [None if number % 2 else 10 for number in id]

def fragile(completion_ids, **_):
    return [1 / (ids[0] % 3) for ids in completion_ids]

def broken(**_):
    raise KeyError("gone")

def endless(**_):
    with open("calls", "a") as calls:
        calls.write(".")
    while True:
        pass

def first_only(**_):
    return [1]

def by_turn(completions, **_):
    return [1 - index % 2 for index in range(len(completions))]
"""
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}


def turn(role, text, **keys):
    return {"role": role, "content": text, **keys}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with rewards.py and five prompts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(REWARDS)
    write_jsonl(tmp_path / "in.jsonl", [{"id": n, "question": f"waa wab {n}", "answer": "wac"} for n in range(5)])
    return tmp_path


def sample(model, output="out.jsonl", source="in.jsonl", **options):
    summary = runner.generate_file(model, source, output, **{"samples": 4, "max_new_tokens": 6, "seed": 1, **options})
    return summary, read(Path(output))


def completions(rows):
    return [[answer["completion"] for answer in row["answers"]] for row in rows]


def test_each_prompt_gets_scored_samples_with_its_columns_and_is_computed_once(tiny, folder, capsys, monkeypatch):
    calls = []
    answer = Prompter.answer

    def counting(prompter, prompts, *rest, **options):
        episodes = answer(prompter, prompts, *rest, **options)
        calls.append((prompter.generator.tokens_computed, prompts, episodes))
        return episodes

    monkeypatch.setattr(Prompter, "answer", counting)
    flags = ["--samples=4", "--max-new-tokens=6", "--seed=1", "--reward=rewards.py:words", "--reward=length:3"]
    status, out, error = command(capsys, "generate", tiny.model(), "--input=in.jsonl", "--output=out.jsonl", *flags)
    assert (status, out) == (0, "")
    ((computed, prompts, episodes),) = calls
    assert computed == sum(map(len, prompts)) + sum(len(episode.ids) - 1 for episode in episodes)

    rows = read(folder / "out.jsonl")
    assert [{key: row[key] for key in ("id", "question", "answer")} for row in rows] == read(folder / "in.jsonl")
    assert all(len(set(texts)) == 4 for texts in completions(rows))
    answers = [answer for row in rows for answer in row["answers"]]
    for written, episode in zip(answers, episodes, strict=True):
        words = len(episode.ids) - (episode.ids[-1] == 2)
        assert written["rewards"] == {"words": words, "length": -abs(len(episode.ids) - 3) / 3}
        assert written["score"] == sum(written["rewards"].values())
        assert written["cut_off"] == (episode.ids[-1] != 2)
    mean = sum(answer["score"] for answer in answers) / 20
    pairs = sum(len({answer["score"] for answer in row["answers"] if answer["completion"]}) > 1 for row in rows)
    assert f"mean score {mean:.3f}, {pairs} prompt" in " ".join(error.split())


def test_samples_depend_on_the_seed_and_not_on_the_batches(tiny, folder, monkeypatch):
    _, first = sample(tiny.model())
    _, other_seed = sample(tiny.model(), seed=2)
    monkeypatch.setattr(generate, "BATCH_SIZE", 2)
    _, in_small_batches = sample(tiny.model())
    assert in_small_batches == first != other_seed
    assert "score" not in first[0]["answers"][0]


def test_a_reward_alone_scores_the_greedy_answer_and_a_typed_prompt_gets_a_row(tiny, folder, capsys):
    (greedy,) = runner.generate(tiny.model(), "waa", max_new_tokens=2)
    (row,) = runner.generate(tiny.model(), "waa", rewards="rewards.py:words", max_new_tokens=2)
    assert row["answers"] == [{"completion": greedy, "score": 2, "cut_off": True}]
    status, out, _ = command(capsys, "generate", tiny.model(), "waa", "--samples=3", "--max-new-tokens=2")
    assert status == 0 and json.loads(out)["prompt"] == [turn("user", "waa")] and len(json.loads(out)["answers"]) == 3


def test_a_reward_that_fails_or_does_not_apply_loses_no_answer(tiny, folder, capsys):
    _, plain = sample(tiny.model())
    summary, rows = sample(tiny.model(), rewards=["rewards.py:even_rows"])
    assert [row["answers"][0]["score"] for row in rows] == [10, None, 10, None, 10]
    assert completions(rows) == completions(plain) and (summary.scored, summary.mean_score) == (12, 10)

    summary, rows = sample(tiny.model(), rewards=["rewards.py:fragile", "rewards.py:words"])
    answers = [answer for row in rows for answer in row["answers"]]
    failed = [answer for answer in answers if answer["score"] is None]
    assert completions(rows) == completions(plain) and 0 < len(failed) < 12 and summary.scored == 20 - len(failed)
    assert all("ZeroDivisionError" in answer["error"] and answer["rewards"]["words"] is not None for answer in failed)
    assert f"That left {len(failed)} answers without a score" in " ".join(capsys.readouterr().err.split())


def test_a_reward_that_always_fails_stops_the_sampling_and_the_answers_stay(tiny, folder, monkeypatch):
    monkeypatch.setattr(generate, "BATCH_SIZE", 2)
    with pytest.raises(RunFailed, match="KeyError"):
        sample(tiny.model(), rewards=["rewards.py:broken"])
    assert len(read(folder / "out.jsonl.partial")) == 2 and not (folder / "out.jsonl").exists()

    kept = read(folder / "out.jsonl.partial")
    for mistake in ({"rewards": ["rewards.py:typo"]}, {"source": "out.jsonl.partial"}):
        with pytest.raises(Refusal):
            sample(tiny.model(), **mistake)
        assert read(folder / "out.jsonl.partial") == kept
    assert len(sample(tiny.model())[1]) == 5


def test_a_reward_that_hangs_is_broken_off_once(tiny, folder, capsys, monkeypatch):
    arguments = ["--input=in.jsonl", "--output=out.jsonl", "--samples=2", "--max-new-tokens=2"]
    monkeypatch.setattr(generate, "REWARD_TIMEOUT", 0.2)
    for flags, seconds in (([], "0.2"), (["--reward-timeout=0.1"], "0.1")):
        status, _, error = command(capsys, "generate", tiny.model(), *arguments, "--reward=rewards.py:endless", *flags)
        assert status == 1 and f"within {seconds} s. Mend it, or raise --reward-timeout" in " ".join(error.split())
    assert (folder / "calls").read_text() == ".." and len(read(folder / "out.jsonl.partial")) == 5


def test_scores_that_took_smaller_calls_or_give_no_pair_are_warned_of(tiny, folder, capsys):
    sample(tiny.model(), rewards=["rewards.py:first_only"])
    error = " ".join(capsys.readouterr().err.split())
    assert "returned 1 values for 20 completions" in error and "No prompt has two answers with different" in error
    sample(tiny.model(), rewards=["rewards.py:by_turn"])
    error = " ".join(capsys.readouterr().err.split())
    assert "fewer answers" not in error and "No prompt has" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--reward=exact_mach"], "exact_match"),
        (["--reward=exact_match:gold"], "--reward exact_match:answer"),
        (["--reward-timeout=5"], "needs a --reward"),
        (["--output=out.csv"], "ends in .jsonl"),
        (["--output=out.jsonl.gz"], "ends in .jsonl"),
        (["--samples=0"], "from 1 to"),
        (["--samples=257"], "from 1 to 256"),
        (["--samples=2", "--temperature=0"], "would be the same"),
        (["--input=i*.jsonl", "--output=input.jsonl"], "would overwrite"),
        (["--system=a", "data.system=b"], "Remove one"),
    ],
)
def test_what_cannot_work_is_refused_before_any_sampling(tiny, folder, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(Prompter, "answer", None)
    earlier = write_jsonl(folder / "input.jsonl", [{"row": 1, "prompt": "waa"}]).read_text()
    status, _, error = command(capsys, "generate", tiny.model(), "--input=in.jsonl", *arguments)
    assert status == 2 and message in " ".join(error.split()) and (folder / "input.jsonl").read_text() == earlier


def test_a_hub_id_is_looked_up_on_the_hub_and_a_mistyped_folder_is_not(folder, capsys, monkeypatch):
    (folder / "outputs").mkdir()
    assert "is not a run folder" in command(capsys, "generate", "outputs/typo", "waa")[2]
    status, _, error = command(capsys, "generate", "owner/name", "waa")
    assert status == 2 and "could not be fetched from the hub" in " ".join(error.split())
    monkeypatch.setattr(prompting, "read_model_config", lambda *_: {"architectures": ["AForSequenceClassification"]})
    assert "is a reward model" in command(capsys, "generate", "owner/name", "waa")[2]


class Script:
    """Stands in for sampling: each prompt gets these answers, and is remembered."""

    def __init__(self, monkeypatch, texts):
        self.prompts = []
        self.answers = []

        def answer(prompter, prompts, *rest, **options):
            self.prompts += [prompt.ids for prompt in prompts]
            self.answers = [prompter.tokenizer.encode(text, add_special_tokens=False) for text in texts]
            endings = ["stop" if ids[-1] in prompter.stop_ids else "length" for ids in self.answers]
            return [
                Episode(0, 0, ids, ending=end) for _ in prompts for ids, end in zip(self.answers, endings, strict=True)
            ]

        monkeypatch.setattr(Prompter, "answer", answer)


def model_with(folder, template, control=CONTROL):
    bpe = tokenizer(trl_template(template), control=control)
    bpe.save_pretrained(folder / "model")
    make_model(vocab_size=len(bpe), max_position_embeddings=4096, eos_token_id=None).save_pretrained(folder / "model")
    return folder / "model"


def check_training_reads(script, tiny, model):
    """Assert that DPO, with no key, reads out.jsonl as the tokens of the script's first prompt and of its answers."""
    config = tiny.config(f"model.path={model}", "data.path=out.jsonl", "rl_method=dpo", "data.max_length=2048")
    loaded = load_tokenizer(tokenizer_spec(config.model))
    (group,) = prepare(data_spec(config), loaded).rows()
    assert group.prompt.ids == script.prompts[0]
    for completion, sampled in zip(group.completions, script.answers, strict=True):
        assert completion.ids[: len(sampled)] == sampled
        # A template may put a line break after its terminator. An answer that was cut off gets neither.
        assert loaded.decode(completion.ids[len(sampled) :]) in ("", "\n")


CALL = {"type": "function", "function": {"name": "weather", "arguments": {}}}
TRACE = [turn("user", "Rain?"), turn("assistant", "", tool_calls=[CALL]), turn("tool", {"mm": 3})]
INPUTS = {
    "alpaca": (
        {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["a", "b"]]},
        {},
    ),
    "conversation": ({"messages": [*TRACE, turn("assistant", "Yes")], "tools": json.dumps([WEATHER])}, {}),
    "pair": ({"prompt": "Hi", "chosen": "a", "rejected": "b", "label": "x", "Row": 7}, {"system": "Be kind."}),
    "squad": ({"question": "Who?", "context": "Ann.", "answers": {"text": ["Ann"]}, "score": math.nan}, {}),
    "mapped": (
        {"ticket": {"body": "Help"}, "prompt": "v2", "system": "billing"},
        {"data": {"columns": {"question": "ticket.body", "prompt": None, "system": None}}},
    ),
    "keys": (
        {"question": "Hi", "system_prompt": "Be brief."},
        {"data": {"fold_system": True, "chat_template_kwargs": {"enable_thinking": False}}},
    ),
    "opened": ({"prompt": [turn("user", "Hi"), turn("assistant", "Well,")]}, {}),
    "plain": ({"question": "Hi", "system": "Be brief.", "input": "there,"}, {"chat": False}),
}


@pytest.mark.parametrize("name", INPUTS)
def test_training_and_the_next_round_get_the_prompt_that_was_sampled_from(tiny, folder, monkeypatch, name):
    row, options = INPUTS[name]
    model = model_with(folder, "qwen3" if name == "keys" else "qwen2_5")
    end = "</s>" if name == "plain" else "<|im_end|>"
    space = " " if name in ("plain", "opened") else ""
    script = Script(monkeypatch, [f"{space}yes{end}", f"{space}and on and on"])
    write_jsonl(folder / "in.jsonl", [row])
    _, (first,) = sample(model, samples=2, rewards=["rewards.py:by_turn"], **options)

    check_training_reads(script, tiny, model)
    kept = [*first.values(), *first["prompt"]]
    assert all(value in kept for key, value in row.items() if key not in ("prompt", "tools", "score"))

    again = {"chat": options.get("chat"), "rewards": ["rewards.py:by_turn"]}
    _, (second,) = sample(model, "next.jsonl", "out.jsonl", samples=2, **again)
    assert script.prompts[1] == script.prompts[0] and second == first


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes<|im_end|>"),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes<|im_end|>"),  # its template opens the thought
        (
            "qwen3",
            '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call><|im_end|>',
        ),
    ],
)
def test_thoughts_and_tool_calls_are_trained_as_they_were_sampled(tiny, folder, monkeypatch, template, text):
    model = model_with(folder, template, (*CONTROL, "<tool_call>", "</tool_call>"))
    script = Script(monkeypatch, [text, text.replace("Hm.", "Oh.")])
    write_jsonl(folder / "in.jsonl", [{"question": "Rain?", "tools": [WEATHER]}])
    sample(model, samples=2, rewards=["rewards.py:by_turn"])
    check_training_reads(script, tiny, model)


def test_a_continuation_keeps_the_space_that_decoding_drops(tiny, folder, monkeypatch):
    script = Script(monkeypatch, ["wac <eos>", "wad <eos>"])
    sample(tiny.model(), samples=2, rewards=["rewards.py:by_turn"], chat=False, data={"max_rows": 1})
    check_training_reads(script, tiny, tiny.model())


def test_a_runs_system_text_applies_and_its_transform_does_not(tiny, folder, monkeypatch):
    (folder / "unwrap.py").write_text("def unwrap(row):\n    return row['inner']\n")
    write_jsonl(folder / "train.jsonl", [{"inner": row} for row in read(folder / "in.jsonl")])
    keys = ["data.path=train.jsonl", "data.transform=unwrap.py:unwrap", "data.system=wfa", "train.max_steps=1"]
    run = tiny.train("rl_method=sft", *keys)
    (folder / "unwrap.py").unlink()
    runner.export(run.path, "export")
    Script(monkeypatch, ["wac <eos>", "wad <eos>"])
    for model in (run.path, "export"):
        assert sample(model, samples=2)[1][0]["prompt"] == [turn("system", "wfa"), turn("user", "waa wab 0")]
        assert runner.generate(model, "waa", samples=2)[0]["prompt"][0] == turn("system", "wfa")
    assert sample(run.path, samples=2, system="wfb")[1][0]["prompt"][0] == turn("system", "wfb")
    assert sample(run.path, samples=2, system="")[1][0]["prompt"] == [turn("user", "waa wab 0")]
    assert sample(run.path, "next.jsonl", "out.jsonl", samples=2)[1][0]["prompt"] == [turn("user", "waa wab 0")]
