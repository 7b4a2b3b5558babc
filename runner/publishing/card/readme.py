"""The README.md that goes with a trained model. It is published, so it holds no local path and no credential."""

import dataclasses
import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.config.credentials import without_secrets
from runner.config.schema import RunConfig
from runner.config.storage import changed_settings, walk
from runner.core.bounded_yaml import parse_yaml
from runner.core.console import printable
from runner.core.files import atomic_write
from runner.core.redaction import without_credentials
from runner.models.base.files import TORCH_NAMES
from runner.runs.evaluation import Evaluation, read_evaluation
from runner.runs.folder import RunFolder
from runner.runs.result import summarize

CARD_NAME = "README.md"
# Scoring comes after training, and rewrites what stands between these marks in the card of a run's final/.
ANSWERS_START, ANSWERS_END = "<!-- answers -->", "<!-- end of answers -->"
LICENCE_KEYS = ("license", "license_name", "license_link")
# They shape every run, so they are shown at their defaults too.
ALWAYS_SHOWN = (
    *(f"rl_method.{name}" for name in ("beta", "gamma", "loss_type", "num_generations", "temperature")),
    "train.batch_size",
    "train.lr",
    "train.schedule",
    "train.optimizer",
    "train.seed",
    "data.max_length",
)
ADAPTER_ADVICE = (
    "Merging it into a 16-bit base can round the training away. `python -m runner export` merges it, and checks that."
)
SAID_ELSEWHERE = ("model.path", "data.path", "init_from", "rl_method.lr_full", "rl_method.lr_adapter")


@dataclass(frozen=True)
class Export:
    """What `export` knows beyond the run's config."""

    run: RunFolder | None  # None for a model that came without its run
    step: int | None = None  # of a checkpoint
    dtype: str | None = None  # None for an adapter
    repo: str | None = None
    gguf: str | None = None  # the file's name
    findings: tuple[str, ...] = ()  # of the checks against the trained model


def write_model_card(folder: Path, config: RunConfig, export: Export | None = None, *, code: str = "") -> None:
    """Write the card of an export, or without `export` that of a run's final/. `code` is the example of its use.

    Training does not wait for the hub, and takes a licence that is cached.
    """
    about = export or Export(RunFolder(Path(str(config.output_dir))))
    is_adapter = (folder / "adapter_config.json").exists()
    header = _header(config, about, is_adapter, _base_header(config, fetch=export is not None))
    title = f"{'Adapter' if is_adapter else 'Model'} {'trained' if about.run else 'exported'} with Espalier"
    sections = {
        "Answers": _answers(config, about),
        "Results": _results(config, about),
        "Use": _usage(config, about, is_adapter, code),
        "Check against the trained model": "\n".join(f"- {_one_line(finding)}" for finding in about.findings),
        "Settings": _block(yaml.safe_dump(_settings(config), sort_keys=False, allow_unicode=True), "yaml")
        if about.run
        else "",
    }
    parts = [f"---\n{yaml.safe_dump(header)}---", f"# {title}", _facts(config, about, header)]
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


def _answers(config: RunConfig, about: Export) -> str:
    if about.run is None or about.step or config.rl_method.row_kind == "text" or config.rl_method.scalar_head:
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


def _header(config: RunConfig, about: Export, is_adapter: bool, base: dict[str, Any]) -> dict[str, Any]:
    header: dict[str, Any] = {key: without_secrets(base[key]) for key in LICENCE_KEYS if key in base}
    header["library_name"] = "gguf" if about.gguf else "peft" if is_adapter else "transformers"
    header["pipeline_tag"] = "text-classification" if config.rl_method.scalar_head else "text-generation"
    header["tags"] = ["espalier", *([config.rl_method.name] if about.run else [])]
    # The hub rejects a card whose base is not a hub id.
    if name := base.get("base_model") if Path(config.model.path).is_absolute() else config.model.path:
        header["base_model"] = without_secrets(name)
    paths = [source.path for source in config.data.sources] if about.run else []
    if datasets := [path for path in paths if re.fullmatch(r"[\w.-]+/[\w.-]+", path)]:
        header["datasets"] = datasets
    return header


def _base_header(config: RunConfig, *, fetch: bool) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    path, revision = config.model.path, config.model.revision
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


def _facts(config: RunConfig, about: Export, header: dict[str, Any]) -> str:
    licence = header.get("license_name") or header.get("license")
    facts = [
        f"Base model: {_code(config.model.path)}",
        f"Licence of the base model: {_code(str(licence)) if licence else 'not known here; see its own card'}",
    ]
    if config.init_from:
        facts.append(f"Continued from: {_code(config.init_from)}")
    if about.run:
        tuning = "all weights trained" if config.adapter.trains_base else f"adapter {_code(config.adapter.name)}"
        facts.append(f"Method: {_code(config.rl_method.name)}, with {tuning}")
        facts.append(f"Data: {', '.join(_code(source.path) for source in config.data.sources)}")
    if about.dtype:
        quantization = config.adapter.base_quantization
        into = "the base" if quantization == "none" else f"the dequantized {quantization} base that training saw"
        facts.append(f"Weights: {about.dtype}{'' if config.adapter.trains_base else f', merged into {into}'}")
    return "\n".join(f"- {fact}" for fact in facts)


def _results(config: RunConfig, about: Export) -> str:
    if about.run is None:
        return ""
    stored = about.run.read_run()
    result = summarize(about.run, "finished", stopping=stored.steps.stopping, world_size=stored.hardware.world_size)
    lines = about.run.read_metrics()
    step = about.step or result.get("best_step") or result["steps"]
    of_step = {name: value for line in lines if line["step"] == step for name, value in line.items()}
    text = f"The weights are those after step {step:,}."
    if of_step.get("loss") is not None:
        text += f" That step's training loss was {of_step['loss']:.4g}."
    rows = [
        f"| {_code(name.removeprefix('eval/'))} | {_number(result['eval_before'].get(name))} | {_number(value)} |"
        for name, value in of_step.items()
        if name.startswith("eval/")
    ]
    table = ["| held-out | before | after |", "| --- | ---: | ---: |", *rows]
    return "\n".join([text, "", *table]) if rows else f"{text} They were not evaluated on held-out rows."


def _usage(config: RunConfig, about: Export, is_adapter: bool, code: str) -> str:
    if about.gguf:
        served = f"-hf {about.repo}" if about.repo else f"-m {about.gguf}"
        if arguments := without_secrets(config.data.chat_template_kwargs):
            served += f" --chat-template-kwargs {shlex.quote(json.dumps(arguments))}"
        return _block(f"llama-server {served}\nollama create my-model -f Modelfile && ollama run my-model\n", "sh")
    example = [_block(code, "python")] if code else []
    # A whole model that training saved is in fp32.
    advice = ADAPTER_ADVICE if is_adapter else serving_advice(about.dtype or "fp32", about.repo or ".")
    return "\n\n".join([*example, "" if config.adapter.tunes_prompt else advice]).strip()


def serving_advice(dtype: str, name: str) -> str:
    """Return how to serve a whole model whose weights are in `dtype`."""
    command = shlex.join(["vllm", "serve", name, "--dtype", TORCH_NAMES[dtype]])
    if dtype != "fp32":
        return f"Serve it in {dtype}, as with `{command}`."
    return (
        f"Serve it in fp32, as with `{command}`. Without that flag a server rounds the weights to 16 bits, "
        "which can undo the training."
    )


def _settings(config: RunConfig) -> dict[str, Any]:
    """What shaped the weights: the main keys, and whatever else is not at its default."""
    shown = [*ALWAYS_SHOWN, "train.epochs" if config.train.max_steps is None else "train.max_steps"]
    shown += ["adapter.r", "adapter.alpha"] if config.adapter.is_lora else []
    changed, settings = changed_settings(config), dict[str, Any]()
    incidental = tuple(f"{key}." for key, field, _ in walk(config) if field.metadata.get("incidental"))
    for key, _, value in walk(config):
        section, _, name = key.rpartition(".")
        if (
            dataclasses.is_dataclass(value)
            or "." in section
            or key in SAID_ELSEWHERE
            or f"{key}.".startswith(incidental)
        ):
            continue
        own = changed.get(section, {}) if section else changed
        if name in own or key in shown:
            (settings.setdefault(section, {}) if section else settings)[name] = own.get(name, value)
    return _published(settings)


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
