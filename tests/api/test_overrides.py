"""The API reads overrides as the command line does, also inside another Hydra app."""

import sys

import hydra
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.version import getbase

import runner
from runner.api.overrides import read_overrides
from runner.config.storage import to_display_yaml
from runner.sweep.grid import expand
from tests.support.commands import command


def test_compose_gives_what_the_command_line_would_train(tmp_path, capsys):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/wide.yaml").write_text("defaults: [lora]\nr: 96\n")
    file = tmp_path / "mine.yaml"
    file.write_text("train:\n  batch_size: 3\n")
    words = [file, "--config-dir", tmp_path, "adapter=wide", "output_dir=résumé (1)"]

    config = runner.compose(words)
    assert (config.adapter.r, config.train.batch_size, config.output_dir) == (96, 3, "résumé (1)")
    assert yaml.safe_load(to_display_yaml(config)) == yaml.safe_load(command(capsys, "--cfg", "job", *words)[1])
    assert runner.compose(f"{file} --config-dir {tmp_path} adapter=wide 'output_dir=résumé (1)'") == config
    assert runner.compose(file).train.batch_size == 3


def test_a_dict_keeps_its_text_and_in_a_sweep_its_lists_are_axes():
    text = "Be brief, it's ${oc.env:HOME}"
    config = runner.compose({"rl_method": "grpo", "rl_method.rewards": ["a.py:f", "b"], "data.system": text})
    assert (config.rl_method.rewards, config.data.system) == (["a.py:f", "b"], text)

    axes = {"rl_method": "grpo", "rl_method.rewards": [["a", "b"]], "train.lr": (1e-5, 0.1), "train.seed": range(2)}
    configs = [runner.compose(words) for words in expand(read_overrides(axes, "train", sweeps=True)).combinations()]
    assert [(each.train.lr, each.train.seed) for each in configs] == [(1e-5, 0), (1e-5, 1), (0.1, 0), (0.1, 1)]
    assert all(each.rl_method.rewards == ["a", "b"] for each in configs)


@pytest.mark.parametrize("function", ["multirun", "race"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["--help"], "--help cannot be used from Python"),
        (["--cfg", "job"], "--cfg cannot be used from Python"),
        (["-m", "train.lrr=1,2"], "Did you mean train.lr"),
        ("data.system='open", "Pass them as a list"),
        (runner.RunConfig(), "a command line's words"),
        ([1], "a command line's words"),
        ({"train.lr": []}, "train.lr has no values"),
    ],
)
def test_bad_overrides_are_refused(function, overrides, message):
    with pytest.raises(runner.Refusal, match=message):
        getattr(runner, function)(overrides)


def test_a_hydra_app_can_call_the_api_and_keeps_its_own_hydra(tiny, tmp_path, monkeypatch):
    job = tmp_path / "sweep/train.seed-1"
    tiny.train("train.seed=1", f"output_dir={job}")  # beforehand, which spares the sweep a process
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/config.yaml").write_text("defaults: [schema, _self_]\nrank: 4\n")
    monkeypatch.setitem(ConfigStore.instance().repo, "schema.yaml", None)  # which undoes the next line
    ConfigStore.instance().store(name="schema", node={"rank": 0, "owner": "the caller"})
    monkeypatch.setattr(sys, "argv", ["app.py", f"hydra.run.dir={tmp_path}", "hydra/job_logging=none"])
    sys.argv.append("hydra/hydra_logging=none")
    seen = []

    @hydra.main(str(tmp_path / "conf"), "config", version_base="1.2")
    def app(settings):
        seen.append(runner.compose([f"adapter.r={settings.rank}"]).adapter.r)
        result = runner.multirun(tiny.overrides("train.seed=choice(1)", f"output_dir={job.parent}"))
        seen.extend([result.rows[0]["folder"], hydra.compose("config"), str(getbase())])

    app()
    assert seen == [4, str(job), {"rank": 4, "owner": "the caller"}, "1.2"]
