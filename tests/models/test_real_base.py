"""A real base model learns to stop in a template that it has never seen."""

import json
import os
import random
import re
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny import write_jsonl


@pytest.mark.external
def test_smollm2s_base_stops_in_plain_transformers_after_30_steps_of_chatml(tmp_path):
    sums = [(a, b) for a in range(2, 20) for b in range(2, 20)]
    random.Random(0).shuffle(sums)
    rows = [{"question": f"What is {a} + {b}?", "answer": f"It is {a + b}."} for a, b in sums]
    data, run, out = write_jsonl(tmp_path / "sums.jsonl", rows[5:]), tmp_path / "run", tmp_path / "out"
    settings = ["model=smollm2-135m-base", "model.chat_template=chatml", "rl_method=sft", "hardware=cpu"]
    settings += ["train.max_steps=30", "train.batch_size=4", "data.eval_fraction=0"]
    for arguments in ([*settings, f"data.path={data}", f"output_dir={run}"], ["export", run, out]):
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        subprocess.run([sys.executable, "-m", "runner", *arguments], check=True, env=online)

    tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out, dtype="float32")
    assert json.loads((run / "final/adapter_config.json").read_text())["trainable_token_indices"] == {
        "embed_tokens": tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    }
    answers = []
    for row in rows[:5]:
        chat = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        answers.append(tokenizer.decode(model.generate(**prompt, max_new_tokens=24)[0, prompt["input_ids"].shape[1] :]))
    print(answers)
    assert all(re.fullmatch(r"It is \d+\.<\|im_end\|>", answer) for answer in answers), answers
