"""`convert`: an experiment file for an Axolotl config, or for one of our runs."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from runner.check.validate import problems
from runner.config.experiments import experiment_of, experiment_text, read_yaml
from runner.config.rule import Facts
from runner.config.storage import load_config
from runner.core.errors import Refusal
from runner.migrate.axolotl import translate
from runner.migrate.translation import Translation


@dataclass(frozen=True)
class Converted:
    text: str  # the experiment file, which ends with all of this as comments
    lost: list[str]  # the settings that affect training and could not be kept
    notes: list[str]  # how a setting was kept, where that is not plain


def convert(path: Path, *, gpus: int | None = None) -> Converted:
    """`gpus` is how many Axolotl ran on, which its batch size depends on. None: as many as this machine has."""
    if gpus is not None and gpus < 1:
        raise Refusal("--gpus is the number of GPUs that Axolotl ran on, so 1 at least.")
    values = read_yaml(path := path.expanduser())
    if "format_version" in values:
        if gpus:
            raise Refusal(f"{path} is one of our runs, whose batch size does not depend on its GPUs. Remove --gpus.")
        return Converted(experiment_text(experiment_of(load_config(path))), [], [])
    if not values.get("base_model"):
        raise Refusal(f"{path} is not an Axolotl config: it has no base_model.")
    try:
        translation = translate(values, gpus, path.parent)
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from error
    _apply_rules(translation)
    lost, notes = (list(dict.fromkeys(lines)) for lines in (translation.lost, translation.notes))
    unneeded = [f"{', '.join(dict.fromkeys(keys))}: {why}." for why, keys in translation.not_needed.items()]
    comments = []
    for title, lines in (("Lost", lost), ("Notes", notes), ("Not needed here", unneeded)):
        wrapped = [textwrap.fill(line, 116, initial_indent="- ", subsequent_indent="  ") for line in lines]
        comments += [f"{title}:", *wrapped] if lines else []
    return Converted(experiment_text(experiment_of(translation.config), comments), lost, notes)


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
