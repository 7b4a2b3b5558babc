"""A quick way to run a LoRA layer with other adapters than its active ones, as every reference pass does."""

from typing import Any

from torch import nn


class StandIns(nn.Module):
    """A mixin for a LoRA layer, in which other adapters, or none, can stand in for the active ones.

    peft's own switches also walk each adapter's modules to set their modes and `requires_grad`. For a whole model that
    takes about a tenth of the host's time in a step.
    """

    stand_ins: list[str] | None = None

    @property
    def active_adapters(self) -> Any:
        """The names of the adapters that run. peft's `forward` reads them here too."""
        if self.stand_ins is not None:
            return self.stand_ins
        return super().active_adapters  # type: ignore[misc]

    def set_stand_ins(self, names: list[str] | None) -> None:
        """Run these adapters from now on: none for an empty list, and the active ones again for None."""
        vars(self)["stand_ins"] = names  # nn.Module's __setattr__ would take most of the time
