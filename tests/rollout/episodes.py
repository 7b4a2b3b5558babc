"""Tools, environments and a scripted model, for episodes under the real chat templates."""

import asyncio
import json
import random
import sqlite3
import threading
from pathlib import Path

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from runner.rendering.tokenizer import TEMPLATES
from runner.rollout.generator import Callbacks, Episode

HERE = Path(__file__)
REAL = Path(trl.__file__).with_name("chat_templates")
CHATML = ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|begin_of_text|>", "<|python_tag|>"]
released = threading.Event()


def tokenizer_for(template):
    """One token for each byte. `template` is chatml, or the name of one of TRL's files."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special = LLAMA if "llama" in template else CHATML
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=special[0],
        pad_token="<pad>",
        bos_token=LLAMA[4] if "llama" in template else None,
        extra_special_tokens=special[1:],
        chat_template=((TEMPLATES if template == "chatml" else REAL) / f"{template}.jinja").read_text(),
    )


def call_text(template, name, **arguments):
    if "llama" in template:
        return json.dumps({"name": name, "parameters": arguments})
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script:
    """Stands in for a model: `turns[member]` are the texts that this member of each group writes, in order."""

    def __init__(self, tokenizer, turns):
        self.tokenizer, self.turns = tokenizer, turns

    def ids(self, member, turn):
        return [*self.tokenizer.encode(self.turns[member][turn], add_special_tokens=False), self.tokenizer.eos_token_id]

    def generate(self, requests, sampling, callbacks=None):
        first = [request.seed[4] if len(request.seed) > 4 else 0 for request in requests]
        groups = [[Episode(index, member) for member in range(each.count)] for index, each in enumerate(requests)]
        for episode in (episode for group in groups for episode in group):
            self._play(
                episode, first[episode.request] + episode.member, sampling.max_new_tokens, callbacks or Callbacks()
            )
        return groups

    def _play(self, episode, member, limit, callbacks):
        for turn in range(len(self.turns[member])):
            ids = self.ids(member, turn)[: limit - len(episode.ids)]
            episode.ids, episode.mask = episode.ids + ids, episode.mask + [True] * len(ids)
            episode.ending = "stop" if ids[-1] == self.tokenizer.eos_token_id else "length"
            future = episode.ending == "stop" and callbacks.on_stop(episode)
            given = future.result() if future else None
            if not given or len(episode.ids) + len(given) >= limit:
                return
            episode.ids, episode.mask = episode.ids + given, episode.mask + [False] * len(given)


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: Above.
        b: Below.
    """
    return a / b


async def echo(word: str) -> str:
    """Repeats.

    Args:
        word: A word.
    """
    await asyncio.sleep(0)
    return word * 2


def stall() -> str:
    """Waits."""
    released.wait()
    return "late"


async def stall_async() -> str:
    """Waits."""
    await asyncio.sleep(3600)
    return "late"


def leave() -> str:
    """Exits."""
    raise SystemExit("bye")


async def leave_async() -> str:
    """Exits."""
    raise SystemExit("so long")


def undocumented(a):
    return a


class Counter:
    """Keeps its count in sqlite, which refuses to be used from a second thread."""

    def reset(self, goal, **row):
        self.goal, self.calls, self.store = goal, 0, sqlite3.connect(":memory:")
        self.store.execute("create table steps (size)")
        return f" Reach {goal}."

    def add(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.calls += 1
        self.store.execute("insert into steps values (?)", [step])
        return self._count()

    def get_reward(self):
        return -abs(self._count() - self.goal)

    def _count(self):
        return self.store.execute("select coalesce(sum(size), 0) from steps").fetchone()[0]


class Dice:
    def reset(self):
        return f" {random.random()}"


class Stuck:
    def reset(self):
        released.wait()


def effort(completions, environments):
    return [len(turns) + each.calls / 10 for turns, each in zip(completions, environments, strict=True)]
