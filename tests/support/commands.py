import csv

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from runner.cli.main import main


def command(capsys, *arguments):
    """The exit status, standard output and standard error."""
    capsys.readouterr()
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def summary(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def plain_model(base, adapter=None, quantization=None, classifier=False):
    """As a user of transformers and peft would load it."""
    options = {"num_labels": 1} if classifier else {}
    if quantization == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    elif quantization == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    kind = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    model = kind.from_pretrained(base, dtype=torch.float32, device_map="cpu", attn_implementation="eager", **options)
    model = (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()
    for module in model.modules():
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt") and hasattr(module, "in_features"):
            module.training = True  # in eval mode, a CPU rounds their inputs too
    return model.requires_grad_(False)
