"""The chat template that `model.chat_template` names, and the control tokens that a template writes."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.core.decoding import read_whole
from runner.core.errors import ReadError, Refusal, did_you_mean

TEMPLATES = Path(__file__).with_name("templates")

QUESTION, ANSWER = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe7"}
NEXT_QUESTION = {"role": "user", "content": "Next7"}
REASONED = ANSWER | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Thought7")
_FUNCTION = {"name": "probe7", "arguments": {"key7": "Value7"}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe0007", "type": "function", "function": _FUNCTION}],
}
RESULT = {"role": "tool", "name": "probe7", "tool_call_id": "probe0007", "content": "Result7"}
_SYSTEM = {"role": "system", "content": "Rules7"}

# A bar inside the brackets marks a control token anywhere. Other tags count only where they frame a plain chat,
# because templates also explain XML to the model in prose.
_BARRED = re.compile(r"<[|｜][\w.:/-]*[\w▁][\w▁.:/-]*[|｜]?>|<[\w▁.:/-]+[|｜]>")
_FRAMING = re.compile(r"<</?\w+>>|</?[\w:]+>|\[/?[A-Za-z_]*[A-Z]{3}[A-Z_]*\]")
_MARKUP = ("<think>", "</think>")  # the assistant writes these as part of its text


@dataclass(frozen=True)
class Template:
    text: Any  # or several by name
    name: str  # for messages
    tokens: list[Any] = field(default_factory=list)  # the AddedTokens of the model that it comes from
    is_built_in: bool = False


def find_template(choice: str, load_tokenizer: Callable[[str], Any]) -> Template:
    if "{{" in choice or "{%" in choice:
        return Template(choice, "The template in model.chat_template")
    name, file = f"model.chat_template={choice}", Path(choice).expanduser()
    built_in = {file.stem: file for file in TEMPLATES.glob("*.jinja")}
    if choice in built_in:
        return Template(built_in[choice].read_text(encoding="utf-8"), name, is_built_in=True)
    if choice.startswith("trl:"):
        return Template(_from_trl(choice.removeprefix("trl:")), name)
    with suppress(OSError):  # too long for a file's name
        if file.is_file():
            return Template(_read(file, name), name)
        if file.is_dir() or (re.fullmatch(r"[\w.-]+/[\w.-]+", choice) and file.suffix.lower() != ".jinja"):
            owner = load_tokenizer(choice)
            if not owner.chat_template:
                raise Refusal(f"{choice} has no chat template. Name its instruct model, or model.chat_template=chatml.")
            return Template(owner.chat_template, name, list(owner.added_tokens_decoder.values()))
    raise Refusal(
        f"{name} is not a built-in template ({', '.join(sorted(built_in))}), "
        f"a .jinja file that exists, or a model.{did_you_mean(choice, built_in)}"
    )


def _read(file: Path, name: str) -> str:
    try:
        return read_whole(file)
    except ReadError as error:
        raise Refusal(f"{name}, line {error.line}: {error}.") from None
    except OSError as error:
        raise Refusal(f"{name} cannot be read: {error}.") from None


def _from_trl(name: str) -> str:
    spec = find_spec("trl")
    folders = (spec.submodule_search_locations or []) if spec else []
    files = {file.stem: file for folder in folders for file in Path(folder).glob("chat_templates/*.jinja")}
    if name not in files:
        hint = did_you_mean(name, files, prefix="trl:")
        raise Refusal(f"TRL has no chat template {name}.{hint} It has {', '.join(sorted(files))}.")
    return files[name].read_text(encoding="utf-8")


def rendered(tokenizer: Any, *turns: dict[str, Any], to_answer: bool = False) -> str:
    """Empty where there is no template or it rejects the chat. Rendering the data reports that, with the row."""
    as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for chat in (list(turns), as_parts):  # some multimodal models' templates print parts only
        with suppress(Exception):  # a template is a program, and can raise anything
            text = str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=to_answer))
            if QUESTION["content"] in text or ANSWER["content"] in text:
                return text
    return ""


def plain_chats(tokenizer: Any) -> str:
    """What the template makes of chats without tools."""
    chats = ((_SYSTEM, QUESTION, ANSWER), (QUESTION, ANSWER, NEXT_QUESTION, ANSWER))
    return " ".join([*(rendered(tokenizer, *chat) for chat in chats), rendered(tokenizer, QUESTION, to_answer=True)])


def template_text(tokenizer: Any) -> str:
    """All that the template is known to write: its source, and the tags that it puts together as it runs."""
    template = tokenizer.chat_template or ""
    sources = template.values() if isinstance(template, dict) else [template]
    return " ".join([*sources, plain_chats(tokenizer), rendered(tokenizer, QUESTION, CALL, RESULT, ANSWER)])


def control_tags(tokenizer: Any) -> Iterator[str]:
    """The tags of its template that are meant to be one token each, whether or not the vocabulary has them."""
    yield from _BARRED.findall(template_text(tokenizer))
    yield from (tag for tag in _FRAMING.findall(_BARRED.sub(" ", plain_chats(tokenizer))) if tag not in _MARKUP)
