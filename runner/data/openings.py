"""Moves the end of a chat's prompt past an opening that many chats share, such as "Hi", for evaluation.

A chat's prompt ends before its first answer, and a model under evaluation answers each prompt once. Chats that open
alike would all ask it one thing, and never their own questions.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from runner.core.errors import RowError
from runner.data.encode import Encoded
from runner.data.layouts.examples import Example
from runner.data.layouts.transcripts import split_first_answer
from runner.data.pipeline import Pipeline
from runner.data.records import AmbiguousValue, Tally, normalize_name
from runner.data.sources import Source
from runner.data.split.prompts import REQUESTS, PromptTable, describe_prompt
from runner.data.split.relations import Relations
from runner.rendering.messages import as_plain


def past_common_openings(rows: Sequence[Encoded], source: Source, pipeline: Pipeline) -> list[Encoded]:
    """Return a source's rows, with the prompt of each chat going on to the first request after a common opening.

    What is common among these rows is decided as in the split. A judged chat stays whole, as its label is of all of it.
    """
    chats = _chats_of_several_answers(rows, source, pipeline)
    if not chats:
        return list(rows)
    with PromptTable(map(describe_prompt, chats.values())) as table:
        is_common = ~Relations(table).prefix_relates  # for each request, whether many chats part after it
    is_common_by_chat = np.split(is_common, np.cumsum(table.rows[:-1, REQUESTS]))

    moved = {}
    for (index, chat), of_chat in zip(chats.items(), is_common_by_chat, strict=True):
        last_common = max(np.flatnonzero(of_chat).tolist(), default=-1)
        if asked := _asking(chat, last_common + 1):
            moved[index] = asked

    result = list(rows)
    examples = [(rows[index].place, chat) for index, chat in moved.items()]
    for index, row in zip(moved, pipeline.encoder.encode(source, examples, Tally()), strict=True):
        if row.group is not None:
            result[index] = row
    return result


def _chats_of_several_answers(rows: Sequence[Encoded], source: Source, pipeline: Pipeline) -> dict[int, Example]:
    """Return the example of each unjudged chat that goes on after its first answer, by the index of its row.

    The cache has no turns, so they are parsed again from the columns that it keeps for rewards.
    """
    indices = [index for index, row in enumerate(rows) if _has_untrained_turns(row)]
    indices.sort(key=lambda index: rows[index].place)
    chats = {}
    for part, of_part in groupby(indices, lambda index: rows[index].place[0]):
        chunk = next(pipeline.chunks(source, Tally(), [part]), None)
        if chunk is None or not chunk.parser.layout.is_conversation:
            continue
        for index in of_part:
            columns = {normalize_name(name): cell for name, cell in json.loads(rows[index].extras).items()}
            prompt = columns.pop("prompt")  # as it was parsed, in place of any column of that name
            try:
                chat = chunk.parser.parse(columns)
            except (RowError, AmbiguousValue):  # that column held the chat
                continue
            if as_plain(chat.prompt) == prompt:
                chats[index] = replace(chat, key=rows[index].key, extras=rows[index].extras)
    return chats


def _has_untrained_turns(row: Encoded) -> bool:
    """True for an unjudged row whose completion is not trained throughout, as it is not if the user speaks again."""
    return row.form == "completions" and row.group is not None and any(one.trained for one in row.group.completions)


def _asking(chat: Example, request: int) -> Example | None:
    """Return the chat with a prompt that ends before the answer to the user's turn with the index `request`.

    Return None if its prompt has that turn already, or if no answer follows.
    """
    (answer,) = chat.answers
    if isinstance(chat.prompt, str) or isinstance(answer, str):
        return None
    turns = chat.prompt + answer
    requests = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if request >= len(requests) or requests[request] < len(chat.prompt):
        return None

    question, rest = split_first_answer(turns[requests[request] :])
    if not any(turn.is_trained for turn in rest):
        return None
    prompt = turns[: requests[request]] + question
    extras = json.dumps(json.loads(chat.extras) | {"prompt": as_plain(prompt)}, ensure_ascii=False, default=str)
    return replace(chat, prompt=prompt, answers=[rest], extras=extras.encode())
