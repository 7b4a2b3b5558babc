"""Tiny tokenizers, configs and files for the data tests."""

import json
import random
import string
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from runner.config.schema import RunConfig
from runner.config.sections.compat import CompatConfig
from runner.config.sections.data import DataConfig
from runner.config.sections.train import TrainConfig
from runner.data.prepare import prepare
from runner.methods.base import Method
from runner.specs.from_config import data_spec

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CONTROL = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
CORPUS = ["The capital of France is Paris. What is the answer to the question?\n\nuser assistant system hello"] * 4


def trl_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@cache
def _bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


@cache
def tokenizer(template=CHATML, adds="$A", control=CONTROL):
    """A byte-level BPE, which decodes to exactly what it read. `adds` is what it makes of plain text."""
    backend = Tokenizer.from_str(_bpe())
    backend.add_special_tokens(list(control))
    backend.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def method(kind, reserved=0):
    return dataclass(type("Probe", (Method,), {"row_kind": kind, "reserved_tokens": reserved}))()


def config(path, kind, *, batch_size=4, seed=42, reserved=0, cache_dir=None, guess_encoding=False, **data):
    """Without evaluation, unless asked. The cache goes beside the data."""
    return RunConfig(
        rl_method=method(kind, reserved),
        data=DataConfig(**{"path": str(path), "eval_fraction": 0, **data}),
        train=TrainConfig(batch_size=batch_size, seed=seed),
        cache_dir=str(cache_dir or Path(path).parent / ".cache"),
        compat=CompatConfig(guess_encoding=guess_encoding),
    )


def load(path, kind, tok=None, **settings):
    return prepare(data_spec(config(path, kind, **settings)), tok or tokenizer())


def rows(path, kind, tok=None, **settings):
    return list(load(path, kind, tok, **settings).rows())


def jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text_pairs(count):
    return [{"prompt": f"Question {i}?", "chosen": f" good {i}", "rejected": f" bad {i}"} for i in range(count)]


def trained_runs(group, tok=None):
    """The text of each unbroken stretch of trained tokens in a group's first completion."""
    completion, runs, inside = group.completions[0], [], False
    for token, is_trained in zip(completion.ids, completion.trained or [True] * len(completion.ids), strict=True):
        if is_trained and not inside:
            runs.append([])
        if is_trained:
            runs[-1].append(token)
        inside = is_trained
    return [(tok or tokenizer()).decode(run) for run in runs]


def texts(path, kind="completions", tok=None, **settings):
    decode = (tok or tokenizer()).decode
    groups = rows(path, kind, tok, **settings)
    return [(decode(group.prompt.ids), *(decode(each.ids) for each in group.completions)) for group in groups]


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def prose(seed, words):
    """Made-up words without digits. Texts of two seeds have nothing in common."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8))) for _ in range(words))
