"""`convert`: an experiment file for an Axolotl config, or for one of our runs."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from runner.check.validate import problems
from runner.config.composition.experiments import as_experiment, experiment_text, read_config_file
from runner.config.credentials import REDACTED
from runner.config.rule import Facts
from runner.config.storage import changed_settings, load_config
from runner.core.console import printable
from runner.core.errors import Refusal
from runner.core.redaction import without_credentials
from runner.migrate.axolotl import translate
from runner.migrate.credentials import redact
from runner.migrate.translation import Translation

_COMMENT = textwrap.TextWrapper(
    116, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
)


@dataclass(frozen=True)
class Converted:
    text: str  # the experiment file, which ends with all of this as comments
    lost: list[str]  # the settings that affect training and could not be kept
    notes: list[str]  # the credentials to put back, and how a setting was kept where that is not plain


def convert(path: Path, *, gpus: int | None = None) -> Converted:
    """`gpus` is how many Axolotl ran on, which its batch size depends on. None: as many as this machine has."""
    if gpus is not None and gpus < 1:
        raise Refusal("--gpus is the number of GPUs that Axolotl ran on, so 1 at least.")
    values = read_config_file(path := path.expanduser())
    if "format_version" in values:
        if gpus:
            raise Refusal(f"{path} is one of our runs, whose batch size does not depend on its GPUs. Remove --gpus.")
        return _written(Translation(load_config(path)))
    if not values.get("base_model"):
        raise Refusal(f"{path} is not an Axolotl config: it has no base_model.")
    try:
        translation = translate(values, gpus, path.parent)
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from error
    _apply_rules(translation)
    return _written(translation)


def _written(translation: Translation) -> Converted:
    """Return the file and its remarks, none of which holds a credential or a control character."""
    redaction = redact(changed_settings(translation.config))
    put_back = [
        f"{key}: A credential was left out. Put it back in the place of {REDACTED}, or give the whole value on the "
        "command line."
        for key in redaction.keys
    ]
    lost_text = [
        f"{key}: A credential in this text was left out. If it belongs there, put it back in the place of {REDACTED}."
        for key in redaction.text_keys
    ]
    lost = _shown_lines(translation.lost) + _one_line_each(lost_text)
    put_back, notes = _one_line_each(put_back), _shown_lines(translation.notes)
    unneeded = [f"{', '.join(dict.fromkeys(keys))}: {why}." for why, keys in translation.not_needed.items()]
    sections = {"Lost": lost, "To put back": put_back, "Notes": notes, "Not needed here": _shown_lines(unneeded)}
    comments = []
    for title, lines in sections.items():
        if lines:
            comments += [f"{title}:", *map(_COMMENT.fill, lines)]
    return Converted(experiment_text(as_experiment(redaction.settings), comments), lost, put_back + notes)


def _shown_lines(remarks: list[str]) -> list[str]:
    """Return remarks that may quote the config as they can be printed."""
    return _one_line_each([without_credentials(remark) for remark in remarks])


def _one_line_each(remarks: list[str]) -> list[str]:
    return list(dict.fromkeys(printable(remark).replace("\n", "\\n") for remark in remarks))


def _apply_rules(translation: Translation) -> None:
    """Axolotl accepts keys that it ignores, so these go. Whatever else our rules refuse cannot be honoured."""
    for _, problem in problems(translation.config, Facts()):
        if key := problem.ignored_key:
            translation.reset(key)
            why = problem.reason.removeprefix(f"{key} has ").rstrip(".")
            translation.not_needed.setdefault(why, []).append(translation.origins.get(key, key))
    for rule, problem in problems(translation.config, Facts()):
        if not rule.warns:
            translation.lost.append(f"The run would be refused. {problem.reason} Fix: {problem.fix}")
