"""Ollama's Modelfile. Ollama renders chats by a template in Go's language, which is derived from the model's own."""

import json
import logging
import re
from dataclasses import dataclass

from runner.data.chats import Chats
from runner.data.records import RowError
from runner.data.tokenizer import leading_ids
from runner.data.turns import Turn
from runner.use.prompting import Prompter

log = logging.getLogger(__name__)

OLLAMA_CONTEXT = 4096  # its default, beyond which it drops a conversation's start
_SPOKEN = re.compile(r"Spoken\d")


@dataclass(frozen=True)
class Frame:
    """The text that a chat template puts around the turns."""

    opening: str  # without a system turn
    around_system: tuple[str, str] | None  # None: the template takes no system turn
    before_answer: str
    after_answer: str
    ending: str

    def render(self, turns: list[Turn]) -> str:
        text = self.opening
        if turns[0]["role"] == "system" and self.around_system:
            text, turns = turns[0]["content"].join(self.around_system), turns[1:]
        for turn in turns:
            is_answer = turn["role"] == "assistant"
            text += f"{self.before_answer}{turn['content']}{self.after_answer}" if is_answer else turn["content"]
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
    lines += [f'PARAMETER stop "{token}"' for token in prompter.tokenizer.convert_ids_to_tokens(stop_ids)]
    lines.append("PARAMETER repeat_penalty 1")  # training knew none
    if prompter.data.max_length > OLLAMA_CONTEXT:
        lines.append(f"PARAMETER num_ctx {prompter.data.max_length}")
    return "\n".join(lines) + "\n"


def frame_of(prompter: Prompter) -> Frame | None:
    """Read off chats of three turns. None unless it also gives chats of one and of five."""
    plain, with_system = _rendered(prompter, "uau"), _rendered(prompter, "suau")
    pieces, system_pieces = _SPOKEN.split(plain or ""), _SPOKEN.split(with_system or "")
    if len(pieces) != 4:
        return None
    around = (system_pieces[0], system_pieces[1]) if len(system_pieces) == 5 else None
    frame = Frame(pieces[0], around, *pieces[1:])
    chats = ("u", "uauau", *(("su", "suauau") if around else ()))
    return frame if all(frame.render(_chat(roles)) == _rendered(prompter, roles) for roles in chats) else None


def _chat(roles: str) -> list[Turn]:
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[role], "content": f"Spoken{index}"} for index, role in enumerate(roles)]


def _rendered(prompter: Prompter, roles: str) -> str | None:
    """Without the BOS, which Ollama adds."""
    try:
        chats = Chats(prompter.tokenizer, prompter.data)
        chat = chats.prepared(_chat(roles), [], {})
        text = chats.renderer.prompt(chat.prompt, chat.arguments, continues=False).text
    except RowError:
        return None
    return text.removeprefix("".join(prompter.tokenizer.convert_ids_to_tokens(leading_ids(prompter.tokenizer))))


def _go(text: str) -> str:
    """As a constant, so that no brace or quote in it ends the template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
