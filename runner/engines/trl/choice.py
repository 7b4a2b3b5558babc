"""Chooses and checks the trainer class and the config class of a run."""

import dataclasses
import importlib
import warnings
from dataclasses import dataclass
from typing import Any

from runner.core.errors import Refusal
from runner.core.user_code import load_object
from runner.engines.trl.recipes import FAMILIES, Family, Recipe, nearest_recipe
from runner.methods.base import Method
from runner.methods.orpo import ORPO
from runner.methods.registry import has_trl_trainer

# The engine supplies rows, tokens and evaluation, so these would never run.
UNCALLED_METHODS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_batch_samples",
    "evaluate",
    "evaluation_loop",
    "tokenize_row",
    "_prepare_dataset",
    "_get_train_sampler",
    "_tokenize_prompts",
)


class Unsupported(Refusal):
    """A refusal whose reason and fix are kept apart, so that a rule can report it too."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(f"{reason}\n  Fix: {fix}")
        self.reason = reason
        self.fix = fix


@dataclass(frozen=True)
class Choice:
    """The trainer class and config class chosen for a run, and the recipe that gives their arguments."""

    recipe: Recipe
    trainer_class: Any
    config_class: Any

    @property
    def fields(self) -> dict[str, dataclasses.Field[Any]]:
        """Return the arguments of the config class, by name."""
        return {field.name: field for field in dataclasses.fields(self.config_class) if field.init}


def trl_class(family: Family, role: str) -> Any:
    """Import and return a family's class. `role` is "Trainer" or "Config"."""
    with warnings.catch_warnings(action="ignore"):  # importing trl.experimental warns
        return getattr(importlib.import_module(family.module), family.name + role)


def choose_trainer(method: Method, path: str | None, from_plugin: type | None) -> Choice:
    """Return the trainer class, config class and recipe for `method`, or raise `Unsupported`.

    The trainer is the class at `path`, or a plugin's, or else TRL's.
    """
    custom = _custom_class(path, from_plugin)
    if custom is None and not has_trl_trainer(type(method)):
        raise Unsupported(
            f"TRL has no trainer for rl_method={method.name}.",
            "engine=packed, or engine.trainer_cls=FILE.py:CLASS with a subclass of one of TRL's trainers",
        )
    if isinstance(method, ORPO) and not method.nll_on_prompt:
        raise Unsupported(
            "TRL's ORPO always has the prompt in its NLL.", "engine=packed, or rl_method.nll_on_prompt=true"
        )
    recipe = nearest_recipe(method) or _infer_recipe(method, custom)
    stock = trl_class(recipe.family, "Trainer")
    if custom is not None:
        _check_subclass(custom, stock, method.name)
    return Choice(recipe, custom or stock, trl_class(recipe.family, "Config"))


def _custom_class(path: str | None, from_plugin: type | None) -> Any:
    """Return the trainer class that `engine.trainer_cls` or a plugin gives, or None.

    Raise `Unsupported` if both give one, or if `path` does not lead to a class.
    """
    if path is None:
        return from_plugin
    if from_plugin is not None:
        raise Unsupported(
            f"A plugin supplies the trainer {from_plugin.__name__}, and engine.trainer_cls names another.",
            "engine.trainer_cls=null, or remove the plugin",
        )
    try:
        found = load_object(path, "the trainer class")
    except Refusal as error:
        raise Unsupported(str(error), "correct engine.trainer_cls, or set it to null") from error
    if not isinstance(found, type):
        raise Unsupported(f"engine.trainer_cls={path} is not a class.", "name a subclass of one of TRL's trainers")
    return found


def _infer_recipe(method: Method, custom: type) -> Recipe:
    """Infer the recipe for a plugin's method from the TRL trainer that `custom` extends, or raise `Unsupported`.

    The recipe passes on the method's keys that the trainer's config class also has.
    """
    families = [family for family in FAMILIES.values() if method.row_kind in family.row_kinds]
    for family in families:
        if issubclass(custom, trl_class(family, "Trainer")):
            trl_keys = {field.name for field in dataclasses.fields(trl_class(family, "Config"))}
            return Recipe(family, tuple(field.name for field in dataclasses.fields(method) if field.name in trl_keys))
    raise Unsupported(
        f"{custom.__name__} extends none of TRL's trainers for the rows of rl_method={method.name}.",
        f"derive it from {' or '.join(f'{family.name}Trainer' for family in families)}",
    )


def _check_subclass(custom: type, stock: type, method: str) -> None:
    """Refuse a custom trainer that does not extend `stock`, or that overrides a method that is never called."""
    if not issubclass(custom, stock):
        raise Unsupported(
            f"{custom.__name__} is not a {stock.__name__}, which rl_method={method} runs on.",
            f"derive it from {stock.__module__}.{stock.__name__}, or set the rl_method that it is for",
        )
    for name in UNCALLED_METHODS:
        if getattr(custom, name, None) is not getattr(stock, name, None):
            raise Unsupported(
                f"{custom.__name__}.{name} would never run: the engine supplies the rows, their tokens and evaluation.",
                "remove that method, and shape the rows with the data.* keys",
            )
