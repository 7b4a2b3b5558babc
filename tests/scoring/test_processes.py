"""New kinds of model, and checks that fail, on two real processes against one. All share one torchrun."""

from functools import cache

import pytest

from tests.engines.parallel.test_processes import (
    CHECKPOINTED,
    COMMON,
    CONTEXT,
    FSDP,
    ZERO2,
    ZERO3,
    assert_same_run,
)
from tests.support.many import run_together

DDP, FULL = "hardware.strategy=ddp", "adapter=none"
MODELS = [
    f"qwen3_5 {FSDP} {CHECKPOINTED} adapter=qlora",
    f"nemotron_h {FSDP} {CHECKPOINTED} {FULL}",
    f"lfm2 {FSDP} {CHECKPOINTED} rl_method=kto",
    f"gpt_oss {FSDP} {CHECKPOINTED} {FULL}",
    f"llama4 {FSDP} {CHECKPOINTED}",
    f"gemma4 {FSDP} {CHECKPOINTED}",
    f"gpt_oss {CONTEXT} {FULL}",
    f"llama4 {CONTEXT}",
    f"gemma4 {CONTEXT}",
    f"qwen3_5 {ZERO3}",
    # Shared in the linear layers, and as a reward model one sequence at a time.
    f"bloom {FSDP} {CHECKPOINTED} rl_method=kto",
    f"bloom {FSDP} rl_method=reward {FULL}",
    f"bloom {DDP} rl_method=reward {FULL}",
    f"bloom {ZERO3}",
]
FAULTS = [
    *((f"{strategy} {FULL}", "flex", when) for strategy in (DDP, FSDP, ZERO2) for when in ("forward", "backward")),
    *((FSDP, "flex", when) for when in ("forward", "backward")),
    *((f"{strategy} {FULL}", "packs", "backward") for strategy in (DDP, FSDP, ZERO2)),
    *((f"{strategy} {FULL}", "packs", "forward") for strategy in (FSDP, ZERO3)),
]

pytestmark = pytest.mark.full


def settings_of(tiny, case):
    name, *rest = case.split()
    return [f"model.path={tiny.model(name) if name == 'bloom' else tiny.family(name)}", *rest]


@cache
def alone(tiny, *settings):
    return tiny.train(*COMMON.split(), "model.attention=sdpa", *settings)


def on_one_process(tiny, settings):
    return alone(tiny, *(word for word in settings if not word.startswith("hardware.") and word != CHECKPOINTED))


@pytest.fixture(scope="module")
def runs(tiny):
    cases = {case: settings_of(tiny, case) for case in MODELS}
    for case in FAULTS:  # last, because their patches stay
        cases[case] = [*case[0].split(), f"plugins=[{{path:tests.scoring.faults.Broken,{case[1]}:{case[2]}}}]"]
    configs = [tiny.config(*COMMON.split(), "hardware=2xcpu", *settings) for settings in cases.values()]
    for config in configs:  # or the reference would not be computed the way that the case asks
        config.cache_dir = f"{config.output_dir}-cache"
    return dict(zip(cases, run_together(configs), strict=True))


@pytest.mark.parametrize("case", MODELS)
def test_two_processes_equal_one(tiny, runs, case):
    assert_same_run(runs[case], on_one_process(tiny, settings_of(tiny, case)))


@pytest.mark.parametrize("case", FAULTS, ids=" ".join)
def test_a_failed_check_leaves_no_trace(tiny, runs, case):
    said = "FlexAttention failed its check" if case[1] == "flex" else "in attention: it was made to fail"
    assert said in runs[case].log_file.read_text()
    assert_same_run(runs[case], on_one_process(tiny, case[0].split()))
