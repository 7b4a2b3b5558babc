"""`convert`: writes the experiment file for a config of Axolotl, TRL or LLaMA-Factory, or for one of our runs.

People commit and share that file, so every credential is taken out of it.
"""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.check.validate import problems
from runner.config.composition.experiments import as_experiment, experiment_text, read_config_file
from runner.config.credentials import REDACTED, missing_credentials, redacted
from runner.config.peers import LLAMA_FACTORY, TRL, config_owner
from runner.config.rule import Facts
from runner.config.storage import changed_settings, load_config
from runner.core.console import printable
from runner.core.errors import Refusal
from runner.core.redaction import CREDENTIAL, KEY, redact_url, without_credentials
from runner.core.urls import is_url
from runner.migrate.axolotl.translate import translate_axolotl
from runner.migrate.llamafactory.translate import translate_llamafactory
from runner.migrate.translation import Translation
from runner.migrate.trl.translate import translate_trl

_URL_IN_TEXT = re.compile(r"""(?<![\w+])[\w+]+://[^\s"\\<>]+""")
# A prompt is trained on, so it loses only what is plainly secret. `?q=cats` and `token=x` are ordinary text there.
_SECRET_PARAMETER = re.compile(r"(?:^|&)[\w.-]*(?:sig|signature|token|key|secret|password|credential|auth)=", re.I)
_SECRET_VALUE = re.compile(r"^(?=\D*\d)[\w+/=.-]{12,}")
_COMMENT = textwrap.TextWrapper(
    116, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
)


@dataclass(frozen=True)
class Converted:
    """An experiment file, and what its user has to know."""

    text: str  # the experiment file, which ends with all of this as comments
    lost: list[str]  # the settings that affect training and could not be kept
    notes: list[str]  # the credentials to put back, and how a setting was kept where that is not plain


def convert(path: Path, *, gpus: int | None = None, method: str | None = None) -> Converted:
    """Return the experiment file for the config at `path`.

    `gpus` is how many the other tool ran on, which its batch size depends on. The default is as many as this machine
    has. `method` is the command of TRL that the config is for, if its keys do not tell.
    """
    if gpus is not None and gpus < 1:
        raise Refusal("--gpus is the number of GPUs that the config ran on, so 1 at least.")
    path = path.expanduser()
    values = read_config_file(path)
    peer = config_owner(values)
    if method and peer != TRL:
        raise Refusal(f"--method is for a config of TRL, which does not name its method. Remove it for {path}.")
    if "format_version" in values:
        if gpus:
            raise Refusal(f"{path} is one of our runs, whose batch size does not depend on its GPUs. Remove --gpus.")
        return _render(Translation(load_config(path)))
    if peer is None:
        raise Refusal(
            f"{path} is not a config of Axolotl, TRL or LLaMA-Factory: it has no base_model and no model_name_or_path."
        )

    try:
        if peer == TRL:
            translation = translate_trl(values, gpus, path, method)
        elif peer == LLAMA_FACTORY:
            translation = translate_llamafactory(values, gpus, path.parent)
        else:
            translation = translate_axolotl(values, gpus, path.parent)
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from error
    _apply_rules(translation)
    return _render(translation)


def _render(translation: Translation) -> Converted:
    """Return the experiment file's text with its warnings and notes, free of credentials and control characters."""
    redaction = _redact_settings(changed_settings(translation.config))
    put_back = [
        f"{key}: A credential was left out. Put it back in the place of {REDACTED}, or give the whole value on the "
        "command line."
        for key in redaction.keys
    ]
    lost_text = [
        f"{key}: A credential in this text was left out. If it belongs there, put it back in the place of {REDACTED}."
        for key in redaction.text_keys
    ]
    lost = _printable_remarks(translation.lost) + _as_single_lines(lost_text)
    put_back = _as_single_lines(put_back)
    notes = _printable_remarks(translation.notes)
    unneeded = [f"{', '.join(dict.fromkeys(keys))}: {why}." for why, keys in translation.not_needed.items()]

    sections = {"Lost": lost, "To put back": put_back, "Notes": notes, "Not needed here": _printable_remarks(unneeded)}
    comments = []
    for title, lines in sections.items():
        if lines:
            comments += [f"{title}:", *map(_COMMENT.fill, lines)]
    return Converted(experiment_text(as_experiment(redaction.settings), comments), lost, put_back + notes)


def _printable_remarks(remarks: list[str]) -> list[str]:
    """Return the distinct remarks, each on one line and without credentials or control characters."""
    return _as_single_lines([without_credentials(remark) for remark in remarks])


def _as_single_lines(remarks: list[str]) -> list[str]:
    """Return the distinct remarks, each on one line and without control characters."""
    return list(dict.fromkeys(printable(remark).replace("\n", "\\n") for remark in remarks))


def _apply_rules(translation: Translation) -> None:
    """Run the rules on the translated config: reset the keys that it would ignore, and record refusals as lost.

    The peers accept keys that have no effect, and we do not.
    """
    for _, problem in problems(translation.config, Facts()):
        if key := problem.ignored_key:
            translation.reset(key)
            why = problem.reason.removeprefix(f"{key} has ").rstrip(".")
            translation.not_needed.setdefault(why, []).append(translation.origins.get(key, key))
    for rule, problem in problems(translation.config, Facts()):
        if not rule.warns and rule.name not in translation.noted_rules:
            translation.lost.append(f"The run would be refused. {problem.reason} Fix: {problem.fix}")


@dataclass
class Redaction:
    """Settings without their credentials, and where those were."""

    settings: dict[str, Any] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # that hold REDACTED, and that a run refuses until it is replaced
    text_keys: list[str] = field(default_factory=list)  # of prompts that hold it, which a run would train on


def _redact_settings(settings: dict[str, Any]) -> Redaction:
    """Return nested settings with REDACTED in the place of each credential, and the keys where that stands."""
    settings = redacted(settings)
    redaction = Redaction(keys=missing_credentials(settings))
    redaction.settings = _redact_texts(settings, "", redaction)
    return redaction


def _redact_texts(value: Any, key: str, redaction: Redaction) -> Any:
    """Return a value without the credentials in its free text, and list in `redaction` the keys that had any."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _redact_texts(item, f"{prefix}{name}", redaction) for name, item in value.items()}
    if isinstance(value, list):
        return [_redact_texts(item, f"{prefix}{index}", redaction) for index, item in enumerate(value)]
    if not isinstance(value, str) or not value:
        return value
    if value == REDACTED or (REDACTED in value and is_url(value)):  # `redacted` has dealt with it
        return value

    if CREDENTIAL.search(key.rpartition(".")[2]):
        text = REDACTED
    else:
        text = KEY.sub(_redact_key, _URL_IN_TEXT.sub(_redact_url, value))
    if text != value:
        redaction.text_keys.append(key)
    return text


def _redact_url(match: re.Match[str]) -> str:
    """Return a URL in a prompt without its login, and without its query if that is plainly secret."""
    return redact_url(match[0], REDACTED, is_secret=lambda query: _SECRET_PARAMETER.search(query) is not None)


def _redact_key(match: re.Match[str]) -> str:
    """Return a NAME=VALUE in a prompt without its value, if that looks like a secret."""
    return match[1] + _SECRET_VALUE.sub(REDACTED, match[0][len(match[1]) :])
