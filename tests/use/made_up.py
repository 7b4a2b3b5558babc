"""Runs that exist only as their scores."""

from pathlib import Path

from runner.config.schema import RunConfig
from runner.config.train import TrainConfig
from runner.methods.registry import METHODS
from runner.runs.folder import RunFolder
from runner.use.compare.entries import Entry
from runner.use.compare.scores import ModelScores, RunScores, ScoredRow, Side

PROMPTS = 200


def model_scores(wins, fall=0.0, drift=0.0, degenerate=0.0):
    def row(number, win):
        sides = [Side(True, 1, -fall, 0, drift), Side(False, 1, -fall - (1 if win else -1), 0, drift)]
        return ScoredRow(str(number), sides)

    return ModelScores({str(n): row(n, win) for n, win in enumerate(wins)}, degenerate=degenerate)


def entry(method, rate, wins, *, seed=0, steps=10, init_from=None, drift=0.1, **damage):
    """Its start gets every other prompt right."""
    config = RunConfig(rl_method=METHODS[method](), train=TrainConfig(lr=rate, seed=seed), init_from=init_from)
    start = model_scores([n % 2 for n in range(len(wins))])
    scores = RunScores(model_scores(wins, drift=drift, **damage), start, "base", "", {}, len(wins), [])
    name = f"{method}-{rate}+train.seed-{seed}"
    return Entry(name, RunFolder(Path(name)), config, {"steps": steps}, status="finished", scores=scores)
