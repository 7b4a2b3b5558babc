"""What a config of TRL's command line means is what its experiment file does."""

import pytest
import yaml

import runner
from runner.cli.compose import with_config_file
from runner.config.composition.compose import compose
from runner.config.storage import walk
from runner.core.errors import Refusal
from runner.migrate.trl.commands import COMMANDS, command_defaults
from runner.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.tiny import column, pair_rows, write_jsonl

BASE = {"model_name_or_path": "org/model", "dataset_name": "org/rows"}
NAMED_REWARDS = ["think_format_reward", "get_soft_overlong_punishment"]


@pytest.fixture
def converted(tmp_path):
    """The settings that the printed file composes to, and the result of `convert`."""

    def convert(keys, method=None, gpus=1, name="config"):
        (source := tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(BASE | keys))
        result = runner.convert(source, gpus=gpus, method=method)
        (file := tmp_path / "mine.yaml").write_text(result.text)
        return {key: value for key, _, value in walk(compose(with_config_file([str(file)])))}, result

    return convert


MEANINGS = [
    # TRL's defaults, which are not ours.
    (
        "sft",
        {},
        "adapter.name=none train.lr=2.0e-5 train.epochs=3 train.schedule=linear train.batch_size=8 "
        "data.max_length=1024 data.overlong=truncate data.eval_fraction=0 data.train_on_prompts=true "
        "train.gradient_checkpointing=true",
    ),
    ("kto", {"use_peft": True}, "train.lr=1.0e-6 data.shuffle=false adapter.dropout=0 adapter.targets=[q_proj,v_proj]"),
    ("sft", {"bf16": True, "tokenizer_name_or_path": "org/tok"}, "hardware.dtype=auto model.tokenizer=org/tok"),
    ("reward", {"max_length": 99, "center_rewards_coefficient": 0.1}, "data.max_length=99 data.overlong=drop"),
    (None, {"packing": True, "max_seq_length": 50, "assistant_only_loss": True}, "train.batch_tokens=400"),
    (
        None,
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 2], "beta": 0.3, "label_smoothing": 0.1},
        "rl_method.name=dpo rl_method.loss_weights=[1,2] rl_method.beta=0.3 rl_method.label_smoothing=0",
    ),
    (None, {"loss_type": "hinge"}, "rl_method.name=dpo rl_method.loss_type=hinge"),
    (None, {"desirable_weight": 2}, "rl_method.name=kto rl_method.desirable_weight=2"),
    (None, {"output_dir": "out/Qwen-DPO", "beta": 0.2}, "rl_method.name=dpo"),
    (None, {"normalize_advantages": True, "reward_funcs": ["a.b"]}, "rl_method.name=rloo train.batch_size=4"),
    (
        None,
        {"reward_funcs": ["think_format_reward"], "reward_model_name_or_path": "org/rm", "scale_rewards": False}
        | {"num_generations": 4, "gradient_accumulation_steps": 2, "system_prompt": "${HOME}", "use_vllm": True},
        "rl_method.rewards=[org/rm,trl.rewards.think_format_reward] rl_method.scale_rewards=none train.batch_size=4 "
        "data.system=${HOME}",
    ),
    (
        "sft",
        {"use_peft": True, "load_in_4bit": True, "use_bnb_nested_quant": True, "lora_target_modules": "all-linear"},
        "adapter.name=qlora adapter.double_quant=true adapter.targets=null adapter.dropout=0.05",
    ),
    (
        "dpo",
        {"eval_strategy": "steps", "logging_steps": 7, "dataset_test_split": "dev", "warmup_ratio": 0.1, "bf16": False},
        "train.eval_every=7 data.eval_split=dev train.warmup=0.1 hardware.dtype=fp32",
    ),
    (
        "sft",
        {"datasets": [{"path": "json", "data_files": "a.jsonl"}], "test_split_size": 0.2, "report_to": ["tensorboard"]},
        "data.path=a.jsonl data.eval_fraction=0.2 tensorboard=true",
    ),
    (
        "sft",
        {"datasets": [{"path": "json", "data_files": {"train": "a.jsonl", "dev": "b.jsonl"}, "split": "dev[:5]"}]},
        "data.path=b.jsonl data.split=train[:5]",
    ),
    (
        "sft",
        {"lr_scheduler_type": "warmup_stable_decay", "max_steps": 10, "warmup_steps": 2}
        | {"lr_scheduler_kwargs": '{"num_decay_steps": 5, "num_stable_steps": 3, "min_lr_ratio": 0.1}'},
        "train.schedule=wsd train.warmup=2 train.decay=5 train.min_lr_ratio=0.1",
    ),
    (None, {"output_dir": "out/orpo", "beta": 0.2}, "rl_method.name=orpo rl_method.beta=0.2 train.lr=1.0e-6"),
    (
        None,
        {"loss_type": "simpo", "simpo_gamma": 1},
        "rl_method.name=simpo rl_method.beta=0.1 rl_method.gamma=1 rl_method.cpo_alpha=1",
    ),
    (
        None,
        {"teacher_model_name_or_path": "org/big", "beta": 0.5},
        "rl_method.name=distill rl_method.teacher=org/big rl_method.beta=0.5 train.batch_size=8",
    ),
]


@pytest.mark.full
@pytest.mark.parametrize(("method", "keys", "expected"), MEANINGS, ids=[expected[:30] for *_, expected in MEANINGS])
def test_a_config_keeps_its_meaning(converted, method, keys, expected):
    values, result = converted(keys, method)
    wanted = {key: yaml.safe_load(text) for key, _, text in (setting.partition("=") for setting in expected.split())}
    assert ({key: values[key] for key in wanted}, result.lost) == (wanted, [])


def test_gpus_that_share_a_sequence_count_once_in_the_batch(converted, tmp_path):
    launcher = {"distributed_type": "FSDP", "parallelism_config": {"parallelism_config_cp_size": 2}}
    (file := tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(launcher))
    values, _ = converted({"accelerate_config": str(file)}, "sft", gpus=4)
    assert (values["hardware.context_parallel"], values["train.batch_size"]) == (2, 16)


def test_completion_only_loss_leaves_all_turns_of_a_chat_trained_as_in_trl(converted, tmp_path):
    chat = [{"role": "user", "content": "waa"}, {"role": "assistant", "content": "wab"}]
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}])
    values, _ = converted({"dataset_name": str(file), "completion_only_loss": True}, "sft")
    assert values["data.train_on_prompts"]


def test_the_data_of_a_mixture_and_a_folders_name_show_the_method(converted, tmp_path):
    labels = str(write_jsonl(tmp_path / "labels.jsonl", [{"prompt": "waa", "completion": "wab", "label": True}]))
    for entry in ({"path": "json", "data_files": labels}, {"path": "json", "data_files": [labels]}, {"path": labels}):
        assert converted({"datasets": [entry]})[0]["rl_method.name"] == "kto"

    (tmp_path / "reward").mkdir()
    assert converted({}, name="reward/full")[0]["rl_method.name"] == "reward"
    assert converted({"output_dir": "out/dpo/1"})[0]["rl_method.name"] == "dpo"

    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "waa", "chosen": "wab", "rejected": "wac"}])
    with pytest.raises(Refusal, match=r"Add --method dpo or --method reward\."):
        converted({"dataset_name": str(pairs)})


def test_the_launchers_processes_count_in_the_batch(converted):
    values, _ = converted({"accelerate_config": "zero3", "num_processes": 4}, "sft", gpus=None)
    assert (values["train.batch_size"], values["hardware.strategy"]) == (32, "zero3")


@pytest.mark.full
@pytest.mark.parametrize("method", COMMANDS)
def test_every_key_of_trl_at_its_default_changes_and_loses_nothing(converted, method):
    defaults = {key: value for key, value in command_defaults(method).items() if key not in BASE}
    if method == "dpo":
        (defaults["loss_type"],) = defaults["loss_type"]  # our default is the one name, not in a list
    values, result = converted(defaults, method)
    assert result.lost == [] and values == converted({}, method)[0]


def test_what_changes_training_and_has_no_equivalent_is_lost(converted):
    keys = {"neftune_noise_alpha": 5, "loss_type": "dft", "truncation_mode": "keep_end", "made_up": "x"}
    _, result = converted(keys)
    assert {line.partition(":")[0] for line in result.lost} == keys.keys()


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({"beta": 0.1}, [], "Add --method dpo or --method kto."),
        ({}, ["--method=ppo"], "is one of sft"),
        ({"stage": "sft"}, ["--method=sft"], "Remove it"),
        ({"base_model": "a/b"}, ["--method=sft"], "Remove it"),
    ],
)
def test_a_config_whose_method_is_unclear_is_refused(tmp_path, capsys, keys, arguments, message):
    (source := tmp_path / "config.yaml").write_text(yaml.safe_dump(BASE | keys))
    status, out, error = command(capsys, "convert", source, *arguments)
    assert (status, out) == (2, "") and message in " ".join(error.split())


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("sft", {"system_prompt": "wfa", "use_peft": True}),
        ("dpo", {"beta": 0.2}),
        ("grpo", {"num_generations": 4, "max_completion_length": 8, "reward_funcs": NAMED_REWARDS}),
    ],
)
def test_a_converted_config_trains(tiny, tmp_path, capsys, converted, method, keys):
    data = tiny.pairs
    if method == "sft":
        data = write_jsonl(
            tmp_path / "chats.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in pair_rows()]
        )
    keys = keys | {"max_steps": 2, "learning_rate": 0.01, "output_dir": str(tmp_path / "run")}
    values, _ = converted({"model_name_or_path": str(tiny.model()), "dataset_name": str(data), **keys})
    status, _, error = command(capsys, tmp_path / "mine.yaml", f"cache_dir={tmp_path}", "hardware=cpu")
    assert (status, values["rl_method.name"]) == (0, method), error
    assert column(RunFolder(tmp_path / "run"), "lr") == pytest.approx([0.01, 0.005])  # TRL's schedule is linear
