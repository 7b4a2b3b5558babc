"""The Python examples of today's docs and of each release's execute, and what they define trains."""

import re
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import runner
from tests.docs.reading import REPOSITORY, ever_shown
from tests.docs.workspace import DEFAULT_MODEL, first_step
from tests.released import stored

pytestmark = pytest.mark.full

EXAMPLES = ever_shown("python")
HINGE_IMPORTS = "from dataclasses import dataclass\nfrom runner import Loss, Method, Plugin, option\n"
HINGE_PLUGIN = "\nclass Own(Plugin):\n    def methods(self):\n        return [Hinge]\n"
EXAMPLE_PLUGINS = [
    REPOSITORY / "examples/plugin/espalier_example/__init__.py",
    *sorted(stored.FIXTURES.glob("*/root/plugin.py")),
]


def examples_with(text):
    """Run a test on each version of the example that holds `text`."""
    found = [code for code in EXAMPLES if text in code]
    assert found, text
    return pytest.mark.parametrize("code", found, ids=range(len(found)))


def train(workspace, *overrides, name="run"):
    with workspace.with_models():
        workspace.train("data.path=pairs.jsonl", *overrides, f"output_dir={name}")
    return workspace.path / name


def names_taken_for_granted():
    """Return what the examples use without showing where it comes from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    return {
        "dataclass": dataclass,
        **{name: getattr(runner, name) for name in ("Method", "Loss", "option")},
        "PeftModel": PeftModel,
        "AutoModelForImageTextToText": transformers.AutoModelForImageTextToText,
        "AutoModelForSequenceClassification": transformers.AutoModelForSequenceClassification,
        "model": transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL),
        "tokenizer": tokenizer,
        "prompt_ids": tokenizer.encode("apple pear"),
    }


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: code.splitlines()[0][:40])
def test_an_example_executes(code, workspace, monkeypatch):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    with workspace.with_models():
        for path in re.findall(r'"(outputs/[\w/]+)"', code):
            workspace.provide(path)
        vars(module).update(names_taken_for_granted())
        exec(code, vars(module))


@examples_with("class FreezeLowerLayers")
def test_the_plugin_freezes_the_lower_layers(code, workspace):
    (workspace.path / "freeze.py").write_text(code)
    run = train(workspace, "adapter=none", "train.lr=0.01", "plugins=[{path:freeze.py:FreezeLowerLayers,layers:1}]")
    before = load_file(workspace.models[DEFAULT_MODEL] / "model.safetensors")
    after = stored.final_weights(run)
    for layer, is_frozen in enumerate([True, False]):
        name = f"model.layers.{layer}.mlp.up_proj.weight"
        assert torch.equal(after[name], before[name]) == is_frozen


@examples_with("class Hinge")
def test_the_method_trains(code, workspace):
    (workspace.path / "hinge.py").write_text(HINGE_IMPORTS + code + HINGE_PLUGIN)
    step = first_step(train(workspace, "plugins=[hinge.py:Own]", "rl_method=hinge", "rl_method.beta=0.2"))
    assert (step["loss"], step["gap"]) == pytest.approx((1, 0), abs=1e-5)  # the policy starts as the reference
    assert step["grad_norm"] > 0


@examples_with("class Tracked")
def test_the_tracker_gets_each_step(code, workspace):
    (workspace.path / "tracked.py").write_text(code)
    run = train(workspace, "plugins=[tracked.py:Tracked]")
    assert (run / "losses.csv").read_text() == f"1,{first_step(run)['loss']}\n"


@examples_with("class Halved")
def test_the_trainer_halves_the_loss(code, workspace):
    (workspace.path / "halved.py").write_text(code)
    run = train(workspace, "engine=trl", "engine.trainer_cls=halved.py:Halved")
    assert first_step(run)["loss"] == pytest.approx(torch.tensor(2).log().item() / 2, abs=1e-4)


@examples_with("def mentions_city")
def test_the_reward_function_scores_the_samples(code, workspace):
    (workspace.path / "city.py").write_text(code)
    online = ["rl_method=grpo", "rl_method.rewards=[city.py:mentions_city]", "rl_method.max_completion_length=6"]
    run = train(workspace, *online, "data.path=questions.jsonl")
    samples = stored.read_lines(run / "samples.jsonl")[0]["completions"]
    assert [sample["rewards"] for sample in samples] == [{"mentions_city": "fig" in each["text"]} for each in samples]


@pytest.mark.parametrize("file", EXAMPLE_PLUGINS, ids=lambda file: file.parents[1].name)
def test_the_example_plugin_trains_with_its_method_and_its_reward(file, workspace):
    (workspace.path / "example_plugin.py").write_bytes(file.read_bytes())
    plugin = "plugins=[{path:example_plugin.py:Example,every:1}]"
    run = train(workspace, plugin, "rl_method=hinge", "rl_method.margin=0.5")
    assert (run / "journal.txt").read_text() == "step 1: loss 0.5000\nsaved final\nfinished after 1 steps\n"

    online = ["rl_method=grpo", "rl_method.rewards=[distinct_tokens]", "rl_method.max_completion_length=6"]
    run = train(workspace, plugin, *online, "data.path=questions.jsonl", name="online")
    assert 0 < first_step(run)["reward"] <= 1
