"""Writes the README.md of a trained model. It is published, so it holds no local path and no credential."""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.config.credentials import without_secrets
from runner.core.bounded_yaml import parse_yaml
from runner.core.console import printable
from runner.core.errors import counted
from runner.core.files import atomic_write
from runner.core.redaction import without_credentials
from runner.models.base.files import TORCH_NAMES
from runner.publishing.pictures import trained_on_images
from runner.runs.evaluation import Evaluation, read_evaluation
from runner.runs.folder import RunFolder
from runner.runs.history import History
from runner.specs.frozen import thaw
from runner.specs.outputs import CardSpec

CARD_NAME = "README.md"
# Scoring comes after training, and rewrites what stands between these marks in the card of a run's final/.
ANSWERS_START = "<!-- answers -->"
ANSWERS_END = "<!-- end of answers -->"
LICENCE_KEYS = ("license", "license_name", "license_link")
ADAPTER_ADVICE = (
    "Merging it into a 16-bit base can round the training away. `espalier export` merges it, and checks that."
)


@dataclass(frozen=True)
class CardSubject:
    """Which of a run's models a card is about, and how it was exported. For final/, only `run` is needed."""

    run: RunFolder | None  # None for a model that came without its run
    step: int | None = None  # of a checkpoint
    dtype: str | None = None  # None for an adapter
    repo: str | None = None
    gguf: str | None = None  # the file's name
    projector: str | None = None  # the name of the GGUF file for images
    server_flags: tuple[str, ...] = ()  # that llama-server needs to see images as training did
    findings: tuple[str, ...] = ()  # of the checks against the trained model


def write_model_card(
    folder: Path, card: CardSpec, subject: CardSubject, *, code: str = "", fetch_licence: bool = True
) -> None:
    """Write the card of the model in `folder`. `code` is the example of its use.

    Without `fetch_licence` only a cached licence is taken, so that training does not wait for the hub.
    """
    is_adapter = (folder / "adapter_config.json").exists()
    metadata = _card_metadata(card, subject, is_adapter, _read_base_metadata(card, fetch=fetch_licence))
    kind = "Adapter" if is_adapter else "Model"
    origin = "trained" if subject.run else "exported"
    sections = {
        "Answers": _answers_section(card, subject),
        "Results": _results_section(card, subject),
        "Use": _usage_section(card, subject, is_adapter, code),
        "Check against the trained model": "\n".join(f"- {_one_line(finding)}" for finding in subject.findings),
    }
    if subject.run:
        settings = _redact(thaw(card.settings))
        sections["Settings"] = _code_block(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "yaml")
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {kind} {origin} with Espalier",
        _facts_list(card, subject, metadata),
    ]
    parts += [f"## {name}\n\n{text}" for name, text in sections.items() if text]
    (folder / CARD_NAME).write_text(printable("\n\n".join(parts)) + "\n", encoding="utf-8")


def update_model_card(run: RunFolder) -> None:
    """Rewrite the evaluation in the model card of the run's final/, between `ANSWERS_START` and `ANSWERS_END`.

    A card without those markers is left as it is.
    """
    file = run.final / CARD_NAME
    card = file.read_text(encoding="utf-8")
    before, _, rest = card.partition(ANSWERS_START)
    _, end, after = rest.partition(ANSWERS_END)
    if not end:
        return
    updated = before + printable(_format_evaluation(read_evaluation(run))) + after
    if updated != card:
        atomic_write(file, updated)


def _answers_section(card: CardSpec, subject: CardSubject) -> str:
    """Return the card's Markdown on the scores of the model's answers.

    It is empty except for a run's final model that answers prompts.
    """
    if subject.run is None or subject.step or not card.answers_prompts:
        return ""
    return _format_evaluation(read_evaluation(subject.run))


def _format_evaluation(evaluation: Evaluation | None) -> str:
    """Format the evaluation, or a note that there is none, as Markdown between `ANSWERS_START` and `ANSWERS_END`."""
    if evaluation is None:
        text = "Its answers have not been scored. `espalier compare` on its run does that."
        return f"{ANSWERS_START}\n{text}\n{ANSWERS_END}"

    signed = f"+z{evaluation.formats[evaluation.measure]}"
    gain, low, high = (format(value, signed) for value in evaluation.gain)
    net = format(evaluation.net_gain, signed)
    rows = []
    for key, title in evaluation.titles.items():
        spec = evaluation.formats[key]
        rows.append(f"| {_one_line(title)} | {evaluation.before[key]:{spec}} | {evaluation.after[key]:{spec}} |")
    lines = [
        f"| greedy answers to {evaluation.prompts} held-out prompts | start | this model |",
        "| --- | ---: | ---: |",
        *rows,
        "",
        f"The gain in {_one_line(evaluation.titles[evaluation.measure])} is {gain} "
        f"(95% interval: {low} to {high}), and {net} net of length.",
    ]
    if evaluation.forgetting is not None:
        lines.append(
            f"Forgetting, the KL from the start outside the task, is {evaluation.forgetting:.3f} nats a token, "
            f"against a limit of {evaluation.retain_limit:g}."
        )
    if evaluation.trained_on_rows:
        rows_seen = counted(evaluation.trained_on_rows, "scored row")
        lines.append(f"**These scores look better than they are:** earlier training saw {rows_seen}, or related ones.")
    if evaluation.flag:
        lines.append(f"**This model is flagged:** {_one_line(evaluation.flag)}.")
    return "\n".join([ANSWERS_START, "", *lines, "", ANSWERS_END])


def _card_metadata(card: CardSpec, subject: CardSubject, is_adapter: bool, base: dict[str, Any]) -> dict[str, Any]:
    """Return the card's YAML front matter, which the hub reads. `base` is that of the base model's card."""
    metadata: dict[str, Any] = {key: without_secrets(base[key]) for key in LICENCE_KEYS if key in base}
    if subject.gguf:
        metadata["library_name"] = "gguf"
    elif is_adapter:
        metadata["library_name"] = "peft"
    else:
        metadata["library_name"] = "transformers"
    if card.policy.scalar_head:
        metadata["pipeline_tag"] = "text-classification"
    elif subject.projector or (subject.run and trained_on_images(subject.run) and not subject.gguf):
        metadata["pipeline_tag"] = "image-text-to-text"
    else:
        metadata["pipeline_tag"] = "text-generation"
    metadata["tags"] = ["espalier"]

    base_name: str | None = card.policy.source.path
    if Path(card.policy.source.path).is_absolute():  # the hub rejects a card whose base is not a hub id
        base_name = base.get("base_model")
    if base_name:
        metadata["base_model"] = without_secrets(base_name)

    if subject.run:
        metadata["tags"].append(card.method_name)
        if hub_datasets := [path for path in card.data_paths if re.fullmatch(r"[\w.-]+/[\w.-]+", path)]:
            metadata["datasets"] = hub_datasets
    return metadata


def _read_base_metadata(card: CardSpec, *, fetch: bool) -> dict[str, Any]:
    """Return the front matter of the base model's card, or {} if it cannot be read. Only `fetch` allows a download."""
    from huggingface_hub import hf_hub_download

    path = card.policy.source.path
    revision = card.policy.source.revision
    # The hub's client has no one class for a missing file, a bad name and a failed connection.
    with suppress(Exception):
        is_local = Path(path).is_absolute()
        if is_local:
            file = Path(path, "README.md")
        else:
            file = Path(hf_hub_download(path, "README.md", revision=revision, local_files_only=not fetch))
        front_matter = file.read_text(encoding="utf-8").split("---\n")[1]
        metadata = dict(parse_yaml(front_matter, str(file)))
        if not is_local and "://" not in str(metadata.get("license_link", "://")):  # a file of the base's repository
            metadata["license_link"] = f"https://huggingface.co/{path}/blob/main/{metadata['license_link']}"
        return metadata
    return {}


def _facts_list(card: CardSpec, subject: CardSubject, metadata: dict[str, Any]) -> str:
    """Return the list that opens the card: the base model, its licence, the method, the data and the weights."""
    policy = card.policy
    facts = [f"Base model: {_code_span(policy.source.path)}"]
    if licence := metadata.get("license_name") or metadata.get("license"):
        facts.append(f"Licence of the base model: {_code_span(str(licence))}")
    else:
        facts.append("Licence of the base model: not known here; see its own card")
    if policy.source.init_from:
        facts.append(f"Continued from: {_code_span(policy.source.init_from)}")

    if subject.run:
        if policy.adapter.trains_base:
            tuning = "all weights trained"
        else:
            tuning = f"adapter {_code_span(policy.adapter.name)}"
        facts.append(f"Method: {_code_span(card.method_name)}, with {tuning}")
        facts.append(f"Data: {', '.join(_code_span(path) for path in card.data_paths)}")
        if trained_on_images(subject.run):
            tower = "trained" if policy.adapter.vision else "frozen"
            facts.append(f"Trained on images, with the vision tower and its projector {tower}")

    if subject.dtype:
        if policy.adapter.trains_base:
            merged = ""
        elif policy.quantization.format == "none":
            merged = ", merged into the base"
        else:
            merged = f", merged into the dequantized {policy.quantization.format} base that training saw"
        facts.append(f"Weights: {subject.dtype}{merged}")
    return "\n".join(f"- {fact}" for fact in facts)


def _results_section(card: CardSpec, subject: CardSubject) -> str:
    """Return the card's Markdown on the saved step: its training loss, and held-out metrics before and after training.

    It is empty for a model without a run.
    """
    if subject.run is None:
        return ""
    lines = subject.run.read_metrics()
    last_step = max((line["step"] for line in lines if "loss" in line), default=0)
    step = subject.step or History(card.stopping, lines).kept_step or last_step
    before = _metrics_at(lines, 0)
    after = _metrics_at(lines, step)

    text = f"The weights are those after step {step:,}."
    if after.get("loss") is not None:
        text += f" That step's training loss was {after['loss']:.4g}."

    rows = []
    for name, value in after.items():
        if name.startswith("eval/"):
            title = _code_span(name.removeprefix("eval/"))
            rows.append(f"| {title} | {_format_number(before.get(name))} | {_format_number(value)} |")
    if not rows:
        return f"{text} They were not evaluated on held-out rows."
    return "\n".join([text, "", "| held-out | before | after |", "| --- | ---: | ---: |", *rows])


def _metrics_at(lines: list[dict[str, Any]], step: int) -> dict[str, Any]:
    """Return the metrics that were logged at `step`, merged from all of its `lines`."""
    metrics = {}
    for line in lines:
        if line["step"] == step:
            metrics.update(line)
    return metrics


def _usage_section(card: CardSpec, subject: CardSubject, is_adapter: bool, code: str) -> str:
    """Return the card's Markdown on running the model: commands for a GGUF file, or `code` and advice on serving."""
    if subject.gguf:
        served = f"-m {subject.gguf}"
        if subject.repo:  # llama.cpp fetches the projector with it
            served = f"-hf {subject.repo}"
        elif subject.projector:
            served += f" --mmproj {subject.projector}"
        served = " ".join([served, *subject.server_flags])
        if arguments := without_secrets(thaw(card.template_arguments)):
            served += f" --chat-template-kwargs {shlex.quote(json.dumps(arguments))}"
        return _code_block(f"llama-server {served}\nollama create my-model -f Modelfile && ollama run my-model\n", "sh")

    if is_adapter:
        advice = ADAPTER_ADVICE
    else:  # a whole model that training saved is in fp32
        advice = serving_advice(subject.dtype or "fp32", subject.repo or ".")
    paragraphs = []
    if code:
        paragraphs.append(_code_block(code, "python"))
    if not card.policy.adapter.tunes_prompt:
        paragraphs.append(advice)
    return "\n\n".join(paragraphs)


def serving_advice(dtype: str, name: str) -> str:
    """Return a sentence or two on serving the full model `name` with vLLM, in the `dtype` of its weights."""
    command = shlex.join(["vllm", "serve", name, "--dtype", TORCH_NAMES[dtype]])
    if dtype != "fp32":
        return f"Serve it in {dtype}, as with `{command}`."
    return (
        f"Serve it in fp32, as with `{command}`. Without that flag a server rounds the weights to 16 bits, "
        "which can undo the training."
    )


def _redact(value: Any) -> Any:
    """Return a copy of JSON-like data without secrets, and with each local path cut down to its last part."""
    if isinstance(value, dict):
        return {_redact(name): _redact(without_secrets(item, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact(item) for item in value]
    if not isinstance(value, str):
        return value
    # Of a path, also after a reward's name as in judge:FILE, the last part stays.
    return re.sub(r"^((?!regex:)\w+:(?!//))?(?:file://)?[/~](?:.*/)?(?=.)", r"\1", without_secrets(value))


def _one_line(text: str) -> str:
    """Return the text on one line, without credentials."""
    return " ".join(without_credentials(text).splitlines())


def _format_number(value: float | None) -> str:
    """Format a metric to four significant digits, or as "" for None."""
    if value is None:
        return ""
    return f"{value:.4g}"


def _code_span(text: str) -> str:
    """Return the redacted text as a Markdown code span that the text cannot close."""
    text = " ".join(_redact(text).splitlines())
    if "`" not in text:
        return f"`{text}`"
    fence = _fence(text, min_length=1)
    return f"{fence} {text} {fence}"


def _code_block(text: str, language: str) -> str:
    """Return the text as a Markdown code block that the text cannot close."""
    fence = _fence(text, min_length=3)
    return f"{fence}{language}\n{text}{fence}"


def _fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, longest + 1)
