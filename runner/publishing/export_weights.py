"""Writes an export's weights, as a whole model in the narrowest dtype that keeps the training or as an adapter."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from peft import PeftConfig

from runner.core.errors import Refusal
from runner.inference.prompting import Prompter
from runner.models.base.loading import CPU, META, load_base, training_options
from runner.models.base.precision import stored_dtype
from runner.models.saving.writing import save_model, save_quantization, save_tokenizer
from runner.models.trained import TrainedModel
from runner.models.vocabulary.token_rows import fit_to_adapter
from runner.publishing.card.loading import LoadingCode, describe_loading
from runner.publishing.export_check import ExportCheck, ExportDistance
from runner.publishing.export_files import copy_adapter
from runner.publishing.gguf.check import Report
from runner.publishing.merging import merged_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Written:
    dtype: str | None  # None for an adapter
    loading: LoadingCode
    example_dtype: str  # in which the card's example computes as training did
    report: Report


def write_merged(prompter: Prompter, folder: Path, dtype: str | None, *, check: bool) -> Written:
    """Write a whole model. Without a `dtype`, the check chooses one, and so runs whatever `check` says."""
    trained = prompter.trained
    candidates = [dtype] if dtype else _default_dtypes(trained)
    checker = ExportCheck(prompter) if check or len(candidates) > 1 else None
    report = Report()
    for candidate in candidates:
        is_last = candidate == candidates[-1]
        loading = _save_merged(prompter, folder, candidate, must_be_finite=is_last)
        if checker is None:
            break
        found = checker.compare(folder, loading, candidate)
        if found.keeps_training or is_last:
            _report(found, candidate, report)
            break
        report.findings.append(f"{candidate} would lose part of the training: in it, the model {found}.")
        log.info("%s does not keep the training, so the model is written again in fp32.", candidate)
        for file in folder.iterdir():
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink()
    ran_in_fp32 = trained.saved.run is not None and trained.policy.compute_dtype == "fp32"
    return Written(candidate, loading, "fp32" if ran_in_fp32 else candidate, report)


def _default_dtypes(trained: TrainedModel) -> list[str]:
    """Return the dtypes to try, narrowest first. None is narrower than the base model's own."""
    model = trained.policy.source
    try:
        own = stored_dtype(model.path, model.revision)
    except Refusal:  # a fully tuned run does not need its base any more
        return ["fp32"]
    if trained.knows_start and own != "fp32":
        return [own, "fp32"]
    return [own]


def _save_merged(prompter: Prompter, folder: Path, dtype: str, *, must_be_finite: bool) -> LoadingCode:
    """The merged model is freed when this returns, before the check loads the export."""
    trained = prompter.trained
    model = merged_model(trained, dtype)
    if must_be_finite and not all(parameter.isfinite().all() for parameter in model.parameters()):
        fix = "Export an earlier checkpoint" if dtype == "fp32" else "Try --dtype fp32"
        raise Refusal(f"Some weights are not finite in {dtype}. {fix}.")
    save_model(folder, model, trained.tokenizer, trained.policy)
    prompter.save(folder)
    return describe_loading(model, folder, trained.policy)


def write_adapter(prompter: Prompter, folder: Path, *, check: bool) -> Written:
    """Copy the adapter, and save the tokenizer and the stops beside it."""
    trained = prompter.trained
    policy = trained.policy
    checker = ExportCheck(prompter) if check else None
    base = replace(trained.files(), plugins=None)
    # The card needs the base's layers and not their values, but bitsandbytes makes no 8-bit layer without them.
    device = CPU if policy.quantization.format == "int8" else META
    empty = load_base(base, training_options(policy), device, trained.tokenizer)
    save_tokenizer(folder, trained.tokenizer, getattr(empty, "generation_config", None))
    copy_adapter(trained.saved.path, folder)
    save_quantization(folder, policy)
    prompter.save(folder)
    fit_to_adapter(empty, PeftConfig.from_pretrained(str(folder)), folder)
    loading, report = describe_loading(empty, folder, policy), Report()
    if checker:
        _report(checker.compare(folder, loading, None), None, report)
    knows_dtype = trained.saved.run is not None or policy.quantization.is_quantized
    dtype = policy.compute_dtype if knows_dtype else stored_dtype(base.path, base.revision)
    return Written(None, loading, dtype, report)


def _report(found: ExportDistance, dtype: str | None, report: Report) -> None:
    text = f"Loaded by plain transformers, the {f'model in {dtype}' if dtype else 'adapter'} {found}."
    if dtype is None and found.is_broken:
        report.faults.append(f"{text} Remove --format adapter to merge it instead.")
    elif dtype == "fp32" and found.is_broken:
        report.faults.append(f"{text} Something other than its weights, such as a plugin, changes its outputs.")
    elif dtype in ("bf16", "fp16") and found.start_distance is not None and not found.keeps_training:
        report.warnings.append(f"{text} Rounding has lost part of the training, which --dtype fp32 keeps.")
    else:
        report.findings.append(text)
