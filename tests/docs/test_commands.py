"""The commands of today's docs and of each release's work, page by page and in order, in a folder of tiny stand-ins.

A command is run, with few rows and one step. One that needs more than this machine has is given to `plan`, which
composes it and applies every rule that needs no files. What has no plan, such as an upload, is only parsed.
"""

import io
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from runner.cli.main import main, read_arguments
from tests.docs.reading import TODAY, VERSIONS, ever_shown, shown
from tests.docs.workspace import SHORT

OTHER_PROGRAMS = ("make", "pip", "pytest", "vllm", "llama-server", "ollama", "hf", "wandb", "tensorboard")
RUN_AS_THEY_ARE = ("plan", "data", "convert", "status", "cache", "compare", "export", "generate", "chat", "examples")
# Hardware, a server, a hub data set, an account or another program.
NEEDS_MORE = re.compile(r"hardware=|data=|https?://|judge:|trl-lib/|wandb\.|^--(push|tasks|llama-cpp)$")
PLACEHOLDERS = {"COMMAND": ["plan"], "OVERRIDES": [], "RUN/checkpoints/step-500": ["RUN/checkpoints/step-1"]}
# What a command needs beside SHORT, by a text in it.
ADDITIONS = {
    "layers": ["model.path=deep"],
    "qat.enabled": ["model.path=wide", "train.max_steps=5"],
    "data.columns={": ["data.path=columns.jsonl"],
    "grpo": ["rl_method.max_completion_length=8", "rl_method.num_generations=2"],
    "distill": ["rl_method.max_completion_length=8"],
    "experiment=tool-demo": ["data.max_eval_rows=2"],
}


def split(line):
    """Return a line's program, its arguments and the file that takes its output. `python -m runner` is "runner"."""
    words, output = [], None
    for word in shlex.split(line):
        words += PLACEHOLDERS.get(word, [word])
    if ">" in words:
        *words, _, output = words
    while re.fullmatch(r"[A-Z_]+=.*|srun|--kill-on-bad-exit", words[0]):
        words.pop(0)
    if words[:3] == ["python", "-m", "runner"]:
        return "runner", words[3:], output
    return words[0], words[1:], output


def treatment(line):
    """Return what the test does with a line: "skip", "script", "help", "parse", "plan", "train" or "run"."""
    program, arguments, _ = split(line)
    if program in OTHER_PROGRAMS:
        return "skip"
    if program == "python" and arguments[0].startswith("examples/"):
        return "script"
    assert program == "runner", f"Teach this test what to do with: {line}"
    if "--help" in arguments:
        return "help"

    verb, _ = read_arguments(arguments)
    needs_more = any(NEEDS_MORE.search(word) for word in arguments)
    # Sweeps and races start a process for each of their many jobs. tests/released runs one of each.
    if verb in ("race", "doctor") or (verb == "train" and (needs_more or "-m" in arguments)):
        return "plan"
    if verb == "train":
        return "train"
    assert verb in RUN_AS_THEY_ARE, f"Teach this test what to do with: {line}"
    if needs_more and verb != "plan":
        return "parse"
    return "run"


def as_plan(arguments):
    if not any(word.startswith("hardware=") for word in arguments):
        arguments = [*arguments, "skip_memory_check=true"]  # it would be planned for this machine's memory
    if arguments[0] == "doctor":
        return ["plan", *arguments[1:]]
    return ["plan", *arguments]


def shortened(arguments):
    """Return a training command that takes a moment. Later overrides of a key replace earlier ones."""
    words = [*arguments, *SHORT]
    for text, overrides in ADDITIONS.items():
        if any(text in word for word in arguments):
            words += overrides
    return list({word.partition("=")[:2]: word for word in words}.values())


def follow(line, workspace, monkeypatch, capsys):
    """Do with one line what `treatment` says, and fail unless it succeeds."""
    _, arguments, output = split(line)
    action = treatment(line)
    if action in ("skip", "parse"):  # `treatment` has parsed it
        return
    if action == "help":
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return
    if action == "plan" and arguments[0] == "race":  # a race's plan counts the steps, and so needs the tokenizer
        with workspace.with_models():
            assert main(as_plan(arguments)) == 0, f"{line}\n{capsys.readouterr().err}"
        return
    if action == "plan":
        assert main(as_plan(arguments)) == 0, f"{line}\n{capsys.readouterr().err}"
        return

    with workspace.with_models():
        for word in arguments:
            workspace.provide(word)
        if action == "script":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            return
        if action == "train":
            arguments = shortened(arguments)
        elif "--samples" in arguments:  # the stand-in never answers rightly, and training needs scores that differ
            arguments += ["--reward=length:4", "--max-new-tokens=16", "--seed=0"]
        elif arguments[0] == "generate":
            arguments = [word.replace("test.jsonl", "questions.jsonl") for word in arguments]
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
        capsys.readouterr()
        status = main(arguments)
    printed = capsys.readouterr()
    assert status == 0, f"{line}\n{printed.err}"
    if output:
        Path(output).write_text(printed.out, encoding="utf-8")


def pages_to_follow():
    """Return today's pages with commands, and each release's pages with a command that is no longer shown."""
    pages = []
    today = set(shown("commands", TODAY))
    for version, docs in VERSIONS.items():
        for name, page in docs.items():
            ours = {line for line in page["commands"] if "-m runner" in line}
            if version != TODAY:
                ours -= today
            if ours:
                pages.append((version, name))
    return pages


def test_every_command_is_of_a_known_kind_and_parses():
    actions = [treatment(line) for line in ever_shown("commands")]
    assert actions.count("train") > 25 and actions.count("parse") < 8


@pytest.mark.full
@pytest.mark.parametrize(("version", "name"), pages_to_follow())
def test_the_commands_of_a_page(version, name, workspace, monkeypatch, capsys):
    page = VERSIONS[version][name]
    workspace.write_files_of(page)
    monkeypatch.syspath_prepend(workspace.path / "examples/plugin")  # in place of its `pip install`
    for line in page["commands"]:
        follow(line, workspace, monkeypatch, capsys)
