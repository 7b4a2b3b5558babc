"""Ollama's Modelfile. Ollama renders chats by a template in Go's language, which is derived from the model's own."""

import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from runner.core.errors import RowError
from runner.inference.prompting import Prompter
from runner.rendering.messages import Message
from runner.rendering.probes import NUMBERED_TEXT, numbered_chat

log = logging.getLogger(__name__)

OLLAMA_CONTEXT = 4096  # its default, beyond which it drops a conversation's start


@dataclass(frozen=True)
class Frame:
    """The text that a chat template puts around the turns."""

    opening: str  # without a system turn
    around_system: tuple[str, str] | None  # None: the template takes no system turn
    before_answer: str
    after_answer: str
    ending: str

    def render(self, turns: list[Message]) -> str:
        text = self.opening
        if turns[0].role == "system" and self.around_system:
            text, turns = turns[0].text.join(self.around_system), turns[1:]
        for turn in turns:
            is_answer = turn.role == "assistant"
            text += f"{self.before_answer}{turn.text}{self.after_answer}" if is_answer else turn.text
        return text + self.ending

    def as_go(self) -> str:
        opening = _go(self.opening)
        if self.around_system:
            system = "{{ .System }}".join(map(_go, self.around_system))
            opening = f"{{{{ if .System }}}}{system}{{{{ else }}}}{opening}{{{{ end }}}}"
        answer = f"{_go(self.before_answer)}{{{{ .Content }}}}{_go(self.after_answer)}"
        turn = (
            f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{{{{ else if eq .Role "assistant" }}}}{answer}{{{{ end }}}}'
        )
        return f"{opening}{{{{ range .Messages }}}}{turn}{{{{ end }}}}{_go(self.ending)}"


def modelfile(prompter: Prompter, file_name: str, stop_ids: list[int]) -> str:
    lines = [f"FROM ./{file_name}"]
    if not prompter.is_chat:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif frame := frame_of(prompter):
        lines.append(f'TEMPLATE """{frame.as_go()}"""')
    else:
        lines.append("# The chat template could not be put in Ollama's language. Add a TEMPLATE.")
        log.warning("The Modelfile has no TEMPLATE, because this one cannot be derived. Add one, or use llama-server.")
    for token in stop_ids:
        text = _text_of(prompter.tokenizer, token)
        if value := _quoted(text):
            lines.append(f"PARAMETER stop {value}")
        else:
            log.warning("A Modelfile cannot spell the stop token %r. Ollama knows only the GGUF's first three.", text)
    lines.append("PARAMETER repeat_penalty 1")  # training knew none
    if prompter.data.lengths.max_length > OLLAMA_CONTEXT:
        lines.append(f"PARAMETER num_ctx {prompter.data.lengths.max_length}")
    return "\n".join(lines) + "\n"


def frame_of(prompter: Prompter) -> Frame | None:
    """Read off chats of three turns. None unless it also gives chats of one and of five."""
    plain, with_system = _rendered(prompter, "uau"), _rendered(prompter, "suau")
    pieces, system_pieces = NUMBERED_TEXT.split(plain or ""), NUMBERED_TEXT.split(with_system or "")
    if len(pieces) != 4:
        return None
    around = (system_pieces[0], system_pieces[1]) if len(system_pieces) == 5 else None
    frame = Frame(pieces[0], around, *pieces[1:])
    chats = ("u", "uauau", *(("su", "suauau") if around else ()))
    return frame if all(frame.render(numbered_chat(roles)) == _rendered(prompter, roles) for roles in chats) else None


def _rendered(prompter: Prompter, roles: str) -> str | None:
    """Without the BOS, which Ollama adds."""
    try:
        text = prompter.renderer.prompt_text(numbered_chat(roles))
    except RowError:
        return None
    return text.removeprefix("".join(prompter.tokenizer.convert_ids_to_tokens(prompter.renderer.leading_ids)))


def _text_of(tokenizer: Any, token: int) -> str:
    """Return what a token writes. Ollama matches stops against text, and a vocabulary spells a newline as Ċ."""
    piece = tokenizer.convert_ids_to_tokens(token)
    if token in tokenizer.added_tokens_decoder:
        return piece
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    # SentencePiece drops the space at the start of a text.
    return f" {text}" if piece.startswith("▁") and not text.startswith(" ") else text


def _quoted(text: str) -> str | None:
    """Return the text as a value that Ollama's parser reads back unchanged, or None if there is none.

    The parser knows no escapes: a line break is written as it is, between the quotes. A value ends at the first line
    break that follows its closing quotes, and all other characters that do not print are dropped.
    """
    is_part_of_a_character = "\ufffd" in text
    if not text or is_part_of_a_character or not re.sub(r"[\t\r\n]", "", text).isprintable():
        return None
    if '"' not in text:
        return f'"{text}"'
    first_line, *later_lines = re.split(r"[\r\n]", text)
    if later_lines and (first_line.count('"') >= 3 or "".join(later_lines).strip()):
        return None
    return f'"""{text}"""'


def _go(text: str) -> str:
    """Return the text as a constant of Go's template language, on one line and with nothing that the parser drops."""
    constant = json.dumps(text, ensure_ascii=False)
    escaped = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in constant)
    return f"{{{{ {escaped} }}}}" if text else ""
