"""A task that needs a tool: how many parts are on a shelf, which only the stock list knows.

    python examples/tools/stock.py outputs/tool-demo

writes a tiny random model, demonstrations for SFT, and questions for GRPO. docs/tools.md says what follows.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

SHELVES = range(100, 1000)


def count_parts(shelf: int) -> int:
    """Looks a shelf up in the stock list.

    Args:
        shelf: Its number.
    """
    if shelf not in SHELVES:
        raise ValueError("There is no such shelf.")
    return random.Random(shelf).randint(10, 99)


def question(shelf: int) -> list[dict[str, Any]]:
    """Return the conversation that asks about a shelf."""
    return [{"role": "user", "content": f"How many parts are on shelf {shelf}?"}]


def demonstration(shelf: int, rng: random.Random) -> list[dict[str, Any]]:
    """Return a conversation for SFT. One in three uses the tool. The others guess, which GRPO has to undo."""
    if rng.random() > 1 / 3:
        return [*question(shelf), {"role": "assistant", "content": f"There are {rng.randint(10, 99)}."}]
    call = {"type": "function", "function": {"name": "count_parts", "arguments": {"shelf": shelf}}}
    return [
        *question(shelf),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "count_parts", "content": str(count_parts(shelf))},
        {"role": "assistant", "content": f"There are {count_parts(shelf)}."},
    ]


def write_model(folder: Path, texts: list[str]) -> None:
    """Save a random two-layer Llama, with a tokenizer that spells numbers digit by digit."""
    import torch
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    pieces = pre_tokenizers.Split(Regex(r"\d|\n"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pieces, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    special = ["<|im_start|>", "<|im_end|>"]
    letters = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        texts, trainers.BpeTrainer(special_tokens=special, initial_alphabet=letters, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes, **tokens, initializer_range=0.1)).save_pretrained(folder)


def prepare(folder: Path) -> None:
    """Write the data files and the model into `folder`."""
    from transformers.utils import get_json_schema

    rng = random.Random(0)
    tools = [get_json_schema(count_parts)]
    shelves = rng.sample(SHELVES, len(SHELVES))
    held_out, seen = shelves[:100], shelves[100:]
    files = {
        "demonstrations": [{"messages": demonstration(shelf, rng), "tools": tools} for shelf in 3 * seen],
        "questions": [{"prompt": question(shelf), "answer": count_parts(shelf)} for shelf in seen],
        "held_out": [{"prompt": question(shelf), "answer": count_parts(shelf)} for shelf in held_out],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    call = json.dumps({"name": "count_parts", "arguments": {"shelf": 1}})
    words = "system\nuser\nassistant\ntool\n<tools>\n</tools>\n<tool_call>\n</tool_call>\nThere are 1."
    write_model(folder / "model", [json.dumps(tools[0]), call, words, question(1)[0]["content"]])


if __name__ == "__main__":
    prepare(Path(sys.argv[1] if len(sys.argv) > 1 else "outputs/tool-demo"))
