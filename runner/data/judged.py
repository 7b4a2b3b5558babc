"""Reads the judgement of an example, and tells which examples answer the very same prompt."""

import json

import xxhash

from runner.data.layouts.examples import Example
from runner.rendering.messages import TextOrMessages

# The forms in which each answer has a judgement of its own.
JUDGED_FORMS = ("scored", "labels")


def score_role(example: Example) -> str:
    """Return where a judged example's scores come from: "score", "rank" or "label"."""
    if example.form == "labels":
        return "label"
    return example.score_role


def scores_of(example: Example) -> tuple[float, ...]:
    """Return the score of each answer of a judged example. A label counts as 1 or 0."""
    if example.form == "labels":
        return (float(bool(example.label)),)
    return example.scores


def judged_prompt_id(example: Example) -> int | None:
    """Return a hash that is equal for the judged examples whose answers can be compared, or None if it stands alone.

    Those have the same prompt, tools and template arguments. A rank means something only within its own ranking, so
    a ranked list stands alone, and ranked rows must also share their `group`.
    """
    role = score_role(example)
    ranking = None
    if role == "rank":
        if example.is_list or len(example.answers) > 1:
            return None
        ranking = example.group
    prompt = example.prompt
    if example.history_turns:
        assert isinstance(prompt, list) and isinstance(example.answers[0], list)
        prompt = prompt + example.answers[0][: example.history_turns]
    return _hash([_content(prompt), example.template_arguments, example.continues, role, ranking])


def text_id(text: TextOrMessages) -> int:
    """Return a hash of what a text or a chat says."""
    return _hash(_content(text))


def _content(text: TextOrMessages) -> object:
    """Return a text or a chat as JSON data, without such keys as the ids and times that an export gives each turn."""
    if isinstance(text, str):
        return text
    content = []
    for turn in text:
        calls = [[call.name, call.arguments] for call in turn.tool_calls]
        content.append([turn.role, turn.text, list(turn.reasoning.values()), calls, turn.other_keys.get("name")])
    return content


def _hash(value: object) -> int:
    """Return a hash of JSON data that fits a signed 64-bit integer and is not negative."""
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True, default=str).encode()) >> 1
