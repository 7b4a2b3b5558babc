"""Answers from any language model that transformers and peft can run."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from runner.data.tokenizer import stop_token_ids
from runner.errors import Refusal

BATCH_TOKENS = 8192


def plain_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def virtual_tokens(model: Any) -> int:
    return getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", None) or 0


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    own = plain_model(model).generation_config.eos_token_id
    own = [] if own is None else [own] if isinstance(own, int) else own
    return list(dict.fromkeys([*stop_token_ids(tokenizer), *own]))


def answer(
    model: Any, tokenizer: Any, prompts: Sequence[list[int]], max_new_tokens: int, temperature: float = 0.0
) -> list[list[int]]:
    """Each prompt's continuation, with its stop token unless it was cut off."""
    stops = stop_ids(model, tokenizer)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    # A model's own file may ask for a repetition penalty or the like, which training never saw.
    plain_model(model).generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0], **sampling)
    context = getattr(plain_model(model).config.get_text_config(), "max_position_embeddings", None) or 2**31
    context -= virtual_tokens(model)

    answers: list[list[int]] = [[] for _ in prompts]
    waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]), reverse=True)
    while waiting:
        longest = len(prompts[waiting[0]])
        room = min(max_new_tokens, context - longest)
        if room < 1:
            raise Refusal(f"A prompt has {longest} tokens, and the model reads {context} at most. Shorten it.")
        # Padding would come between the virtual tokens and the prompt.
        size = 1 if virtual_tokens(model) or room < max_new_tokens else max(BATCH_TOKENS // (longest + room), 1)
        batch, waiting = waiting[:size], waiting[size:]
        ids = [[stops[0]] * (longest - len(prompts[index])) + prompts[index] for index in batch]
        mask = [[0] * (longest - len(prompts[index])) + [1] * len(prompts[index]) for index in batch]
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=room,
        )
        for index, new in zip(batch, output[:, longest:].tolist(), strict=True):
            answers[index] = new[: next((place + 1 for place, token in enumerate(new) if token in stops), None)]
    return answers
