"""Finding the prompt in answers that repeat the conversation from its start."""

from runner.core.errors import RowError
from runner.core.row import shared_length
from runner.rendering.messages import Message


def split_last_answer(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    start = len(turns)
    while start and turns[start - 1].is_assistant:
        start -= 1
    return turns[:start], turns[start:]


def split_transcripts(
    given: list[Message], transcripts: list[list[Message]]
) -> tuple[list[Message], list[list[Message]]]:
    """Answers that repeat the conversation from its start: the prompt is what they share, up to an assistant turn."""
    first, last = transcripts[0], transcripts[-1]
    shared = shared_length(first, last)
    if not any(turn.is_assistant for transcript in transcripts for turn in transcript):
        raise RowError("its answers have no assistant turn. Give each answer the role assistant")
    if first == last:
        shared = len(split_last_answer(first)[0])
    if not shared or any(rest and not rest[0].is_assistant for rest in (first[shared:], last[shared:])):
        raise RowError("chosen and rejected differ in a turn that is not the assistant's. Give both the same prompt")
    before = given[:1] if given and given[0].role == "system" and first[0].role != "system" else []
    if given and given[-1].is_assistant and first[0].role != "system" and given[-1] not in first:
        before = given  # The answers go on from the prompt, with the user's next turn.
    return before + first[:shared], [transcript[shared:] for transcript in transcripts]


def split_shared_text(texts: list[str], is_transcript: bool) -> tuple[str, list[str]]:
    shared = texts[0][: shared_length(texts[0], texts[-1])]
    if is_transcript and "Assistant:" in shared:
        shared = shared[: shared.rindex("Assistant:") + len("Assistant:")]
    if not shared.strip():
        raise RowError("chosen and rejected share no prompt. Add a prompt column, or name it with data.columns.prompt")
    shared = shared.removesuffix(" ")
    return shared, [text[len(shared) :] for text in texts]


def split_at_last_request(transcript: list[Message]) -> tuple[list[Message], list[Message]]:
    """For a conversation whose last answer, with any tool calls that led to it, has a rival beside it."""
    asked = max((index + 1 for index, turn in enumerate(transcript) if turn.role == "user"), default=0)
    return transcript[:asked], transcript[asked:]
