"""Two rounds of each recipe in docs/self-training.md, by its own commands, teach a tiny model a task."""

import json
import math
import random
import shlex

import pytest

import runner
from runner.cli.main import main
from runner.runs.folder import RunFolder
from tests.docs.reading import TODAY, VERSIONS
from tests.support.commands import command, summary
from tests.support.tiny import WORDS, write_jsonl

MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
# The default rates are meant for models that are ten thousand times as large.
TINY_SETTINGS = ["hardware=cpu", "train.lr=0.005", "train.epochs=4"]


def questions(rng, count):
    """Return rows whose right answer is the digit, 0 to 3, that ends the question."""
    rows = []
    for _ in range(count):
        digit = rng.randrange(4)
        rows.append({"question": " ".join([*rng.sample(WORDS[:48], 3), str(digit)]), "answer": digit})
    return rows


@pytest.fixture(scope="module")
def guesser(tiny):
    """A model that answers with one of the four digits at random, and then stops."""
    rng = random.Random(0)
    rows = [row | {"answer": digit} for row in questions(rng, 80) for digit in range(4)]
    data = write_jsonl(tiny.root / "guesses.jsonl", rows)
    keys = ["train.batch_size=32", "train.max_steps=30", "train.lr=0.01", "data.shuffle=false"]
    return tiny.train("rl_method=sft", "adapter=none", f"data.path={data}", *keys).final


def held_out_lines(capsys, method, model, file):
    status, out, error = command(
        capsys, "data", f"rl_method={method}", f"model.path={model}", f"data.path={file}", "--json"
    )
    assert status == 0, error
    rows = [json.loads(line) for line in out.splitlines()]
    return [{row["line"] for row in rows if row["split"] == side} for side in ("eval", "train")]


@pytest.mark.full
@pytest.mark.parametrize(("method", "first_line", "files"), [("sft", 0, "best"), ("dpo", 4, "ranked")])
def test_two_rounds_raise_the_held_out_success(guesser, tmp_path, monkeypatch, capsys, method, first_line, files):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(1)
    write_jsonl(tmp_path / "questions.jsonl", questions(rng, 200))
    write_jsonl(tmp_path / "test.jsonl", questions(rng, 100))

    for line in VERSIONS[TODAY]["self-training.md"]["commands"][first_line : first_line + 4]:
        arguments = shlex.split(line.replace(MODEL, str(guesser)))[3:]
        if arguments[0] == "generate":
            arguments += ["--seed=0"]
        else:
            arguments += TINY_SETTINGS
        assert main(arguments) == 0, line

    success = []
    for model in (guesser, f"runs/{method}-1", f"runs/{method}-2"):
        tested = runner.generate_file(model, "test.jsonl", "tested.jsonl", rewards=["final_number"], samples=8, seed=0)
        success.append(tested.mean_score)
    assert success[0] < 0.35 and success[0] < success[1] < success[2] and success[2] > 0.5

    # No round trains on a prompt that the plain file holds out, and each holds out no other.
    held_out, trained = held_out_lines(capsys, "sft", guesser, "questions.jsonl")
    for number in (1, 2):
        held_out_now, trained_now = held_out_lines(capsys, method, guesser, f"{files}-{number}.jsonl")
        assert held_out_now and held_out_now <= held_out and trained_now <= trained

    rounds = [f"runs/{method}-{number}" for number in (1, 2)]
    status, _, error = command(capsys, "compare", *rounds, "--reward=final_number", "--out=report")
    assert status == 0, error
    first, second = (float(summary(tmp_path / "report")[f"{method}-{number}"]["reward"]) for number in (1, 2))
    assert 0.5 < first <= second

    if method == "dpo":  # the second round's reference is the first round's model
        first_step = next(line for line in RunFolder(tmp_path / "runs/dpo-2").read_metrics() if "loss" in line)
        assert first_step["loss"] == pytest.approx(math.log(2), abs=1e-4)
