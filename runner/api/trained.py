"""Exports a trained model from Python, and has it answer prompts."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.api.caller import restoring_process
from runner.api.inputs.staging import Callables, stored_entries
from runner.core.errors import Refusal, excerpt

if TYPE_CHECKING:
    from runner.inference.summary import Summary

Turns = Sequence[Mapping[str, Any]]  # a chat, as dicts with a `role` and a `content`
Prompts = str | Turns | Sequence[str | Turns]  # one prompt, or several


def export(
    run: str | Path,
    out: str | Path,
    *,
    format: str = "hf",
    dtype: str | None = None,
    quantize: str | None = None,
    llama_cpp: str | Path | Sequence[str | Path] = (),
    check: bool | None = None,
    check_only: bool = False,
    push: str | None = None,
    public: bool = False,
    trust_code: bool = False,
) -> None:
    """Write a run's model for transformers, vLLM or llama.cpp. The keywords are the flags of `espalier export`."""
    from runner.publishing import export as exporter

    with restoring_process():
        exporter.export(
            _model_path(run),
            Path(out),
            format=format,
            dtype=dtype,
            quantize=quantize,
            llama_cpp=llama_cpp,
            check=check,
            check_only=check_only,
            push=push,
            public=public,
            trust_code=trust_code,
        )


def generate(
    run: str | Path,
    prompts: Prompts,
    *,
    images: Any = None,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    samples: int | None = None,
    rewards: Callables | None = None,
    reward_timeout: float | None = None,
    trust_code: bool = False,
) -> list[Any]:
    """Return a run's answer to each prompt, which is text or a list of turns.

    `images` are paths, URLs, bytes or PIL images for every prompt, or a list of them for each.
    With `samples` or `rewards`, return for each prompt the row that `generate_file` would write, as a dict.
    """
    from runner.inference import generate as generator

    path = _model_path(run)
    listed: Sequence[Any] = prompts
    if isinstance(prompts, str) or any(isinstance(turn, dict) for turn in prompts):
        listed = [prompts]
    options: dict[str, Any] = {
        "images": images,
        "chat": chat,
        "system": system,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
        "trust_code": trust_code,
    }
    with restoring_process(), stored_entries(rewards, "reward") as entries:
        if samples is None and not entries and reward_timeout is None:
            return generator.generate(path, listed, **options)
        return generator.sample(
            path, listed, samples=samples, rewards=entries, reward_timeout=reward_timeout, **options
        )


def generate_file(
    run: str | Path,
    input: str | Path,
    output: str | Path,
    *,
    data: Mapping[str, Any] | None = None,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    samples: int | None = None,
    rewards: Callables | None = None,
    reward_timeout: float | None = None,
    trust_code: bool = False,
) -> "Summary":
    """Write a run's answers to each prompt of a data file as JSON Lines, and return their counts and mean score.

    `data` holds keys of the config's `data` section, which say how the file is read.
    """
    from runner.inference import generate as generator

    with restoring_process(), stored_entries(rewards, "reward") as entries:
        return generator.generate_file(
            _model_path(run),
            str(input),
            Path(output),
            data=data,
            chat=chat,
            system=system,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            samples=samples,
            rewards=entries,
            reward_timeout=reward_timeout,
            trust_code=trust_code,
        )


def chat(
    run: str | Path,
    *,
    tools: Callables = (),
    images: Any = None,
    system: str | None = None,
    max_new_tokens: int = 1024,
    temperature: float | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    trust_code: bool = False,
) -> None:
    """Hold a conversation with a run's model, on standard input and output. `images` go with the first turn."""
    from runner.inference import chat as conversation

    with restoring_process(), stored_entries(tools, "tool") as entries:
        conversation.chat(
            _model_path(run),
            tools=entries,
            images=images,
            system=system,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            trust_code=trust_code,
        )


def _model_path(run: object) -> Path:
    """Return the model to load as a path. Refuse anything else, such as the `best` of a race that chose no run."""
    if run is None:
        raise Refusal(
            "The model is None. A result's `best` is None if no run beats the model that it started from. "
            "Pass that model instead, or the `folder` of one of the result's rows."
        )
    if not isinstance(run, str | os.PathLike):
        raise Refusal(f"Name the model by its folder, such as a result's `output_dir` or `best`, not {excerpt(run)}.")
    return Path(run)
