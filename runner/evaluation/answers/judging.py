"""Has the user's judge compare each model's answers with the start's, and adds the outcome to the task reward."""

from collections.abc import Sequence
from dataclasses import replace

from runner.core.cache import default_cache_dir
from runner.evaluation.answers.scores import Answer, ModelScores, Question
from runner.evaluation.entries import Entry
from runner.evaluation.options import Task
from runner.rewards.judge.grading import ModelJudge
from runner.rewards.registry import RewardRegistry

DRAW = 0.5


def add_verdicts(entries: Sequence[Entry], task: Task | None) -> list[str]:
    """Add each judge's weighted win rate to the rewards in the entries' scores. Return notes for the reader.

    Runs with different starts all meet the first one's answers, so that their win rates can be compared.
    """
    questions: dict[str, Question] = {}
    baseline: dict[str, str] = {}
    models: list[ModelScores] = []
    for scores in (entry.scores for entry in entries):
        if scores and scores.start and any(question.columns for question in scores.questions.values()):
            models += [scores.trained, scores.start]
            questions = scores.questions | questions
            baseline = {prompt: _whole(answer) for prompt, answer in scores.start.answers.items()} | baseline
    if not (task and models):
        return []
    # An answer that several models give is judged once, and the start's own is a draw.
    written = dict.fromkeys((prompt, _whole(answer)) for model in models for prompt, answer in model.answers.items())
    contests = [(prompt, text) for prompt, text in written if text != baseline[prompt]]
    totals, notes = dict.fromkeys(written, 0.0), []
    for entry, weight in zip(task.rewards, task.weights, strict=True):
        if not (file := RewardRegistry().judge_file(entry)):
            continue
        cache_dir = next((each.run.cache_dir for each in entries if each.run), default_cache_dir())
        judge = ModelJudge(file, cache_dir)
        rows = [questions[prompt].columns for prompt, _ in contests]
        wins = dict(zip(contests, judge.prefer(rows, [(text, baseline[p]) for p, text in contests]), strict=True))
        outcomes = {key: wins.get(key, DRAW) for key in totals}
        totals = {key: totals[key] + weight * win for key, win in outcomes.items() if win is not None}
        if unread := sum(win is None for win in wins.values()):
            notes.append(f"{unread} of the judge's {len(wins)} comparisons could not be read, and are left out.")
    for model in models:
        _add_to_rewards(model, {prompt: totals.get((prompt, _whole(each))) for prompt, each in model.answers.items()})
    return notes


def _whole(answer: Answer) -> str:
    """With the tag that its prompt opened, by which the judge tells an unfinished thought from an answer."""
    return answer.opening + answer.text


def _add_to_rewards(model: ModelScores, judged: dict[str, float | None]) -> None:
    """Add to the first row of each prompt, which carries its reward. Without a verdict, the prompt has none."""
    seen = set()
    for key, row in model.rows.items():
        if row.prompt in judged and row.prompt not in seen:
            seen.add(row.prompt)
            total = judged[row.prompt]
            model.rows[key] = replace(row, reward=None if total is None else total + (row.reward or 0.0))
