"""Exports a trained model from Python, and has it answer prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.inference.summary import Summary


def export(run: str | Path, out: str | Path, **options: Any) -> None:
    """Write a run's model for transformers, vLLM or llama.cpp. The options are the verb's flags."""
    from runner.publishing import export as exporter

    exporter.export(Path(run), Path(out), **options)


def generate(run: str | Path, prompts: Sequence[Any], **options: Any) -> list[Any]:
    """Return a run's answer to each prompt, which is text or a list of turns.

    `images` are paths, URLs, bytes or PIL images for every prompt, or a list of them for each.
    With `samples` or `rewards`, return for each prompt the row that `generate_file` would write, as a dict.
    """
    from runner.inference import generate as generator

    is_single_prompt = isinstance(prompts, str) or any(isinstance(turn, dict) for turn in prompts)
    if is_single_prompt:
        prompts = [prompts]
    samples = options.pop("samples", None)
    rewards = options.pop("rewards", None) or ()
    timeout = options.pop("reward_timeout", None)
    if samples is not None or rewards or timeout is not None:
        return generator.sample(Path(run), prompts, samples=samples, rewards=rewards, reward_timeout=timeout, **options)
    return generator.generate(Path(run), prompts, **options)


def generate_file(run: str | Path, input: str | Path, output: str | Path, **options: Any) -> "Summary":
    """Write a run's answers to each prompt of a data file as JSON Lines, and return their counts and mean score."""
    from runner.inference import generate as generator

    return generator.generate_file(Path(run), str(input), Path(output), **options)


def chat(run: str | Path, **options: Any) -> None:
    """Hold a conversation with a run's model, on standard input and output."""
    from runner.inference import chat as conversation

    conversation.chat(Path(run), **options)
