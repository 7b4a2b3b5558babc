"""Every way into a config has limits, and ordinary anchors, presets and references pass them."""

import pytest

from runner.cli.compose import with_config_file
from runner.config.composition.compose import compose
from runner.core.errors import Refusal
from runner.core.user_code import load_object
from tests.core.test_bounded_yaml import doubling
from tests.support.commands import command

HEADER = "# @package _global_\n"
BOMB = doubling("[@, @]", "[x]")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("verb", "start"),
    [("convert", "base_model: a/b\n"), ("plan", HEADER + "train: {}\n"), ("plan", "format_version: 1\n")],
)
def test_aliases_are_refused_in_a_file_that_is_named(tmp_path, capsys, verb, start):
    status, _, error = command(capsys, verb, write(tmp_path / "e.yaml", start + BOMB))
    assert status == 2 and "aliases stand for" in error


@pytest.mark.parametrize("way", ["chosen", "in a preset's defaults", "in a file's defaults", "interpolated", "swept"])
def test_aliases_are_refused_in_a_preset(tmp_path, capsys, way):
    write(tmp_path / "conf/hardware/lab.yaml", BOMB)
    choosing = write(tmp_path / "conf/experiment/mine.yaml", HEADER + "defaults:\n- override /hardware: lab\n")
    write(tmp_path / "conf/experiment/named.yaml", HEADER + "defaults:\n- /hardware@x: ${oc.select:none,lab}\n")
    arguments = {
        "chosen": ["hardware=lab"],
        "in a preset's defaults": ["+experiment=mine"],
        "in a file's defaults": [choosing],
        "interpolated": ["experiment=named"],
        "swept": ["-m", "hardware=lab,cpu"],
    }[way]
    status, _, error = command(capsys, "--config-dir", tmp_path / "conf", *arguments)
    assert status == 2 and "lab.yaml, line" in error


def test_anchors_and_references_work_beside_a_preset_that_is_not_used(tmp_path):
    write(tmp_path / "experiment/unused.yaml", BOMB)
    mix = "data:\n  mix:\n  - &a {path: a.jsonl, weight: 2}\n  - {<<: *a, path: b.jsonl}\n"
    write(tmp_path / "experiment/mine.yaml", HEADER + mix + "output_dir: runs/${adapter.r}-${data.mix[1].path}\n")
    config = compose([f"hydra.searchpath=['file://{tmp_path}']", "experiment=mine"])
    assert [(source.path, source.weight) for source in config.data.mix] == [("a.jsonl", 2), ("b.jsonl", 2)]
    assert config.output_dir == "runs/16-b.jsonl"


@pytest.mark.parametrize("reference", ["${{data.chat_template_kwargs.v{0}}}", "${{.v{0}}}"])
def test_interpolations_that_multiply_are_refused(tmp_path, reference):
    lines = "".join(f"    v{n + 1}: {reference.format(n) * 2}\n" for n in range(40))
    file = write(tmp_path / "e.yaml", f"{HEADER}data:\n  chat_template_kwargs:\n    v0: x\n{lines}")
    with pytest.raises(Refusal, match="interpolations stand for"):
        compose(with_config_file([str(file)]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.new_tokens=" + "[" * 3000 + "]" * 3000, "nested more than 32"),
        ("engine.args=" + "{a:" * 500 + "1" + "}" * 500, "nested more than 32"),
        ("train.seed=" + "int(" * 500 + "1" + ")" * 500, "nested more than 32"),
        ("engine.args" + ".a" * 2000 + "=1", "nested more than 32"),
        ("wandb.name='" + "${" * 2000 + "a" + "}" * 2000 + "'", "nested more than 32"),
        ("train.seed=" + ",".join(map(str, range(20_000))), "more than 10,000 values"),
    ],
    ids=["lists", "mappings", "functions", "keys", "interpolations", "values"],
)
def test_an_override_past_a_limit_is_refused(capsys, override, message):
    status, _, error = command(capsys, "plan", override)
    assert status == 2 and message in error and len(error) < 300


def test_brackets_in_quotes_are_text():
    assert compose([f"wandb.name='{'[' * 100}'"]).wandb.name == "[" * 100


def test_a_preset_that_names_itself_is_refused(tmp_path):
    write(tmp_path / "experiment/loop.yaml", HEADER + "defaults: [loop]\n")
    with pytest.raises(Refusal, match="itself"):
        compose([f"hydra.searchpath=['file://{tmp_path}']", "experiment=loop"])


@pytest.mark.parametrize(("name", "encoding"), [("e.YAML", "utf-8"), ("e.Yml", "utf-16")])
def test_a_file_is_known_by_its_suffix_in_any_case(tmp_path, capsys, name, encoding):
    (tmp_path / name).write_text(HEADER + "train: {seed: 77}\n", encoding=encoding)
    status, out, _ = command(capsys, tmp_path / name, "--cfg", "job")
    assert status == 0 and "seed: 77" in out


def test_so_is_a_python_file(tmp_path):
    assert load_object(f"{write(tmp_path / 'MINE.PY', 'seven = 7')}:seven", "the reward") == 7
