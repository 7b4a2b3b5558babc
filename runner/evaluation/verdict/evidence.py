"""Says in plain sentences what a ranking rests on."""

from collections.abc import Sequence

from runner.config.credentials import without_secrets
from runner.evaluation.measures.answers import AnswerReader
from runner.evaluation.measures.estimates import MEASURES
from runner.evaluation.options import Task
from runner.evaluation.verdict.contestants import Line
from runner.rewards.registry import RewardRegistry

RETAINED_ON = {
    "built-in": "its answers to {} built-in prompts",
    "retain.path": "its answers to {} prompts of retain.path",
    "samples": "{} of its own samples",
}
TELLING_LENGTH = 0.2  # how far from a coin's 50% the longer answer has to win for that to be a shortcut


def describe_evidence(
    by: str, runs: Sequence[Line], reader: AnswerReader, task: Task | None, longer_wins: float | None
) -> list[str]:
    sentences = [_ranked_on(by, runs[0], reader, task)]
    if longer_wins is not None:
        sentence = f'"The longer answer wins" would score {longer_wins:.0%} accuracy on the held-out rows.'
        if abs(longer_wins - 0.5) >= TELLING_LENGTH:
            sentence += " Length tells their answers apart, so a high accuracy may be no more than that."
        sentences.append(sentence)
    return sentences + _forgetting(runs)


def _ranked_on(by: str, line: Line, reader: AnswerReader, task: Task | None) -> str:
    if by not in line.per_prompt:
        return f"The evidence is the {MEASURES[by].title} on the data's own text, and not anything that a model wrote."
    opening = f"The evidence is each model's greedy answers to {len(line.per_prompt[by])} held-out prompts"
    if by == "reward":
        registry, entries = RewardRegistry(), task.rewards if task else []
        names = [
            "a judge that compares each with the start's, in both orders" if registry.judge_file(entry) else entry
            for entry in entries
        ]
        return without_secrets(f"{opening}, scored by {' and '.join(names) or 'their task reward'}.")
    if not (reader.grader and reader.grader.has_reward_model):
        return f"{opening}, scored by their overlap with the data's answers. Nothing checks their facts."
    weight, accuracy = reader.grader.preference_weight, reader.reward_model_accuracy()
    checked = "" if accuracy is None else f", which picks the chosen answer in {accuracy:.0%} of held-out pairs"
    return (
        f"{opening}, scored {1 - weight:.0%} by their match with the chosen answer, and {weight:.0%} by a word-level "
        f"reward model of the data that leaves length out{checked}. Nothing else checks their facts."
    )


def _forgetting(runs: Sequence[Line]) -> list[str]:
    sentences = []
    for line in runs:
        if forgetting := line.scores.forgetting:
            where = RETAINED_ON[forgetting.origin].format(forgetting.prompts)
            sentences.append(
                f"Forgetting is the KL from the start on {where}, with retain.limit={line.retain_limit:g}."
            )
        elif line.start and line.entry and line.entry.scores and line.entry.scores.tokens:  # not of the first format
            sentences.append(
                "Forgetting was not measured, as the start's own samples hold no token beyond those of the task. "
                "Name prompts for it with retain.path or --retain."
            )
    return list(dict.fromkeys(sentences))
