"""Turns the entries of `rl_method.rewards` into functions with TRL's signature, whose results are checked."""

import inspect
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.config.plugins import Plugins, RewardFunction
from runner.core.errors import Refusal, RowError, RunFailed, did_you_mean
from runner.core.python_inputs import is_stored_code
from runner.core.urls import looks_like_hub_id
from runner.core.user_code import absolute_code_path, accepted_arguments, load_object
from runner.models.base.files import HubUnreachable, read_model_config
from runner.rendering.messages import TextOrDicts
from runner.rewards.builtin import BUILT_IN, VERBATIM, Regex
from runner.rewards.column_checks import ColumnCheck, Row
from runner.rewards.images import image_paths
from runner.rewards.judge.grading import ModelJudge, check_image_count
from runner.rollout.event_loops import run_coroutine
from runner.rollout.image_columns import IMAGE_COLUMNS
from runner.rollout.limits import call_with_timeout
from runner.runs.opening import SavedModel, open_classifier, open_model
from runner.specs.rollout import RewardSpec

if TYPE_CHECKING:
    import torch

    from runner.rewards.classifier import Classifier
    from runner.rewards.reward_model import PackedRewardModel

_MAX_PROMPT_SHAPES = 32  # sequences of roles that are tried on a reward model's chat template


class CheckedReward:
    """A reward function with a time limit, whose failures and malformed results end the run with a message."""

    def __init__(
        self,
        name: str,
        function: RewardFunction,
        timeout: float | None = None,
        *,
        reads_last_turn: bool = False,
        is_users_code: bool = True,
    ) -> None:
        """Wrap `function`. With `reads_last_turn`, it gets only the raw last turn of an episode with tools.

        Images are decoded only for a function that `is_users_code`. The others open what they need themselves.
        """
        self.__name__ = name
        self.function = function
        self.timeout = timeout
        self.reads_last_turn = reads_last_turn
        self.is_users_code = is_users_code

    def _call(self, arguments: dict[str, Any]) -> Any:
        """Call the function with the arguments that it accepts, and wait for it if it is async."""
        try:
            result = self.function(**accepted_arguments(self.function, arguments))
            if inspect.iscoroutine(result):
                return run_coroutine(result)
            return result
        except Exception as error:
            raise RunFailed(f"The reward {self.__name__} raised {type(error).__name__}: {error}") from error

    def __call__(self, **arguments: Any) -> list[float | None]:
        """Return one number for each completion, or None where this reward does not apply."""
        what = f"The reward {self.__name__}"
        result = call_with_timeout(self.timeout, lambda: self._call(arguments), what, "rl_method.reward_timeout")
        return validate_reward_values(self.__name__, result, len(arguments["completions"]))


@dataclass(frozen=True)
class RewardSet:
    """The loaded rewards of a run or a comparison."""

    functions: tuple[CheckedReward, ...] = ()
    # Whether a completion is shown with the tags that its prompt opened for it, such as a chat template's <think>.
    sees_opened_tags: bool = True


def validate_reward_values(name: str, result: Any, count: int) -> list[float | None]:
    """Convert a reward's result to a list of `count` values, each finite or None, or raise RunFailed."""
    try:
        if isinstance(result, str | Mapping):
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError) as error:
        raise RunFailed(
            f"The reward {name} must return a list of numbers or None, and returned {result!r:.200}."
        ) from error
    if len(values) != count:
        raise RunFailed(f"The reward {name} returned {len(values)} values for {count} completions.")
    if any(value is not None and not math.isfinite(value) for value in values):
        raise RunFailed(f"The reward {name} returned NaN or infinity. Return None where it does not apply.")
    return values


@dataclass(frozen=True)
class ModelEntry:
    """An entry that names a reward model, as in `FOLDER`, `owner/name` or either with `:LABEL`."""

    path: str
    label: str | None
    is_folder: bool

    def open(self) -> SavedModel:
        """Return the `SavedModel` that the entry names, without weights. Refuse one that is not a reward model."""
        path = self.path
        if self.is_folder:
            saved = open_model(self.path, "rl_method.rewards")
            if saved.run or saved.adapter:
                if not saved.scalar_head:
                    raise Refusal(f"The reward {self.path} is not a reward model. Train one with rl_method=reward.")
                return saved
            path = str(saved.path)
        try:
            stored = read_model_config(path, None)
        except HubUnreachable as error:
            raise HubUnreachable(
                f"The reward {path} is not a folder, and could not be fetched from the hub "
                f"({type(error.__cause__).__name__}). Check its spelling, your login and your connection."
            ) from error
        if "ForSequenceClassification" not in f"{stored.get('architectures')} {stored.get('auto_map')}":
            raise Refusal(
                f"The reward {self.path} is not a reward model. Name a sequence classifier, or train one with "
                "rl_method=reward."
            )
        return open_classifier(path)


class RewardRegistry:
    """Resolves entries, each of which names a built-in reward, a plugin's, a function, or a reward model."""

    def __init__(self, plugins: Plugins | None = None) -> None:
        self.plugins = plugins or Plugins()
        self.factories = self.plugins.reward_factories(BUILT_IN)

    def _is_registered(self, entry: str) -> bool:
        """True if the entry names a built-in reward or a plugin's."""
        return entry.partition(":")[0] in self.factories

    def model_entry(self, entry: str) -> ModelEntry | None:
        """Parse an entry that names a reward model, or return None for any other. Nothing is opened or fetched."""
        if self._is_registered(entry) or is_stored_code(entry):
            return None
        # Unlike pathlib, os.path takes a text of any length.
        if os.path.isdir(os.path.expanduser(entry)):  # noqa: PTH111, PTH112
            return ModelEntry(entry, None, is_folder=True)

        path = entry
        label = ""
        if ":" in entry:
            path, _, label = entry.rpartition(":")
        # Without a config.json, the folder is the package in package:function.
        if os.path.isfile(os.path.expanduser(f"{path}/config.json")):  # noqa: PTH111, PTH113
            return ModelEntry(path, label or None, is_folder=True)
        if looks_like_hub_id(path) and ".py" not in path.lower():
            return ModelEntry(path, label or None, is_folder=os.path.isdir(path))  # noqa: PTH112
        return None

    def judge_file(self, entry: str) -> str:
        """Return the file of an entry that names the judge, and else an empty string."""
        name, _, file = entry.partition(":")
        if self.factories.get(name) is ModelJudge:
            return file
        return ""

    def is_code(self, entry: str) -> bool:
        """True if the entry needs the user's trust: it is code, or a judge's file, which can send secrets anywhere."""
        return bool(self.judge_file(entry)) or not (self._is_registered(entry) or self.model_entry(entry))

    def absolute_entry(self, entry: str) -> str:
        """Return the entry with any local path in it made absolute."""
        if file := self.judge_file(entry):
            return f"judge:{Path(file).expanduser().resolve()}"
        model = self.model_entry(entry)
        if model and model.is_folder:
            return str(Path(model.path).expanduser().resolve()) + entry.removeprefix(model.path)
        return absolute_code_path(entry)

    def open_scorers(self, entries: Sequence[str], trust_remote_code: bool) -> list["PackedRewardModel | Classifier"]:
        """Open and return the reward models among the entries, without loading their weights."""
        scorers = []
        for model in filter(None, map(self.model_entry, entries)):
            from runner.rewards.reward_model import open_scorer

            scorers.append(open_scorer(model.open(), model.label, self.plugins, trust_remote_code))
        return scorers

    def _build_function(self, entry: str, spec: RewardSpec) -> RewardFunction:
        """Build or import the reward function of an entry that is not a reward model, or refuse the entry."""
        name, _, argument = entry.partition(":")
        if self.factories.get(name) is ModelJudge:
            return ModelJudge(argument, spec.cache_dir, show_thoughts=spec.verbatim)
        if spec.verbatim and name in VERBATIM:
            return VERBATIM[name](argument)
        if name in self.factories:
            return self.factories[name](argument)
        is_unknown = ("." not in entry and ":" not in entry) or ("/" in entry and ".py" not in entry.lower())
        if is_unknown and not is_stored_code(entry):
            raise Refusal(
                f"The reward {entry} is not built in, not a function, not a folder and not a hub id."
                f"{did_you_mean(name, self.factories)} The built-in ones are {', '.join(self.factories)}; "
                "give a function as package.module.name or file.py:name."
            )
        function = load_object(entry, "the reward")
        if not callable(function):
            raise Refusal(f"The reward {entry} is not a function.")
        return function

    def check(self, spec: RewardSpec, rows: Iterable[Row], key: str) -> list["PackedRewardModel | Classifier"]:
        """Refuse, before any weights load, a reward that cannot be found or cannot read these rows.

        `key` is the setting or flag that gave the entries. Return the reward models among them.
        """
        entries = spec.entries
        functions = {entry: self._build_function(entry, spec) for entry in entries if not self.model_entry(entry)}
        prompts: dict[tuple[str, ...], TextOrDicts] = {}  # one for each sequence of roles
        most_images: TextOrDicts = []  # the prompt that has them

        def rows_noting_prompts() -> Iterator[Row]:
            """Yield the rows, and keep the first prompt of each sequence of roles and the one with the most images."""
            nonlocal most_images
            for row in rows:
                prompt = row["prompt"]
                if len(prompts) < _MAX_PROMPT_SHAPES:
                    roles: tuple[str, ...] = ()
                    if not isinstance(prompt, str):
                        roles = tuple(turn["role"] for turn in prompt)
                    prompts.setdefault(roles, prompt)
                if paths := image_paths(prompt):
                    if len(paths) > len(image_paths(most_images)):
                        most_images = prompt
                    row = {**dict.fromkeys(IMAGE_COLUMNS), **row}  # rewards get both, whatever the data calls them
                yield row

        ColumnCheck(entries, key)(functions, rows_noting_prompts())
        if any(isinstance(function, ModelJudge) for function in functions.values()):
            try:
                check_image_count(most_images)
            except RowError as error:
                raise Refusal(f"The judge cannot grade these rows: {error}. Remove such rows.") from None

        scorers = self.open_scorers(entries, spec.trust_remote_code)
        for scorer in scorers:
            from runner.rewards.reward_model import check_images, check_prompts

            if most_images:
                check_images(scorer, most_images)
            check_prompts(scorer, prompts.values())
        return scorers

    def names(self, entries: Sequence[str]) -> list[str]:
        """Return a short and distinct name for each entry, for the metrics."""
        names: list[str] = []
        for entry in entries:
            if self._is_registered(entry):
                name = entry.partition(":")[0]
            elif self.model_entry(entry):
                name = "reward_model"
            else:
                name = re.split("[.:]", entry)[-1]
            if name in names:
                name = f"{name}_{len(names) + 1}"
            names.append(name)
        return names

    def load(self, spec: RewardSpec, device: "torch.device") -> RewardSet:
        """Return the rewards, ready to be called. Reward models are loaded on `device`."""
        rewards = []
        for entry, name in zip(spec.entries, self.names(spec.entries), strict=True):
            if model := self.model_entry(entry):
                function = self._load_model(model, spec, device)
            else:
                function = self._build_function(entry, spec)
            reads_last_turn = isinstance(function, Regex) and not spec.verbatim
            is_users_code = not model and entry.partition(":")[0] not in BUILT_IN
            rewards.append(
                CheckedReward(
                    name, function, spec.timeout, reads_last_turn=reads_last_turn, is_users_code=is_users_code
                )
            )
        return RewardSet(tuple(rewards), sees_opened_tags=not spec.verbatim)

    def _load_model(self, model: ModelEntry, spec: RewardSpec, device: "torch.device") -> RewardFunction:
        """Load a reward model's weights, and return it as a reward function."""
        import torch

        from runner.rewards.reward_model import RewardModel, open_scorer

        saved = model.open()
        with torch.random.fork_rng(devices=[]):  # building a model draws from the run's generator
            scorer = open_scorer(saved, model.label, self.plugins, spec.trust_remote_code)
            scorer.load(device, spec.compute_dtype)
        return RewardModel(scorer, show_thoughts=spec.verbatim)
