"""An Espalier plugin with a method, a reward, a rule and hooks. It imports no torch, so validation stays quick."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import Facts, Loss, Method, Plugin, Problem, Rule, RunConfig, Scores, option
from runner.methods.pairs import pair_metrics

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Hinge(Method):
    """DPO's rewards under a hinge loss: a pair stops counting once it is ahead by `margin`."""

    name: str = "hinge"
    lr_adapter: float = option(2e-5, above=0, below=1)
    beta: float = option(0.1, above=0)
    margin: float = option(1.0, above=0)

    @property
    def uses_reference(self) -> bool:
        return True

    def loss(self, scores: Mapping[str, Scores], statistic: Tensor | None) -> Loss:
        chosen, rejected = scores["chosen"], scores["rejected"]
        chosen_reward = self.beta * chosen.log_ratio
        rejected_reward = self.beta * rejected.log_ratio
        losses = (self.margin - (chosen_reward - rejected_reward)).relu()
        return Loss({"rows": losses.sum()}, pair_metrics(chosen, rejected, chosen_reward, rejected_reward))


def distinct_tokens(argument: str) -> Callable[..., list[float]]:
    """Return a reward that pays the share of a completion's tokens that are not repeats."""
    return lambda completion_ids, **_: [len(set(ids)) / len(ids) for ids in completion_ids]


def hinge_out_of_reach(config: RunConfig, facts: Facts) -> Iterator[Problem]:
    """The margin is too large for beta, so that no pair could reach it."""
    method = config.rl_method
    if isinstance(method, Hinge) and method.margin / method.beta > 1000:
        yield Problem(
            "A pair would need a log-ratio above 1000 to reach the margin.",
            f"rl_method.margin={method.beta * 10:g}",
        )


@dataclass
class Example(Plugin):
    """Also keeps a journal.txt in the run folder, with the loss of every `every`th step and what was saved."""

    every: int = option(10, at_least=1)

    def methods(self) -> list[type[Method]]:
        return [Hinge]

    def rewards(self) -> dict[str, Any]:
        return {"distinct_tokens": distinct_tokens}

    def rules(self) -> list[Rule]:
        return [Rule("hinge-out-of-reach", hinge_out_of_reach, warns=False)]

    def setup(self, config: RunConfig) -> None:
        self._journal = Path(str(config.output_dir)) / "journal.txt"

    def step_finished(self, line: dict[str, Any]) -> None:
        if "loss" in line and line["step"] % self.every == 0:
            self._note(f"step {line['step']}: loss {line['loss']:.4f}")

    def saved(self, path: Path) -> None:
        self._note(f"saved {path.name}")

    def training_finished(self, result: dict[str, Any]) -> None:
        self._note(f"{result['status']} after {result['steps']} steps")

    def _note(self, text: str) -> None:
        """Append a line to the journal."""
        with self._journal.open("a", encoding="utf-8") as file:
            print(text, file=file)
