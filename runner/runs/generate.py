"""`generate`: answers prompts with a run's model."""

import logging
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from runner.config.data import DEMO
from runner.config.schema import RunConfig
from runner.errors import Refusal
from runner.runs.console import logging_to, quiet_libraries
from runner.runs.opening import open_finished

log = logging.getLogger(__name__)


def generate(
    path: Path,
    prompts: Sequence[str],
    *,
    chat: bool | None = None,
    system: str | None = None,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int | None = None,
    trust_code: bool = False,
) -> list[str]:
    """With `chat` left open, the chat template is applied if it was in training."""
    if max_new_tokens < 1 or not 0 <= temperature < math.inf:
        raise Refusal("--max-new-tokens must be at least 1, and --temperature at least 0.")
    if seed is not None and not (temperature and 0 <= seed < 2**32):
        raise Refusal("--seed needs a --temperature above 0, and a value from 0 to 2^32 - 1.")
    if not all(prompt.strip() for prompt in prompts):
        raise Refusal("A prompt is empty. Give the model some text to answer.")
    _, config = open_finished(path, trust_code=trust_code)
    if config.rl_method.scalar_head:
        raise Refusal(f"{path} is a reward model, which scores text and writes none. Name a run of another method.")

    with logging_to(), redirect_stdout(sys.stderr):  # standard output carries the answers only
        quiet_libraries()
        import torch

        from runner.runs.answering import answer, stop_ids
        from runner.runs.trained import TrainedRun

        run = TrainedRun.open(path, trust_code=trust_code)
        tokenizer = run.tokenizer()
        if chat is None:
            chat = system is not None or (bool(tokenizer.chat_template) and _trained_on_chats(config))
        if system is not None and not chat:
            raise Refusal("--system is a turn of a chat. Remove it, or remove --no-chat.")
        if chat and not tokenizer.chat_template:
            raise Refusal("This model has no chat template. Remove --chat and --system.")
        encoded = [_encode(tokenizer, prompt, system, chat=chat) for prompt in prompts]
        model = run.load_trained()
        if seed is None:
            torch.seed()  # loading has set the run's
        else:
            torch.manual_seed(seed)
        answers = answer(model, tokenizer, encoded, max_new_tokens, temperature)
        if any(ids[-1] not in stop_ids(model, tokenizer) for ids in answers):
            log.warning("An answer was cut off. --max-new-tokens is %d.", max_new_tokens)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]


def _trained_on_chats(config: RunConfig) -> bool:
    """Asks the training data where that is at hand. Most data are chats."""
    from runner.data.records import Tally
    from runner.data.sources import Source

    spec = config.data.sources[0]
    if config.rl_method.row_kind == "text" or spec.as_chat is not None:
        return bool(spec.as_chat)
    if spec.path != DEMO and not Path(spec.path).is_absolute():
        return True
    try:
        examples = Source(spec, config.data, config.rl_method.row_kind).examples(True, Tally())
        return next((isinstance(example.prompt, list) for _, example in examples if example.prompt), True)
    except Refusal:
        log.warning("The run's data is not here, so the prompt is taken as a chat. For plain text, add --no-chat.")
        return True


def _encode(tokenizer: Any, prompt: str, system: str | None, *, chat: bool) -> list[int]:
    from runner.data.tokenizer import leading_ids

    if not chat:
        ids, leading = tokenizer(prompt, add_special_tokens=False)["input_ids"], leading_ids(tokenizer)
        return ids if ids[: len(leading)] == leading else leading + ids
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": prompt})
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except Exception as error:  # a template is a program, and can raise anything
        raise Refusal(f"The chat template rejects the prompt ({error}). Remove --system, or add --no-chat.") from error
    return tokenizer(text, add_special_tokens=False)["input_ids"]
