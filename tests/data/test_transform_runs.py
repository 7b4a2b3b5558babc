"""A run whose data has a transform: when it may resume, and which verbs run the transform's code."""

import shutil

import pytest

from runner.cli.main import main
from tests.data.tiny import jsonl, saved
from tests.released import stored

pytestmark = pytest.mark.full

CODE = """\
from pathlib import Path
Path(__file__).with_name("ran").touch()

def pairs(row):
    for side in range(row["n"] % 3):
        yield {"question": f"Shelf {row['n']} {side}?", "chosen": "apple pear", "rejected": "nail bolt"}
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "shape.py", CODE)
    jsonl(tmp_path / "rows.jsonl", [{"n": number} for number in range(40)])
    return [
        *("hardware=cpu", f"model.path={stored.FIXTURES / '43b4b5a/root/model'}", f"cache_dir={tmp_path / 'cache'}"),
        *("data.path=rows.jsonl", "data.transform=shape.py:pairs", "train.batch_size=2", "train.max_steps=4"),
    ]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_exactly_unless_its_transform_has_changed(tmp_path, command, capsys, streaming):
    command += [f"data.streaming={streaming}"]
    assert main([*command, "output_dir=whole"]) == 0
    main([*command, "output_dir=parts", "train.pause_at=2"])

    saved(tmp_path / "shape.py", CODE.replace("nail", "rust"))
    capsys.readouterr()
    assert main([*command, "output_dir=parts"]) == 2
    assert "shape.py (data.transform) has changed" in " ".join(capsys.readouterr().err.split())

    saved(tmp_path / "shape.py", CODE)
    assert main([*command, "output_dir=parts"]) == 0
    whole, parts = (stored.final_weights(tmp_path / name) for name in ("whole", "parts"))
    assert all(whole[name].equal(parts[name]) for name in whole)


def test_only_a_trusted_runs_transform_is_run(tmp_path, command, capsys):
    assert main([*command, "output_dir=run"]) == 0
    (tmp_path / "ran").unlink()
    shutil.rmtree(tmp_path / "cache")  # as on the machine of someone who has downloaded the run
    jsonl(tmp_path / "asked.jsonl", [{"question": "Shelf?"}])

    assert main(["generate", "run", "Shelf?", "--max-new-tokens", "2"]) == 0
    assert main(["generate", "run", "--input", "asked.jsonl", "--max-new-tokens", "2"]) == 0
    assert main(["export", "run", "merged"]) == 0
    for other_data in ([], ["--data", "rows.jsonl"]):
        capsys.readouterr()
        main(["compare", "run", *other_data])
        assert "--trust-code" in "".join(capsys.readouterr())
    assert not (tmp_path / "ran").exists()

    assert main(["compare", "run", "--trust-code"]) == 0
    assert "Not ranked" not in capsys.readouterr().out and (tmp_path / "ran").exists()
