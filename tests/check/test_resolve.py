"""Resolving gives a frozen run with nothing left open, changes nothing else, and runs each rule once."""

import copy
import dataclasses
from collections import Counter
from pathlib import Path

import pytest

from runner.check import input_files
from runner.check.resolve import resolve
from runner.check.rules.base import RULES
from runner.config.composition.compose import compose
from runner.config.plugins import Plugin
from runner.config.rule import Problem, Rule
from runner.core.errors import Refusal, RunInterrupted
from runner.launch.run import run
from runner.methods.base import Method
from runner.runs.folder import RunFolder
from runner.specs.from_config import config_from_run, resolved_run
from runner.specs.frozen import FrozenMap
from runner.specs.training import HardwareSpec
from tests.support.tiny import final_weights

GRPO = ("rl_method=grpo", "rl_method.rewards=[length:3]", "rl_method.max_completion_length=4")
RUNS = {
    "packed": ("rl_method=kto", "train.gradient_checkpointing=true", "train.batch_tokens=90", "hardware=auto"),
    "online": (*GRPO, "wandb.mode=offline", "wandb.tags=[a]"),
    "qlora": ("adapter=qlora", "adapter.targets=[q_proj]"),
    "trl": ("engine=trl", "engine.args={pad_to_multiple_of:8}"),
    "init_from": ("init_from=EARLIER",),
}
SLOW = ("trl", "qlora", "init_from")


def values_in(value, path="run"):
    """Yield every value that can be reached from a spec, with its path, and fail on one that could be changed."""
    if isinstance(value, Method):  # users write these classes, so a run holds a copy instead
        return
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen, path
        for field in dataclasses.fields(value):
            yield from values_in(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, FrozenMap):
        for key, item in value.items():
            yield from values_in(item, f"{path}.{key}")
    elif isinstance(value, tuple | frozenset):
        for item in value:
            yield from values_in(item, path)
    else:
        assert value is None or isinstance(value, str | int | float | Path) or callable(value), path
        yield path, value


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] if name in SLOW else []) for name in RUNS]
)
def test_a_resolved_run_is_frozen_and_decided_and_reads_back_as_it_was(tiny, name):
    overrides = RUNS[name]
    if name == "init_from":
        overrides = [f"init_from={tiny.train('adapter.r=4').path}"]
    config = tiny.config(*overrides)
    as_written = copy.deepcopy(config)
    resolved = resolve(config, launching=True).run
    assert config == as_written

    # `settings` is the record of the config, in which a policy such as kernels.all keeps its word.
    undecided = [path for path, value in values_in(resolved) if value == "auto"]
    assert [path for path in undecided if not path.startswith("run.settings.")] == []
    assert resolved.engine == "trl" or resolved.packed.pack_tokens > 0

    folder = RunFolder(resolved.output_dir)
    folder.path.mkdir()
    folder.write_config(config_from_run(resolved))
    assert folder.read_run() == resolved


def test_changing_either_config_leaves_the_run_as_it_is(tiny):
    config = tiny.config(*GRPO)
    found = resolve(config, launching=True)
    before = copy.deepcopy(found.run)
    for other in (config, found.config, config_from_run(found.run)):
        other.rl_method.rewards.append("length:9")
        other.train.betas[0] = 0.5
    assert found.run == before


def test_a_config_with_open_keys_can_be_read_as_a_run():
    """Earlier releases stored some of them, and a model without a run stands for the defaults."""
    resolved = resolved_run(compose(["rl_method=kto", "train.gradient_checkpointing=true"]))
    assert resolved.hardware == HardwareSpec(device="cpu", processes=1, compute_dtype="fp32")
    assert (resolved.packed.pack_tokens, resolved.packed.held_tokens, resolved.recompute.layers) == (None, 0, None)
    assert resolved.optimizer.learning_rate == resolved.method.lr_adapter


@pytest.fixture
def calls(monkeypatch):
    """Count the calls of each built-in check, by its rule's name and its place there."""
    counts = Counter()

    def counted(rule, key):
        def check(config, facts):
            counts[key] += 1
            return rule.check(config, facts)

        counts[key] = 0
        return dataclasses.replace(rule, check=check)

    for name, checks in RULES.items():
        monkeypatch.setitem(RULES, name, [counted(rule, (name, place)) for place, rule in enumerate(checks)])
    return counts


def test_each_rule_runs_once(tiny, calls):
    resolve(tiny.config("hardware=auto", "train.batch_tokens=90"), launching=True)
    assert set(calls.values()) == {1}


def test_each_rule_runs_once_where_the_model_is_out_of_reach(calls):
    assert resolve(compose(["model=llama3.2-1b", "hardware=a100"]), launching=False).data is None
    assert set(calls.values()) == {1}


def test_a_rule_waits_for_the_keys_that_are_resolved(tiny):
    with pytest.raises(Refusal, match="2 problems") as refusal:
        resolve(tiny.config("hardware=auto", "hardware.strategy=fsdp", "model.attention=flex"), launching=True)
    assert "[sharding-one-process]" in str(refusal.value) and "[engine-attention]" in str(refusal.value)


def test_the_batch_size_is_judged_after_batch_tokens_has_set_it(tiny):
    few = ("hardware=cpu", "hardware.processes=8", "train.batch_size=4")
    assert resolve(tiny.config(*few, "train.batch_tokens=900"), launching=False).run.steps.batch_size >= 8
    with pytest.raises(Refusal, match="batch-below-processes"):
        resolve(tiny.config(*few, "train.batch_size=16", "train.batch_tokens=20"), launching=False)


class Meddler(Plugin):
    """Changes every config that it is shown, and warns once it knows the data."""

    def rules(self):
        def check(config, facts):
            config.train.lr = 0.5
            if facts.longest_row is not None:
                yield Problem("It has seen the data.", "none")

        return [Rule("meddler", check, True)]

    def setup(self, config):
        config.train.lr = 0.5
        config.rl_method.beta = 5.0


@pytest.mark.full
def test_a_plugin_that_changes_its_config_changes_nothing(tiny):
    plugin = f"plugins=[{__name__}.Meddler]"
    assert sum("It has seen the data." in text for text in resolve(tiny.config(plugin), launching=True).warnings) == 1
    meddled, plain = final_weights(tiny.train(plugin)), final_weights(tiny.train())
    assert all(meddled[name].equal(weight) for name, weight in plain.items())


@pytest.mark.full
def test_a_start_hashes_its_input_files_once(tiny, monkeypatch):
    config = tiny.config("model.chat_template=chatml", "train.pause_at=1")
    with pytest.raises(RunInterrupted, match="paused"):
        run(config)
    reads, read = [], input_files.input_file_digests
    monkeypatch.setattr(input_files, "input_file_digests", lambda *arguments: reads.append(1) or read(*arguments))
    config.train.pause_at = None
    run(config)
    assert len(reads) == 1
