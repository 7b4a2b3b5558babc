"""Runs that exist only as their scores."""

from functools import cache
from pathlib import Path

from runner.config.schema import RunConfig
from runner.config.sections.train import TrainConfig
from runner.evaluation.entries import Entry
from runner.evaluation.measures.grader import Grader
from runner.evaluation.measures.scores import Answer, Forgetting, ModelScores, Question, RunScores, ScoredRow, Side
from runner.methods.registry import METHODS
from runner.runs.folder import RunFolder
from runner.specs.from_config import resolved_run

PROMPTS = 200
LIMIT = 0.4
RIGHT, WRONG = Answer("right", 2, True), Answer("wrong", 2, True)
LOOP, ENDLESS = Answer("no no no no", 5, True), Answer("and so on", 9, False)


def model_scores(wins, likelier=None, forgetting=None, miss=WRONG):
    """It answers right where it `wins`, and there the chosen answer is also the `likelier` one unless that is given."""

    def row(number, win):
        return ScoredRow(str(number), [Side(True, 1, 0, 0, 0), Side(False, 1, -1 if win else 1, 0, 0)])

    return ModelScores(
        {str(n): row(n, win) for n, win in enumerate(wins if likelier is None else likelier)},
        {str(n): RIGHT if win else miss for n, win in enumerate(wins)},
        None if forgetting is None else Forgetting(forgetting, LIMIT, "built-in", 48),
    )


@cache
def _run(method, rate, seed, init_from):
    config = RunConfig(rl_method=METHODS[method](), train=TrainConfig(lr=rate, seed=seed), init_from=init_from)
    return resolved_run(config)


def entry(method, rate, wins, *, seed=0, steps=10, init_from=None, forgetting=0.1, **more):
    """Its start gets every other prompt right."""
    run = _run(method, rate, seed, init_from)
    start = model_scores([n % 2 for n in range(len(wins))])
    questions = {str(n): Question(str(n), [RIGHT.text], [WRONG.text]) for n in range(len(wins))}
    trained = model_scores(wins, forgetting=forgetting, **more)
    scores = RunScores(trained, start, "base", "", questions, len(wins), [], Grader())
    name = f"{method}-{rate}+train.seed-{seed}"
    return Entry(name, RunFolder(Path(name)), run, {"steps": steps}, status="finished", scores=scores)
