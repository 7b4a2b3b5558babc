"""The stored runs' commands, and how their files are read. The tests and write_fixtures.py share it."""

import csv
import json
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_AT = "/tmp/espalier-released"  # the one absolute path in the fixtures

COMMON = [
    *("model.path={root}/llama", "data.path={root}/pairs.jsonl", "data.eval_fraction=0.3", "data.max_length=64"),
    *("hardware=cpu", "train.batch_size=4", "train.max_steps=4", "train.lr=0.01", "cache_dir={root}/cache"),
]
RUNS = {
    "lora": ["rl_method=dpo", "adapter.r=2"],
    "full": ["rl_method=sft", "adapter=none"],
    "reward": ["rl_method=reward", "adapter.r=2"],
    "experts": ["rl_method=dpo", "adapter.r=2", "model.path={root}/mixtral"],
}
INTERRUPTED = ("lora", "full", "experts")  # each also as NAME-interrupted, stopped after step 2
LANGUAGE_MODELS = ("lora", "full", "experts")
SWEEP = ["rl_method=dpo,simpo", "adapter.r=2", "train.max_steps=2"]
# New runs, of which only the first loss is stored.
NEW_RUNS = {
    "lora-on-lora": ["init_from={root}/lora", "rl_method=sft", "adapter.r=2"],
    "full-on-lora": ["init_from={root}/lora", "rl_method=sft", "adapter=none"],
    "lora-on-full": ["init_from={root}/full", "rl_method=simpo", "adapter.r=2"],
    "reward-on-reward": ["init_from={root}/reward", "rl_method=reward", "adapter.r=2"],
    "plugin": ["init_from={root}/lora", "plugins=['{root}/plugin.py:Example']", "rl_method=hinge", "adapter.r=2"],
}
PROMPTS = ["waa wbc wfd", "3 wec 7 wab wda"]
TOKENS = [[3, 6, 17, 40, 58, 2, 4, 9, 33, 2]]


def command(root, overrides, folder):
    """Later overrides win."""
    texts = [text.format(root=root) for text in [*COMMON, *overrides, f"output_dir={{root}}/{folder}"]]
    return list({text.partition("=")[0]: text for text in texts}.values())


def comparisons(root):
    """Arguments of `compare`, by name."""
    runs = [str(root / name) for name in ("lora", "full", "experts", "reward")]
    return {
        "runs": runs,
        "sweep": [str(root / "sweep")],
        "judged": [*runs[:2], "--reward", str(root / "reward"), "--rows", "3"],
    }


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def losses(run):
    return [line["loss"] for line in read_lines(run / "metrics.jsonl") if "loss" in line]


def final_weights(run):
    (file,) = (run / "final").glob("*.safetensors")
    return load_file(file)


def measures(folder):
    """The measures of summary.csv, as `RUN/MEASURE`."""
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    names = ("reward", "accuracy", "ratio_accuracy", "logp", "drift")
    return {f"{row['run']}/{name}": float(row[name]) for row in rows for name in names if row.get(name)}


def plain_model(folder, *, scalar_head=False):
    """A run's final/ or an export, loaded by transformers and peft alone."""
    kind, settings = AutoModelForCausalLM, {"dtype": torch.float32}
    if scalar_head:
        kind, settings = AutoModelForSequenceClassification, settings | {"num_labels": 1}
    if not (adapter := folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder, **settings).eval()
    base = kind.from_pretrained(read_json(adapter)["base_model_name_or_path"], **settings)
    return PeftModel.from_pretrained(base, folder).eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(input_ids=torch.tensor(tokens)).logits
