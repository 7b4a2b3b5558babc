"""Exports in a real llama.cpp, which the variable LLAMA_CPP names. The tokenizer and one model are downloaded."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import runner
from runner.inference.prompting import open_prompter
from runner.publishing.gguf.check import PROBES
from runner.publishing.gguf.tools import LlamaCpp, LlamaServer
from tests.support.commands import command
from tests.support.tiny import make_model

pytestmark = [pytest.mark.external, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP is not set")]

QUESTIONS = ["What is an espalier?", "Give me 3 words for “cold”.", "Why is the sky blue?"]
ON_DEMO = ["rl_method=sft", "data.path=builtin:demo", "data.eval_fraction=0.02", "train.batch_size=4"]


@pytest.fixture(scope="module")
def smollm2():
    """In the user's own cache, which the tests otherwise leave alone."""
    script = (
        "from huggingface_hub import snapshot_download as get\n"
        "print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.txt', 'model.safetensors']))"
    )
    environment = {
        name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "XDG_CACHE_HOME")
    }
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()


@pytest.fixture(scope="module")
def small(tiny, smollm2):
    """A run on a random model with that tokenizer, whose turns end in a token that is no stop to llama.cpp."""
    folder, tokenizer = tiny.root / "small", AutoTokenizer.from_pretrained(smollm2)
    make_model(vocab_size=len(tokenizer), bos_token_id=1).save_pretrained(folder)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<repo_name>")
    tokenizer.save_pretrained(folder)
    return tiny.train(f"model.path={folder}", *ON_DEMO)


def test_smollm2_answers_in_llama_server_as_it_does_here(tiny, smollm2, tmp_path, capsys):
    run = tiny.train(f"model.path={smollm2}", *ON_DEMO, "train.max_steps=3", "train.lr=0.001")
    status, out, error = command(capsys, "export", run.path, tmp_path, "--format=gguf", "--dtype=fp32")
    assert status == 0 and "The check passed" in out, error
    with LlamaCpp(()).serving(tmp_path / "model-F32.gguf", 512) as server:
        replies = [
            server.post(
                "v1/chat/completions", messages=[{"role": "user", "content": text}], temperature=0, max_tokens=32
            )
            for text in QUESTIONS
        ]
    theirs = [reply["choices"][0]["message"]["content"] for reply in replies]
    assert theirs == runner.generate(run.path, QUESTIONS, max_new_tokens=32)
    assert all(theirs) and "7 of 7 greedy answers" in out


def test_a_quantized_export_passes_and_one_that_was_tampered_with_fails(small, tmp_path, capsys):
    status, out, error = command(capsys, "export", small.path, tmp_path, "--format=gguf", "--quantize=q8_0")
    assert status == 0 and "Stops: the same, at <|im_end|> <repo_name>" in out and "off by" in out, error
    assert {file.name for file in tmp_path.iterdir()} == {"model-Q8_0.gguf", "Modelfile", "README.md"}
    assert (
        "off by" in (tmp_path / "README.md").read_text()
        and str(tmp_path.parent) not in (tmp_path / "README.md").read_text()
    )
    file = tmp_path / "model-Q8_0.gguf"
    whole = file.read_bytes()
    for before, after, fault in [
        (b"a helpful AI", b"a harmful AI", "Tokens: 6 of 7 prompts"),
        (b"ggml.eot_token_id", b"ggml.xxx_token_id", "llama.cpp goes on after <repo_name>"),
    ]:
        assert before in whole
        file.write_bytes(whole.replace(before, after))
        status, _, error = command(capsys, "export", small.path, tmp_path, "--check-only")
        assert status == 1 and fault in error


def test_a_template_that_was_changed_in_the_run_folder_fails_too(small, tmp_path, capsys):
    template = Path(shutil.copytree(small.path, tmp_path / "run"), "final/chat_template.jinja")
    template.write_text(
        template.read_text().replace("assistant\n", "assistant \n").replace("assistant\\n", "assistant \\n")
    )
    status, _, error = command(capsys, "export", tmp_path / "run", tmp_path / "out", "--format=gguf")
    assert status == 1 and "Tokens: 7 of 7 prompts" in error


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not on PATH")
def test_ollama_answers_from_the_modelfile_as_the_model_does(small, tmp_path):
    runner.export(small.path, tmp_path / "out", format="gguf", check=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ollama = LlamaServer(probe.getsockname()[1], "")
    environment = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": ollama.address, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "Listening on" in line)
            threading.Thread(target=process.stderr.read, daemon=True).start()
            subprocess.run(["ollama", "create", "mine", "-f", tmp_path / "out/Modelfile"], env=environment, check=True)
            for chat in PROBES:
                options = {"temperature": 0, "num_predict": 6, "num_thread": 1}
                reply = ollama.post("api/chat", model="mine", messages=chat, stream=False, options=options)
                expected = open_prompter(small.path, trust_code=False).render(chat, chat=True).ids
                assert reply["prompt_eval_count"] == len(expected)
                assert (
                    reply["message"]["content"].strip()
                    == runner.generate(small.path, chat, max_new_tokens=6)[0].strip()
                )
        finally:
            process.terminate()


def test_an_unknown_type_is_refused_before_any_work(tiny, tmp_path, capsys):
    status, _, error = command(capsys, "export", tiny.model(), tmp_path / "out", "--format=gguf", "--quantize=q4km")
    assert status == 2 and "Did you mean Q4_K_M?" in error
