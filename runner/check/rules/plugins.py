"""Rules on plugins. The validator has loaded them, so `config.plugins` holds their instances here."""

from collections.abc import Iterator

from runner.check.rules.base import rule
from runner.config.plugins import overrides
from runner.config.rule import Facts, Problem
from runner.config.schema import RunConfig
from runner.methods.registry import has_trl_trainer


def _plugins_with_hook(config: RunConfig, hook: str) -> list[str]:
    """Return the names of the plugins that define this hook."""
    return [type(plugin).__name__ for plugin in config.plugins if overrides(plugin, hook)]


@rule("plugin-trainer")
def plugin_trainer(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Two plugins supply a trainer class, or `engine=trl` has no trainer class for the method."""
    if config.engine.name != "trl":
        return
    suppliers = _plugins_with_hook(config, "trainer_class")
    if len(suppliers) > 1:
        yield Problem(f"{' and '.join(suppliers)} each supply a trainer class.", "remove all but one from plugins")
    if not (suppliers or config.engine.trainer_cls or has_trl_trainer(type(config.rl_method))):
        yield Problem(
            f"TRL has no trainer for rl_method={config.rl_method.name}, and no plugin supplies one.",
            "engine=packed, or engine.trainer_cls=FILE.py:CLASS with a subclass of one of TRL's trainers",
        )


@rule("plugin-needs-trl")
def plugin_needs_trl(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """A plugin supplies a trainer class, arguments or callbacks, which the packed engine would ignore."""
    if config.engine.name == "trl":
        return
    for plugin in config.plugins:
        # A plugin may bring one method in both forms: as a loss, and as a TRL trainer.
        has_own_loss = type(config.rl_method) in list(plugin.methods())
        hooks = [
            hook for hook in ("trainer_class", "trainer_arguments", "trainer_callbacks") if overrides(plugin, hook)
        ]
        if hooks and not has_own_loss:
            yield Problem(
                f"The plugin {type(plugin).__name__} defines {' and '.join(hooks)}, which only TRL's trainers use.",
                "engine=trl, or remove the plugin",
            )
