"""The user's own presets, primary config and keys, and the overrides that begin with `~` or `+`."""

import re
import shlex
from dataclasses import replace

import pytest

import runner
from runner.cli.compose import asks_for_multirun, single_run_config
from runner.config.storage import to_yaml
from runner.core.errors import Refusal
from runner.runs.folder import RunFolder
from runner.sweep.jobs import compose_jobs, hydra_settings
from runner.sweep.setup import read_grid
from tests.support.commands import command


@pytest.fixture
def conf(tmp_path, monkeypatch):
    """Return a function that writes a file under conf/ in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, text, encoding="utf-8"):
        file = tmp_path / "conf" / f"{name}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding=encoding)
        return file

    return write


def refusal(words):
    with pytest.raises(Refusal) as caught:
        runner.compose(words)
    return str(caught.value)


def test_a_users_preset_wins_and_one_line_says_so(conf, capsys):
    file = conf("adapter/lora", "defaults: [schema]\nname: lora\nr: 64\n")
    status, out, error = command(capsys, "-cd", "conf", "-c", "job", "-p", "adapter.r")
    assert (status, out) == (0, "64\n") and error.count("\n") == 1 and str(file) in error
    assert command(capsys, "-cd", "conf", "adapter=builtin-lora", "-c", "job", "-p", "adapter.r") == (0, "16\n", "")


def test_a_preset_replaces_the_built_in_one_or_extends_it_by_its_name(conf):
    conf("hardware/8xa100", "defaults: [8xa100]\nmemory_gib: 40\n")
    conf("data/c4", "path: mine.jsonl\n")
    conf("adapter/qlora", "r: 8\n")
    conf("rl_method/kto", "beta: 0.3\n")
    config = runner.compose("-cd conf hardware=8xa100 data=c4 adapter=qlora rl_method=kto data.max_length=9")
    assert config.hardware == replace(runner.compose("hardware=8xa100").hardware, memory_gib=40)
    assert config.data == runner.DataConfig(path="mine.jsonl", max_length=9)
    assert (config.adapter.name, config.adapter.r, config.rl_method) == ("qlora", 8, runner.KTO(beta=0.3))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_experiment_extends_the_built_in_one_however_it_is_saved(conf, encoding):
    conf("experiment/demo", "# Mine.\r\n# @package _global_\r\ndefaults: [demo]\r\ntrain: {seed: 7}\r\n", encoding)
    assert runner.compose("-cd conf experiment=demo") == runner.compose("experiment=demo train.seed=7")


def test_a_loop_is_refused(conf):
    conf("adapter/mine", "defaults: [mine]\n")
    assert "name the preset itself" in refusal("-cd conf adapter=mine")


@pytest.mark.parametrize("way", ["run/config.yaml", "-cp run", "-cn run/config.yaml"])
def test_a_stored_run_is_not_changed_by_the_users_presets(conf, tmp_path, way):
    stored = runner.compose(["rl_method=kto", "output_dir=run", r"data.system='\${text}'"])
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(to_yaml(stored))
    conf("adapter/lora", "r: 64\n")
    conf("rl_method/kto", "beta: 0.3\n")
    conf("model/smollm2-135m", "path: other\n")
    assert runner.compose(f"-cd conf {way}") == stored


@pytest.mark.parametrize(
    "defaults",
    [
        "defaults: [config, override rl_method: kto, _self_]",
        "defaults: [rl_method: kto, _self_]",
        "defaults: [schema, _self_, rl_method: kto, experiment: null]",
        "defaults: [base]",
        "rl_method: {name: kto}",
    ],
)
def test_a_primary_config_with_or_without_ours(conf, defaults):
    conf("base", "defaults: [config, rl_method: kto]\n")
    conf("mine", f"{defaults}\ntrain: {{epochs: 3, seed: 7}}\n")
    assert runner.compose("--config-path conf --config-name mine") == runner.compose(
        "rl_method=kto train.epochs=3 train.seed=7"
    )


def test_the_command_wins_over_a_primary_config(conf, capsys):
    conf("config", "defaults: [config, _self_]\nmodel: {path: a/b, revision: v1}\ntrain: {epochs: 3, seed: 7}\n")
    assert runner.compose("-cp conf model=qwen3-8b experiment=demo") == runner.compose(
        "model=qwen3-8b experiment=demo train.seed=7"
    )
    assert runner.compose("-cp conf model.path=c/d").model.revision is None
    status, out, error = command(capsys, "-cd", "conf", "-c", "job", "-p", "train.seed")
    assert (status, out) == (0, "42\n") and "--config-name config" in error


def test_a_primary_config_has_groups_a_search_path_and_hydra_keys_of_its_own(conf):
    conf("shared/paths/lab", "# @package vars\nroot: /lab\n")
    conf("paths/home", "# @package vars\nroot: /home\n")
    hydra = "hydra: {searchpath: ['file://conf/shared'], run: {dir: '${vars.root}/${hydra:runtime.choices.paths}'}}"
    conf("mine", f"defaults: [paths: home]\n{hydra}\n")
    assert runner.compose("-cn conf/mine").output_dir == "/home/home"
    assert runner.compose("-cn conf/mine paths=lab").output_dir == "/lab/lab"
    assert runner.compose("-cn conf/mine ~hydra.run.dir").output_dir is None


def test_hydras_ways_to_name_the_run_folder_work(conf):
    conf("own", "output_dir: from-file\n")
    assert runner.compose("-cn conf/own hydra.run.dir=given").output_dir == "given"
    assert runner.compose("-cn conf/own hydra.run.dir=given output_dir=both").output_dir == "both"
    conf("alias", "hydra: {run: {dir: '${output_dir}'}}\n")
    assert runner.compose("-cn conf/alias").output_dir is None
    conf("runtime", "output_dir: ${hydra:runtime.output_dir}/model\n")
    assert runner.compose("-cn conf/runtime hydra.run.dir=given").output_dir == "given/model"
    assert re.fullmatch(r"outputs/[\d-]+/[\d-]+/model", runner.compose("-cn conf/runtime").output_dir)


@pytest.mark.parametrize("key", ["hydra/launcher", "hydra.sweeper", "hydra.run", "hydra.sweep"])
def test_the_advice_on_deleting_a_part_of_hydras_section_works(key):
    advice = refusal(f"~{key}").partition("write ")[2]
    assert advice and single_run_config(advice.split()) == runner.compose()


def test_a_method_is_not_renamed():
    assert refusal("rl_method.name=kto").endswith("Write rl_method=kto")


def test_hydra_mode_on_the_command_line_wins_over_the_file(conf):
    file = conf("mine", "hydra: {mode: MULTIRUN}\n")
    assert asks_for_multirun(["hydra.mode=MULTIRUN"]) and asks_for_multirun([f"hydra.job.config_name={file}"])
    assert not asks_for_multirun([f"hydra.job.config_name={file}", "hydra.mode=RUN"])


def test_a_single_run_says_what_it_ignores_of_hydras_section(conf, capsys):
    conf("mine", "defaults: [override hydra/launcher: submitit_slurm]\nhydra: {job: {env_set: {A: b}}}\n")
    error = command(capsys, "-cn", "conf/mine", "hydra.job.chdir=False", "train.lr=-1")[2]
    assert "used only with -m" in error and "hydra.job.env_set has no effect" in error and "[out-of-range]" in error
    assert "outside Hydra. Remove it." in command(capsys, "hydra.job.chdir=true")[2]


def test_a_sweep_takes_presets_axes_and_its_launcher_from_the_users_files(conf, tmp_path):
    conf("adapter/lora", "defaults: [lora]\nalpha: 5\n")
    conf("adapter/lower", "defaults: [lora]\nalpha: 3\n")
    launcher = "hydra: {launcher: {partition: '${vars.queue}'}}"
    conf("mine", f"defaults: [override hydra/launcher: submitit_slurm]\nadapter: {{r: '${{vars.r}}'}}\n{launcher}\n")
    sources = [f"hydra.searchpath=['{tmp_path / 'conf'}']", "hydra.job.config_name=mine"]
    grid, _ = read_grid([*sources, "adapter=glob([lora,low*])", "+vars.r=2,4", "+vars.queue=gpu"])
    jobs = {grid.folder_name(words): (job.adapter.r, job.adapter.alpha) for words, job in compose_jobs(grid, False)}
    assert jobs == {
        f"adapter-{name}+vars.r-{r}": (r, alpha) for name, alpha in (("lora", 5), ("lower", 3)) for r in (2, 4)
    }
    assert hydra_settings(grid.combinations()[0]).launcher.partition == "gpu"


@pytest.mark.full
def test_a_primary_config_trains_and_resumes_without_storing_its_own_keys(conf, tiny, tmp_path, capsys):
    conf("adapter/lora", "defaults: [lora]\nr: 2\n")
    conf("mine", "vars: {root: elsewhere, login: hush}\noutput_dir: ${vars.root}/run\n")
    words = "-cp", "conf", "-cn", "mine", *tiny.overrides("train.max_steps=1", "vars.root=here")
    words = [word for word in words if not word.startswith(("output_dir=", "adapter.r="))]
    for verb in (["plan"], ["data"], []):
        assert command(capsys, *verb, *words)[0] == 0
    folder = RunFolder(tmp_path / "here/run")
    assert folder.read_config().adapter.r == 2 and "hush" not in folder.config_file.read_text()
    assert "already finished" in command(capsys, *words, "+vars.other=1")[1]
    assert "already finished" in command(capsys, "-cp", folder.path, "-cn", "config")[1]


def test_a_file_keeps_its_columns_when_a_key_of_the_users_moves_its_path(conf):
    file = conf("mine", "vars: {root: '???'}\ndata: {path: '${vars.root}/x.jsonl', columns: {prompt: q}}\n")
    data = runner.compose([file, "vars.root=/data"]).data
    assert (data.path, data.columns) == ("/data/x.jsonl", {"prompt": "q"})
    assert runner.compose([file, "data.path=y.jsonl"]).data.columns == {}
    assert "vars.root" in refusal([file])
    assert "Did you mean vars.root?" in refusal([file, "vars.rot=/data"])


def test_an_unknown_key_is_refused_and_pointed_to_vars(conf, capsys):
    assert "+vars.foo=1" in refusal("+foo=1")
    assert "+vars.foo=" in refusal([conf("file", "train: {}\nfoo: 1\n")])
    assert "+vars.foo=" in refusal("-cn conf/file")
    assert refusal("+train.lrr=1") == "There is no key train.lrr. Did you mean train.lr?"
    assert "vars.foo has no effect" in command(capsys, "+vars.foo=1", "-c", "job")[2]


@pytest.mark.parametrize("more", ["", "hydra.job.name=x"], ids=["applied to a copy", "applied by Hydra"])
def test_a_tilde_resets_a_key_or_removes_an_entry(conf, more):
    data = "data: {columns: {prompt: q, chosen: c}, max_length: 9, chat_template_kwargs: {a: 1}}"
    file = conf("mine", f"train: {{max_steps: 5, seed: 1}}\nwandb: {{tags: [a], mode: offline}}\n{data}\n")
    words = (
        "~train.max_steps ~data.max_length=9 ~wandb ~train.lr ~data.columns.chosen ~data.chat_template_kwargs "
        "data.chat_template_kwargs.b=2 +train.seed=2 ++train.epochs=3 ++adapter=dora"
    )
    same = "data.columns.prompt=q data.chat_template_kwargs.b=2 train.seed=2 train.epochs=3 adapter=dora"
    assert runner.compose(f"{file} {words} {more}") == runner.compose(same)
    assert runner.compose(f"~experiment {more}") == runner.RunConfig()


@pytest.mark.parametrize(
    "word",
    [
        "~adapter",
        "~model",
        "~hardware=auto",
        "~rl_method.name",
        "~train.seed=1",
        "~train.sed",
        "vars.a=1",
        "+a.b=[1,x]",
    ],
)
def test_the_advice_on_an_override_works_when_it_is_typed(word):
    advice = re.search(r"(?:[Ww]rite|Did you mean) (\S+?)[?;,]?(?: |$)", refusal([word]))[1]
    if word == "~train.sed":
        advice = f"~{advice}"
    runner.compose(shlex.split(advice))
