"""Seconds a step beside `engine=trl`, and `plan` against the peak, on random weights of Llama-3.2-1B's shape."""

import gc
import json
import random
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from scripts.gpu.check import Check, Outcome, Setting
from scripts.gpu.runs import RUNNER, column, on_device, tiny_models

LLAMA_1B = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192},
}
LENGTHS = {"long": (1500, 100), "short": (60, 200)}  # of a prompt, and of each answer
STEPS, ROWS = 5, 8
PLAN_RANGE = (0.85, 1.35)  # of the estimate over the measured peak


def checks(setting: Setting) -> Iterator[Check]:
    yield Check("plan against the peak", partial(plan_holds, setting), RUNNER)
    for prompts in LENGTHS:
        yield Check(
            f"DPO on {prompts} prompts beside TRL", partial(beside_trl, setting, prompts), (*RUNNER, "trl", "datasets")
        )


@cache
def _model(setting: Setting) -> Path:
    from tests.support.tiny import make_model, make_tokenizer

    folder, sizes = setting.scratch / "llama-1b", {"head_dim": 16} if setting.is_small else LLAMA_1B
    with setting.device:
        model = make_model(tie_word_embeddings=True, initializer_range=0.02, **sizes)
    model.to(setting.dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@cache
def _run(setting: Setting, prompts: str, engine: str) -> tuple[Any, Any]:
    """The run's folder, and what `plan` made of it."""
    from runner.check.preflight import preflight
    from runner.launch.run import run
    from tests.support.tiny import WORDS, folder_of

    rng, data = random.Random(0), setting.scratch / f"{prompts}.jsonl"
    prompt, answer = (length // (50 if setting.is_small else 1) + 1 for length in LENGTHS[prompts])

    def text(length: int) -> str:
        return " " + " ".join(rng.choices(WORDS, k=rng.randint(length * 3 // 4, length)))

    rows = [{"prompt": text(prompt), "chosen": text(answer), "rejected": text(answer + 1)} for _ in range(STEPS * ROWS)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = tiny_models(setting.scratch).config(
        *(f"model.path={_model(setting)}", f"data.path={data}", f"engine={engine}", *on_device(setting)),
        *(f"train.batch_size={ROWS}", f"train.max_steps={2 if setting.is_small else STEPS}", "train.lr=1e-6"),
    )
    gc.collect()  # an earlier run's model must not count in this one's peak
    checked = preflight(config, launching=True)
    run(config)
    return folder_of(config), checked


def plan_holds(setting: Setting) -> Outcome:
    folder, checked = _run(setting, "long", "packed")
    planned, measured = checked.memory.estimate.recorded / 2**20, folder.read_result()["peak_memory_mib"]
    is_near = setting.is_small or PLAN_RANGE[0] * measured <= planned <= PLAN_RANGE[1] * measured
    return is_near, {"planned_mib": round(planned), "measured_mib": measured}


def beside_trl(setting: Setting, prompts: str) -> Outcome:
    """It passes if the losses agree. Each side's first step, in which it compiles, is left out of the times."""
    from runner.check.duration import matmul_rate
    from scripts.bench import Arithmetic, Run

    ours, theirs = (_run(setting, prompts, engine)[0] for engine in ("packed", "trl"))
    seconds, trl_seconds = (median(column(folder, "seconds")[1:]) for folder in (ours, theirs))
    steps = [line for line in ours.read_metrics() if "loss" in line]
    flops = Arithmetic(ours.read_config()).of_run(Run(ours.read_config(), steps, 0)) / len(steps)
    rate = matmul_rate(setting.device, setting.dtype, 128 if setting.is_small else 8192)
    gap = max(abs(a - b) for a, b in zip(column(ours, "loss"), column(theirs, "loss"), strict=True))
    return gap < (1e-3 if setting.dtype == torch.float32 else 0.05), {
        "seconds": seconds,
        "trl_seconds": trl_seconds,
        "ratio": trl_seconds / seconds,
        "share_of_matmul_rate": flops / seconds / rate,
        "matmul_tflops": rate / 1e12,
        "peak_mib": [folder.read_result()["peak_memory_mib"] for folder in (ours, theirs)],
        "largest_loss_difference": gap,
    }
