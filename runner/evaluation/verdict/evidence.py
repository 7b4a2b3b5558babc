"""Says in plain sentences what a ranking rests on."""

from collections.abc import Sequence

from runner.config.credentials import without_secrets
from runner.core.python_inputs import display_name
from runner.evaluation.measures.answers import AnswerMeasurer
from runner.evaluation.measures.estimates import MEASURES, Estimate
from runner.evaluation.options import Task
from runner.evaluation.verdict.contestants import RankedModel
from runner.rewards.registry import RewardRegistry

# What forgetting was measured on, by the origin of its prompts.
FORGETTING_SOURCES = {
    "built-in": "its answers to {} built-in prompts",
    "retain.path": "its answers to {} prompts of retain.path",
    "samples": "{} of its own samples",
}
MIN_LENGTH_BIAS = 0.2  # how far from a coin's 50% the longer answer has to win for that to be a shortcut


def describe_evidence(
    by: str, runs: Sequence[RankedModel], measurer: AnswerMeasurer, task: Task | None, longer_wins: Estimate | None
) -> list[str]:
    """Return sentences that explain the ranking measure, the data's length bias and how forgetting was measured.

    `longer_wins` is the accuracy of always taking the longer answer for the better one.
    """
    sentences = [_describe_measure(by, runs[0], measurer, task)]
    if longer_wins is not None:
        sentence = (
            f'"The longer answer wins" would score {longer_wins.value:.0%} accuracy on the held-out rows, '
            "with length counted in tokens."
        )
        if abs(longer_wins.value - 0.5) >= MIN_LENGTH_BIAS:
            sentence += " Length tells their answers apart, so a high accuracy may be no more than that."
        sentences.append(sentence)
    return sentences + _describe_forgetting(runs)


def _describe_measure(by: str, model: RankedModel, measurer: AnswerMeasurer, task: Task | None) -> str:
    """Return a sentence on what the measure `by` was computed from."""
    if by not in model.per_prompt:
        return f"The evidence is the {MEASURES[by].title} on the data's own text, and not anything that a model wrote."

    opening = f"The evidence is each model's greedy answers to {len(model.per_prompt[by])} held-out prompts"
    if by == "reward":
        return without_secrets(f"{opening}, scored by {_describe_rewards(task)}.")
    if not (measurer.grader and measurer.grader.has_reward_model):
        return f"{opening}, scored by their overlap with the data's answers. Nothing checks their facts."

    weight = measurer.grader.preference_weight
    sentence = (
        f"{opening}, scored {1 - weight:.0%} by their match with the chosen answer, and {weight:.0%} by a word-level "
        "reward model of the data that leaves length out"
    )
    accuracy = measurer.reward_model_accuracy()
    if accuracy is not None:
        sentence += f", which picks the chosen answer in {accuracy:.0%} of held-out pairs"
    return f"{sentence}. Nothing else checks their facts."


def _describe_rewards(task: Task | None) -> str:
    """Return the names of the task's rewards as a phrase."""
    if task is None or not task.rewards:
        return "their task reward"
    registry = RewardRegistry()
    names = []
    for reward in task.rewards:
        if registry.judge_file(reward):
            names.append("a judge that compares each with the start's, in both orders")
        else:
            names.append(display_name(reward))
    return " and ".join(names)


def _describe_forgetting(runs: Sequence[RankedModel]) -> list[str]:
    """Return a sentence for each distinct way in which the runs' forgetting was measured, or could not be."""
    sentences = []
    for run in runs:
        if forgetting := run.scores.forgetting:
            source = FORGETTING_SOURCES[forgetting.origin].format(forgetting.prompts)
            sentences.append(
                f"Forgetting is the KL from the start on {source}, with retain.limit={run.retain_limit:g}."
            )
        elif run.start and run.entry and run.entry.scores and run.entry.scores.tokens:  # not of the first format
            sentences.append(
                "Forgetting was not measured, as the start's own samples hold no token beyond those of the task. "
                "Name prompts for it with retain.path or --retain."
            )
    return list(dict.fromkeys(sentences))
