"""Defines functions as a notebook does, and runs short jobs on them."""

from pathlib import Path

from safetensors.torch import load_file

from tests.support.tiny import WORDS

PROMPTS = [{"prompt": f"{WORDS[row]} {WORDS[row + 9]}", "letter": "abc"[row % 3]} for row in range(12)]
GRPO = ("rl_method=grpo", "rl_method.num_generations=4", "rl_method.max_completion_length=5", "train.batch_size=2")


def cell(source, number=1):
    """The variables after a cell has run. Its number decides its file name and its line numbers."""
    variables = {"__name__": "__main__"}
    exec(compile("\n" * number + source, f"/tmp/ipykernel_{number}/{number}.py", "exec"), variables)
    return variables


def config_without_data(tiny, *overrides):
    config = tiny.config(*overrides)
    config.data.path = "builtin:demo"
    return config


def weights(result):
    tensors = load_file(Path(result["output_dir"]) / "final" / "adapter_model.safetensors")
    return {name: tensor.tolist() for name, tensor in tensors.items()}
