"""Rewrites rows that an entry of LLaMA-Factory's `dataset_info.json` describes, as `data.dataset_info` asks.

Such an entry names every column that is read, so nothing is detected and the other columns are ignored. It also gives
the rows a meaning that they would not have here: the answers in a `history` are trained, and a label judges the last
turn only.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from runner.core.errors import Refusal, RowError, did_you_mean, excerpt
from runner.core.json_values import as_list, from_json
from runner.data.records import Number
from runner.rendering.thoughts import THINK_TAGS

Row = dict[str, Any]
Turn = dict[str, Any]

FORMATTINGS = ("alpaca", "sharegpt", "openai", "text")
_ANSWERING_ROLES = ("assistant", "function_call")
_OPENING_THOUGHT = re.compile(r"\A\s*{}.*?{}\n*".format(*THINK_TAGS), re.DOTALL)


class SkippedRow(RowError):
    """LLaMA-Factory trains without this row, so it is counted and does not refuse the run. The text says why."""


@dataclass(frozen=True, kw_only=True)
class DatasetInfo:
    """How the rows of one data set are read. The names and the defaults are LLaMA-Factory's."""

    formatting: str = "alpaca"  # text: the prompt is a document, as in its pretraining

    # The entry's `columns`. None: there is no such column.
    prompt: str | None = "instruction"
    query: str | None = "input"
    response: str | None = "output"
    history: str | None = None
    messages: str | None = "conversations"
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    kto_tag: str | None = None

    # The entry's `tags`: the two keys of a turn, and the names of the speakers.
    role_tag: str | None = "from"
    content_tag: str | None = "value"
    user_tag: str | None = "human"
    assistant_tag: str | None = "gpt"
    observation_tag: str | None = "observation"
    function_tag: str | None = "function_call"
    system_tag: str | None = "system"

    # These come from LLaMA-Factory's training config.
    media_dir: str | None = None  # the folder that the paths of images start from
    mask_history: bool = False  # train a chat's last answer only
    enable_thinking: bool = True  # False: remove the thought that an answer opens with

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "DatasetInfo":
        """Return the description that `data.dataset_info` holds, or refuse an unknown key or a wrong value."""
        defaults = {field.name: field.default for field in fields(cls)}
        for key, value in keys.items():
            if key not in defaults:
                hint = did_you_mean(key, defaults) or f" It has {', '.join(defaults)}."
                raise Refusal(f"data.dataset_info has no key {key}.{hint}")
            if isinstance(defaults[key], bool):
                if not isinstance(value, bool):
                    raise Refusal(f"data.dataset_info.{key} takes true or false, not {excerpt(value)}.")
            elif not isinstance(value, str | None):
                raise Refusal(f"data.dataset_info.{key} takes text or null, not {excerpt(value)}.")
        info = cls(**keys)
        if info.formatting not in FORMATTINGS:
            raise Refusal(f"data.dataset_info.formatting is one of {', '.join(FORMATTINGS)}.")
        return info

    @property
    def main_columns(self) -> list[str]:
        """Return the columns that hold a row's request, of which it needs at least one."""
        names = [self.messages]
        if self.formatting in ("alpaca", "text"):
            names = [self.prompt, self.query]
        return [name for name in names if name]

    def ordinary_row(self, row: Row) -> Row:
        """Return a row as a document, a chat, a pair or a labelled answer. Raises RowError."""
        if not any(name in row for name in self.main_columns):
            wanted = " or ".join(self.main_columns) or "for a prompt"
            raise RowError(f"it has no column {wanted}. Name the right one in data.dataset_info")
        if self.formatting == "text":
            return {"text": self._request(row)}

        if self.formatting == "alpaca":
            turns = self._alpaca_turns(row)
        else:
            turns = self._sharegpt_turns(row)
        system = _cell(row, self.system)
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]

        ordinary = self._with_answers(turns, row)
        if self.tools:
            ordinary["tools"] = row.get(self.tools)
        if self.images:
            ordinary["images"] = [self._located(image) for image in as_list(row.get(self.images) or [])]
        return ordinary

    def _request(self, row: Row) -> str:
        """Return an Alpaca row's instruction and input, each on its own line."""
        texts = []
        for column in self.main_columns:
            value = row.get(column)
            if isinstance(value, Number):
                value = value.spelling
            if isinstance(value, list | dict | bytes):
                raise RowError(f"{column} is {excerpt(value)}. Write text there")
            if value not in (None, ""):
                texts.append(str(value))
        return "\n".join(texts)

    def _alpaca_turns(self, row: Row) -> list[Turn]:
        """Return the turns of an Alpaca row: its history, its request and, unless it is a pair, its answer."""
        turns = []
        for exchange in as_list(from_json(_cell(row, self.history), "the history") or []):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise RowError(f"the history holds {excerpt(exchange)}. Write each exchange as [request, answer]")
            turns += [{"role": "user", "content": exchange[0]}, self._answer(exchange[1])]
        turns.append({"role": "user", "content": self._request(row)})
        if not self.chosen:
            turns.append(self._answer(self._answer_cell(row, "response")))
        return turns

    def _sharegpt_turns(self, row: Row) -> list[Turn]:
        """Return the turns of a chat under our names. As in LLaMA-Factory, requests and answers must alternate."""
        listed = from_json(_cell(row, self.messages), "the chat")
        if not listed:
            raise SkippedRow("the chat has no turns")
        turns = [self._renamed(turn) for turn in as_list(listed)]
        if self.formatting == "openai":  # in which each result of a tool has a turn of its own
            return turns

        exchanged = turns
        if turns[0]["role"] == "system":
            exchanged = turns[1:]
        for index, turn in enumerate(exchanged):
            if turn["role"] == "system" or (turn["role"] in _ANSWERING_ROLES) != (index % 2 == 1):
                raise SkippedRow("requests and answers do not alternate")
        ends_in_request = len(exchanged) % 2 == 1
        if self.chosen and not ends_in_request:
            raise SkippedRow("the chat before a pair of answers does not end in a request")
        if not self.chosen and ends_in_request:
            raise SkippedRow("the chat does not end in an answer")
        return turns

    def _renamed(self, turn: Any) -> Turn:
        """Return one turn of a chat with our names for its keys and its speaker."""
        if not isinstance(turn, dict) or self.role_tag not in turn:
            raise RowError(f"the turn {excerpt(turn)} has no {self.role_tag}. Set data.dataset_info.role_tag")
        roles = {
            self.user_tag: "user",
            self.assistant_tag: "assistant",
            self.observation_tag: "tool",
            self.function_tag: "function_call",
            self.system_tag: "system",
        }
        speaker = turn[self.role_tag]
        if not isinstance(speaker, str) or speaker not in roles:
            raise SkippedRow("a turn's speaker is not among the tags of data.dataset_info")

        renamed = {"role": roles[speaker], "content": turn.get(self.content_tag)}
        if roles[speaker] in _ANSWERING_ROLES:
            renamed = self._answer(renamed["content"], roles[speaker])
        if self.formatting == "openai" and turn.get("tool_calls"):
            renamed |= {"content": "", "tool_calls": turn["tool_calls"]}
        return renamed

    def _answer(self, content: Any, role: str = "assistant") -> Turn:
        """Return a turn of the assistant's, without its thought if thinking is off."""
        if not self.enable_thinking and isinstance(content, str):
            content = _OPENING_THOUGHT.sub("", content)
        return {"role": role, "content": content}

    def _with_answers(self, turns: list[Turn], row: Row) -> Row:
        """Return the columns of a pair, of a labelled answer, or of a chat to imitate."""
        if self.chosen:
            chosen = self._side(self._answer_cell(row, "chosen"))
            rejected = self._side(self._answer_cell(row, "rejected"))
            return {"prompt": turns, "chosen": [chosen], "rejected": [rejected]}
        if self.kto_tag:
            return {"prompt": turns[:-1], "completion": turns[-1:], "label": self._answer_cell(row, "kto_tag")}
        if self.mask_history:
            for turn in turns[:-1]:
                if turn["role"] in _ANSWERING_ROLES:
                    turn["weight"] = 0
        return {"messages": turns}

    def _answer_cell(self, row: Row, key: str) -> Any:
        """Return a row's cell in the column that `key` names. Raise SkippedRow if it is absent or null."""
        value = _cell(row, getattr(self, key))
        if value is None:
            raise SkippedRow(f"the column of data.dataset_info.{key} is empty or missing")
        return value

    def _side(self, value: Any) -> Turn:
        """Return one answer of a pair, which is text in the Alpaca format and a turn in the others."""
        if self.formatting == "alpaca":
            return self._answer(value)
        return self._renamed(value)

    def _located(self, image: Any) -> Any:
        """Return the whole path of an image in `media_dir` or else in the working folder. Leave any other as it is."""
        if not self.media_dir or not isinstance(image, str):
            return image
        for path in (Path(self.media_dir, image), Path(image)):
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file fails on a name that is too long, such as base64
                return str(path.absolute())
        return image


def _cell(row: Row, column: str | None) -> Any:
    """Return a row's cell in a column that need not exist."""
    if column is None:
        return None
    return row.get(column)
