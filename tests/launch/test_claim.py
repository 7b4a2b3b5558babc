"""Which folders a run may use."""

import shutil

import pytest

from runner.core.errors import Refusal, RunFailed
from runner.launch.claim import locked
from runner.launch.run import run
from runner.runs.folder import RunFolder, unused_name
from tests.launch.support import snapshot, stopped_at
from tests.support.tiny import pair_rows, write_jsonl


@pytest.fixture(scope="module")
def unfinished(tiny):
    return stopped_at(tiny, 1)


def test_a_finished_run_is_left_alone(tiny, capsys):
    folder = tiny.train()
    before = snapshot(folder.path)
    assert run(tiny.config(f"output_dir={folder.path}", "train.save_every=1")) == folder.read_result()
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(Refusal, match=r"(?s)2 steps, which cannot become one of 3.*cosine.*init_from="):
        tiny.train(f"output_dir={folder.path}", "train.max_steps=3")
    assert snapshot(folder.path) == before


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        (["train.lr=0.001", "train.seed=1"], "train.seed was 42 and is 1\n  train.lr was 0.003 and is 0.001"),
        (["rl_method=ipo"], "rl_method was dpo and is ipo"),
        (["rl_method.beta=0.3"], "rl_method.beta was 0.1 and is 0.3"),
        (["adapter.targets=[q_proj]"], 'adapter.targets was null and is ["q_proj"]'),
        (["data.shuffle=false"], "data.shuffle was true and is false"),
    ],
)
def test_a_change_to_the_training_is_refused_with_the_difference(unfinished, overrides, difference):
    folder, repeat = unfinished
    before = snapshot(folder.path)
    with pytest.raises(Refusal) as refusal:
        repeat(*overrides)
    assert difference in str(refusal.value)
    assert snapshot(folder.path) == before


def test_data_and_weights_are_compared_by_content(tiny, tmp_path):
    data, model = write_jsonl(tmp_path / "rows.jsonl", pair_rows()), shutil.copytree(tiny.model(), tmp_path / "model")
    folder, repeat = stopped_at(tiny, 1, f"data.path={data}", f"model.path={model}")

    write_jsonl(data, pair_rows()[:-1] + pair_rows(1, seed=5))
    with pytest.raises(Refusal, match="the data has other rows"):
        repeat()
    shutil.copy(tiny.model(seed=1) / "model.safetensors", model)
    with pytest.raises(Refusal, match="the weights that training starts from"):
        repeat(f"data.path={tiny.pairs}")

    moved = folder.path.rename(tmp_path / "moved")
    folder = repeat(f"data.path={tiny.pairs}", f"model.path={tiny.model()}", f"output_dir={moved}")
    assert "Resuming after step 1" in folder.log_file.read_text()


def test_a_run_that_never_took_a_step_may_be_changed(tiny):
    _, repeat = stopped_at(tiny, 0, "data.eval_fraction=0.2", action="crash", error=RunFailed)
    assert repeat("train.lr=0.001").read_config().train.lr == 0.001


def test_two_live_runs_cannot_share_a_folder(unfinished):
    folder, repeat = unfinished
    result = folder.read_result()
    with locked(folder), pytest.raises(Refusal, match="Another run is using"):
        repeat()
    assert folder.read_result() == result


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "result.json", "final/notes", "checkpoints/step-1/x"])
def test_other_peoples_files_are_never_overwritten(tiny, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine: 1\n")
    before = snapshot(tmp_path)
    with pytest.raises(Refusal, match="would overwrite"):
        tiny.train(f"output_dir={tmp_path}")
    assert snapshot(tmp_path) == before


def test_unrelated_files_stay_through_saving_and_pruning(tiny, tmp_path):
    folder, repeat = stopped_at(tiny, 1, "train.save_every=1", "train.keep_checkpoints=1")
    mine = [folder.path / "notes.txt", folder.path / ".notes.1.partial", folder.checkpoints / "step-1-best"]
    for path in mine:
        path.write_text("mine")
    assert repeat().checkpoint_steps() == [2]
    assert all(path.read_text() == "mine" for path in mine)


def test_a_config_file_cannot_run_code(tiny, tmp_path):
    marker = tmp_path / "ran"
    RunFolder(tmp_path).config_file.write_text(f"!!python/object/apply:os.mkdir [{marker}]\n")
    with pytest.raises(Refusal):
        tiny.train(f"output_dir={tmp_path}")
    assert not marker.exists()


def test_an_output_dir_that_cannot_be_made_is_refused(tiny):
    with pytest.raises(Refusal, match="Cannot write to output_dir"):
        tiny.train(f"output_dir={tiny.pairs}/run")


def test_commands_of_the_same_second_get_folders_of_their_own(tiny, tmp_path, monkeypatch):
    taken = []

    def name_folder(config):
        """Another command takes each of the first two names before this one can create it."""
        name = unused_name(str(tmp_path / "run"))
        if len(taken) < 2:
            (tmp_path / name).mkdir()
            taken.append(tmp_path / name)
        return name

    monkeypatch.setattr("runner.check.resolve.default_output_dir", name_folder)
    run(tiny.config("output_dir=null", "train.max_steps=1"))
    assert (tmp_path / "run-3" / "final").is_dir()
    assert [list(folder.iterdir()) for folder in taken] == [[], []]
