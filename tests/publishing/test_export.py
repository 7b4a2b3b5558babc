import json
import resource
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.commands import command, plain_model
from tests.support.tiny import TEMPLATE, make_tokenizer, write_jsonl

IDS = [[3, 10, 25, 40, 2, 4, 12, 31, 7, 2]]
LOAD = f"""
import json, sys, torch, transformers
sys.modules["peft"] = sys.modules["bitsandbytes"] = sys.modules["runner"] = None
logits = {{}}
for folder in sys.argv[1:]:
    kind = getattr(transformers, json.load(open(folder + "/config.json"))["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    logits[folder] = model(torch.tensor({IDS})).logits.tolist()
print(json.dumps(logits))
"""


def logits(model):
    return model(input_ids=torch.tensor(IDS)).logits


@pytest.mark.full
def test_exported_logits_match_in_a_process_with_transformers_alone(tiny, tmp_path, capsys):
    llama, gpt2, mixtral, tied = (
        *map(tiny.model, ("llama", "gpt2", "mixtral")),
        tiny.model(tie_word_embeddings=True),
    )
    full = tiny.train("adapter=none")
    cases = {
        "lora": (llama, None, []),
        "dora": (llama, None, ["adapter=dora"]),
        "qlora": (llama, "nf4", ["adapter=qlora"]),
        "some-layers": (llama, "nf4", ["adapter=qlora", "adapter.targets=[q_proj]"]),
        "lora8bit": (llama, "int8", ["adapter=lora8bit"]),
        "conv1d": (gpt2, "nf4", ["adapter=qlora"]),
        "experts": (mixtral, None, []),
        "tied-head": (tied, None, ["adapter.targets=[lm_head,q_proj]"]),
        "reward": (llama, "nf4", ["adapter=qlora", "rl_method=reward"]),
        "chain": (full.final, None, [f"init_from={full.path}", f"model.path={llama}"]),
    }
    runs = {name: tiny.train(f"model.path={base}", *overrides) for name, (base, _, overrides) in cases.items()}
    expected = {"none": logits(plain_model(full.final))}
    for name, (base, quantization, _) in cases.items():
        expected[name] = logits(plain_model(base, runs[name].final, quantization, classifier=name == "reward"))
        if name != "reward":
            assert (expected[name] - logits(plain_model(base, None, quantization))).abs().max() > 0.05, name
    for name, run in (runs | {"none": full}).items():
        status, _, error = command(capsys, "export", run.path, tmp_path / name)
        assert status == 0, error

    done = subprocess.run([sys.executable, "-c", LOAD, *expected], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, actual in json.loads(done.stdout).items():
        # An 8-bit layer rounds its input too.
        tolerance = 0.15 if name == "lora8bit" else 1e-4
        torch.testing.assert_close(torch.tensor(actual), expected[name], atol=tolerance, rtol=0, msg=name)
    assert AutoTokenizer.from_pretrained(tmp_path / "qlora").chat_template == TEMPLATE
    card = (tmp_path / "qlora/README.md").read_text()
    assert all(text in card for text in (llama.name, "dpo", tiny.pairs.name, "dequantized nf4", "beta: 0.1"))
    assert str(tiny.root) not in card


def test_refusals(tiny, tmp_path, capsys):
    run, reward = tiny.train(), tiny.train("rl_method=reward")
    (tmp_path / "mine.txt").write_text("keep")
    for arguments, message in [
        (["export", run.path, tmp_path], "not an empty folder"),
        (["export", tmp_path, tmp_path / "out"], "not a run folder"),
        (["generate", reward.path, "waa"], "reward model"),
        (["generate", run.path, " "], "empty"),
        (["generate", run.path, "waa " * 300], "reads 256 at most"),
        (["generate", run.path, "waa", "--seed=1"], "--temperature"),
    ]:
        status, _, error = command(capsys, *arguments)
        assert status == 2 and message in error
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def greedy(model, text, count):
    tokenizer = make_tokenizer()
    ids, new = tokenizer(text)["input_ids"], []
    while len(new) < count and new[-1:] != [tokenizer.eos_token_id]:
        new.append(int(model(input_ids=torch.tensor([ids + new])).logits[0, -1].argmax()))
    return tokenizer.decode([token for token in new if token != tokenizer.eos_token_id])


@pytest.mark.parametrize("overrides", [["adapter=qlora"], ["adapter=prompt_tuning", "engine=trl", "rl_method=sft"]])
def test_generate_answers_as_the_trained_model(tiny, tmp_path, capsys, overrides):
    run, is_quantized = tiny.train(*overrides), "adapter=qlora" in overrides
    model, prompts = plain_model(tiny.model(), run.final, "nf4" if is_quantized else None), ["waa wab wac wad", "wfb"]
    status, out, _ = command(capsys, "generate", run.path, *prompts, "--max-new-tokens=7")
    assert status == 0
    assert out == "".join(f"> {p}\n{greedy(model, f'<user> {p} <eos> <assistant>', 7)}\n\n" for p in prompts)
    if not is_quantized:
        assert "virtual tokens" in command(capsys, "export", run.path, tmp_path / "out")[2]


def test_generate_follows_plain_training_text_and_the_seed(tiny, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "plain.jsonl", [{"prompt": f"waa {n}", "completion": " wab"} for n in range(6)])
    run = tiny.train("rl_method=sft", f"data.path={rows}")

    def answer(*flags):
        return command(capsys, "generate", run.path, "waa 3", "--max-new-tokens=6", *flags)[1]

    assert answer() == greedy(plain_model(tiny.model(), run.final), "waa 3", 6) + "\n" != answer("--chat")
    assert answer("--temperature=1", "--seed=1") == answer("--temperature=1", "--seed=1")
    assert answer("--temperature=1", "--seed=1") != answer("--temperature=1", "--seed=2")


def test_a_full_disk_is_refused_and_leaves_nothing(tiny, tmp_path, capsys):
    run, limits = tiny.train("train.max_steps=1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        status, _, err = command(capsys, "export", run.path, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "Free some space" in err
    assert list(tmp_path.iterdir()) == []
