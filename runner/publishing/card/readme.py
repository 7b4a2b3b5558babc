"""The README.md that goes with a trained model. It is published, so it holds no local path and no credential."""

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
from runner.core.files import atomic_write
from runner.core.redaction import without_credentials
from runner.models.base.files import TORCH_NAMES
from runner.runs.evaluation import Evaluation, read_evaluation
from runner.runs.folder import RunFolder
from runner.runs.history import History
from runner.specs.frozen import thaw
from runner.specs.outputs import CardSpec

CARD_NAME = "README.md"
# Scoring comes after training, and rewrites what stands between these marks in the card of a run's final/.
ANSWERS_START, ANSWERS_END = "<!-- answers -->", "<!-- end of answers -->"
LICENCE_KEYS = ("license", "license_name", "license_link")
ADAPTER_ADVICE = (
    "Merging it into a 16-bit base can round the training away. `python -m runner export` merges it, and checks that."
)


@dataclass(frozen=True)
class CardSubject:
    """Which of a run's models a card is about, and in which form. For final/, the run says it all."""

    run: RunFolder | None  # None for a model that came without its run
    step: int | None = None  # of a checkpoint
    dtype: str | None = None  # None for an adapter
    repo: str | None = None
    gguf: str | None = None  # the file's name
    findings: tuple[str, ...] = ()  # of the checks against the trained model


def write_model_card(
    folder: Path, card: CardSpec, about: CardSubject, *, code: str = "", fetch_licence: bool = True
) -> None:
    """Write the card of the model in `folder`. `code` is the example of its use.

    Without `fetch_licence` only a cached licence is taken, so that training does not wait for the hub.
    """
    is_adapter = (folder / "adapter_config.json").exists()
    header = _header(card, about, is_adapter, _base_header(card, fetch=fetch_licence))
    title = f"{'Adapter' if is_adapter else 'Model'} {'trained' if about.run else 'exported'} with Espalier"
    sections = {
        "Answers": _answers(card, about),
        "Results": _results(card, about),
        "Use": _usage(card, about, is_adapter, code),
        "Check against the trained model": "\n".join(f"- {_one_line(finding)}" for finding in about.findings),
    }
    if about.run:
        settings = _published(thaw(card.settings))
        sections["Settings"] = _block(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), "yaml")
    parts = [f"---\n{yaml.safe_dump(header)}---", f"# {title}", _facts(card, about, header)]
    parts += [f"## {name}\n\n{text}" for name, text in sections.items() if text]
    (folder / CARD_NAME).write_text(printable("\n\n".join(parts)) + "\n", encoding="utf-8")


def update_model_card(run: RunFolder) -> None:
    """Put the run's evaluation into the card of its final/. A card without the marks is left as it is."""
    file = run.final / CARD_NAME
    card = file.read_text(encoding="utf-8")
    before, _, rest = card.partition(ANSWERS_START)
    _, end, after = rest.partition(ANSWERS_END)
    if end and (updated := before + printable(_evaluation(read_evaluation(run))) + after) != card:
        atomic_write(file, updated)


def _answers(card: CardSpec, about: CardSubject) -> str:
    if about.run is None or about.step or not card.answers_prompts:
        return ""
    return _evaluation(read_evaluation(about.run))


def _evaluation(found: Evaluation | None) -> str:
    if found is None:
        text = "Its answers have not been scored. `python -m runner compare` on its run does that."
        return f"{ANSWERS_START}\n{text}\n{ANSWERS_END}"
    gain, low, high, net = (
        format(value, f"+z{found.formats[found.measure]}") for value in (*found.gain, found.net_gain)
    )
    rows = [
        f"| {_one_line(title)} | {found.before[key]:{found.formats[key]}} | {found.after[key]:{found.formats[key]}} |"
        for key, title in found.titles.items()
    ]
    lines = [
        f"| greedy answers to {found.prompts} held-out prompts | start | this model |",
        "| --- | ---: | ---: |",
        *rows,
        "",
        f"The gain in {_one_line(found.titles[found.measure])} is {gain} (95% interval: {low} to {high}), and "
        f"{net} net of length.",
    ]
    if found.forgetting is not None:
        lines.append(
            f"Forgetting, the KL from the start outside the task, is {found.forgetting:.3f} nats a token, against a "
            f"limit of {found.retain_limit:g}."
        )
    if found.flag:
        lines.append(f"**This model is flagged:** {_one_line(found.flag)}.")
    return "\n".join([ANSWERS_START, "", *lines, "", ANSWERS_END])


def _header(card: CardSpec, about: CardSubject, is_adapter: bool, base: dict[str, Any]) -> dict[str, Any]:
    header: dict[str, Any] = {key: without_secrets(base[key]) for key in LICENCE_KEYS if key in base}
    header["library_name"] = "gguf" if about.gguf else "peft" if is_adapter else "transformers"
    header["pipeline_tag"] = "text-classification" if card.policy.scalar_head else "text-generation"
    header["tags"] = ["espalier", *([card.method_name] if about.run else [])]
    # The hub rejects a card whose base is not a hub id.
    if name := base.get("base_model") if Path(card.policy.source.path).is_absolute() else card.policy.source.path:
        header["base_model"] = without_secrets(name)
    paths = card.data_paths if about.run else ()
    if datasets := [path for path in paths if re.fullmatch(r"[\w.-]+/[\w.-]+", path)]:
        header["datasets"] = datasets
    return header


def _base_header(card: CardSpec, *, fetch: bool) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    path, revision = card.policy.source.path, card.policy.source.revision
    # The hub's client has no one class for a missing file, a bad name and a failed connection.
    with suppress(Exception):
        is_local = Path(path).is_absolute()
        file = (
            Path(path, "README.md")
            if is_local
            else hf_hub_download(path, "README.md", revision=revision, local_files_only=not fetch)
        )
        header = dict(parse_yaml(Path(file).read_text(encoding="utf-8").split("---\n")[1], str(file)))
        if not is_local and "://" not in str(header.get("license_link", "://")):  # a file of the base's repository
            header["license_link"] = f"https://huggingface.co/{path}/blob/main/{header['license_link']}"
        return header
    return {}


def _facts(card: CardSpec, about: CardSubject, header: dict[str, Any]) -> str:
    licence = header.get("license_name") or header.get("license")
    facts = [
        f"Base model: {_code(card.policy.source.path)}",
        f"Licence of the base model: {_code(str(licence)) if licence else 'not known here; see its own card'}",
    ]
    if card.policy.source.init_from:
        facts.append(f"Continued from: {_code(card.policy.source.init_from)}")
    if about.run:
        tuning = (
            "all weights trained" if card.policy.adapter.trains_base else f"adapter {_code(card.policy.adapter.name)}"
        )
        facts.append(f"Method: {_code(card.method_name)}, with {tuning}")
        facts.append(f"Data: {', '.join(_code(path) for path in card.data_paths)}")
    if about.dtype:
        quantization = card.policy.quantization.format
        into = "the base" if quantization == "none" else f"the dequantized {quantization} base that training saw"
        facts.append(f"Weights: {about.dtype}{'' if card.policy.adapter.trains_base else f', merged into {into}'}")
    return "\n".join(f"- {fact}" for fact in facts)


def _results(card: CardSpec, about: CardSubject) -> str:
    """Return the step that the weights are of, with its loss and its evaluation beside the one before training."""
    if about.run is None:
        return ""
    lines = about.run.read_metrics()
    last_step = max((line["step"] for line in lines if "loss" in line), default=0)
    step = about.step or History(card.stopping, lines).kept_step or last_step
    before = {name: value for line in lines if line["step"] == 0 for name, value in line.items()}
    of_step = {name: value for line in lines if line["step"] == step for name, value in line.items()}
    text = f"The weights are those after step {step:,}."
    if of_step.get("loss") is not None:
        text += f" That step's training loss was {of_step['loss']:.4g}."
    rows = [
        f"| {_code(name.removeprefix('eval/'))} | {_number(before.get(name))} | {_number(value)} |"
        for name, value in of_step.items()
        if name.startswith("eval/")
    ]
    table = ["| held-out | before | after |", "| --- | ---: | ---: |", *rows]
    return "\n".join([text, "", *table]) if rows else f"{text} They were not evaluated on held-out rows."


def _usage(card: CardSpec, about: CardSubject, is_adapter: bool, code: str) -> str:
    if about.gguf:
        served = f"-hf {about.repo}" if about.repo else f"-m {about.gguf}"
        if arguments := without_secrets(thaw(card.template_arguments)):
            served += f" --chat-template-kwargs {shlex.quote(json.dumps(arguments))}"
        return _block(f"llama-server {served}\nollama create my-model -f Modelfile && ollama run my-model\n", "sh")
    example = [_block(code, "python")] if code else []
    # A whole model that training saved is in fp32.
    advice = ADAPTER_ADVICE if is_adapter else serving_advice(about.dtype or "fp32", about.repo or ".")
    return "\n\n".join([*example, "" if card.policy.adapter.tunes_prompt else advice]).strip()


def serving_advice(dtype: str, name: str) -> str:
    """Return how to serve a whole model whose weights are in `dtype`."""
    command = shlex.join(["vllm", "serve", name, "--dtype", TORCH_NAMES[dtype]])
    if dtype != "fp32":
        return f"Serve it in {dtype}, as with `{command}`."
    return (
        f"Serve it in fp32, as with `{command}`. Without that flag a server rounds the weights to 16 bits, "
        "which can undo the training."
    )


def _published(value: Any) -> Any:
    if isinstance(value, dict):
        return {_published(name): _published(without_secrets(item, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [_published(item) for item in value]
    if not isinstance(value, str):
        return value
    # Of a path, also after a reward's name as in judge:FILE, the last part stays.
    return re.sub(r"^((?!regex:)\w+:(?!//))?(?:file://)?[/~](?:.*/)?(?=.)", r"\1", without_secrets(value))


def _one_line(text: str) -> str:
    return " ".join(without_credentials(text).splitlines())


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _code(text: str) -> str:
    """A Markdown code span that its own text cannot close."""
    text = " ".join(_published(text).splitlines())
    fence = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
