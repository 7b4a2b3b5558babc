"""Real runs on tiny random models, beside the same runs in fp32 on the CPU."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from runner.core.errors import RunInterrupted
from runner.runs.folder import RunFolder
from runner.specs.from_config import resolved_run
from scripts.gpu.check import Check, Outcome, Setting

RUNNER = ("hydra", "pydantic", "peft")
# FlexAttention needs heads of 16 or more.
HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
SAMPLING = ("rl_method.rewards=['length:3']", "rl_method.num_generations=4", "rl_method.max_completion_length=8")
TOLERANCE = 0.05


def checks(setting: Setting) -> Iterator[Check]:
    yield Check("DPO run", partial(follows_cpu, setting, "llama", "rl_method=dpo"), RUNNER)
    kto = ("rl_method=kto", "adapter=qlora", "train.gradient_checkpointing=true", "train.recomputed_layers=all")
    yield Check("KTO run with QLoRA", partial(follows_cpu, setting, "llama", *kto), (*RUNNER, "bitsandbytes"))
    yield Check("GRPO run", partial(samples_and_learns, setting), RUNNER)
    yield Check("resume", partial(resumes, setting), RUNNER)
    yield Check("hybrid model", partial(follows_cpu, setting, "qwen3_5", "rl_method=dpo"), RUNNER)
    yield Check("model with sinks", partial(follows_cpu, setting, "gpt_oss", "rl_method=dpo"), RUNNER)
    yield Check("FSDP on one rank", partial(shards, setting), RUNNER)


@cache
def tiny_models(scratch: Path) -> Any:
    from tests.support.tiny import Tiny

    return Tiny(scratch)


def on_device(setting: Setting) -> list[str]:
    dtype = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[setting.dtype]
    return [
        "hardware=auto",
        f"hardware.device={setting.device.type}",
        "hardware.processes=1",
        f"hardware.dtype={dtype}",
    ]


def column(folder: RunFolder, key: str) -> list[float]:
    return [line[key] for line in folder.read_metrics() if key in line]


def _model(setting: Setting, family: str) -> str:
    heads = HEADS if family != "qwen3_5" else {"head_dim": 32, "partial_rotary_factor": 0.25}
    return f"model.path={tiny_models(setting.scratch).family(family, **heads)}"


def _train(setting: Setting, family: str, *overrides: str) -> RunFolder:
    return tiny_models(setting.scratch).train(
        _model(setting, family), "train.max_steps=3", "train.lr=0.0005", *overrides
    )


def _agreement(run: RunFolder, expected: RunFolder, tolerance: float) -> Outcome:
    """A run that fell back on a slower path has passed over what was to be checked, and so fails."""
    pairs = [*zip(column(run, "loss"), column(expected, "loss"), strict=True)]
    pairs.append((column(run, "grad_norm")[0] or 0, column(expected, "grad_norm")[0]))
    error = max(abs(ours / theirs - 1) for ours, theirs in pairs)
    warnings = [line.partition(": ")[2] for line in run.log_file.read_text().splitlines() if " WARNING runner." in line]
    fell_back = any("FlexAttention failed" in text or "kernel is off" in text for text in warnings)
    return error <= tolerance and not fell_back, {"error": error, "losses": column(run, "loss"), "warnings": warnings}


def follows_cpu(setting: Setting, family: str, *overrides: str) -> Outcome:
    """What 16 bits cost depends on the model, so the CPU measures it, and the device may be twice as far from fp32."""
    run, exact = _train(setting, family, *overrides, *on_device(setting)), _train(setting, family, *overrides)
    on_cpu = [*on_device(replace(setting, device=torch.device("cpu"))), "hardware.dtypes=[fp32,bf16,fp16]"]
    rounded = _train(setting, family, *overrides, *on_cpu)
    rounding = _agreement(rounded, exact, TOLERANCE)[1]["error"] if setting.dtype != torch.float32 else 0
    passed, figures = _agreement(run, exact, max(TOLERANCE, 2 * rounding))
    return passed, {"error_of_a_cpu": rounding, **figures}


def samples_and_learns(setting: Setting) -> Outcome:
    """Rounding changes some samples, so the first step's are only required to be as long as the CPU's on average."""
    run, expected = (_train(setting, "llama", "rl_method=grpo", *SAMPLING, *more) for more in (on_device(setting), []))
    ours, theirs = (column(folder, "completions/mean_length")[0] for folder in (run, expected))
    learns = any(column(run, "grad_norm")) and "one prompt at a time" not in run.log_file.read_text()
    return learns and abs(ours / theirs - 1) < 0.2, {"rewards": column(run, "reward"), "lengths": [ours, theirs]}


def resumes(setting: Setting) -> Outcome:
    overrides = ["rl_method=sft", *on_device(setting)]
    folder = f"output_dir={setting.scratch / 'resumed'}"
    with suppress(RunInterrupted):
        _train(setting, "llama", *overrides, folder, "train.pause_at=2")
    run = _train(setting, "llama", *overrides, folder)
    passed, figures = _agreement(run, _train(setting, "llama", *overrides), 1e-3)
    return passed and run.checkpoint_steps() == [2], figures


def shards(setting: Setting) -> Outcome:
    """A rule refuses FSDP on one process, so this starts the job itself."""
    from runner.check.preflight import preflight
    from runner.core.console import logging_to
    from runner.engines.job import run_job
    from runner.engines.parallel.world import World

    overrides = ["rl_method=dpo", "adapter=none", "train.save_every=2", *on_device(setting)]
    tiny, on_gpu = tiny_models(setting.scratch), setting.device.type == "cuda"
    given = tiny.config(_model(setting, "llama"), "train.max_steps=3", "train.lr=0.0005", *overrides)
    config = preflight(given, launching=True).config
    config.hardware = replace(config.hardware, strategy="fsdp")
    folder = RunFolder(Path(str(config.output_dir)))
    folder.path.mkdir()
    backend = "cuda:nccl,cpu:gloo" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with logging_to(folder.log_file):
            for _ in range(2):  # the second time from the checkpoint
                run_job(resolved_run(config), folder, World(setting.device))
    finally:
        dist.destroy_process_group()
    return _agreement(folder, _train(setting, "llama", *overrides), TOLERANCE)
