"""`chat`, through a pipe and through a pseudo-terminal."""

import io
import json
import os
import pty
import select
import subprocess
import sys

import pytest

import runner
from runner.inference.prompting import Prompter
from runner.rollout.generator import Episode
from tests.data.tiny import tokenizer as byte_level
from tests.data.tiny import trl_template
from tests.support.commands import command
from tests.support.tiny import make_model, make_tokenizer


@pytest.fixture(scope="module")
def run(tiny):
    return tiny.train("rl_method=sft")


def said(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def talk(capsys, monkeypatch, typed, *arguments):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    status, out, error = command(capsys, "chat", *arguments)
    assert status == 0, error
    return out.splitlines(), error


def answer(run, turns, **options):
    return runner.generate(run.path, turns, max_new_tokens=5, **options)[0]


def test_each_answer_has_the_history_and_the_commands_change_it(run, capsys, monkeypatch):
    typed = "waa\nwab\n/undo\nwac \\\nwad\n/reset\n/system wfa\n\nwab\n/exit\nwaa\n"
    answers, _ = talk(capsys, monkeypatch, typed, run.path, "--max-new-tokens=5", "--system=wea")
    first = answer(run, said("waa"), system="wea")
    later = [answer(run, said("waa", first, text), system="wea") for text in ("wab", "wac \nwad")]
    assert answers == [first, *later, answer(run, said("wab"), system="wfa")] and len(set(answers)) == 4


def test_a_conversation_outlives_the_models_context(run, capsys, monkeypatch):
    typed = "\n".join(["waa " * 150, "wab " * 300, "wac " * 150])
    answers, error = talk(capsys, monkeypatch, typed, run.path, "--max-new-tokens=5")
    assert answers == [answer(run, said(word * 150)) for word in ("waa ", "wac ")]
    assert "was not used" in error and "is forgotten" in error


def test_a_tool_is_called_or_asked_about_and_the_model_reads_its_result(tmp_path, capsys, monkeypatch):
    tokenizer = byte_level(trl_template("qwen2_5"))
    tokenizer.save_pretrained(tmp_path)
    make_model(vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=None).save_pretrained(tmp_path)
    (tmp_path / "tools.py").write_text(
        'def double(n: int) -> int:\n    """Doubles.\n\n    Args:\n        n: A number.\n    """\n    return 2 * n\n'
    )
    (tmp_path / "more.json").write_text(json.dumps([{"name": "weather", "parameters": {}}]))
    calls = ('{"name": "double", "arguments": {"n": 21}}', '{"name": "weather", "arguments": {}}')
    script, prompts = [*(f"<tool_call>\n{call}\n</tool_call>" for call in calls), "Naïve 日本"], []

    def scripted(_, given, *rest, callbacks, **options):
        prompts.append(tokenizer.decode(given[0].ids))
        episode = Episode(0, 0, ending="stop")
        for token in tokenizer.encode(f"{script[len(prompts) - 1]}<|im_end|>", add_special_tokens=False):
            episode.ids.append(token)
            callbacks.on_token(episode)
        return [episode]

    monkeypatch.setattr(Prompter, "answer", scripted)
    tools = [f"--tool={tmp_path}/tools.py:double", f"--tool={tmp_path}/more.json"]
    answers, _ = talk(capsys, monkeypatch, "Go\nRain\n", tmp_path, *tools)
    assert answers[-1] == "Naïve 日本" and all(name in prompts[0] for name in ("Doubles.", "weather"))
    assert all(f"<tool_response>\n{result}\n</tool_response>" in prompts[2] for result in ("42", "Rain"))


class Terminal:
    def __init__(self, *arguments):
        self.descriptor, theirs = pty.openpty()
        # Only a session's controlling terminal turns Ctrl-C into a signal.
        start = "import fcntl, runpy, termios; fcntl.ioctl(0, termios.TIOCSCTTY); runpy.run_module('runner')"
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(
            [sys.executable, "-c", start, *map(str, arguments)],
            start_new_session=True,
            env=os.environ | {"TERM": "dumb"},
            **streams,
        )
        os.close(theirs)

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def until(self, ending):
        seen = b""
        while ending.encode() not in seen:
            assert select.select([self.descriptor], [], [], 300)[0], seen
            seen += os.read(self.descriptor, 1)
        return seen.decode().replace("\r", "")


@pytest.mark.full
def test_a_terminal_session(tiny, tmp_path):
    """The model never stops, so an answer can only be seen while it streams, and only Ctrl-C ends it."""
    model = make_model(max_position_embeddings=10**6)
    model.lm_head.weight.data[:6] = 0
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    opening = runner.generate(tmp_path, "waa wab", max_new_tokens=5)[0]
    terminal = Terminal("chat", tmp_path, "--max-new-tokens=100000")
    try:
        assert "/reset" in terminal.until("\n> ")
        for _ in range(2):
            terminal.type("waa wax\x7fb\r")  # with a backspace
            terminal.until(f"\n{opening}")
            terminal.type("\x03")
            assert "cut off" not in terminal.until("\n> ")
            terminal.type("/reset\r")
            terminal.until("\n> ")
        terminal.type("\x04")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.descriptor)
