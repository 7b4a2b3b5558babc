"""Checks that train tiny random models on the device, and compare them with the same runs in fp32 on the CPU."""

import json
import subprocess
import sys
import tempfile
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
from scripts.gpu.check import Check, Outcome, Setting

RUNNER = ("hydra", "chardet", "pydantic", "peft")
WITH_BITSANDBYTES = (*RUNNER, "bitsandbytes")
WITH_TRL = (*RUNNER, "trl", "datasets")

TOLERANCE = 0.05  # of the losses and the first gradient norm
FALLBACK_WARNINGS = ("FlexAttention failed", "kernel is off", "cannot take packs")
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
# A reward that differs within every group, whatever a random model writes.
REWARD = f"rl_method.rewards=['{Path(__file__).resolve().parents[1] / 'bench_reward.py'}:alternating']"
GRPO = ("rl_method=grpo", REWARD, "rl_method.num_generations=4", "rl_method.max_completion_length=8")
CHECKPOINTING = "train.gradient_checkpointing=true train.recomputed_layers=all"

# FlexAttention needs heads that are at least 16 wide, which the tests' models do not have.
WIDE_HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
WIDE_HEADS_BY_FAMILY: dict[str, dict[str, Any]] = {
    "qwen3_5": {"head_dim": 32, "partial_rotary_factor": 0.25},
    "gemma4": {"head_dim": 32, "global_head_dim": 64},
    "granite4_h": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "deepseek_v3": {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
}

# The name of each check, the model family, the overrides, and the packages that it needs.
COMPARED_RUNS = [
    ("DPO run", "llama", "rl_method=dpo", RUNNER),
    ("KTO run with QLoRA", "llama", f"rl_method=kto adapter=qlora {CHECKPOINTING}", WITH_BITSANDBYTES),
    ("hybrid model", "qwen3_5", "rl_method=dpo", RUNNER),
    ("model with sinks", "gpt_oss", "rl_method=dpo", RUNNER),
    ("model with Mamba layers", "granite4_h", "rl_method=sft", RUNNER),
    ("model with shared keys", "gemma4", "rl_method=sft", RUNNER),
    ("model with latent attention", "deepseek_v3", "rl_method=sft", RUNNER),
    ("experts", "qwen3_moe", "rl_method=sft", RUNNER),
    ("experts in 4 bits", "qwen3_moe", "rl_method=sft adapter=qlora", WITH_BITSANDBYTES),
    ("full tuning", "llama", "rl_method=sft adapter=none", RUNNER),
    ("reward model", "llama", "rl_method=reward", RUNNER),
    ("DoRA with SDPA", "llama", "rl_method=orpo adapter=dora model.attention=sdpa", RUNNER),
    ("8-bit base", "llama", "rl_method=sft adapter=lora8bit", WITH_BITSANDBYTES),
    ("token rows", "llama", "rl_method=sft model.new_tokens=['<tool>']", RUNNER),
    ("8-bit optimizer", "llama", "rl_method=sft adapter=none train.optimizer=adamw_8bit", WITH_BITSANDBYTES),
    ("TRL engine", "llama", "rl_method=dpo engine=trl", WITH_TRL),
    ("TRL engine with QLoRA", "llama", "rl_method=kto engine=trl adapter=qlora", (*WITH_TRL, "bitsandbytes")),
]


def checks(setting: Setting) -> Iterator[Check]:
    """Yield this group's checks. The slowest come first, so that the workers finish together."""
    yield Check("sweep", partial(check_sweep, setting), (*RUNNER, "submitit"))
    yield Check("doctor", partial(check_doctor, setting), WITH_BITSANDBYTES)
    yield Check("generate, compare and export", partial(check_trained_model, setting), RUNNER)
    for name, family, overrides, needs in COMPARED_RUNS:
        yield Check(name, partial(check_against_cpu, setting, family, *overrides.split()), needs)
    if setting.device.type == "cuda":
        in_fp16 = partial(check_against_cpu, replace(setting, dtype=torch.float16), "llama", "rl_method=dpo")
        in_fp32 = replace(setting, dtype=torch.float32)
        yield Check("GRPO run with TF32", partial(check_tf32_sampling, in_fp32), RUNNER)
        yield Check("fp16", in_fp16, RUNNER)
        yield Check("fp16 on the TRL engine", partial(in_fp16, "engine=trl"), WITH_TRL)
        for optimizer in ("paged_adamw", "paged_adamw_8bit"):
            yield Check(optimizer, partial(check_paged_resume, setting, optimizer), WITH_BITSANDBYTES)
    yield Check("GRPO run", partial(check_sampling, setting, "llama"), RUNNER)
    yield Check("GRPO run on a hybrid model", partial(check_sampling, setting, "qwen3_5"), RUNNER)
    yield Check("GRPO run with QLoRA", partial(check_sampling, setting, "llama", "adapter=qlora"), WITH_BITSANDBYTES)
    yield Check("GRPO run on the TRL engine", partial(check_sampling, setting, "llama", "engine=trl"), WITH_TRL)
    yield Check("resume", partial(check_resume, setting), RUNNER)
    yield Check("FSDP on one rank", partial(check_fsdp, setting), RUNNER)


@cache
def tiny_models(scratch: Path) -> Any:
    """Return the tests' maker of tiny models and runs, with a folder that only this process uses."""
    from tests.support.tiny import Tiny

    return Tiny(Path(tempfile.mkdtemp(dir=scratch)))


def new_folder(setting: Setting) -> Path:
    """Make an empty folder that no other check uses."""
    return Path(tempfile.mkdtemp(dir=setting.scratch))


def on_device(setting: Setting) -> list[str]:
    """Return the overrides that put a run on the setting's device, in its dtype."""
    return [
        "hardware=auto",
        f"hardware.device={setting.device.type}",
        "hardware.processes=1",
        f"hardware.dtype={DTYPE_NAMES[setting.dtype]}",
    ]


def column(folder: RunFolder, key: str) -> list[float]:
    """Return one metric of a run, from every line that has it."""
    return [line[key] for line in folder.read_metrics() if key in line]


def _model(setting: Setting, family: str, **sizes: int) -> Path:
    """Return the folder of a tiny model of this family."""
    return tiny_models(setting.scratch).family(family, **WIDE_HEADS_BY_FAMILY.get(family, WIDE_HEADS), **sizes)


def _short_run(setting: Setting, family: str) -> list[str]:
    """Return the overrides of a three-step run. Its rate is low, because Adam turns rounding into whole steps."""
    return [f"model.path={_model(setting, family)}", "train.max_steps=3", "train.lr=0.0005"]


def _train(setting: Setting, family: str, *overrides: str) -> RunFolder:
    """Train a short run in this process, on the CPU unless the overrides say otherwise."""
    return tiny_models(setting.scratch).train(*_short_run(setting, family), *overrides)


def _relative_error(run: RunFolder, expected: RunFolder) -> float:
    """Return the largest relative difference in the losses and in the first gradient norm."""
    pairs = list(zip(column(run, "loss"), column(expected, "loss"), strict=True))
    pairs.append((column(run, "grad_norm")[0] or 0, column(expected, "grad_norm")[0]))
    return max(abs(ours / theirs - 1) for ours, theirs in pairs)


def _warnings(run: RunFolder) -> list[str]:
    """Return the warnings that the runner logged."""
    return [line.partition(": ")[2] for line in run.log_file.read_text().splitlines() if " WARNING runner." in line]


def _compare(run: RunFolder, expected: RunFolder, tolerance: float) -> Outcome:
    """Pass if two runs agree. A run that fell back on a slower path fails, since it skipped what is being checked.

    The exception is the experts' kernel on a GPU that is too old for it, where the slower path is what users get.
    """
    from runner.models.experts.self_check import BEFORE_AMPERE

    error, warnings = _relative_error(run, expected), _warnings(run)
    unexpected = "\n".join(warning for warning in warnings if BEFORE_AMPERE not in warning)
    fell_back = any(phrase in unexpected for phrase in FALLBACK_WARNINGS)
    return error <= tolerance and not fell_back, {"error": error, "losses": column(run, "loss"), "warnings": warnings}


def check_against_cpu(setting: Setting, family: str, *overrides: str) -> Outcome:
    """Compare a run on the device with the same run in fp32 on the CPU.

    What 16 bits cost depends on the model. So the CPU measures that cost, and the device may be twice as far off.
    """
    run = _train(setting, family, *overrides, *on_device(setting))
    exact = _train(setting, family, *overrides)
    cpu_error = 0.0
    if setting.dtype != torch.float32:
        on_cpu = on_device(replace(setting, device=torch.device("cpu")))
        rounded = _train(setting, family, *overrides, *on_cpu, "hardware.dtypes=[fp32,bf16,fp16]")
        cpu_error = _relative_error(rounded, exact)
    passed, figures = _compare(run, exact, max(TOLERANCE, 2 * cpu_error))
    return passed, {"error_of_a_cpu": cpu_error, **figures}


def check_sampling(setting: Setting, family: str, *overrides: str) -> Outcome:
    """Check that GRPO samples in batches and has a gradient.

    Rounding changes some samples, so the first step's only have to be about as long as the CPU's.
    """
    grpo = [*GRPO, *overrides]
    run, expected = _train(setting, family, *grpo, *on_device(setting)), _train(setting, family, *grpo)
    length, expected_length = (column(folder, "completions/mean_length")[0] for folder in (run, expected))
    is_batched = "one prompt at a time" not in run.log_file.read_text()
    passed = is_batched and any(column(run, "grad_norm")) and abs(length / expected_length - 1) < 0.2
    return passed, {"rewards": column(run, "reward"), "lengths": [length, expected_length], "warnings": _warnings(run)}


def check_tf32_sampling(setting: Setting) -> Outcome:
    """Check that no check at start-up takes TF32's rounding for a fault, and falls back on a slower path."""
    run = _train(setting, "llama", *GRPO, *on_device(setting), "train.tf32=true")
    warnings = _warnings(run)
    return any(column(run, "grad_norm")) and not warnings, {"warnings": warnings}


def check_resume(setting: Setting, *overrides: str) -> Outcome:
    """Check that a run which pauses and resumes equals one that does not."""
    sft = ["rl_method=sft", "train.max_steps=4", *overrides, *on_device(setting)]
    folder = f"output_dir={new_folder(setting) / 'run'}"
    with suppress(RunInterrupted):
        _train(setting, "llama", *sft, folder, "train.pause_at=2")
    run = _train(setting, "llama", *sft, folder)
    passed, figures = _compare(run, _train(setting, "llama", *sft), 1e-3)
    return passed and run.checkpoint_steps() == [2], figures


def check_paged_resume(setting: Setting, optimizer: str) -> Outcome:
    """Check resuming with a paged optimizer. bitsandbytes pages only tensors of 100,000 weights or more."""
    model = _model(setting, "llama", intermediate_size=1024)
    return check_resume(setting, f"model.path={model}", "adapter=none", f"train.optimizer={optimizer}")


def check_fsdp(setting: Setting, *changes: str) -> Outcome:
    """Compare FSDP on one rank with a plain run. A rule refuses FSDP on one process, so this starts the job itself."""
    from runner.check.resolve import resolve
    from runner.core.console import logging_to
    from runner.engines.job import run_job
    from runner.engines.parallel.world import World
    from runner.launch.model_card import write_final_card
    from runner.specs.from_config import resolved_run

    overrides = ["rl_method=dpo", "adapter=none", "train.save_every=2", *changes, *on_device(setting)]
    given = tiny_models(setting.scratch).config(*_short_run(setting, "llama"), *overrides)
    config = resolve(given, launching=True).config
    config.hardware = replace(config.hardware, strategy="fsdp")
    run = resolved_run(config)
    folder = RunFolder(run.output_dir)
    folder.path.mkdir()
    folder.write_config(config)
    backend = "cuda:nccl,cpu:gloo" if setting.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        with logging_to(folder.log_file):
            for _ in range(2):  # the second time from the checkpoint
                run_job(run, folder, World(setting.device), partial(write_final_card, run, folder))
    finally:
        dist.destroy_process_group()
    return _compare(folder, _train(setting, "llama", *overrides), TOLERANCE)


def check_trained_model(setting: Setting) -> Outcome:
    """Check `generate` and `export` against plain transformers on the CPU, and that `compare` sees the training."""
    from transformers import AutoTokenizer

    import runner
    from tests.support.commands import plain_model, summary

    in_fp32 = on_device(replace(setting, dtype=torch.float32))
    run = _train(setting, "llama", *in_fp32, "data.eval_fraction=0.2", "train.lr=0.03")
    base, out = _model(setting, "llama"), new_folder(setting)
    plain, tokenizer = plain_model(base, run.final), AutoTokenizer.from_pretrained(base)
    chat = [{"role": "user", "content": "waa wab"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    continued = plain.generate(input_ids=prompt, max_new_tokens=12, do_sample=False)
    expected = tokenizer.decode(continued[0, prompt.shape[1] :], skip_special_tokens=True)
    (answer,) = runner.generate(run.path, [chat], max_new_tokens=12)

    runner.compare([run.path], out / "report", answers=1)
    drift = float(summary(out / "report")[run.path.name]["drift"])

    runner.export(run.path, out / "model")
    with torch.no_grad():
        error = float((plain_model(out / "model")(prompt).logits - plain(prompt).logits).abs().max())
    passed = answer == expected and drift > 0.01 and error < 1e-4
    return passed, {"answers": [answer, expected], "drift": drift, "export_error": error}


def _command(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run the command line in a process of its own, as a user does."""
    command = [sys.executable, "-m", "runner", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)


def check_doctor(setting: Setting) -> Outcome:
    """Check that `doctor` finds no fault."""
    done = _command("doctor", "--json", *on_device(setting))
    findings = json.loads(done.stdout)
    return done.returncode == 0, {"not_ok": [finding for finding in findings if finding["status"] != "ok"]}


def check_sweep(setting: Setting) -> Outcome:
    """Check that a sweep's jobs finish on the device. They are forked, which CUDA allows only before its first use."""
    out = new_folder(setting) / "sweep"
    overrides = [*_short_run(setting, "llama"), *on_device(setting), "train.lr=0.0005,0.001", f"output_dir={out}"]
    done = _command("-m", *tiny_models(setting.scratch).overrides(*overrides, "data.eval_fraction=0.2"))
    print(done.stdout)
    finished = len(list(out.glob("*/result.json")))
    return done.returncode == 0 and finished == 2, {"finished": finished}
