"""Defines the classes with which users extend a run, and loads and calls them.

Only a config that the user gave, and the workers that it starts, import a plugin.
"""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.rule import Rule
from runner.config.schema import RunConfig
from runner.config.storage import convert
from runner.core.errors import Refusal, RunFailed
from runner.core.python_inputs import is_stored_code
from runner.core.user_code import code_identity, load_object
from runner.methods.base import Method
from runner.methods.registry import METHODS

RewardFunction = Callable[..., Any]
RewardFactory = Callable[[str], RewardFunction]  # takes the text after the colon in `NAME:TEXT`


class Tracker:
    """The base class of metric loggers, which run on rank 0. One that raises is dropped, and training goes on."""

    @property
    def name(self) -> str:
        """Return the tracker's name for log messages, by default its class name."""
        return type(self).__name__

    def start(self, settings: dict[str, Any], folder: Path) -> None:
        """Called before the model loads, also when a run resumes. `settings` is the config, without credentials."""

    def log(self, line: dict[str, Any]) -> None:
        """Called with each line of metrics.jsonl: `step` and its finite values. After a crash, steps may repeat."""

    def finish(self, succeeded: bool) -> None:
        """Called when the run ends, however it does."""


@dataclass
class Plugin:
    """The base class of plugins. Subclass it as a dataclass, whose fields are its arguments, and override any hook."""

    def rules(self) -> Iterable[Rule]:
        """Return checks that run with the built-in ones."""
        return ()

    def methods(self) -> Iterable[type[Method]]:
        """Return objectives, each of which is chosen with `rl_method=NAME`."""
        return ()

    def rewards(self) -> Mapping[str, RewardFactory]:
        """Return reward factories by name. Each builds a reward function from the TEXT of `NAME:TEXT`."""
        return {}

    def trackers(self) -> Iterable[Tracker]:
        """Return trackers that receive the run's metrics. Called on the first process, after `setup`."""
        return ()

    def setup(self, config: RunConfig) -> None:
        """Called on every process, before the model loads."""

    def model_loaded(self, model: Any) -> None:
        """Called on every process, with each base model that the run loads, before its adapter."""

    def step_finished(self, line: dict[str, Any]) -> None:
        """Called on the first process, with each line of metrics.jsonl."""

    def saved(self, path: Path) -> None:
        """Called on the first process, once a checkpoint or final/ is complete."""

    def training_finished(self, result: dict[str, Any]) -> None:
        """Called on the first process, with what result.json is about to hold."""

    def trainer_class(self) -> type | None:
        """Return a class that `engine=trl` uses in place of the method's trainer."""
        return None

    def trainer_arguments(self) -> dict[str, Any]:
        """Return fields of the trainer's config, for `engine=trl`."""
        return {}

    def trainer_callbacks(self) -> list[Any]:
        """Return instances of transformers' TrainerCallback, for `engine=trl`."""
        return []


def overrides(plugin: Plugin, hook: str) -> bool:
    """True if the plugin's class overrides the method named `hook`."""
    return getattr(type(plugin), hook) is not getattr(Plugin, hook)


def plugin_arguments(plugin: Plugin) -> dict[str, Any]:
    """Return a plugin's fields as plain data, in which a Path is its text."""
    return json.loads(json.dumps(dataclasses.asdict(plugin), default=str))


def serialize_plugin(item: Any) -> dict[str, Any]:
    """Serialize an item of `plugins` to a dict of the class's `path` and its arguments, or refuse an invalid item."""
    if isinstance(item, Plugin):
        kind = type(item)
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            raise Refusal(f"Workers cannot import the plugin {kind.__name__}. Define it at the top of another module.")
        return {"path": f"{kind.__module__}:{kind.__qualname__}", **plugin_arguments(item)}
    if isinstance(item, str):
        return {"path": item}
    if not isinstance(item, dict) or not isinstance(item.get("path"), str):
        forms = "'plugins=[module.Class]' or 'plugins=[{path:module.Class,KEY:1}]'"
        raise Refusal(f"plugins holds {item!r}. Write {forms}.")
    return dict(item)


class Plugins:
    """A run's plugins: the methods and rewards that they add, and their hooks, called in the order listed."""

    def __init__(self, items: Sequence[Any] = ()) -> None:
        self.entries = [serialize_plugin(item) for item in items]
        self.instances = [_load_plugin(dict(entry), f"plugins.{index}") for index, entry in enumerate(self.entries)]

    @cached_property
    def methods(self) -> dict[str, type[Method]]:
        """Return the built-in methods and the plugins' by name, or refuse an invalid or duplicate one."""
        methods = dict(METHODS)
        for plugin in self.instances:
            for method in _call_hook(plugin, "methods", failure=Refusal):
                if not (isinstance(method, type) and issubclass(method, Method)):
                    raise Refusal(
                        f"{type(plugin).__name__}.methods must give subclasses of Method, and gave {method!r}."
                    )
                _check_is_dataclass(method)
                if not method.name or methods.setdefault(method.name, method) is not method:
                    raise Refusal(f"The method {method.__name__} needs a `name` of its own, and has {method.name!r}.")
        return methods

    def reward_factories(self, built_in: Mapping[str, RewardFactory]) -> dict[str, RewardFactory]:
        """Return the `built_in` reward factories merged with the plugins' by name, or refuse a duplicate name."""
        rewards = dict(built_in)
        for plugin in self.instances:
            for name, factory in _call_hook(plugin, "rewards", failure=Refusal).items():
                if name in rewards:
                    raise Refusal(
                        f"The plugin {type(plugin).__name__} adds a reward {name}, and that name is taken. Rename it "
                        "there and in rl_method.rewards. To go on from a run that used it, give that run as init_from."
                    )
                rewards[name] = factory
        return rewards

    def bind(self, config: RunConfig) -> RunConfig:
        """Return a copy of the config whose `rl_method` is the plugin's real class instead of a stored placeholder."""
        method = convert(dataclasses.asdict(config.rl_method), Method, "rl_method", self.methods)
        return dataclasses.replace(config, rl_method=method)

    def _call_all(self, hook: str, *arguments: Any) -> list[Any]:
        """Call a hook of every plugin, and return their results."""
        return [_call_hook(plugin, hook, *arguments) for plugin in self.instances]

    def setup(self, config: RunConfig) -> None:
        """Call each plugin's `setup` hook, before the model loads."""
        self._call_all("setup", config)

    def trackers(self) -> list[Tracker]:
        """Return the trackers of all plugins."""
        trackers = [tracker for given in self._call_all("trackers") for tracker in given]
        if other := next((tracker for tracker in trackers if not isinstance(tracker, Tracker)), None):
            raise Refusal(f"A plugin's trackers must give instances of runner.Tracker, and gave {other!r}.")
        return trackers

    @property
    def modifies_model(self) -> bool:
        """True if any plugin may change a base model when it loads."""
        return any(overrides(plugin, "model_loaded") for plugin in self.instances)

    def model_loaded(self, model: Any) -> None:
        """Call each plugin's `model_loaded` hook, which changes the model in place. Fail if one returns another."""
        if any(result is not None and result is not model for result in self._call_all("model_loaded", model)):
            raise RunFailed("A plugin's model_loaded returned a value, which is not used. Change the model in place.")

    def step_finished(self, line: dict[str, Any]) -> None:
        """Call each plugin's `step_finished` hook with a copy of a line of metrics.jsonl."""
        self._call_all("step_finished", dict(line))

    def saved(self, path: Path) -> None:
        """Call each plugin's `saved` hook with the path of a complete checkpoint or final/."""
        self._call_all("saved", path)

    def training_finished(self, result: dict[str, Any]) -> None:
        """Call each plugin's `training_finished` hook with the content of result.json, before it is written."""
        self._call_all("training_finished", result)

    def trainer_class(self) -> type | None:
        """Return a plugin's trainer class, or None. A rule allows one plugin at most to supply it."""
        return next(filter(None, self._call_all("trainer_class")), None)

    def trainer_arguments(self) -> dict[str, Any]:
        """Return the plugins' trainer arguments. A later plugin's value wins."""
        return {key: value for arguments in self._call_all("trainer_arguments") for key, value in arguments.items()}

    def trainer_callbacks(self) -> list[Any]:
        """Return the trainer callbacks of all plugins."""
        return [callback for callbacks in self._call_all("trainer_callbacks") for callback in callbacks]

    def identity(self) -> list[dict[str, Any]]:
        """Return, as JSON data, the arguments and source digest of each plugin that changes the model."""
        return [
            {**json.loads(json.dumps(entry, default=str)), "path": _class_identity(entry["path"], plugin)}
            for entry, plugin in zip(self.entries, self.instances, strict=True)
            if overrides(plugin, "model_loaded")
        ]


def _load_plugin(entry: dict[str, Any], key: str) -> Plugin:
    """Import the entry's class, and return an instance with its arguments. `key` names it in a refusal."""
    path = entry.pop("path")
    kind = load_object(path, "the plugin")
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise Refusal(f"The plugin {path} is not a subclass of runner.Plugin. Name the class, and derive it from that.")
    _check_is_dataclass(kind)
    if "path" in kind.__dataclass_fields__:
        raise Refusal(f"The plugin {path} has an argument called path, the key that names its class. Rename it.")
    try:
        return convert(entry, kind, key)
    except (TypeError, ValueError, NameError) as error:
        raise Refusal(f"The plugin {path} cannot be made from its arguments: {error}") from error


def _check_is_dataclass(kind: type) -> None:
    """Refuse a class that declares fields and lacks the @dataclass decorator."""
    if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
        raise Refusal(f"{kind.__name__} declares fields, which cannot be set unless it is marked with @dataclass.")


def _call_hook(plugin: Plugin, hook: str, *arguments: Any, failure: type[Exception] = RunFailed) -> Any:
    """Call a plugin's hook, and turn its error into a `failure` that names the plugin and the hook."""
    try:
        return getattr(plugin, hook)(*arguments)
    except (Refusal, RunFailed):
        raise
    except Exception as error:
        name = type(plugin).__name__
        raise failure(f"The plugin {name} raised {type(error).__name__} in {hook}: {error}") from error


def _class_identity(path: str, plugin: Plugin) -> list[str]:
    """Return the name of a plugin's class, and hashes of its code."""
    if is_stored_code(path):
        return code_identity(path)
    return [path, _source_digest(plugin)]


def _source_digest(plugin: Plugin) -> str:
    """Return a hash of the files that define the plugin's class and its bases."""
    digest = hashlib.sha256()
    for kind in type(plugin).__mro__:
        if issubclass(kind, Plugin) and kind is not Plugin:
            digest.update(Path(inspect.getfile(kind)).read_bytes())
    return digest.hexdigest()
