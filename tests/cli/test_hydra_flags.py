"""Hydra's own flags, compared with a plain Hydra app on the same presets where one can be."""

import io
import logging
import sys
from contextlib import redirect_stdout

import hydra
import pytest
import yaml

import runner
from runner.config.composition.compose import CONF
from runner.config.composition.session import register_schemas
from tests.support.commands import command

WORDS = ("rl_method=kto", "adapter.r=4", "+vars.root=/data", "data.path=${vars.root}/x.jsonl")


def printed(capsys, *arguments):
    status, out, error = command(capsys, *arguments)
    assert status == 0, error
    return out


@pytest.fixture
def plain(monkeypatch):
    """Return a function that gives what a plain Hydra app on conf/ prints."""

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def app(config):
        raise AssertionError("no job was asked for")

    def run(*arguments):
        register_schemas()
        root = logging.getLogger()
        with monkeypatch.context() as patch, redirect_stdout(io.StringIO()) as out:
            patch.setattr(sys, "argv", ["app", *arguments])
            patch.setattr(root, "handlers", [])
            level = root.level
            app()
            root.setLevel(level)
        return out.getvalue()

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--cfg job",
        "--cfg hydra",
        "-c all --resolve",
        "--cfg job --package data",
        "-c job -p data.path",
        "-c hydra -p hydra.job",
    ],
)
def test_cfg_prints_what_a_plain_hydra_app_does(capsys, plain, flags):
    ours, theirs = printed(capsys, *WORDS, *flags.split()), plain(*WORDS, *flags.split())
    assert ours.startswith("# @package") == theirs.startswith("# @package")
    if flags == "-c job -p data.path":  # Hydra resolves a single value unasked
        assert ours == "${vars.root}/x.jsonl\n"
        ours = printed(capsys, *WORDS, *flags.split(), "--resolve")
    assert yaml.safe_load(ours) == yaml.safe_load(theirs)


@pytest.mark.parametrize("topic", ["defaults", "defaults-tree", "searchpath"])
def test_info_prints_what_a_plain_hydra_app_does(capsys, plain, topic):
    assert printed(capsys, *WORDS, "--info", topic) == plain(*WORDS, "--info", topic)


@pytest.mark.parametrize(
    ("flags", "heading"),
    [("--info", "Hydra 1.3"), ("-i config", "Defaults Tree"), ("--info plugins", "BashCompletion")],
)
def test_the_other_topics_of_info(capsys, flags, heading):
    handlers = list(logging.getLogger().handlers)
    out = printed(capsys, *flags.split(), *WORDS)
    assert heading in out and logging.getLogger().handlers == handlers
    if "plugins" not in flags:
        assert yaml.safe_load(out.partition("Config\n******\n")[2])["adapter"]["r"] == 4


def test_hydra_help_and_version(capsys):
    out = printed(capsys, "--hydra-help")
    assert "hydra/launcher: basic" in out and 'eval "$(python -m runner -sc install=bash)"' in out
    assert printed(capsys, "--version") == f"espalier {runner.__version__}\n"


def test_run_is_the_default_and_a_flags_value_is_no_verb(capsys):
    assert (
        command(capsys, "--run", "adapter.r=0")
        == command(capsys, "adapter.r=0")
        == command(capsys, "-r", "adapter.r=0")
    )
    assert "path: builtin:demo" in printed(capsys, "-p", "data", "-c", "job")
    assert printed(capsys, "plan", "-c", "job", "-p", "adapter.r") == "16\n"


@pytest.mark.parametrize("flags", ["--cfg job", "--cfg all", "--cfg all --resolve", "--info config"])
def test_no_credential_is_printed(capsys, flags):
    words = (
        *("+vars.login=hush1", "data.path=https://ann:${vars.login}@a.example/x.jsonl", "+vars.api_key=hush2"),
        *("rollout.server_args=[--api-key,hush3]", "data.eval_path='https://a.example/y.jsonl?sig=hush4'"),
        *("hydra/launcher=submitit_slurm", "hydra.launcher.setup=['export LAB_TOKEN=hush5','wandb login hush6']"),
        *("+hydra.job.env_set.LAB_KEY=hush7", "+vars.LAB_TOKEN=hush8"),
    )
    out = printed(capsys, *words, *flags.split())
    assert "a.example/y.jsonl" in out and "hush" not in out


@pytest.mark.parametrize("flags", [[], ["--resolve"]])
def test_what_cfg_prints_gives_the_same_run_again(tmp_path, capsys, flags):
    words = (*WORDS, r"data.system='\${kept}'")
    (file := tmp_path / "saved.yaml").write_text(printed(capsys, *words, "--cfg", "job", *flags))
    assert runner.compose([file]) == runner.compose(words)
    assert runner.compose([file]).data.system == "${kept}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--resolve", "Add --cfg job"),
        ("-p train", "Add --cfg job"),
        ("-c job -p trian", "Did you mean train?"),
        ("-c job -p hydra", "--cfg all"),
        ("-c none", "invalid choice"),
        ("--info none", "invalid choice"),
        ("--info train.lrr=1", "Did you mean train.lr?"),
        ("--run -m", "cannot be combined"),
        ("-m -c job", "plan -m"),
        ("-sc install=csh", "bash, zsh or fish"),
        ("-cp absent -cn x", "not a folder"),
        ("-cd pkg://absent", "not an installed package"),
        ("--experimental-rerun x.pickle", "config.yaml"),
    ],
)
def test_a_wrong_use_of_a_flag_is_refused(capsys, arguments, message):
    status, out, error = command(capsys, *arguments.split())
    assert (status, out) == (2, "") and message in error
