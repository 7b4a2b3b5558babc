"""What the docs' tables list exists as it is shown, and every key is documented."""

import dataclasses
import functools
import re

import pytest
from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf

import runner
from runner.cli.compose import compose
from runner.cli.main import NAMED_VERBS, main
from runner.rewards.judge.grading import JudgeFile
from tests.docs.reading import REPOSITORY, TODAY, VERSIONS, ever_shown, quoted, shown, user_pages

METHODS = sorted(file.stem for file in (REPOSITORY / "conf/rl_method").glob("*.yaml"))
# These get the default that is shown only when a request is made, which the judge's and SLURM's tests look at.
FILLED_IN_LATER = ("judge:request", "hydra.launcher.max_num_timeout")
# A value for each keyword of the Python API's functions.
ARGUMENTS = {
    "images": None,
    **{"by": "accuracy", "rows": 5, "answers": 1, "data": None, "rewards": None, "tasks": [], "task_limit": None},
    **{"allow_flagged": True, "retain": None, "retain_limit": 0.1, "trust_code": False, "gpus": 1, "tools": None},
    **{"format": "hf", "dtype": "fp32", "quantize": None, "llama_cpp": [], "check": True, "check_only": False},
    **{"push": None, "public": False, "chat": True, "system": "Be brief.", "max_new_tokens": 4, "temperature": 1.0},
    **{"reward_timeout": None, "train_data": None, "eval_data": None, "out": None, "urls": None},
    **{"top_p": 0.9, "seed": 1, "samples": 2, "method": None},
}


def flattened(settings, prefix=""):
    """Return every key below `settings` with its value, the sections included."""
    found = {}
    for name, value in settings.items():
        found[prefix + name] = value
        if isinstance(value, dict):
            found |= flattened(value, f"{prefix}{name}.")
    return found


@functools.cache
def defaults_with(method):
    return flattened(dataclasses.asdict(compose([f"rl_method={method}"])))


def defaults_for(entry):
    """Return the defaults among which a documented key should be."""
    key = entry["key"]
    if key.startswith("judge:"):
        return flattened(dataclasses.asdict(JudgeFile()), "judge:")
    if key.startswith("hydra.launcher."):
        return flattened(dataclasses.asdict(SlurmQueueConf()), "hydra.launcher.")
    if "method" in entry:
        return defaults_with(entry["method"])
    for method in ("grpo", *METHODS):
        if key in defaults_with(method):
            return defaults_with(method)
    return {}


def wrong_keys(version):
    """Return the keys of a version's tables that do not exist or have another default, each with what is wrong."""
    wrong = {}
    for entry in shown("keys", version):
        key, defaults = entry["key"], defaults_for(entry)
        if key not in defaults:
            wrong[key] = "does not exist"
        elif "default" in entry and key not in FILLED_IN_LATER:
            if not is_shown_as(defaults[key], entry["default"]):
                wrong[key] = f"is {defaults[key]!r}, not {entry['default']!r}"
    return wrong


def is_shown_as(value, documented):
    if documented is None:
        return value in (None, [])
    return value == documented


def test_every_key_in_a_table_exists_with_the_default_shown():
    assert wrong_keys(TODAY) == {}
    # A table that is no longer recognised would pass unread.
    assert sum("default" in entry for entry in shown("keys", TODAY)) > 140


@pytest.mark.parametrize("version", [version for version in VERSIONS if version != TODAY])
def test_a_released_key_is_as_it_was_or_in_the_changelog(version):
    changelog = (REPOSITORY / "CHANGELOG.md").read_text(encoding="utf-8")
    assert {key: why for key, why in wrong_keys(version).items() if f"`{key}" not in changelog} == {}


def test_every_key_is_documented():
    text = "\n".join(user_pages(REPOSITORY).values())
    documented = {entry["key"] for entry in shown("keys", TODAY)} | set(re.findall(r"\w+(?:\.\w+)+", text))
    for code in quoted(text):
        name = code.partition("=")[0]
        documented |= {name, f"rl_method.{name}"}

    keys = set()
    for method in METHODS:
        keys |= defaults_with(method).keys()
    sections = {key.rpartition(".")[0] for key in keys}
    # A section's name is set by its preset, and the rest by the program as it stores or opens a run.
    settable = {key for key in keys - sections if not re.fullmatch(r"\w+\.name|format_version|compat\..*", key)}
    assert sorted(settable - documented) == []


def test_every_preset_that_was_shown_exists_and_every_preset_is_shown():
    offered = {f"{file.parent.name}/{file.stem}" for file in REPOSITORY.glob("conf/*/*.yaml")}
    assert set(ever_shown("presets")) == offered


def test_every_flag_in_a_table_is_in_a_verbs_help(capsys):
    for verb in NAMED_VERBS:
        with pytest.raises(SystemExit):
            main([verb, "--help"])
    offered = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    documented = {flag.split()[0] for flag in ever_shown("flags")}
    assert documented and documented <= offered


def test_every_name_and_hook_exists():
    assert {"RunConfig", "Refusal"} <= set(ever_shown("names")) <= {*runner.__all__, "__version__"}
    hooks = {hook.partition("(")[0] for hook in ever_shown("hooks")}
    assert hooks and hooks <= set(dir(runner.Plugin))


@pytest.mark.parametrize("signature", ever_shown("functions"))
def test_a_function_takes_the_arguments_shown(signature, tmp_path):
    """An argument that it did not take would be a TypeError, before the missing file is refused."""
    name, listed = re.fullmatch(r"(\w+)\((.*)\)", signature).groups()
    missing = tmp_path / "missing"
    values = {"run": missing, "folders": [missing], "file": missing, "input": missing, "prompts": ["Hello"]}
    values |= {"out": tmp_path / "out", "output": tmp_path / "out.jsonl", "overrides": [f"{missing}.yaml"]}
    values["config"] = runner.RunConfig(init_from=str(missing), output_dir=str(tmp_path / "out"))

    words = listed.removesuffix(", ...").split(", ")
    positional = [values[word] for word in words if not word.endswith("=")]
    keywords = {word[:-1]: ARGUMENTS[word[:-1]] for word in words if word.endswith("=")}
    with pytest.raises(runner.Refusal, match=re.escape(str(missing))):
        getattr(runner, name)(*positional, **keywords)
