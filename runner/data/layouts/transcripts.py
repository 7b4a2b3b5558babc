"""Reads whole transcripts, and finds the prompt in answers that repeat the conversation from its start."""

import re

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.rendering.messages import Message, Role

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")
_SPEAKER_BY_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant):[ ]?")
_ROLES: dict[str, Role] = {"Human": "user", "Assistant": "assistant"}


def parse_transcript(text: str) -> list[Message] | None:
    """Return the turns of "Human: ... Assistant: ..." text, or None for other text."""
    if "\n\nAssistant:" in text:
        before, *parts = _SPEAKER.split(text)
    else:
        before, *parts = _SPEAKER_BY_LINE.split(text)
    speakers = parts[::2]
    contents = parts[1::2]
    if before or speakers[:1] != ["Human"] or "Assistant" not in speakers:
        return None
    return [Message(_ROLES[speaker], content) for speaker, content in zip(speakers, contents, strict=True)]


def split_last_answer(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a chat into its context and the assistant's turns at its end."""
    start = len(turns)
    while start and turns[start - 1].is_assistant:
        start -= 1
    return turns[:start], turns[start:]


def split_first_answer(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a chat before the first assistant turn that has a context and is trained. The rest may be empty."""
    for index, turn in enumerate(turns):
        if index and turn.is_assistant and turn.is_switched_on:
            return turns[:index], turns[index:]
    return turns, []


def split_at_last_request(transcript: list[Message]) -> tuple[list[Message], list[Message]]:
    """Split a chat after the user's last turn, so that the answer includes any tool calls that led to it."""
    end = max((index + 1 for index, turn in enumerate(transcript) if turn.role == "user"), default=0)
    return transcript[:end], transcript[end:]


def split_transcripts(
    given: list[Message], transcripts: list[list[Message]]
) -> tuple[list[Message], list[list[Message]]]:
    """Return the prompt that whole conversations share, and what follows it in each, from an assistant turn on.

    `given` holds the turns of the row's prompt column. They are put first as far as the transcripts leave them out.
    """
    if not any(turn.is_assistant for transcript in transcripts for turn in transcript):
        raise RowError("its answers have no assistant turn. Give each answer the role assistant")
    first, last = transcripts[0], transcripts[-1]
    if first == last:
        shared = len(split_last_answer(first)[0])
    else:
        shared = shared_length(first, last)
    if not shared or any(rest and not rest[0].is_assistant for rest in (first[shared:], last[shared:])):
        raise RowError("chosen and rejected differ in a turn that is not the assistant's. Give both the same prompt")

    return turns_before(given, first) + first[:shared], [transcript[shared:] for transcript in transcripts]


def turns_before(given: list[Message], transcript: list[Message]) -> list[Message]:
    """Return the turns of a prompt's column that an answer which is a whole chat does not repeat."""
    if not given or transcript[0].role == "system":
        return []
    if given[-1].is_assistant and given[-1] not in transcript:
        return given  # The answer goes on from the prompt, with the user's next turn.
    if given[0].role == "system":
        return given[:1]
    return []


def split_shared_text(texts: list[str], is_transcript: bool) -> tuple[str, list[str]]:
    """Return the texts' common prefix as the prompt, and the rest of each. Raise RowError if it is blank.

    A transcript's prompt ends with its last shared "Assistant:".
    """
    shared = texts[0][: shared_length(texts[0], texts[-1])]
    if is_transcript and "Assistant:" in shared:
        shared = shared[: shared.rindex("Assistant:") + len("Assistant:")]
    if not shared.strip():
        raise RowError("chosen and rejected share no prompt. Add a prompt column, or name it with data.columns.prompt")
    shared = shared.removesuffix(" ")
    return shared, [text[len(shared) :] for text in texts]
