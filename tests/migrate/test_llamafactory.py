"""What a config of LLaMA-Factory means is what its experiment file does."""

import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

import runner
from runner.config.storage import walk
from runner.core.errors import Refusal
from runner.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.tiny import column, final_weights

HUB = {"hf_hub_url": "org/rows"}
PAIR_COLUMNS = {"ranking": True, "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}}
LABEL_COLUMNS = {"columns": {"prompt": "q", "response": "good", "kto_tag": "liked"}}
BY_STAGE = {"dpo": PAIR_COLUMNS, "rm": PAIR_COLUMNS, "kto": LABEL_COLUMNS}
ROWS = [
    {"q": f"waa {word}", "good": f"wab {word}" + " wac" * index, "bad": "wba", "liked": index % 2 == 0}
    for index, word in enumerate(["wad", "wae", "waf", "wag"])
]

MEANINGS = [
    # LLaMA-Factory's defaults, which are not ours.
    (
        {},
        "rl_method.name=sft adapter.name=lora adapter.r=8 adapter.alpha=16 train.lr=5.0e-5 train.epochs=3 "
        "train.schedule=linear train.batch_size=8 data.eval_fraction=0 data.overlong=truncate data.max_length=2048 "
        "train.gradient_checkpointing=true data.path=org/rows",
    ),
    (
        {"gpus": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "lora_rank": 32}
        | {
            "lora_target": "q_proj, v_proj",
            "additional_target": "lm_head",
            "deepspeed": "ds/ds_z3_offload_config.json",
        },
        "train.batch_size=24 adapter.alpha=64 adapter.targets=[q_proj,v_proj] adapter.full_modules=[lm_head] "
        "hardware.strategy=zero3 hardware.cpu_offload=true",
    ),
    (
        {"quantization_bit": 4, "val_size": 0.2, "max_samples": 9, "neat_packing": True, "cutoff_len": 100},
        "adapter.name=qlora adapter.double_quant=true data.eval_fraction=0.2 data.max_rows=9 train.batch_tokens=800",
    ),
    (
        {"stage": "pt", "finetuning_type": "full", "template": "qwen"},
        "rl_method.name=pretrain adapter.name=none train.batch_tokens=16384 data.stride=0 model.eos_token=<|im_end|>",
    ),
    (
        {"stage": "dpo", "pref_loss": "hinge", "pref_ftx": 0.5, "pref_beta": 0.3, "lora_dropout": 0.1},
        "rl_method.loss_type=hinge rl_method.rpo_alpha=0.5 rl_method.beta=0.3 adapter.dropout=0",
    ),
    ({"stage": "dpo", "pref_loss": "simpo"}, "rl_method.name=simpo rl_method.beta=0.1 rl_method.gamma=0.5"),
    ({"stage": "dpo", "pref_loss": "ipo"}, "rl_method.name=ipo"),
    ({"stage": "kto", "kto_chosen_weight": 2}, "rl_method.name=kto rl_method.desirable_weight=2"),
    ({"stage": "rm", "lora_dropout": 0.1}, "rl_method.name=reward adapter.dropout=0.1"),
    ({"fp16": True, "buffer_size": 16384, "vllm_maxlen": 4096, "export_size": 5}, "hardware.dtype=auto"),
    ({"streaming": True, "max_steps": 5, "buffer_size": 64}, "data.shuffle_buffer=64"),
    ({"no_cuda": True, "lr_scheduler_type": "cosine_with_restarts"}, "hardware.device=cpu train.schedule=cosine"),
    ({"adapter_name_or_path": "saves/sft", "lora_rank": 4}, "init_from=saves/sft adapter.r=16 adapter.alpha=32"),
]


@pytest.mark.parametrize(("keys", "expected"), MEANINGS, ids=[expected[:30] for _, expected in MEANINGS])
def test_a_config_keeps_its_meaning(llamafactory, keys, expected):
    config, result = llamafactory({"rows": HUB | BY_STAGE.get(keys.get("stage"), {})}, **keys)
    values = {key: value for key, _, value in walk(config)}
    wanted = {key: yaml.safe_load(text) for key, _, text in (setting.partition("=") for setting in expected.split())}
    assert ({key: values[key] for key in wanted}, result.lost) == (wanted, [])


def test_data_sets_are_found_mixed_and_held_out(llamafactory):
    datasets = {
        "a": HUB | {"subset": "en", "split": "dev", "num_samples": 50},
        "b": {"hf_hub_url": "org/code", "ms_hub_url": "mirror/code", "folder": "python"},
        "c": {"file_name": "chats.json", "formatting": "sharegpt"},
    }
    mixing = {"mix_strategy": "interleave_under", "interleave_probs": "0.75, 0.25"}
    config, result = llamafactory(datasets, dataset="a, b", eval_dataset="c", **mixing)
    assert [(source.path, source.config, source.split, source.weight) for source in config.data.all_sources] == [
        ("org/rows", "en", "dev[:50]", 0.75),
        ("hf://datasets/org/code/python", None, None, 0.25),
        ("data/chats.json", None, None, None),
    ]
    formats = [source.dataset_info["formatting"] for source in config.data.all_sources]
    assert (formats, result.lost) == (["alpaca", "alpaca", "sharegpt"], [])


def test_dataset_info_is_found_above_the_config_and_may_come_from_windows(llamafactory, tmp_path, monkeypatch):
    llamafactory({"rows": {"file_name": "rows.json"}})
    Path("data/dataset_info.json").write_text('{\r\n"rows": {"file_name": "é.json"}}', encoding="utf-8-sig")
    Path("examples").mkdir()
    Path("train.yaml").rename("examples/train.yaml")
    monkeypatch.chdir(tmp_path.parent)
    experiment = yaml.safe_load(runner.convert(tmp_path / "examples/train.yaml", gpus=1).text)
    assert experiment["data"]["path"] == str(tmp_path / "data/é.json")


def test_dataset_info_beside_the_config_gives_paths_that_hold_in_any_folder(llamafactory, tmp_path):
    llamafactory({"rows": {"file_name": "rows.json"}})
    Path("train.yaml").rename("data/train.yaml")
    Path("data").rename("project")
    experiment = yaml.safe_load(runner.convert("project/train.yaml", gpus=1).text)
    assert experiment["data"]["path"] == str(tmp_path / "project/rows.json")


@pytest.mark.parametrize("file", [None, "config.json", "tokenizer_config.json"])
def test_remote_code_stays_trusted_only_if_the_model_has_some(llamafactory, file):
    Path("model").mkdir()
    for name in ("config.json", "tokenizer_config.json"):
        Path("model", name).write_text(json.dumps({"auto_map": {}} if name == file else {}))
    config, _ = llamafactory({"rows": HUB}, model_name_or_path="model", trust_remote_code=True)
    assert config.model.trust_remote_code == (file is not None)


def test_a_new_adapter_on_an_earlier_one_still_starts_from_that_one(llamafactory):
    keys = {"stage": "dpo", "adapter_name_or_path": "saves/sft", "create_new_adapter": True}
    config, result = llamafactory({"rows": HUB | PAIR_COLUMNS}, **keys)
    (lost,) = result.lost
    assert config.init_from == "saves/sft" and " export saves/sft merged" in lost


def test_what_changes_training_and_has_no_equivalent_is_lost(llamafactory):
    keys = {"use_galore": True, "rope_scaling": "yarn", "template": "unheard_of", "pref_bco_weight": 0.5}
    keys |= {"adapter_name_or_path": "saves/sft"}  # whose reference in LLaMA-Factory is the bare base model
    _, result = llamafactory({"rows": HUB | PAIR_COLUMNS}, stage="dpo", galore_rank=8, hf_hub_token="hf_secret", **keys)
    assert {line.partition(":")[0] for line in result.lost} == keys.keys() and "hf_secret" not in result.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stage": "ppo"}, "rl_method=grpo"),
        ({"stage": "dpo"}, '"ranking": true'),
        ({"stage": "kto"}, '"kto_tag"'),
        ({"dataset": "rowz"}, "Did you mean rows?"),
        ({"dataset_dir": "elsewhere"}, "elsewhere/dataset_info.json is not there"),
        ({"do_train": None, "export_dir": "merged", "adapter_name_or_path": "saves/a"}, " export saves/a merged"),
        ({"do_train": None, "dataset": None, "template": "qwen"}, " chat org/model"),
        ({"do_train": None, "do_predict": True}, " generate org/model"),
        ({"do_train": None, "task": "mmlu_test"}, " compare org/model --tasks mmlu"),
    ],
)
def test_a_config_that_cannot_be_trained_is_refused_with_advice(llamafactory, keys, message):
    with pytest.raises(Refusal) as refusal:
        llamafactory({"rows": HUB}, **keys)
    assert message in str(refusal.value)


@pytest.mark.parametrize("verb", [[], ["plan"], ["data"], ["race"]])
def test_a_peers_config_given_to_another_verb_is_pointed_to_convert(tmp_path, capsys, verb):
    configs = {
        "Axolotl": {"base_model": "org/model"},
        "TRL": {"model_name_or_path": "org/model", "dataset_name": "org/rows"},
        "LLaMA-Factory": {"model_name_or_path": "org/model", "dataset": "rows"},
    }
    for peer, keys in configs.items():
        (source := tmp_path / "config.yaml").write_text(yaml.safe_dump(keys))
        status, _, error = command(capsys, *verb, source)
        assert status == 2 and f"is a config of {peer}." in error and f"convert {source}" in error


@pytest.fixture
def trained(tiny, llamafactory, capsys):
    """A function that converts a config for ROWS, runs its experiment file, and returns the run's folder."""

    def train(columns, **keys):
        keys |= {"model_name_or_path": str(tiny.model()), "output_dir": "saves/run", "learning_rate": 0.01}
        keys |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        _, result = llamafactory({"rows": {"rows": ROWS, **columns}}, bf16=True, **keys)
        status, _, error = command(capsys, "mine.yaml", "cache_dir=cache", "hardware=cpu")
        assert (status, result.lost) == (0, []), error
        return RunFolder(Path("saves/run").absolute())

    return train


def answer_logps(folder, side):
    """Each row's log-probabilities of the tokens of one answer, from plain transformers."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    found = []
    for row in ROWS:
        chat = [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": row[side]}]
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False))
        logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found.append(logps[start - 1 :].detach())
    return found


def test_sft_trains_the_last_layer_with_the_same_loss_and_rate(tiny, trained):
    columns = {"columns": {"prompt": "q", "response": "good"}}
    run = trained(columns, finetuning_type="freeze", freeze_trainable_layers=1, freeze_trainable_modules="mlp")
    loss = -torch.cat(answer_logps(tiny.model(), "good")).mean()
    assert column(run, "loss")[0] == pytest.approx(loss.item(), rel=1e-4)
    assert column(run, "lr") == pytest.approx([0.01, 0.005])

    before = AutoModelForCausalLM.from_pretrained(tiny.model()).state_dict()
    last = json.loads((tiny.model() / "config.json").read_text())["num_hidden_layers"] - 1
    changed = {name for name, weight in final_weights(run).items() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if f".{last}.mlp." in name}


def test_orpo_has_llama_factorys_loss_whose_nll_leaves_out_the_prompt(tiny, trained):
    run = trained(PAIR_COLUMNS, stage="dpo", pref_loss="orpo", pref_beta=0.3)
    good, bad = (torch.stack([row.mean() for row in answer_logps(tiny.model(), side)]) for side in ("good", "bad"))
    log_odds_ratio = good.exp().logit() - bad.exp().logit()
    loss = (-good - 0.3 * log_odds_ratio.sigmoid().log()).mean()
    assert column(run, "loss")[0] == pytest.approx(loss.item(), rel=1e-4)


def test_dpo_continues_from_the_output_dir_of_sft_under_either_key(tiny, trained, llamafactory, capsys):
    trained({"columns": {"prompt": "q", "response": "good"}}, trust_remote_code=True)
    pairs = {"rows": {"rows": ROWS, **PAIR_COLUMNS}}
    keys = {"stage": "dpo", "max_steps": 1, "per_device_train_batch_size": 4, "model_name_or_path": str(tiny.model())}
    for key, lost in (("adapter_name_or_path", 1), ("model_name_or_path", 0)):
        config, result = llamafactory(pairs, **keys | {key: "saves/run", "output_dir": key})
        status, _, error = command(capsys, "mine.yaml", "cache_dir=cache", "hardware=cpu")
        assert (status, config.init_from, len(result.lost)) == (0, "saves/run", lost), error
        assert column(RunFolder(Path(key).absolute()), "loss") == pytest.approx([math.log(2)], abs=1e-5)


def test_trl_cannot_leave_the_prompt_out_of_orpos_nll(tiny):
    with pytest.raises(Refusal, match="nll_on_prompt=true"):
        tiny.resolved("rl_method=orpo", "rl_method.nll_on_prompt=false", "engine=trl")


@pytest.mark.parametrize(("stage", "first_loss"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_a_method_with_a_reference_starts_at_its_known_loss_and_learns(trained, stage, first_loss):
    first, second = column(trained(BY_STAGE[stage], stage=stage), "loss")
    assert first == pytest.approx(first_loss, abs=1e-5) and second < first
