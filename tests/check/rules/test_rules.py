"""Every rule trips and passes where it should.

Each cases_*.py maps rules to overrides that trip it, overrides that just pass, and optionally facts.
"""

import importlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from runner.check.rules.base import RULES, Fact
from runner.check.validate import Validator, findings, validate
from runner.config.composition.compose import compose
from runner.config.rule import Facts
from runner.core.errors import Refusal
from runner.core.installation import extra_command
from runner.core.machine import Machine
from scripts.write_rules_doc import PAGE, rules_page
from tests.check.rules.cases_extras import GPTQ
from tests.check.rules.cases_training import REENTRANT

LAPTOP = Machine(cpus=8, memory_gib=16)
CASES = {
    name: case
    for file in sorted(Path(__file__).parent.glob("cases_*.py"))
    for name, case in importlib.import_module(f"tests.check.rules.{file.stem}").CASES.items()
}


def tripped(overrides, facts=None):
    return {rule.name: text for rule, text in findings(compose(overrides), Facts(**facts or {}))}


def test_every_rule_has_a_case():
    assert CASES.keys() | {"extra-missing", "optimizer-missing"} == RULES.keys()


class FactsUpTo:
    """Facts that fail when a check reads one that it has not said it needs. A later fact comes with the earlier."""

    def __init__(self, facts, needs):
        self.facts, self.needs = facts, needs

    def __getattr__(self, name):
        order = [Fact.MACHINE, Fact.MODEL, Fact.DATA, Fact.MEMORY]
        of_data = ["longest_row", "longest_sequence", "eval_rows"]
        of_data += ["has_images", "has_images_in_every_row", "least_image_pixels", "has_fixed_image_size"]
        first = ({"machine": 0, "model": 1} | dict.fromkeys(of_data, 2)).get(name, 3)
        assert any(fact in self.needs for fact in order[first:]), f"it reads facts.{name} before that is known"
        return getattr(self.facts, name)


def with_declared_facts_only(rule):
    return replace(rule, check=lambda config, facts: rule.check(config, FactsUpTo(facts, rule.needs)))


@pytest.mark.parametrize("name", CASES)
def test_rule(name, monkeypatch):
    monkeypatch.setitem(RULES, name, [with_declared_facts_only(rule) for rule in RULES[name]])
    trips, passes, *facts = CASES[name]
    assert "Fix: " in tripped(trips, facts[0] if facts else None)[name]
    assert tripped(passes, facts[-1] if facts else None) == {}


def test_a_missing_extra_names_its_install_command(monkeypatch):
    overrides, facts = ["hardware=2xcpu", "hardware.strategy=zero2"], {"machine": LAPTOP}
    monkeypatch.setitem(sys.modules, "deepspeed", None)  # how Python marks a module that cannot be imported
    assert extra_command("deepspeed") in tripped(overrides, facts)["extra-missing"]
    assert tripped(overrides) == tripped(["hardware=2xcpu", "hardware.strategy=fsdp"], facts) == {}


@pytest.mark.parametrize(
    ("overrides", "facts", "name"),
    [
        (["rl_method.beta=0"], None, "out-of-range"),
        (["rl_method.beta=nan"], None, "out-of-range"),
        (["adapter.r=0"], None, "out-of-range"),
        (["train.lr=-1e-5"], None, "out-of-range"),
        (["train.pack_tokens=big"], None, "unknown-choice"),
        (["adapter.double_quant=true"], None, "quantization-conflict"),
        (["adapter=lora8bit", "adapter.quantization=nf4"], None, "quantization-conflict"),
        (["adapter=qlora"], {"model": {"quantization_config": {"load_in_8bit": True}}}, "quantization-conflict"),
        (["adapter=none"], {"model": {"quantization_config": {"load_in_8bit": True}}}, "quantized-without-adapter"),
        (["adapter=none"], GPTQ, "gptq-mismatch"),
        (["adapter=gptq_lora"], {"model": {"model_type": "llama"}}, "gptq-mismatch"),
        (["rl_method=orpo", "precompute_reference=true"], None, "no-effect"),
        (["rl_method.lr_full=1e-5"], None, "no-effect"),
        (["model.attention=flash"], None, "engine-attention"),
        (["train.eval_every=2"], {"eval_rows": 0}, "no-evaluation-data"),
    ],
)
def test_other_ways_to_trip_a_rule(overrides, facts, name):
    assert name in tripped(overrides, facts)


def test_kto_without_reentrant_checkpointing_is_valid():
    assert "train.use_reentrant=false" in tripped([*REENTRANT, "hardware=8xa100"])["reentrant-qlora"]
    assert tripped([*REENTRANT[:-1], "hardware=8xa100"]) == {}


def test_missing_hardware_is_refused_with_what_was_found():
    with pytest.raises(Refusal, match=r"(?s)8 x A100.*no GPU, 8 CPU cores.*hardware=auto.*plan.*submitit_slurm"):
        validate(compose(["hardware=8xa100"]), Facts(machine=LAPTOP))


def test_a_dtype_that_the_named_gpu_runs_is_refused_if_the_machines_other_gpu_does_not():
    machine = Machine(gpus=("NVIDIA A100", "Tesla T4"), gpu_has_bf16=False, cpus=8, memory_gib=64)
    config = compose(["hardware.gpu=a100", "hardware.processes=1", "hardware.dtype=bf16"])
    rules = Validator(config)
    rules.check(config, Facts(), Fact.NONE)
    config.hardware = config.hardware.resolved_on(machine)
    with pytest.raises(Refusal, match=r"(?s)1 problem.*does not run bf16"):
        rules.check(config, Facts(machine=machine), Fact.MACHINE | Fact.DEVICE | Fact.PROCESSES | Fact.DTYPES)


def test_all_violations_are_reported_at_once_without_torch():
    arguments = [*REENTRANT, "hardware=8xa100", "rl_method.beta=-1", "train.batch_size=4"]
    code = f"import sys; from runner.cli.main import main; print(main({arguments}), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.stdout.split() == ["2", "False"]
    assert all(name in done.stderr for name in ("reentrant-qlora", "out-of-range", "batch-below-processes"))
    assert "Traceback" not in done.stderr


def test_the_page_of_rules_is_current():
    assert PAGE.read_text() == rules_page(), "run `make docs`"


def test_low_bit_optimizer_state_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert extra_command("torchao") in tripped(["train.optimizer=adamw_4bit"], {"machine": LAPTOP})["optimizer-missing"]
    assert tripped(["train.optimizer=adamw_8bit"], {"machine": LAPTOP}) == {}
