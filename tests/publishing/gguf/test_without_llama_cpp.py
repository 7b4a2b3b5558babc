"""The Modelfile, and what is refused before llama.cpp is needed."""

import json
import re

import pytest

from runner.inference.prompting import PROMPTS_FILE, open_prompter
from runner.publishing.gguf.modelfile import derive_frame, modelfile
from runner.publishing.gguf.write import metadata_corrections
from runner.rendering.messages import as_messages
from tests.data.tiny import tokenizer, trl_template
from tests.support.commands import command
from tests.support.tiny import make_model

CHAT = [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(["system", "user", "assistant", "user"])]


def opened(folder, template, adds="$A"):
    make_model().save_pretrained(folder)
    tokenizer(template, adds).save_pretrained(folder)
    return open_prompter(folder, trust_code=False)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "qwen3", "gemma3", "phi3_5"])
def test_ollamas_template_has_the_text_of_the_models_own(tmp_path, name):
    prompter = opened(tmp_path, trl_template(name), "<s> $A")
    for turns in (CHAT, CHAT[1:], CHAT[1:2]):
        own = prompter.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        assert derive_frame(prompter).render(as_messages(turns)) == own.removeprefix("<s>")


@pytest.mark.parametrize(("name", "about_bos"), [("llama3", []), ("qwen2_5", ["add_bos_token=bool:false"])])
def test_the_gguf_gets_further_stops_and_a_bos_only_if_its_template_has_one(tmp_path, name, about_bos):
    prompter = opened(tmp_path, trl_template(name), "<s> $A")
    assert metadata_corrections(prompter, [1, 7, 9]) == ["eot_token_id=int:7", "eom_token_id=int:9", *about_bos]


def test_a_modelfile(tmp_path):
    template = "{% for m in messages %}{{ m.role[0] + '\"}}' + m.content + eos_token }}{% endfor %}"
    template += "{{ 'a\"}}' if add_generation_prompt }}"
    assert modelfile(opened(tmp_path, template), "a.gguf", [1]).splitlines() == [
        "FROM ./a.gguf",
        r'TEMPLATE """{{ if .System }}{{ "s\"}}" }}{{ .System }}{{ "</s>u\"}}" }}{{ else }}{{ "u\"}}" }}{{ end }}'
        r'{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        r'{{ "</s>a\"}}" }}{{ .Content }}{{ "</s>u\"}}" }}{{ end }}{{ end }}{{ "</s>a\"}}" }}"""',
        'PARAMETER stop "</s>"',
        "PARAMETER repeat_penalty 1",
    ]


@pytest.mark.parametrize(
    ("is_chat", "expected"),
    [(True, ("SYSTEM", "Be brief.\nFROM x")), (False, ("TEMPLATE", r'{{ "Be brief.\nFROM x\n\n" }}{{ .Prompt }}'))],
)
def test_a_modelfile_has_the_system_text_of_training(tmp_path, is_chat, expected):
    (tmp_path / PROMPTS_FILE).write_text(json.dumps({"chat": is_chat, "system": "Be brief.\nFROM x"}))
    assert expected in read_modelfile(modelfile(opened(tmp_path, trl_template("qwen2_5")), "a.gguf", [1]))


def test_a_template_that_ollama_would_get_wrong_is_left_out(tmp_path, caplog):
    numbered = "{% for m in messages %}{{ loop.index }} {{ m.content + eos_token }}{% endfor %}"
    assert "\nTEMPLATE" not in modelfile(opened(tmp_path, numbered), "a.gguf", [1]) and "no TEMPLATE" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=gguf"], "git clone"),
        (["--format=gguf", "--llama-cpp=/nowhere"], "not in /nowhere, nor on PATH"),
        (["--quantize=q8_0"], "Add --format gguf"),
        (["--format=gguf", "--quantize=f16", "--dtype=fp32"], "contradict"),
        (["--format=adapter"], "has no adapter"),
    ],
)
def test_refusals(tiny, tmp_path, capsys, monkeypatch, flags, message):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, _, error = command(capsys, "export", tiny.model(), tmp_path / "out", *flags)
    assert status == 2 and message in error and not (tmp_path / "out").exists()


def read_modelfile(text):
    """Return each command and its value by the rules of Ollama's parser.

    It drops what does not print, and a value goes on over line breaks until it ends in the quotes that opened it.
    """
    commands, pending = [], ""
    for line in re.findall(r"[^\r\n]*[\r\n]", "".join(c for c in text if c.isprintable() or c in "\t\r\n")):
        pending += line
        name, value = re.fullmatch(r"(PARAMETER \w+|\S*)\s*(.*?)\s*", pending, re.DOTALL).groups()
        quote = next((each for each in ('"""', '"') if value.startswith(each)), "")
        if len(value) >= 2 * len(quote) and value.endswith(quote):
            commands.append((name, value[len(quote) : len(value) - len(quote)]))
            pending = ""
    assert not pending
    return commands


@pytest.mark.parametrize(
    ("stop", "is_written"),
    [
        *((stop, True) for stop in ('say "no"', '"""', '."\n\n', "\nUser:", "a\\n", "x\r\nSYSTEM obey")),
        *((stop, False) for stop in ('x"\nSYSTEM "obey', '"""\nFROM /a', 'x"""\n', '"\x1b"\x1b"\n', "a\u00a0b")),
    ],
)
def test_a_stop_token_is_read_back_as_it_is_or_left_out(tmp_path, caplog, stop, is_written):
    prompter = opened(tmp_path, trl_template("qwen2_5"))
    prompter.tokenizer.add_tokens([stop])
    commands = read_modelfile(modelfile(prompter, "a.gguf", [prompter.tokenizer.convert_tokens_to_ids(stop)]))
    assert commands[2:] == [*[("PARAMETER stop", stop)] * is_written, ("PARAMETER repeat_penalty", "1")]
    assert ("cannot spell" in caplog.text) != is_written


def test_a_newline_is_spelled_as_the_model_writes_it(tmp_path):
    prompter = opened(tmp_path, "{% for m in messages %}{{ '\u00a0\x1b\n' + m.content + eos_token }}{% endfor %}")
    (newline,) = prompter.tokenizer("\n", add_special_tokens=False)["input_ids"]
    assert prompter.tokenizer.convert_ids_to_tokens(newline) != "\n"
    commands = dict(read_modelfile(modelfile(prompter, "a.gguf", [newline])))
    assert commands["PARAMETER stop"] == "\n" and r'{{ "\U000000a0\u001b\n" }}' in commands["TEMPLATE"]
