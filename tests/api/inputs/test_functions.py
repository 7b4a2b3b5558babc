"""Rewards, tools and plugins that a notebook defines train, resume and are opened as those in files are."""

import asyncio
import io
import logging
import os
import random
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.console import Console

import runner
from runner.api import caller
from runner.api.inputs.staging import staging, stored_entries
from runner.core.user_code import load_object
from runner.evaluation.options import ScoringOptions, Task
from runner.launch.job import JobSpec, read_request, write_lasting_request
from runner.rollout.tools import Session, Toolbox
from tests.api.inputs.notebook import GRPO, PROMPTS, cell, config_without_data, weights
from tests.support.commands import command
from tests.support.tiny import pair_rows, write_jsonl

SOURCE = """
import asyncio, functools
SECRET = "sk-only-in-the-pickle"
calls = []

def count(text, letter):
    return text.count(letter) + 0 * len(SECRET)

def letters(completions, letter, **kwargs):
    calls.append(len(completions))
    return [count(text, wanted) for text, wanted in zip(completions, letter)]

async def digits(completions):
    await asyncio.sleep(0)
    return [sum(map(str.isdigit, text)) for text in completions]

def scaled(completions, factor):
    return [factor * text.count("d") for text in completions]

class Length:
    def __call__(self, completion_ids):
        return [len(ids) / 10 for ids in completion_ids]

half = functools.partial(scaled, factor=0.5)
length = Length()
first = lambda completions: [text.count("e") for text in completions]
second = lambda completions: [-text.count("f") for text in completions]
"""
NAMES = ("letters", "digits", "half", "length", "first", "second")


def rewards(source=SOURCE, number=1):
    variables = cell(source, number)
    return [*(variables[name] for name in NAMES), "length:3"]


@pytest.fixture(scope="module")
def from_files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "mine.py").write_text(SOURCE)
    config = tiny.config(*GRPO, f"data.path={write_jsonl(folder / 'rows.jsonl', PROMPTS)}", "data.eval_fraction=0.3")
    config.rl_method.rewards = [*(f"{folder}/mine.py:{name}" for name in NAMES), "length:3"]
    return runner.run(config)


def process_state():
    logger = logging.getLogger("runner")
    return [
        dict(os.environ),
        Path.cwd(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        [logger.level, list(logger.handlers), list(logging.getLogger().handlers)],
        [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
    ]


def test_functions_train_as_in_a_file_and_leave_the_process_alone(tiny, from_files, tmp_path):
    config = config_without_data(tiny, *GRPO, "data.eval_fraction=0.3")
    config.rl_method.rewards = given = rewards()

    async def in_a_running_loop():
        random.random(), np.random.rand(), torch.rand(1)
        before = process_state()
        result = runner.run(config, train_data=PROMPTS)
        assert process_state() == before
        return result

    result = asyncio.run(in_a_running_loop())
    assert weights(result) == weights(from_files)
    assert config.rl_method.rewards is given and given[0].__globals__["calls"]
    logged = {key.split("/")[1] for line in result["metrics"] for key in line if key.startswith("rewards/")}
    assert logged == {"letters", "digits", "scaled", "Length", "reward_5", "reward_6", "length"}

    runner.export(result["output_dir"], tmp_path / "export")
    files = [*Path(result["output_dir"]).rglob("*"), *(tmp_path / "export").rglob("*")]
    holders = [file.name for file in files if file.is_file() and b"sk-only-in" in file.read_bytes()]
    assert holders == ["functions.pickle"]


@pytest.mark.full
def test_a_run_resumes_with_the_same_functions_only(tiny, from_files, tmp_path, capsys):
    config = config_without_data(tiny, *GRPO, "data.eval_fraction=0.3", f"output_dir={tmp_path / 'a'}")
    config.train.pause_at = 1
    used = rewards()
    with pytest.raises(runner.RunInterrupted):
        runner.run(config, train_data=PROMPTS, rewards=used)
    config.train.pause_at = None
    with pytest.raises(runner.Refusal, match=r"count in letters \(rl_method.rewards\) has changed"):
        runner.run(config, train_data=PROMPTS, rewards=rewards(SOURCE.replace("+ 0 *", "+ 1 *")))

    for name in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / name)
    assert weights(runner.run(config, train_data=PROMPTS, rewards=used)) == weights(from_files)
    shutil.rmtree(tmp_path / "a")
    config.output_dir = str(tmp_path / "b")
    assert weights(runner.run(config, train_data=PROMPTS, rewards=rewards(number=30))) == weights(from_files)
    command(capsys, tmp_path / "c/config.yaml", "train.pause_at=null", f"output_dir={tmp_path / 'c'}")
    assert weights({"output_dir": tmp_path / "c"}) == weights(from_files)

    runner.compare([tmp_path / "b", tmp_path / "c"], tmp_path / "report", trust_code=True)
    page = (tmp_path / "report/report.html").read_text()
    assert "letters and digits" in page and "different rewards" not in page


@pytest.mark.full
def test_a_stored_function_is_loaded_only_with_trust(tiny, tmp_path):
    mark = tmp_path / "loaded"
    source = (
        "import os\n"
        "class Marker:\n"
        f"    def __reduce__(self): return os.makedirs, ({str(mark)!r}, 0o777, True)\n"
        "marker = Marker()\n"
        "reward = lambda completions: [len(text) for text in completions if marker or True]"
    )
    config = config_without_data(tiny, *GRPO, "data.eval_fraction=0.3", "train.max_steps=1")
    folder = runner.run(config, train_data=PROMPTS, rewards=cell(source)["reward"])["output_dir"]
    mark.rmdir()
    runner.compare(folder)
    (row,) = runner.generate(folder, ["waa"], max_new_tokens=3, rewards={"seven": lambda completions: [7]})
    assert row["answers"][0]["score"] == 7
    assert not mark.exists()
    runner.compare(folder, trust_code=True)
    assert mark.exists()


def test_a_notebooks_workers_are_not_told_that_they_have_a_terminal(monkeypatch):
    monkeypatch.setattr(caller, "IN_NOTEBOOK", True)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel does
    with caller.restoring_process():
        assert not Console(file=io.StringIO()).is_terminal
    assert Console(file=io.StringIO()).is_terminal


def test_rewards_that_would_be_ignored_are_refused(tiny):
    with pytest.raises(runner.Refusal, match="DPO does not"):
        runner.plan(tiny.config("rl_method=dpo"), rewards=rewards())
    with pytest.raises(runner.Refusal, match="Both rewards= and"):
        runner.plan(tiny.config(*GRPO, "rl_method.rewards=[length:3]"), rewards=rewards())
    with pytest.raises(runner.Refusal, match=r"^The reward reward_1 needs a column answer"):
        runner.plan(config_without_data(tiny, *GRPO), train_data=PROMPTS, rewards=[lambda answer: answer])
    with pytest.raises(runner.Refusal, match="rl_method=dpo does not"):
        runner.multirun(["rl_method=grpo,dpo"], rewards=rewards())
    with pytest.raises(runner.Refusal, match=r"Both train_data= and data\.path"):
        runner.race(["data.path=a.jsonl,b.jsonl"], train_data=PROMPTS)


def test_a_cluster_jobs_request_outlives_the_call(tiny, tmp_path):
    with staging() as staged:
        config = staged.with_rows(config_without_data(tiny), PROMPTS, None)
        task = Task(staged.entries([lambda: 7], "reward"), [1.0], 8)
        staged.store_functions()
        write_lasting_request(tmp_path, config, JobSpec(scoring=ScoringOptions(task=task)))
    config, spec = read_request(tmp_path)
    assert len(Path(config.data.path).read_text().splitlines()) == len(PROMPTS)
    assert load_object(spec.scoring.task.rewards[0], "it")() == 7


TOOLS = '''
import functools
def stock(item: str, shop: dict) -> int:
    """Count an item.

    Args:
        item: Its name.
        shop: The counts.
    """
    return shop[item]

class Echo:
    async def __call__(self, text: str):
        """Repeat a text.

        Args:
            text: What to repeat.
        """
        return text * 2

add = lambda a, b=1: a + b
tools = [functools.partial(stock, shop={"pear": 4}), Echo(), add, lambda: 9]
'''


def test_every_kind_of_tool_is_described_and_called():
    with stored_entries(cell(TOOLS)["tools"], "tool") as entries:
        toolbox = Toolbox(runner.GRPO(tools=entries))
    described = {schema["function"]["name"]: schema["function"]["parameters"] for schema in toolbox.schemas}
    assert list(described) == ["stock", "Echo", "add", "tool_4"]
    item = {"type": "string", "description": "Its name."}
    assert described["stock"] == {"type": "object", "properties": {"item": item}, "required": ["item"]}
    assert described["add"]["required"] == ["a"] and described["add"]["properties"]["b"]["type"] == "integer"

    session = Session(toolbox, lambda: False)
    calls = {"stock": {"item": "pear"}, "Echo": {"text": "ab"}, "add": {"a": 2}, "tool_4": {}}
    assert [session.call(*call)[0] for call in calls.items()] == ["4", "abab", "3", "9"]
    session.close()


PLUGIN = """
from dataclasses import dataclass
import runner
steps = []

@dataclass
class Hinge(runner.Method):
    name: str = "hinge"
    def loss(self, scores, statistic):
        return runner.Loss({"rows": (0 * scores["chosen"].total + 5).sum()})

@dataclass
class Mine(runner.Plugin):
    factor: float = runner.option(1.0, above=0)
    def methods(self):
        return [Hinge]
    def model_loaded(self, model):
        model.model.norm.weight.data *= self.factor
    def step_finished(self, line):
        steps.append(line["loss"])
"""


def test_a_notebooks_plugin_method_and_transform_train(tiny):
    variables = cell(PLUGIN)
    config = config_without_data(tiny)
    config.rl_method = variables["Hinge"]()
    config.plugins = [variables["Mine"](factor=2.0)]
    config.data.transform = lambda row: row["inner"]
    folder = runner.run(config, train_data=[{"inner": row} for row in pair_rows()])["output_dir"]
    assert variables["steps"] == [5, 5]
    with pytest.raises(runner.Refusal, match="--trust-code"):
        runner.generate(folder, ["waa"], max_new_tokens=2)
    assert len(runner.generate(folder, ["waa"], max_new_tokens=2, trust_code=True)) == 1


@pytest.mark.full
def test_a_script_without_a_main_guard_trains_on_two_processes(tiny, from_files, tmp_path, monkeypatch):
    overrides = tiny.overrides(
        *GRPO, "data.eval_fraction=0.3", "hardware.processes=2", f"output_dir={tmp_path / 'run'}"
    )
    overrides = [text for text in overrides if not text.startswith("data.path")]
    (tmp_path / "script.py").write_text(
        f"{SOURCE}\nimport runner\nwith open('starts.txt', 'a') as file: print('STARTED', file=file)\n"
        f"runner.run(runner.compose({overrides}), train_data={PROMPTS}, rewards=[{', '.join(NAMES)}, 'length:3'])"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.chdir(tmp_path)
    runpy.run_path("script.py", run_name="__main__")  # as `python script.py` does, without importing torch again
    assert (tmp_path / "starts.txt").read_text() == "STARTED\n"
    for name, values in weights({"output_dir": tmp_path / "run"}).items():
        np.testing.assert_allclose(values, weights(from_files)[name], atol=1e-4)


@pytest.mark.broad
def test_a_sweep_takes_rows_and_functions_and_trains_each_job_once(tiny, from_files, tmp_path):
    overrides = tiny.overrides(*GRPO, "data.eval_fraction=0.3", "train.lr=0.003,0.001", f"output_dir={tmp_path}")
    overrides = [text for text in overrides if not text.startswith("data.path")]
    first = runner.multirun(overrides, train_data=PROMPTS, rewards=rewards())
    assert [row["status"] for row in first.rows] == ["finished"] * 2
    assert weights({"output_dir": tmp_path / "train.lr-0.003"}) == weights(from_files)

    def written():
        return [file.stat().st_mtime_ns for name in ("result", "scores") for file in tmp_path.glob(f"*/{name}.json")]

    before = written()
    assert runner.multirun(overrides, train_data=PROMPTS, rewards=rewards(number=9)).rows == first.rows
    assert written() == before and len(before) == 4
    with pytest.raises(runner.Refusal, match="has changed"):
        runner.multirun(overrides, train_data=PROMPTS, rewards=rewards(SOURCE.replace("0.5", "0.7")))
