"""The `cache` verb."""

import os
import time

import pytest

from runner.cli.main import main
from tests.support.tiny import column

MIB = 2**20


def age(root, days):
    for path in (root, *root.rglob("*")):
        os.utime(path, (time.time() - days * 86400,) * 2)


def entry(root, name, mib, days):
    (root / name).mkdir(parents=True)
    (root / name / "file").write_bytes(bytes(mib * MIB))
    age(root / name, days)
    return root / name


def test_the_oldest_go_first_and_only_what_can_be_made_again(tmp_path, capsys):
    old = entry(tmp_path, f"data/rows-v1-{'a' * 32}", 1, days=30)
    middle = entry(tmp_path, f"reference-v1/{'b' * 32}", 2, days=5)
    new = entry(tmp_path, f"data/tokens-v4-{'c' * 32}", 3, days=1)
    kept = [entry(tmp_path, name, 1, days=90) for name in (f"judge-v1/{'d' * 32}", "data/mine", "data/rows-v1-final")]

    def left(*flags):
        assert main(["cache", str(tmp_path), *flags]) == 0
        assert all(folder.exists() for folder in kept)
        return [folder for folder in (old, middle, new) if folder.exists()]

    assert left() == [old, middle, new]
    assert "data       4.0 MiB in 2 entries\n  reference  2.0 MiB in 1 entry\n" in capsys.readouterr().out
    assert left("--older-than", "7") == [middle, new]
    assert left("--keep-gib", str(4 / 1024)) == [new]
    assert "Removed 2.0 MiB in 1 entry." in capsys.readouterr().out
    assert left("--keep-gib", "0") == []


def test_data_that_a_killed_run_left_half_built_is_counted_and_pruned(tmp_path, capsys):
    partial = entry(tmp_path, f"data/tokens-v4-{'a' * 32}.partial", 2, days=30)
    assert main(["cache", str(tmp_path), "--older-than", "7"]) == 0
    assert "Removed 2.0 MiB in 1 entry." in capsys.readouterr().out and not partial.exists()


def test_what_a_run_reads_counts_as_used_and_what_was_pruned_is_made_again(tiny, tmp_path):
    def train():
        return tiny.train(f"cache_dir={tmp_path}")

    first = train()
    age(tmp_path, days=30)
    train()
    assert main(["cache", f"cache_dir={tmp_path}", "--older-than", "7"]) == 0
    assert list(tmp_path.glob("data/rows-*/")) and column(train(), "reference_tokens") == [0, 0]
    assert main(["cache", str(tmp_path), "--older-than", "0"]) == 0
    assert not list(tmp_path.glob("*/*/"))
    assert column(train(), "loss") == column(first, "loss")


@pytest.mark.parametrize("arguments", [["no-such-folder"], ["--keep-gib", "nan"], ["--older-than=-1"]])
def test_bad_arguments_are_refused(arguments):
    assert main(["cache", *arguments]) == 2
