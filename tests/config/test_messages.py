"""A wrong key or value gets ours, and what a message suggests works as printed."""

import re
import subprocess

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.config.composition.compose import compose, parse
from runner.core.errors import Refusal
from runner.core.overrides import hydra_value, override
from tests.support.commands import command


def refusal(*overrides):
    with pytest.raises(Refusal) as raised:
        compose(overrides)
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("train.adam_beta2", "Did you mean train.betas?"),
        ("lora_r", "Did you mean adapter.r?"),
        ("adapter.lora_r", "Did you mean adapter.r?"),
        ("learning_rate", "Did you mean train.lr?"),
        ("lerning_rate", "Did you mean train.lr?"),
        ("train.micro_batch_size", "train.batch_size? It counts the rows of a whole step"),
        ("load_in_4bit", "adapter=qlora"),
        ("sample_packing", "Remove it: rows are always packed"),
        ("gpu", "hardware.gpu"),
        ("trian.lr", "train.lr"),
        ("train_lr", "train.lr"),
    ],
)
def test_a_peers_key_gets_ours(key, hint):
    assert hint in refusal(f"{key}=1")


@pytest.mark.parametrize("key", ["train.neftune_noise_alpha", "train.colour", "adapter.loftq", "data.augment"])
def test_a_poor_guess_is_left_out(key):
    assert refusal(f"{key}=1") == f"There is no key {key}."


def test_a_peers_flag_gets_our_key(capsys):
    assert "Did you mean train.lr?" in command(capsys, "--learning-rate", "1e-4")[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train.recomputed_layers=1.5",
            "train.recomputed_layers takes a whole number or text, not 1.5. As text, it is auto or all.",
        ),
        ("train.batch_size=many", "train.batch_size takes a whole number, not 'many'."),
        ("data.shuffle=maybe", "data.shuffle takes true or false, not 'maybe'."),
        ("wandb.tags=one", "wandb.tags takes a list, not 'one'. Write 'wandb.tags=[one]'."),
        ("rl_method.beta=high", "rl_method.beta takes a number, not 'high'."),
        ("data.mix=[{pth:a}]", "There is no key pth. Did you mean path?"),
        ("engine.args=[1]", "engine.args takes a mapping, as in {KEY:VALUE}."),
        ("output_dir=???", "output_dir has no value. Give it one."),
    ],
)
def test_a_wrong_value_is_told_what_its_key_takes(text, message):
    assert refusal(text) == message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("train: {lora_r: 3}", "There is no key train.lora_r. Did you mean adapter.r?"),
        ("train: {}\nlearning_rate: 3", "Did you mean train.lr?"),
        ("rl_method: {gamma: 1}", "belongs to simpo"),
        ("train: {batch_size: x}", "takes a whole number"),
        ("adapter: qlora", "override /adapter: qlora"),
        ("output_dir: ${x", "for a literal ${"),
        ("train: [a", "line 2"),
        ("train: {lr: 1, lr: 2}", "duplicate key lr"),
    ],
)
def test_a_wrong_experiment_file_is_refused_in_our_words(tmp_path, capsys, body, message):
    (tmp_path / "experiment").mkdir()
    (file := tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\n{body}")
    for arguments in ([file], ["--config-dir", tmp_path, "experiment=mine"]):
        status, _, error = command(capsys, "--cfg", "job", *arguments)
        assert status == 2 and message in error and not re.search(r"Config\b|Error\b.*Error", error)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab1 '\"\\${},=[]~é.-e", min_size=1))
@example("null")
@example("1e5")
def test_hydra_reads_a_written_value_back(text):
    (parsed,) = parse([f"key={hydra_value([text])}"])
    assert OmegaConf.create({"key": parsed.value()}).key[0] == text


@pytest.mark.parametrize("path", ["/tmp/it's", '/tmp/it\'s, "$HOME" `x` ${y}!\\', "2024"])
def test_a_suggested_override_survives_the_shell(capsys, path):
    word = subprocess.run(["bash", "-c", f"printf %s {override('output_dir', path)}"], capture_output=True, text=True)
    assert yaml.safe_load(command(capsys, "--cfg", "job", word.stdout)[1])["output_dir"] == path


def test_a_path_with_an_apostrophe_needs_only_the_shells_quotes(capsys):
    assert yaml.safe_load(command(capsys, "--cfg", "job", "output_dir=Ann's run")[1])["output_dir"] == "Ann's run"
