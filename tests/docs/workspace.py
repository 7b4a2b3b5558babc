"""A folder with all that the docs assume a reader has: data files, earlier runs, and tiny models under hub ids."""

import csv
import gzip
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from runner.cli.main import main
from tests.docs.reading import REPOSITORY
from tests.released import stored
from tests.support.images import picture
from tests.support.tiny import write_jsonl

RELEASE = "43b4b5a"  # its fixtures have a model that spells any text and ends its turn, a sweep and a race
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = ["train.max_steps=1", "train.batch_size=2", "data.max_rows=12"]

TRL = f"model_name_or_path: {DEFAULT_MODEL}\ndataset_name: pairs.jsonl\n"
LLAMA_FACTORY = f"model_name_or_path: {DEFAULT_MODEL}\nstage: sft\ndataset: shelves\ndataset_dir: .\n"
DATASET_INFO = '{"shelves": {"file_name": "pairs.jsonl", "columns": {"prompt": "question", "response": "chosen"}}}'
AXOLOTL = f"""\
base_model: {DEFAULT_MODEL}
rl: dpo
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_linear: true
micro_batch_size: 1
gradient_accumulation_steps: 1
learning_rate: 0.0001
datasets:
  - path: pairs.jsonl
    type: passthrough.default
"""
# The runs that a page uses without showing how they were trained.
EARLIER_RUNS = {
    "RUN": ["data.path=pairs.jsonl", "data.eval_fraction=0.3", "train.save_every=1"],
    "runs/kto": ["rl_method=kto", "data.path=pairs.jsonl"],
    "outputs/reward": ["rl_method=reward", "data.path=pairs.jsonl"],
    "outputs/chat": ["rl_method=sft", "model=smollm2-135m-base", "model.chat_template=chatml"],
    "outputs/RUN": ["rl_method=sft", "model=qwen3.5-4b", "data.path=words.jsonl"],
}
STORED_FOLDERS = {
    "SWEEP_FOLDER": "sweep",
    "FOLDER": "sweep",
    "races/first": "race",
    "races/dates": "race",
    "races/thumbs": "race",
}


def write_models(folder, tiny):
    """Return the folder of a tiny model for each hub id that the tests use, and of a "deep" and a "wide" one."""
    chat = stored.FIXTURES / RELEASE / "root/model"
    base = shutil.copytree(chat, folder / "base")
    (base / "chat_template.jinja").unlink()
    models = {"HuggingFaceTB/SmolLM2-135M": base, "Qwen/Qwen3.5-4B": tiny.family("qwen3_5")}
    models["HuggingFaceTB/SmolVLM-256M-Instruct"] = tiny.vlm("smolvlm")
    for name in (DEFAULT_MODEL, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B"):
        models[name] = chat

    # The docs name layers from 20 on, and QAT's groups have 32 weights.
    torch.manual_seed(0)
    for name, sizes in {"deep": {"num_hidden_layers": 21}, "wide": {"hidden_size": 32, "head_dim": 16}}.items():
        models[name] = folder / name
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(chat, **sizes)).save_pretrained(models[name])
        AutoTokenizer.from_pretrained(chat).save_pretrained(models[name])
    return models


def chat(role, text):
    return [{"role": role, "content": text}]


class Workspace:
    def __init__(self, path, models):
        self.path = path
        self.models = models
        shutil.copytree(REPOSITORY / "examples", path / "examples", ignore=shutil.ignore_patterns("__pycache__"))
        (path / "axolotl.yml").write_text(AXOLOTL, encoding="utf-8")
        (path / "trl_dpo.yaml").write_text(TRL, encoding="utf-8")
        (path / "llamafactory.yaml").write_text(LLAMA_FACTORY, encoding="utf-8")
        (path / "dataset_info.json").write_text(DATASET_INFO, encoding="utf-8")
        self._write_data()
        self._write_feedback()

    def _write_data(self):
        questions = [f"Shelf {number}?" for number in range(12)]
        pairs = [{"question": text, "chosen": "apple pear", "rejected": "nail bolt"} for text in questions]
        for name in ("pairs.jsonl", "rows.jsonl"):
            write_jsonl(self.path / name, pairs)
        write_jsonl(self.path / "validation.jsonl", [pairs[0] | {"question": "Which crate?"}])
        (self.path / "photos").mkdir()
        for number in range(len(pairs)):
            picture(number).save(self.path / f"photos/{number}.jpg")
        write_jsonl(self.path / "photos.jsonl", [{"images": [f"photos/{n}.jpg"]} | row for n, row in enumerate(pairs)])
        for name in ("feedback.csv", "ours.csv", "questions.csv"):
            with (self.path / name).open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, list(pairs[0]))
                writer.writeheader()
                writer.writerows(pairs)

        prompts = [{"prompt": chat("user", text), "answer": 5, "budget": 9, "city": "fig"} for text in questions]
        for name in ("questions.jsonl", "shopping.jsonl"):
            write_jsonl(self.path / name, prompts)
        turns = [{"messages": 2 * (chat("user", text) + chat("assistant", "fig"))} for text in questions]
        write_jsonl(self.path / "chats.jsonl", turns)
        write_jsonl(self.path / "words.jsonl", [{"prompt": f"waa {n}", "completion": " wab"} for n in range(10)])
        documents = "".join(f'{{"text": "fig {number}"}}\n' for number in range(40))
        (self.path / "corpus").mkdir()
        (self.path / "corpus/a.jsonl.gz").write_bytes(gzip.compress(documents.encode()))

        replies = [{"role": "assistant", "text": text, "rank": rank} for rank, text in enumerate(["fig", "nail"])]
        trees = [{"prompt": {"role": "prompter", "text": text, "replies": replies}} for text in questions]
        write_jsonl(self.path / "trees.jsonl", trees)
        messages = []
        for text in questions:
            messages.append({"message_id": text, "role": "prompter", "text": text})
            messages += [{"message_id": text + reply["text"], "parent_id": text, **reply} for reply in replies]
        write_jsonl(self.path / "messages.jsonl", messages)
        tickets = [{"ticket": {"body": text}, "replies": [{"text": "fig"}]} for text in questions]
        write_jsonl(self.path / "tickets.jsonl", tickets)
        votes = [{"result": [{"type": "pairwise", "value": {"selected": "left"}}]}]
        tasks = [{"prompt": text, "answer1": "fig", "answer2": "nail"} for text in questions]
        write_jsonl(self.path / "export.json", [{"data": task, "annotations": votes} for task in tasks])

        # Every column that an example of data.columns names.
        texts = {"ticket": "Shelf 1?", "good reply": "fig", "draft": "nail", "left": "fig", "right": "rust", "pick": 0}
        write_jsonl(self.path / "columns.jsonl", [texts | {"prompt": text} for text in questions])

    def _write_feedback(self):
        """Write the files that docs/feedback.md names: a good and a bad answer to each question, in three layouts."""
        thumbs, rated, lists = [], [], []
        for number in range(12):
            question = f"Shelf {number}?"
            items = []
            for text, score, thumb, verdict in (("fig", 4, "thumbs_up", "ship"), ("nail", 1, "thumbs_down", "redo")):
                row = {"question": question, "response": text}
                thumbs.append(row | {"feedback": thumb, "verdict": verdict})
                rated.append(row | {"helpfulness": score, "metadata": {"rating": score}})
                items.append({"response": text, "overall_score": score, "annotations": {"honesty": {"Rating": score}}})
            lists.append({"instruction": question, "completions": items})
        for name, rows in (("thumbs", thumbs), ("rated", rated), ("lists", lists)):
            write_jsonl(self.path / f"{name}.jsonl", rows)

    def write_files_of(self, page):
        """Write the Python files and presets that a page names in a comment, and its experiment file or judge."""
        for code in page["python"]:
            named = re.match(r"# (\w+\.py)\n", code)
            if named:
                (self.path / named[1]).write_text(code, encoding="utf-8")
        for text in page["yaml"]:
            name = "support-bot.yaml" if text.startswith("# @package") else "judge.yaml"
            if named := re.match(r"# (my-conf/\S+\.yaml)\n", text):
                name = named[1]
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text, encoding="utf-8")

    @contextmanager
    def with_models(self):
        """Let each hub id be a folder here. Outside of this block, the hub is out of reach."""
        links = [self.path / name for name in self.models]
        for link, folder in zip(links, self.models.values(), strict=True):
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(folder)
        yield
        for link in links:
            link.unlink()

    def provide(self, path):
        """Make the earlier run, export or sweep that `path` is or lies in, unless a command has made it."""
        for name in map(str, (Path(path), *Path(path).parents)):
            if (self.path / name).exists():
                continue
            if name in EARLIER_RUNS:
                self.train(*EARLIER_RUNS[name], f"output_dir={name}")
            elif name in STORED_FOLDERS:
                root = stored.copy_runs(RELEASE, self.path / f"stored-{Path(name).name}")
                shutil.copytree(root / STORED_FOLDERS[name], self.path / name, symlinks=True)

    def train(self, *overrides):
        assert main([*SHORT, *overrides]) == 0, overrides


def first_step(run):
    return next(line for line in stored.read_lines(run / "metrics.jsonl") if "loss" in line)
