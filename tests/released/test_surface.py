"""Whatever the release offered by name is still offered. Additions are allowed."""

import re
from contextlib import suppress
from itertools import zip_longest

import pytest

import runner
from runner.cli.compose import compose
from runner.cli.main import main
from tests.released import stored, surface

RELEASED = stored.read_json(stored.FIXTURES / "surface.json")
GROUPS = {group: names for group, names in RELEASED["presets"].items() if group != "experiment"}
# One preset of each group at a time, because composing is slow.
SELECTIONS = [
    {group: name for group, name in zip(GROUPS, names, strict=True) if name} for names in zip_longest(*GROUPS.values())
]


def assert_still_callable(target, released):
    now = surface.arguments(target)
    assert now["positional"][: len(released["positional"])] == released["positional"], target
    assert {*now["positional"], *now["keyword_only"]} >= set(released["keyword_only"]), target
    assert set(now["required"]) <= set(released["required"]), target


def output_of(arguments, capsys):
    with suppress(SystemExit):  # argparse leaves this way after the help
        assert main(arguments) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.mark.parametrize("verb", [verb for verb in RELEASED["verbs"] if verb != "train"])
def test_a_verb_has_its_flags_and_their_choices(verb, capsys):
    text = output_of([verb, "--help"], capsys)
    assert f"runner {verb}" in text.splitlines()[0]
    flags = RELEASED["verbs"][verb]
    assert set(re.findall(r"[\w-]+", text)) >= {*flags, *(choice for each in flags.values() for choice in each)}


def test_training_has_its_flags(tmp_path, capsys):
    """Its help does not list every spelling, so they are passed. test_runs.py passes -m."""
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/own.yaml").write_text("# @package _global_\ntrain:\n  seed: 7654\n")
    assert set(RELEASED["verbs"]["train"]) == {"-h", "--help", "-c", "--cfg", "-cd", "--config-dir", "-m", "--multirun"}
    for flag in ("-h", "--help"):
        assert "KEY=VALUE" in output_of([flag], capsys)
    for verb, folder, show in (([], "--config-dir", "--cfg"), (["train"], "-cd", "-c")):
        assert "seed: 7654" in output_of([*verb, folder, str(tmp_path), "experiment=own", show, "job"], capsys)
    assert main(["--multirun", "no_such_key=1"]) == 2  # an unknown flag would be refused before the key
    assert "no_such_key" in capsys.readouterr().err


@pytest.mark.parametrize("selection", SELECTIONS, ids=lambda selection: ",".join(selection.values()))
def test_presets_compose_and_have_their_keys(selection):
    config = compose([f"{group}={name}" for group, name in selection.items()])
    method_keys = RELEASED["method_keys"].get(selection.get("rl_method"), [])
    assert set(surface.keys(config)) >= {*RELEASED["keys"], *(f"rl_method.{key}" for key in method_keys)}


@pytest.mark.parametrize("name", RELEASED["presets"]["experiment"])
def test_an_experiment_composes(name):
    assert isinstance(compose([f"experiment={name}"]), runner.RunConfig)


def test_names_import():
    assert set(runner.__all__) >= set(RELEASED["all"])
    for path in (*RELEASED["documented_imports"], *(f"runner:{name}" for name in RELEASED["all"])):
        surface.resolve(path)


@pytest.mark.parametrize("path", RELEASED["arguments"])
def test_arguments_and_fields_keep_their_names_and_order(path):
    assert_still_callable(surface.resolve(path), RELEASED["arguments"][path])


def test_classes_keep_their_bases():
    for path, bases in RELEASED["bases"].items():
        for base in bases:
            assert issubclass(surface.resolve(path), surface.resolve(base))


@pytest.mark.parametrize("name", RELEASED["options"])
def test_a_function_takes_its_options(name, tmp_path):
    """An unknown option would be a TypeError, before the missing run is refused."""
    run, out = tmp_path / "missing", tmp_path / "out"
    arguments = {"compare": ([run], out), "export": (run, out), "generate": (run, ["waa"])}[name]
    with pytest.raises(runner.Refusal, match=re.escape(str(run))):
        getattr(runner, name)(*arguments, **RELEASED["options"][name])


@pytest.mark.parametrize("name", RELEASED["members"])
def test_what_plugins_override_and_read_is_there(name):
    kind, released = getattr(runner, name), RELEASED["members"][name]
    assert surface.members(kind).keys() >= released.keys()
    for member, arguments in released.items():
        if arguments is None:
            assert surface.members(kind)[member] is None, f"{name}.{member} has become a method"
        else:
            assert_still_callable(getattr(kind, member), arguments)
