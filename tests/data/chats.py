"""Real chat templates on a tiny tokenizer, and chats with tools for them."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from runner.config.sections.data import DataConfig
from runner.data.encode import Encoder
from runner.data.layouts.detection import detect
from runner.data.layouts.examples import ExampleParser
from runner.data.records import Tally
from runner.rendering.renderer import Renderer
from runner.specs.data import SourceSpec
from runner.specs.from_config import rendering_spec
from tests.data.tiny import assistant, jsonl, load, tokenizer, trl_template

EVERY_TEMPLATE = sorted(file.stem for file in (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
_CONTROL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|assistant)>"
    r"|<(?:start|end)_of_\w+>"
)
# These templates join their roles' tokens from pieces.
_JOINED = ("<|user|>", "<|assistant|>", "<|system|>", "<|tool|>")

SCHEMA = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]


@cache
def family(name):
    """The tokenizer of a template in TRL, with the template's control tokens."""
    template = trl_template(name)
    return tokenizer(template, "$A", tuple(sorted({*_CONTROL.findall(template), *_JOINED})))


def system(content):
    return {"role": "system", "content": content}


def call(city, number=1):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def calling(*cities, content="", **more):
    return assistant(content, tool_calls=[call(city, number) for number, city in enumerate(cities, start=1)], **more)


def result(content, number=1):
    return {"role": "tool", "content": content, "tool_call_id": f"call{number:05}", "name": "weather"}


def prepared(folder, row, tok, kind="completions", **settings):
    """The groups that one row gives, and the notes on it as one text."""
    data = load(jsonl(folder / "data.jsonl", [row]), kind, tok, max_length=settings.pop("max_length", 9000), **settings)
    return list(data.rows()), "\n".join(data.notes).replace(str(folder), "")


class Unskipped:
    def reject(self, place, error, tally):
        raise error


@cache
def _encoder(name, history):
    return Encoder(Renderer(family(name), rendering_spec(DataConfig(history=history))))


def encoded(row, name, history="final"):
    """Like `prepared`, without files or a cache. Raises RowError."""
    example, tally = (
        ExampleParser(detect("", [row], SourceSpec(path=""), None), SourceSpec(path=""), True, False).parse(row),
        Tally(),
    )
    (only,) = _encoder(name, history).encode(Unskipped(), [((0, 1), example)], tally)
    return only, "\n".join(tally.events)


def shown(group, tok, index=0):
    """A completion after its prompt, with «trained text» marked."""
    completion = group.completions[index]
    mask = [False] * len(group.prompt) + (completion.trained or [True] * len(completion.ids))
    runs = []
    for token, is_trained in zip(group.prompt.ids + completion.ids, mask, strict=True):
        if not runs or runs[-1][0] != is_trained:
            runs.append((is_trained, []))
        runs[-1][1].append(token)
    return "".join(f"«{tok.decode(ids)}»" if is_trained else tok.decode(ids) for is_trained, ids in runs)
