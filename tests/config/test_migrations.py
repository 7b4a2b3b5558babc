"""A stored config opens with the behaviour that its run had, whichever way it is opened."""

from dataclasses import replace

import pytest
import yaml

import runner
from runner.check.validate import validate
from runner.cli.compose import single_run_config, with_config_file
from runner.config.composition.compose import compose
from runner.config.migrations import FORMER_VALUES, keep_former_values
from runner.config.schema import RunConfig
from runner.config.sections.compat import CompatConfig
from runner.config.storage import load_config, to_display_yaml, to_yaml, walk
from runner.core.errors import Refusal
from runner.methods.grpo import GRPO
from runner.runs.folder import RunFolder
from runner.runs.opening import open_model
from tests.released.stored import FIXTURES

FOR_DATA = CompatConfig(
    guess_encoding=True,
    unread_feedback=True,
    literal_chats=True,
    exact_split=True,
    unread_images=True,
    unnamed_classes=True,
)
ALL_ON = replace(FOR_DATA, unchecked_start=True, verbatim_rewards=True)
ONLINE = {"rl_method": {"name": "grpo", "rewards": ["length:3"]}, "init_from": "/runs/earlier"}


def write(folder, values):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump({"format_version": 1, **values}))
    return path


def opened(words):
    return single_run_config(with_config_file(words))


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [("data", "history", "x"), ("data", "overlong", "x"), ("hardware", "dtypes", ["fp32", "x"])],
)
def test_a_run_edited_to_hold_an_unknown_choice_is_refused_when_it_is_opened(tmp_path, section, name, value):
    path = write(tmp_path, {section: {name: value}})
    for open_run in (RunFolder(tmp_path).read_run, lambda: open_model(tmp_path)):
        with pytest.raises(Refusal) as refusal:
            open_run()
        assert f"{path} is not a valid config: {section}.{name} cannot be 'x'." in str(refusal.value)


def test_every_migrated_key_exists():
    """A misspelt one would be taken for another method's, and skipped."""
    assert FORMER_VALUES.keys() <= {key for key, _, _ in walk(RunConfig(rl_method=GRPO()))}


def test_a_run_keeps_only_the_former_behaviour_that_applies_to_it(tmp_path):
    assert load_config(write(tmp_path, ONLINE)).compat == ALL_ON
    assert load_config(write(tmp_path, {"rl_method": {"name": "dpo"}})).compat == FOR_DATA


@pytest.mark.parametrize("release", ["7463f3b", "43b4b5a"])
def test_a_released_config_is_the_same_after_a_resume_has_rewritten_it(release, tmp_path):
    files = sorted((FIXTURES / release).glob("root/*/config.yaml"))
    assert files
    for file in files:
        config = load_config(file)
        assert config.compat.guess_encoding and config.data.history == "final"
        if "plugin_method" not in file.read_text():  # each load makes a class of its own for a plugin's method
            (tmp_path / "config.yaml").write_text(to_yaml(config))
            assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("as_text", [to_yaml, to_display_yaml])
def test_a_new_config_is_not_taken_for_an_old_one(as_text, tmp_path):
    config = RunConfig(rl_method=GRPO(), init_from="/runs/earlier")
    (tmp_path / "config.yaml").write_text(as_text(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("value", [True, False])
def test_renamed_keys_keep_their_values(value, tmp_path):
    stored = ONLINE | {"adapter": {"legacy_start": value}, "data": {"legacy_decoding": value}}
    stored["rl_method"] = ONLINE["rl_method"] | {"legacy_rewards": value}
    expected = replace(FOR_DATA, unchecked_start=value, guess_encoding=value, verbatim_rewards=value)
    assert load_config(write(tmp_path, stored)).compat == expected


def test_a_repeated_command_takes_the_former_behaviour_of_its_folder(tmp_path):
    repeated = RunConfig(rl_method=GRPO(rewards=["length:3"]), init_from="/runs/earlier")
    earlier = load_config(write(tmp_path, ONLINE))
    keep_former_values(repeated, earlier)
    assert repeated == earlier


@pytest.mark.full
def test_a_stored_config_keeps_its_behaviour_as_an_argument_and_when_converted(tmp_path):
    path = write(tmp_path, ONLINE)
    converted = tmp_path / "experiment.yaml"
    converted.write_text(runner.convert(path).text)
    for file in (path, converted):
        assert opened([str(file)]).compat == ALL_ON


@pytest.mark.full
@pytest.mark.parametrize("other_data", ["data.path=other.jsonl", "data=gsm8k", "data.mix=[{path:other.jsonl}]"])
def test_other_data_is_read_as_a_new_run_reads_it(other_data, tmp_path):
    path = write(tmp_path, ONLINE | {"data": {"path": "old.jsonl"}})
    assert opened([str(path)]).compat == ALL_ON
    assert opened([str(path), other_data]).compat == CompatConfig(unchecked_start=True, verbatim_rewards=True)
    assert opened([str(path), other_data, "compat.guess_encoding=true"]).compat.guess_encoding


@pytest.mark.parametrize("key", ["unchecked_start", "verbatim_rewards"])
def test_a_switch_is_refused_where_it_has_no_effect(key):
    with pytest.raises(Refusal, match=rf"compat\.{key} has no effect"):
        validate(RunConfig(compat=CompatConfig(**{key: True})))


def test_no_hint_offers_a_switch():
    with pytest.raises(Refusal, match=r"There is no key data\.guess_encoding") as refusal:
        compose(["data.guess_encoding=true"])
    assert "compat" not in str(refusal.value)
