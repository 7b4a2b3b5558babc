"""The command line's flags, and the Python API."""

import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
import yaml

import runner
from tests.support.commands import command, summary
from tests.support.tiny import column


@pytest.mark.full
def test_the_api_trains_what_the_command_line_does(tiny, tmp_path, monkeypatch, example):
    from espalier_example import Example, Hinge

    expected = tiny.train(f"plugins=[{example}]", "rl_method=hinge", "rl_method.margin=2", "data.eval_fraction=0.2")
    monkeypatch.chdir(tiny.pairs.parent)
    config = runner.RunConfig(
        model=runner.ModelConfig(path=tiny.model()),
        rl_method=Hinge(margin=2),
        data=runner.DataConfig(path=tiny.pairs.name, eval_fraction=0.2),
        train=runner.TrainConfig(batch_size=6, max_steps=2, lr=0.003),
        plugins=[Example(every=1)],
        output_dir=tmp_path / "run",
    )
    assert runner.plan(config).config.hardware.device == "cpu"
    result = runner.run(config)
    assert config.train.pack_tokens == "auto" and result["output_dir"] == str(tmp_path / "run")
    assert result["eval"]["eval/loss"] == pytest.approx(column(expected, "eval/loss")[-1], rel=1e-5)
    assert (tmp_path / "run/journal.txt").read_text().startswith("step 1")

    monkeypatch.chdir(tmp_path)  # the run's relative path to its data must still hold
    runner.compare(["run"], "report")
    assert summary(tmp_path / "report")["run"]["rank"] == "1"
    runner.export("run", "merged")
    assert (tmp_path / "merged/model.safetensors").exists()
    assert len(runner.generate("run", ["waa", "wab"], max_new_tokens=2)) == 2


@dataclass
class Unregistered(runner.DPO):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": runner.TrainConfig(batch_size="8")}, "train.batch_size must be of type int"),
        ({"adapter": "qlora"}, "adapter must be of type AdapterConfig"),
        ({"rl_method": runner.KTO(beta=-1)}, "out-of-range"),
        ({"rl_method": Unregistered()}, "name of its own"),
    ],
)
def test_the_api_refuses(settings, message):
    with pytest.raises(runner.Refusal, match=message):
        runner.run(runner.RunConfig(**settings))


def test_every_exported_name_exists():
    assert all(getattr(runner, name).__name__ == name for name in runner.__all__)


def test_a_refusal_and_the_help_need_no_heavy_import():
    script = (
        "import runner, sys\n"
        "assert not any(name.startswith('runner.') for name in sys.modules)\n"
        "from runner.cli.main import main\n"
        "assert main(['plan', 'rl_method.beta=-1']) == main(['adapter.r=0']) == main(['export', '.', 'x']) == 2\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "main(['--help'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert done.returncode == 0, done.stderr
    assert lines[0] == "Examples:" and len(lines) <= 60 and max(map(len, lines)) <= 80 and "qlora" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["comapre", "x"], "Did you mean compare?"),
        (["rl_method=kto", "plan"], "The verb comes first"),
        (["--json"], "has no flag --json"),
        (["data", "-m"], "has no flag -m"),
        (["export", "a", "b", "--rows=3"], "has no flag --rows"),
        (["export", "a"], "required: OUT"),
        (["export", "a", "b", "c"], "too many"),
        (["hardware=null"], "needs one hardware"),
        (["~rl_method"], "needs one rl_method"),
        (["model=[a,b]"], "needs one model"),
        (["--config-name", "mine"], "no config mine.yaml"),
        (["--config-dir", "absent"], "not a folder"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    status, _, error = command(capsys, *arguments)
    assert status == 2 and message in error


def test_plan_sweeps_over_experiments_outside_the_checkout_and_trains_nothing(tiny, tmp_path, capsys):
    folder = tmp_path / "it's my, conf"
    (folder / "experiment").mkdir(parents=True)
    for name, beta in (("good", 0.3), ("bad", -1)):
        (folder / f"experiment/{name}.yaml").write_text(f"# @package _global_\nrl_method:\n  beta: {beta}\n")
    overrides = tiny.overrides("experiment=good,bad", f"output_dir={tmp_path / 'run'}")
    status, out, error = command(capsys, "--config-dir", folder, "plan", "-m", *overrides)
    assert status == 2 and "1 of 2 jobs cannot work: experiment=bad" in error
    assert out.count("The run is valid") == 1 and not (tmp_path / "run").exists()


def test_plan_expands_a_grid_as_the_sweep_does(tiny, capsys):
    overrides = tiny.overrides("rl_method=glob(i*)", "engine=packed,trl", "engine.micro_batch=2", "sweep_metric=loss")
    status, out, _ = command(capsys, "plan", "-m", *overrides, "data.eval_fraction=0.25")
    assert (status, out.count("The run is valid"), out.count("left out engine.micro_batch=2")) == (0, 2, 1)


@pytest.mark.parametrize("override", ["hydra/launcher=submitit_slurm", "hydra.sweep.dir=x"])
def test_a_sweeps_key_is_refused_for_a_single_run(capsys, override):
    status, _, error = command(capsys, override)
    assert status == 2 and "Add -m" in error


@pytest.mark.parametrize("path", ["~/rows", "résumé (1)", "2024", "a b/[c]"])
def test_a_path_needs_no_quotes_for_hydra(capsys, path):
    status, out, _ = command(capsys, "--cfg", "job", f"output_dir={path}")
    assert (status, yaml.safe_load(out)["output_dir"]) == (0, path)


def test_an_adapter_is_not_put_on_changed_weights(tiny, tmp_path, capsys):
    base = shutil.copytree(tiny.model(), tmp_path / "base")
    folder = tiny.train(f"model.path={base}")
    shutil.copy(tiny.model(seed=4) / "model.safetensors", base)
    for arguments in (["export", folder.path, tmp_path / "out"], ["generate", folder.path, "waa"]):
        status, _, error = command(capsys, *arguments)
        assert status == 2 and "have changed since" in error


def test_a_nested_credential_is_refused(capsys):
    status, _, error = command(capsys, "engine=trl", "engine.args={accelerator_config:{api_key:abc}}")
    assert status == 2 and "accelerator_config.api_key looks like a credential" in error
