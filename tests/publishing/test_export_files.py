"""An export holds the model's own files, and follows no link out of its folder."""

import json
import shlex
import shutil
import subprocess

import pytest

import runner
from tests.support.commands import command

SECRET = "s3cret of the house"


@pytest.fixture(scope="module")
def trained(tiny):
    return tiny.train("train.max_steps=1", "train.save_every=1")


@pytest.fixture
def run(trained, tmp_path):
    (tmp_path / "secret").write_text(SECRET)
    return shutil.copytree(trained.path, tmp_path / "run")


@pytest.mark.parametrize("format", ["adapter", "hf"])
def test_stray_files_stay_behind(run, tmp_path, capsys, format):
    (run / "final/data").mkdir()
    for name in (".env", "notes.json", "data/rows.jsonl", "training_args.bin"):
        (run / "final" / name).write_text(SECRET)
    (run / "final/linked.txt").symlink_to(tmp_path / "secret")
    (run / "final/README.md").unlink()
    (run / "final/README.md").symlink_to(tmp_path / "secret")
    status, out, _ = command(capsys, "export", run, tmp_path / "out", "--format", format)
    assert status == 0 and (".env, data, linked.txt" in out) == (format == "adapter")
    assert not [file for file in (tmp_path / "out").iterdir() if SECRET.encode() in file.read_bytes()]
    assert (tmp_path / "secret").read_text() == SECRET


@pytest.mark.parametrize("format", ["adapter", "hf"])
@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/a.jinja", "processor_config.json"])
def test_a_model_file_that_leads_out_of_the_run_is_refused(run, tmp_path, capsys, name, format):
    link = run / "final" / name
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(tmp_path / "secret")
    for saved in (run, run / "checkpoints/step-1"):
        status, _, error = command(capsys, "export", saved, tmp_path / "out", "--format", format)
        assert status == 2 and f"{link} leads out of" in error and not (tmp_path / "out").exists()


def test_the_printed_fix_works(run, tmp_path, capsys):
    weights = run / "final/adapter_model.safetensors"
    weights.symlink_to(weights.rename(tmp_path / "moved weights"))
    error = command(capsys, "export", run, tmp_path / "out", "--format=adapter")[2]
    subprocess.run(shlex.split(error.partition("Run ")[2].partition(" if it belongs")[0]), check=True)
    assert command(capsys, "export", run, tmp_path / "out", "--format=adapter")[0] == 0


def test_an_index_cannot_name_a_file_outside(tiny, tmp_path, capsys):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    (model / "model.safetensors").rename(tmp_path / "private.safetensors")
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "../private.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    status, _, error = command(capsys, "export", model, tmp_path / "out")
    assert status == 2 and "leads out of" in error


def test_the_links_of_a_hub_cache_are_followed(tiny, run, tmp_path):
    snapshot, blobs = tmp_path / "models--org--tiny/snapshots/abc", tmp_path / "models--org--tiny/blobs"
    snapshot.mkdir(parents=True)
    for file in shutil.copytree(tiny.model(), blobs).iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    adapter = shutil.copytree(run / "final", tmp_path / "adapter", ignore=shutil.ignore_patterns("tok*", "chat*"))
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(snapshot)}))
    for name, saved in (("whole", snapshot), ("merged", adapter)):
        runner.export(saved, tmp_path / name)
        assert not any(file.is_symlink() for file in (tmp_path / name).iterdir())
