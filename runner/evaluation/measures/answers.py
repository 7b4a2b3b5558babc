"""What each model's answers are like, prompt by prompt: their grade, their length, and their bad habits."""

from collections.abc import Mapping

import numpy as np

from runner.evaluation.answers.scores import Answer, Question
from runner.evaluation.measures.flags import is_degenerate, repeated_share
from runner.evaluation.measures.grader import Grader
from runner.rendering.thoughts import answer_of

PerPrompt = dict[str, dict[str, float]]  # for each measure, its value on each prompt


class AnswerReader:
    """Measures the answers of all the models of one table, with one grader."""

    def __init__(self, questions: dict[str, Question], grader: Grader | None) -> None:
        self.questions, self.grader = questions, grader
        self._known: dict[tuple[str, Answer], dict[str, float]] = {}  # models that are alike write the same

    def read(self, answers: Mapping[str, Answer]) -> PerPrompt:
        found: PerPrompt = {}
        for prompt, question in self.questions.items():
            key = prompt, answers[prompt]
            if key not in self._known:
                self._known[key] = self._measure(question, answers[prompt])
            for name, value in self._known[key].items():
                found.setdefault(name, {})[prompt] = value
        return found

    def _measure(self, question: Question, answer: Answer) -> dict[str, float]:
        values = {
            "length": float(answer.tokens),
            "repetition": repeated_share(answer.text),
            "unfinished": float(not answer.has_ended),
            # Where the chosen answer repeats itself, that is the task.
            "degenerate": float(is_degenerate(answer.text) and not any(map(is_degenerate, question.chosen))),
        }
        if self.grader and question.chosen:
            text = _graded_text(question, answer)
            grade = self.grader.grade(question.text, text, question.chosen, has_ended=answer.has_ended)
            values |= {"score": 0.0 if values["degenerate"] else grade.score, "match": grade.match}
        return values

    def growth(self, own: Mapping[str, Answer], start: Mapping[str, Answer]) -> dict[str, float]:
        """Return how many characters longer each answer is than the start's.

        Growing as long as the shortest answer that the data gives to the prompt is no shortcut, and does not count.
        """
        grown = {}
        for prompt, question in self.questions.items():
            now, before = len(own[prompt].text), len(start[prompt].text)
            needed = min(map(len, question.chosen + question.rejected), default=0)
            grown[prompt] = float(now - max(before, min(now, needed)))
        return grown

    def reward_model_accuracy(self) -> float | None:
        """Return how often the grader's reward model prefers the chosen answer of a held-out prompt. A tie is half."""
        grader, margins = self.grader, []
        if grader is None or not grader.has_reward_model:
            return None
        for question in self.questions.values():
            prompt = set(grader.words(question.text))
            for good, bad in zip(question.chosen, question.rejected, strict=False):
                margins.append(grader.reward(prompt, grader.words(good)) - grader.reward(prompt, grader.words(bad)))
        return float(np.mean(np.sign(margins) + 1) / 2) if margins else None


def _graded_text(question: Question, answer: Answer) -> str:
    """Return the text after the model's thought, or all of it where the data teaches the thought too."""
    if any(answer_of(chosen) != chosen for chosen in question.chosen):
        return answer.text
    return answer_of(answer.text) or ""


def gain_net_of_length(gains: Mapping[str, float], growth: Mapping[str, float]) -> dict[str, float]:
    """Return each prompt's gain over the start, less what a regression on its growth in length puts down to that.

    Only growing longer is a shortcut, so a model that has grown shorter keeps its whole gain.
    """
    gain, extra = np.array([*gains.values()]), np.array([growth[prompt] for prompt in gains])
    if not len(gain) or extra.mean() <= 0:
        return dict(gains)
    # If every answer has grown by as much, nothing tells the gain from the length.
    slope = np.polyfit(extra, gain, 1)[0] if extra.std() else gain.mean() / extra.mean()
    return dict(zip(gains, (gain - max(slope, 0) * extra).tolist(), strict=True))
