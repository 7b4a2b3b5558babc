"""Masks the tags that a chat template writes before an answer's words, such as Qwen3's empty <think> block."""

import re
from dataclasses import replace

from runner.core.errors import RowError
from runner.rendering.chat_template import ANSWER, QUESTION
from runner.rendering.render import Rendered, Renderer
from runner.rendering.spans import Span, without


def find_answer_prefix(renderer: Renderer) -> str:
    """Return what the template writes between its generation prompt and a plain answer, if that holds a tag."""
    try:
        (probe,) = renderer.answers([QUESTION], [[ANSWER]], {})
    except RowError:  # rendering the data reports this, with the row
        return ""
    start = probe.spans[0][0] if probe.spans else len(probe.context)
    prefix, found, _ = probe.text[start:].partition(ANSWER["content"])
    return prefix if found and ">" in prefix else ""


def with_masked_prefix(rendered: Rendered, prefix: str, *, trains_prompts: bool) -> Rendered:
    """Return the rendering without the prefix in its trained spans. The text stays as it is."""
    if not prefix:
        return rendered
    text = rendered.text
    spans = [(len(rendered.context), len(text))] if rendered.spans is None else rendered.spans
    # A turn with reasoning shares only the first tags with the prefix, such as the opening <think>.
    shorter = [prefix[: tag.end()] for tag in re.finditer(">", prefix)]
    holes: list[Span] = []
    for start, end in spans:
        shared = max((len(part) for part in (prefix, *shorter) if text.startswith(part, start, end)), default=0)
        if shared:
            holes.append((start, start + shared))
    if trains_prompts:  # the answers then begin inside the spans
        holes += [match.span() for match in re.finditer(re.escape(prefix), text)]
    return replace(rendered, spans=without(spans, holes)) if holes else rendered
