"""`export`: writes a saved model for transformers, vLLM or llama.cpp, and publishes it."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from runner.config.schema import RunConfig
from runner.core.console import logging_to
from runner.core.errors import Refusal, RunFailed, command
from runner.core.files import new_folder
from runner.runs.model_card import Export, write_model_card
from runner.runs.opening import ADAPTER_FILE, SavedModel, open_finished
from runner.use.gguf.check import Report, check_gguf
from runner.use.gguf.tools import LlamaCpp
from runner.use.gguf.write import FLOAT_TYPES, gguf_in, write_gguf
from runner.use.hub import Repository
from runner.use.prompting import Prompter, open_trained

log = logging.getLogger(__name__)

# By format, the file that makes the folder a model, and so is written last.
FORMATS = {"hf": "config.json", "adapter": ADAPTER_FILE, "gguf": "Modelfile"}
# The share of the adapter's change that rounding may replace with noise before it is worth a warning.
TOLERATED_ROUNDING = 0.1


def export(
    path: Path,
    out: Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    quantize: str | None = None,
    llama_cpp: str | Path | Sequence[str | Path] = (),
    check: bool | None = None,
    check_only: bool = False,
    push: str | None = None,
    public: bool = False,
    trust_code: bool = False,
) -> None:
    """The options are the verb's flags. A `dtype` of None keeps the base model's own."""
    format = "gguf" if check_only else format
    _check_flags(format, dtype, quantize, bool(llama_cpp), check, push, public)
    if check_only and (dtype or quantize or push or check is False):
        raise Refusal("--check-only writes nothing. Beside it, only --llama-cpp and --trust-code apply.")
    saved, config = open_finished(path, trust_code=trust_code)
    _check_format(saved, config, format)
    if (
        push
        and format == "adapter"
        and Path((saved.adapter or {}).get("base_model_name_or_path") or config.model.path).is_absolute()
    ):
        raise Refusal("The adapter's base is a local folder, so nobody else could load it. Remove --format adapter.")
    out, quantize = out.expanduser().resolve(), quantize and quantize.upper()
    if quantize in FLOAT_TYPES:
        if dtype not in (None, FLOAT_TYPES[quantize]):
            raise Refusal(f"--quantize {quantize} and --dtype {dtype} contradict each other. Remove one.")
        dtype, quantize = FLOAT_TYPES[quantize], None
    tools = LlamaCpp(llama_cpp) if format == "gguf" else None
    if tools:
        tools.require(converts=not check_only, checks=check is not False, quantize=quantize)
    repository = Repository(push, public=public) if push else None

    with logging_to():
        if tools and check_only:
            prompter = Prompter(open_trained(path, config, trust_code=trust_code))
            _judge(check_gguf(prompter, gguf_in(out), tools), out)
            return
        report = None
        try:
            with new_folder(out, last=FORMATS[format]) as folder:
                prompter = Prompter(open_trained(path, config, trust_code=trust_code))
                step = int(saved.checkpoint.name.removeprefix("step-")) if saved.checkpoint else None
                about = Export(saved.run, step, repo=repository.name if repository else None, is_chat=prompter.is_chat)
                if tools:
                    dtype = _merge(prompter, folder / "merged", dtype)
                    file = write_gguf(prompter, folder / "merged", dtype, quantize, tools)
                    report = None if check is False else check_gguf(prompter, file, tools)
                    findings = (*report.faults, *report.findings) if report else ()
                    about = replace(about, dtype=quantize or dtype, gguf=file.name, findings=findings)
                elif format == "hf":
                    about = replace(about, dtype=_merge(prompter, folder, dtype))
                else:
                    shutil.copytree(prompter.trained.saved.path, folder, dirs_exist_ok=True)
                    prompter.save(folder)
                write_model_card(folder, replace(config, data=prompter.data), about)
        except (OSError, SafetensorError) as error:
            raise Refusal(f"Cannot write to {out}: {error}. Free some space there, or name another folder.") from error
        log.info("Wrote the %s to %s", f"model in {about.dtype}" if about.dtype else "adapter", out)
        if report:
            _judge(report, out)
        if repository:
            log.info("Uploaded it, as %s, to %s", "public" if public else "private", repository.upload(out))


def _check_flags(
    format: str,
    dtype: str | None,
    quantize: str | None,
    has_tools: bool,
    check: bool | None,
    push: str | None,
    public: bool,
) -> None:
    if format not in FORMATS:
        raise Refusal(f"--format is one of {', '.join(FORMATS)}, not {format}.")
    if dtype not in (None, "fp32", "bf16", "fp16"):
        raise Refusal(f"--dtype is fp32, bf16 or fp16, not {dtype}.")
    for flag, is_given in (("--quantize", quantize), ("--llama-cpp", has_tools), ("--check", check is not None)):
        if is_given and format != "gguf":
            raise Refusal(f"{flag} applies to GGUF only. Add --format gguf, or remove it.")
    if dtype and format == "adapter":
        raise Refusal("An adapter is copied as it was trained. Remove --dtype.")
    if public and not push:
        raise Refusal("--public applies to an upload. Add --push OWNER/NAME, or remove it.")


def _check_format(saved: SavedModel, config: RunConfig, format: str) -> None:
    adapter = config.adapter
    if format == "adapter":
        if adapter.trains_base:
            raise Refusal(f"{saved.path} is a whole model, and has no adapter. Remove --format adapter.")
        return
    instead = f"Export it with --format adapter and load it with peft, or use {command('chat', saved.path)}"
    if adapter.tunes_prompt:
        raise Refusal(f"Prompt tuning learns virtual tokens, which no weight can hold. {instead}")
    if adapter.needs_gptq_base:
        raise Refusal(f"A GPTQ base holds packed integers, and rounding the adapter into them would lose it. {instead}")
    if format == "gguf" and config.rl_method.scalar_head:
        raise Refusal(f"{saved.path} is a reward model, which llama.cpp does not serve. Remove --format gguf.")


def _merge(prompter: Prompter, folder: Path, dtype: str | None) -> str:
    """Writes the model for transformers, and returns its dtype."""
    from runner.models.merging import merged_model, own_dtype
    from runner.models.saving import save_model

    trained = prompter.trained
    dtype = dtype or own_dtype(trained.config.model.path, trained.config.model.revision)
    model, rounding = merged_model(trained, dtype)
    save_model(folder, model, trained.tokenizer, trained.config)
    prompter.save(folder)
    if rounding > TOLERATED_ROUNDING:
        log.warning(
            "Rounding to %s adds an error of %.0f%% of what the adapter changed. --dtype fp32 keeps it exact.",
            *(dtype, 100 * rounding),
        )
    elif trained.saved.adapter is None and trained.saved.run and dtype != "fp32":
        log.info("The weights were trained in fp32, and small updates round away. --dtype fp32 keeps them.")
    return dtype


def _judge(report: Report, out: Path) -> None:
    for finding in report.findings:
        log.info("%s", finding)
    if report.faults:
        raise RunFailed(
            "\n  ".join([f"The check failed: llama.cpp would not serve {out} as it was trained.", *report.faults])
        )
    log.info("The check passed.")
