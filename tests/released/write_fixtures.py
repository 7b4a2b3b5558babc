"""Has a release write its fixtures, into a new folder fixtures/COMMIT. Run it once for each release:

    python -m tests.released.write_fixtures COMMIT

The fixtures are worth something because that commit wrote them: a failing test is never fixed by writing them again.
Each folder records its own commands, so the runs below may change for the next release without touching earlier ones.
"""

import importlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from tests.docs.reading import read_docs
from tests.released import stored

REPOSITORY = Path(__file__).parents[2]
ROOT = Path(stored.WRITTEN_AT)
EXAMPLE_PLUGIN = "examples/plugin/espalier_example/__init__.py"
# What can be made again, or names the machine.
LEFT_OUT = ("cache", "*.log", "report.html", "__pycache__", ".lock")

COMMON = [
    *("model.path={root}/model", "data.path={root}/pairs.jsonl", "data.eval_fraction=0.25", "hardware=cpu"),
    *("train.batch_size=4", "train.max_steps=4", "train.lr=0.01", "train.keep_checkpoints=1", "cache_dir={root}/cache"),
]
LORA = ["adapter.r=2", "adapter.targets=[v_proj,down_proj]"]
GRPO = ["rl_method=grpo", *LORA, "rl_method.num_generations=4", "rl_method.max_completion_length=24"]
NEW_TOKENS = ["rl_method=sft", *LORA, "data.path={root}/tagged.jsonl", "model.new_tokens=['<plan>','</plan>']"]
FINISHED = {
    "qlora": ["rl_method=dpo", "adapter=qlora", *LORA],
    "new-tokens-finished": NEW_TOKENS,
}
PAUSED = {
    "sharded": ["rl_method=sft", "adapter=none", "hardware=2xcpu", "hardware.strategy=fsdp"],
    "stream": ["rl_method=dpo", *LORA, "data.streaming=true", "data.shuffle_buffer=5", "data.max_eval_rows=2"],
    "new-tokens": NEW_TOKENS,
    "tools": [
        *GRPO,
        *("data.path={root}/shelves.jsonl", "rl_method.tools=['{root}/stock.py:count']", "rl_method.max_turns=2"),
        *("rl_method.rewards=[final_number]", "rl_method.max_completion_length=48", "train.lr=0.001"),
    ],
    "grpo": [
        *GRPO,
        *("data.path={root}/thoughts.jsonl", "rl_method.rewards=[final_number,length:4]"),
        *("rl_method.loss_type=cispo", "rl_method.temperature=1.2"),
    ],
    "windows-1252": ["rl_method=sft", *LORA, "data.path={root}/windows-1252.csv", "data.max_length=64"],
    "after-qlora": ["rl_method=sft", *LORA, "init_from={root}/qlora"],
}
SWEEP = ["rl_method=dpo,simpo", *LORA]
RACE = ["rl_method=dpo,simpo", *LORA, "train.lr=1e-4,0.01", "train.max_steps=10", "data.eval_fraction=0.5"]

STOCK = '''def count(shelf: int) -> int:
    """Counts parts.

    Args:
        shelf: Its number.
    """
    return 9 - shelf
'''
GOOD_WORDS = ["apple", "pear", "plum", "fig"]
BAD_WORDS = ["nail", "bolt", "wire", "rust"]
PROMPTS = ["apple bolt fig", "Shelf 3?"]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write_lines(name, rows):
    (ROOT / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_data():
    """Write the data files, and return chats like those in them."""
    rng = random.Random(0)

    def words(choices, most):
        return " ".join(rng.choices(choices, k=rng.randint(2, most)))

    triples = [(words(GOOD_WORDS + BAD_WORDS, 6), words(GOOD_WORDS, 4), words(BAD_WORDS, 4)) for _ in range(40)]
    pairs = [{"prompt": [user(a)], "chosen": [assistant(b)], "rejected": [assistant(c)]} for a, b, c in triples]
    write_lines("pairs.jsonl", pairs)
    tagged = [{"messages": [user(a), assistant(f"<plan>{c}</plan>{b}")]} for a, b, c in triples[:16]]
    write_lines("tagged.jsonl", tagged)
    write_lines("shelves.jsonl", [{"prompt": [user(f"Shelf {n}?")], "answer": 9 - n} for n in range(10)])
    write_lines("thoughts.jsonl", [{"prompt": [user(f"Guess {n}.")], "answer": 1 + n % 2} for n in range(10)])
    (ROOT / "stock.py").write_text(STOCK, encoding="utf-8")

    lines = ["prompt,completion", *(f"café {a},“{b}”" for a, b, _ in triples[:16])]
    lines.insert(5, "overlong," + "plum wire " * 60)
    (ROOT / "windows-1252.csv").write_bytes("\n".join([*lines, ""]).encode("cp1252"))

    chats = []
    # The rejected words are the more likely, so that a race has something to gain.
    for prompt, good, bad in triples[:24]:
        chats.append([user(prompt), assistant(rng.choice([good, bad, bad]))])
    # A number that is only in a thought is an answer to some releases' rewards, and not to others'.
    for n in range(10):
        answer = rng.choice(["<think>1</think>fig", "<think>2</think>fig", "<think>1</think>2", "1"])
        chats.append([user(f"Guess {n}."), assistant(answer)])
    return chats


def tool_chats():
    """Return chats about shelves, of which most use the tool and some guess."""
    chats = []
    for shelf in range(10):
        call = {"type": "function", "function": {"name": "count", "arguments": {"shelf": shelf}}}
        result = {"role": "tool", "name": "count", "content": str(9 - shelf)}
        question = user(f"Shelf {shelf}?")
        chats.append([question, assistant("") | {"tool_calls": [call]}, result, assistant(str(9 - shelf))])
        if shelf % 3 == 0:
            chats.append([question, assistant("5")])
    return chats


def write_model(chats, template):
    """Write a tiny Llama that has learned to end its turn, to think and to call the tool, so that rewards vary."""
    namespace = {}
    exec(STOCK, namespace)
    tools = [get_json_schema(namespace["count"])]

    backend = Tokenizer(models.BPE())
    words = "|".join(GOOD_WORDS + BAD_WORDS)
    pieces = pre_tokenizers.Split(Regex(rf"\d|\n|<\|\w+\|>|</?think>| ?\b(?:{words})"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    renderer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template)
    renderer.add_tokens(["<|im_start|>"], special_tokens=True)
    texts = renderer.apply_chat_template(chats, tokenize=False)
    without_schema = renderer.apply_chat_template(tool_chats(), tokenize=False)
    texts_with_tools = renderer.apply_chat_template(tool_chats(), tools=tools, tokenize=False)
    trainer = trainers.BpeTrainer(
        vocab_size=384,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(4 * (texts + without_schema) + texts_with_tools[:1], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )
    tokenizer.save_pretrained(ROOT / "model")

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **tokens, initializer_range=0.1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rng = random.Random(0)
    for _ in range(300):
        for examples in (rng.sample(texts, 8), rng.sample(texts_with_tools, 3)):
            batch = tokenizer(examples, padding=True, return_tensors="pt")
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(ROOT / "model")


def command(overrides, folder):
    """Return a run's overrides, with `{root}` still in them. Later ones win."""
    texts = [*COMMON, *overrides, f"output_dir={{root}}/{folder}"]
    return list({text.partition("=")[0]: text for text in texts}.values())


class Recorder:
    """Gives commands to the release, and keeps what it computes."""

    def __init__(self):
        self.runner = importlib.import_module("runner")
        self.main = importlib.import_module("runner.cli.main").main
        self.logits = {}

    def run(self, arguments, status=0):
        assert self.main(stored.in_root(arguments, ROOT)) == status, arguments

    def answers_and_logits(self, path):
        """Return the greedy answers of the model at `path`, and keep the logits of its export under that path."""
        with tempfile.TemporaryDirectory() as out:
            self.run(["export", f"{{root}}/{path}", out, "--dtype", "fp32"])
            self.logits[path] = stored.last_logits(Path(out))
        return self.runner.generate(ROOT / path, PROMPTS, max_new_tokens=8)

    def measures(self, name):
        with tempfile.TemporaryDirectory() as out:
            self.run(["compare", f"{{root}}/{name}", "--out", out])
            return stored.measures(Path(out))


def write_runs(recorder):
    """Write the folders that are kept, and return the command of each."""
    commands = {name: command(overrides, name) for name, overrides in (FINISHED | PAUSED).items()}
    for name in FINISHED:
        recorder.run(commands[name])
    for name in PAUSED:
        recorder.run([*commands[name], "train.pause_at=2"], status=1)

    # Of the sweep's two jobs, one is finished and one is paused.
    commands["sweep"] = ["-m", *command([*SWEEP, "sweep_parallel=1"], "sweep")]
    recorder.main(stored.in_root([*commands["sweep"], "train.pause_at=2"], ROOT))
    recorder.run(command([*SWEEP, "rl_method=dpo"], "sweep/rl_method-dpo"))
    recorder.run(["compare", "{root}/sweep"])

    commands["race"] = ["race", *command([*RACE, "sweep_parallel=1"], "race")]
    recorder.run(commands["race"])
    return commands


def go_on(recorder, commands):
    """Finish every run, and return what the release computed on the way."""
    models = [*FINISHED, *(f"{name}/checkpoints/step-2" for name in PAUSED), "race/best"]
    answers = {path: recorder.answers_and_logits(path) for path in models}
    for name in PAUSED:
        recorder.run(commands[name])
        answers[name] = recorder.answers_and_logits(name)
    recorder.run(commands["sweep"])
    measures = {name: recorder.measures(name) for name in ("sweep", "race")}
    best = (ROOT / "race/best").resolve().name
    recorder.run(["-m", *commands["race"][1:]])  # trains the jobs that the race stopped
    runs = [file.parent for file in sorted(ROOT.rglob("metrics.jsonl")) if "best" not in file.parts]
    steps = {str(run.relative_to(ROOT)): stored.step_metrics(run) for run in runs}
    return {"answers": answers, "measures": measures, "best": best, "steps": steps}


def write_json(file, value):
    file.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def use_release(commit, checkout):
    """Unpack the commit, and make it the `runner` that this process and its workers import."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    folders = [str(checkout), str(checkout / "kernels")]
    sys.path[:0] = folders
    os.environ.update(PYTHONPATH=os.pathsep.join(folders), OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.chdir(checkout)
    torch.set_num_threads(1)
    assert Path(importlib.import_module("runner").__file__).is_relative_to(checkout)


def write_fixtures(commit, checkout):
    folder = stored.FIXTURES / commit
    folder.mkdir()
    write_json(folder / "docs.json", read_docs(checkout))
    ROOT.mkdir()
    try:
        shutil.copy(checkout / EXAMPLE_PLUGIN, ROOT / "plugin.py")
        write_model(write_data(), next(checkout.glob("runner/**/chatml.jinja")).read_text(encoding="utf-8"))
        recorder = Recorder()
        commands = write_runs(recorder)
        shutil.copytree(ROOT, folder / "root", symlinks=True, ignore=shutil.ignore_patterns(*LEFT_OUT))
        record = {"commands": commands, "finished": list(FINISHED), "paused": list(PAUSED), "prompts": PROMPTS}
        write_json(folder / "record.json", record | go_on(recorder, commands))
        save_file(recorder.logits, folder / "logits.safetensors")
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as unpacked:
        use_release(sys.argv[1], Path(unpacked))
        write_fixtures(sys.argv[1], Path(unpacked))
