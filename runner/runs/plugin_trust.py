"""Decides whether a run's model can be used without importing its plugins."""

from runner.core.errors import Refusal
from runner.core.files import read_json
from runner.runs.opening import SavedModel


def check_without_plugins(saved: SavedModel) -> None:
    """Refuse an adapter whose base a plugin has changed. A whole model holds such changes in its weights."""
    run = saved.run
    if run is None or saved.policy.adapter.trains_base or not run.inputs_file.exists():
        return
    if read_json(run.inputs_file).get("plugins_change_model"):
        raise Refusal(
            f"A plugin of {run.path} changes the base model, and the adapter was trained on top of that change. "
            "Add --trust-code to import it."
        )
