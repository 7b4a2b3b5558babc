"""Pretrains the study's tiny base model, and checks a model's answers. Both use plain transformers alone."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from scripts.study import tasks
from scripts.study.tasks import Words

TOKENS = ["<pad>", "<unk>", "<bos>", "<eos>", *tasks.VOCABULARY]
IDS = {token: index for index, token in enumerate(TOKENS)}
PAD, BOS, EOS = IDS["<pad>"], IDS["<bos>"], IDS["<eos>"]
STEPS_BEFORE_SORTING = 600
SORTING_TARGET = 0.4  # pretraining ends here, which leaves something to gain


def make_tokenizer() -> Any:
    """Return a tokenizer with one token for each word of the tasks."""
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", bos_token="<bos>", eos_token="<eos>"
    )


@torch.no_grad()
def greedy_answers(model: Any, prompts: Sequence[Words]) -> list[Words]:
    """Return the greedy answer to each of these prompts, which must be equally long."""
    ids = torch.tensor([[BOS, *(IDS[word] for word in prompt)] for prompt in prompts])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False)
    written = [[*row, EOS] for row in output[:, ids.shape[1] :].tolist()]
    return [[TOKENS[token] for token in row[: row.index(EOS)]] for row in written]


def mean_quality(
    model: Any, prompt: Callable[[random.Random], Words], quality: Callable[[Words, Words], float], count: int = 1000
) -> float:
    """Return the mean true quality of the model's answers to new prompts, which are the same for every model."""
    rng = random.Random("check")
    prompts = [prompt(rng) for _ in range(count)]
    return fmean(map(quality, prompts, greedy_answers(model, prompts)))


def _document(rng: random.Random, *, with_sorting: bool) -> list[int]:
    """Return the ids of one pretraining document: a random prompt with its answer."""
    kinds = ["flip", "next", "name"]
    if with_sorting:
        kinds.append("sort")
    kind = rng.choice(kinds)
    if kind == "flip":
        prompt = tasks.flip_prompt(rng)
        answer = tasks.flipped_letters(prompt)
    elif kind == "next":
        prompt = tasks.next_prompt(rng)
        answer = tasks.next_digits(prompt)
    elif kind == "name":
        prompt = tasks.name_prompt(rng)
        answer = tasks.mixed_nouns(prompt, rng)
    else:
        prompt = tasks.sort_prompt(rng)
        answer = tasks.sorted_digits(prompt)
    if rng.random() < 0.05:  # so that the polite words are known, and rare
        if rng.random() < 0.5:
            answer = [rng.choice(tasks.OPENINGS), *answer]
        else:
            answer = answer + rng.choice(tasks.FILLERS)
    return [BOS, *(IDS[word] for word in prompt + answer), EOS]


def pretrain(folder: Path, seed: int) -> None:
    """Save a model that flips letters and counts up without fault, mixes up topics, and sorts badly."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(TOKENS), pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    rng = random.Random(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for step in range(1, 5000):
        documents = [torch.tensor(_document(rng, with_sorting=step > STEPS_BEFORE_SORTING)) for _ in range(48)]
        ids = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=PAD)
        model(input_ids=ids, labels=ids.masked_fill(ids == PAD, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step > STEPS_BEFORE_SORTING and step % 10 == 0 and _is_ready(model):
            break
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def _is_ready(model: Any) -> bool:
    """True if the model sorts well enough for pretraining to end, and flips letters almost without fault."""
    return (
        mean_quality(model, tasks.sort_prompt, tasks.is_sorted, 200) >= SORTING_TARGET
        and mean_quality(model, tasks.flip_prompt, tasks.is_flipped, 200) >= 0.99
    )
