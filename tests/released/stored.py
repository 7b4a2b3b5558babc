"""How the stored runs are copied and read. The tests and write_fixtures.py share it."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_AT = "/tmp/espalier-released"  # the one absolute path in the fixtures

TOKENS = [[3, 6, 17, 40, 58, 2, 4, 9, 33, 2]]
TOLERANCE = 1e-4  # another CPU rounds differently


def copy_runs(release, root):
    """Copy a release's runs into `root`, and point the paths in their configs at the copy."""
    shutil.copytree(FIXTURES / release / "root", root, symlinks=True, dirs_exist_ok=True)
    for file in (*root.rglob("config.yaml"), *root.rglob("adapter_config.json")):
        file.write_bytes(file.read_bytes().replace(WRITTEN_AT.encode(), bytes(root)))
    return root


def close_to(expected):
    return pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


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
    if not (folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder, **settings).eval()
    base = kind.from_pretrained(read_json(folder / "adapter_config.json")["base_model_name_or_path"], **settings)
    return PeftModel.from_pretrained(base, folder).eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(input_ids=torch.tensor(tokens)).logits


def last_logits(export):
    """Return the logits that plain transformers gives an export after TOKENS and the last token of its vocabulary."""
    model = plain_model(export)
    return logits(model, [[*TOKENS[0], model.config.vocab_size - 1]])[0, -1].clone()


def step_metrics(run):
    """Return the metrics that show whether a step was the same, as `STEP/NAME`."""
    names = ("loss", "grad_norm", "lr", "rows", "reward", "tools/call_frequency", "eval/loss", "eval/reward")
    found = {}
    for line in read_lines(run / "metrics.jsonl"):
        found |= {f"{line['step']}/{name}": line[name] for name in names if name in line}
    return found


def in_root(arguments, root):
    return [argument.replace("{root}", str(root)) for argument in arguments]
