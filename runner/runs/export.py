"""`export`: writes a run's model as a folder that plain transformers loads."""

import logging
import shutil
import tempfile
from pathlib import Path

from runner.errors import Refusal
from runner.runs.console import logging_to, quiet_libraries
from runner.runs.model_card import write_model_card
from runner.runs.opening import open_finished

log = logging.getLogger(__name__)

UNMERGEABLE = {
    "prompt_tuning": "Prompt tuning learns virtual tokens, which no weight can hold.",
    "gptq_lora": "A GPTQ base holds packed integers, and rounding the adapter into them would lose it.",
}
# The share of the adapter's change that rounding may replace with noise before it is worth a warning.
TOLERATED_ROUNDING = 0.1


def export(path: Path, out: Path, *, dtype: str | None = None, trust_code: bool = False) -> None:
    """`dtype` is fp32, bf16 or fp16; None keeps the base model's own."""
    if dtype not in (None, "fp32", "bf16", "fp16"):
        raise Refusal(f"--dtype is fp32, bf16 or fp16, not {dtype}.")
    folder, config = open_finished(path, trust_code=trust_code)
    if reason := UNMERGEABLE.get(config.adapter.name):
        raise Refusal(f"{reason} Load {folder.final} with peft, or use python -m runner generate.")
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} exists and is not an empty folder. Name another, or remove it.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{out.name}.", suffix=".partial", dir=out.parent))
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error.strerror}. Name another folder.") from error

    try:
        with logging_to():
            quiet_libraries()
            from runner.runs.merging import merged_model, own_dtype
            from runner.runs.trained import TrainedRun

            run = TrainedRun.open(path, trust_code=trust_code)
            dtype = dtype or own_dtype(config.model.path, config.model.revision)
            model, rounding = merged_model(run, dtype)
            model.save_pretrained(staging / "model")
            run.tokenizer().save_pretrained(staging / "model")
            write_model_card(staging / "model", config, exported_as=dtype)
            (staging / "model").replace(out)  # fails rather than overwrite what has appeared since
            if rounding > TOLERATED_ROUNDING:
                log.warning(
                    "Rounding to %s adds an error of %.0f%% of what the adapter changed. --dtype fp32 keeps it exact.",
                    *(dtype, 100 * rounding),
                )
            elif not run.has_adapter and dtype != "fp32":
                log.info("The weights were trained in fp32, and small updates round away. --dtype fp32 keeps them.")
            log.info("Wrote the model in %s to %s", dtype, out)
    except OSError as error:
        raise Refusal(f"Cannot write to {out}: {error}. Check that it is empty and its disk has room.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
