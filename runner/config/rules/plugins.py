"""Rules on plugins. The validator has loaded them, so `config.plugins` holds their instances here."""

from collections.abc import Iterator

from runner.config.rules.base import Facts, Problem, rule
from runner.config.schema import RunConfig
from runner.methods.registry import METHODS
from runner.plugins import overrides


def _supplying(config: RunConfig, *hooks: str) -> list[str]:
    return [type(plugin).__name__ for plugin in config.plugins if any(overrides(plugin, hook) for hook in hooks)]


@rule("plugin-trainer")
def plugin_trainer(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """Two plugins supply a trainer class, or a plugin's method runs on `engine=trl` without one."""
    if config.engine.name != "trl":
        return
    suppliers = _supplying(config, "trainer_class")
    if len(suppliers) > 1:
        yield Problem(f"{' and '.join(suppliers)} each supply a trainer class.", "remove all but one from plugins")
    if not suppliers and config.rl_method.name not in METHODS:
        yield Problem(
            f"TRL has no trainer for rl_method={config.rl_method.name}, and no plugin supplies one.", "engine=packed"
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
