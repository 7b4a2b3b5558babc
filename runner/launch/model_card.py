"""Writes the model card of final/, which an engine cannot do itself because publishing is built on the engines."""

from pathlib import Path
from typing import Any

from runner.publishing.card.example import example_prompt, final_example_code
from runner.publishing.card.readme import CardSubject, write_model_card
from runner.rendering.renderer import Renderer
from runner.runs.folder import RunFolder, trained_on_chats
from runner.specs.run import ResolvedRun


def write_final_card(run: ResolvedRun, run_folder: RunFolder, folder: Path, model: Any, tokenizer: Any) -> None:
    """Write README.md into `folder`, which holds the saved model and is about to become the run's final/."""
    is_chat = bool(tokenizer.chat_template) and trained_on_chats(run.data, run_folder) is not False
    renderer = Renderer(tokenizer, run.data.rendering)
    prompt = example_prompt(run.data.system, is_chat=is_chat)
    code = final_example_code(model, folder, renderer, run.policy, run_folder, prompt=prompt)
    write_model_card(folder, run.card, CardSubject(run_folder), code=code, fetch_licence=False)
