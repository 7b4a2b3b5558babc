"""Folders that are whole or absent."""

import os

import pytest

from runner.core.errors import Refusal
from runner.core.files import atomic_new_folder


def fill(path):
    with atomic_new_folder(path, last="b") as folder:
        for name in "ab":
            (folder / name).touch(0o600)


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    """A mount point cannot be replaced."""
    (out := tmp_path / "out").mkdir()
    inode = out.stat().st_ino
    fill(out)
    assert (out.stat().st_ino, sorted(path.name for path in out.iterdir())) == (inode, ["a", "b"])


@pytest.mark.parametrize("leftover", [".out.partial", "out/.partial"])
def test_what_a_kill_left_behind_is_removed(tmp_path, leftover):
    (tmp_path / leftover / "model").mkdir(parents=True)
    fill(tmp_path / "out")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == ["out", "out/a", "out/b"]


def test_a_folder_that_another_command_is_writing_is_left_to_it(tmp_path):
    with atomic_new_folder(tmp_path / "out", last="a") as folder:
        (folder / "a").touch()
        with pytest.raises(Refusal, match="Another command"):
            fill(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a"]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_saved_weights_follow_the_umask(tiny, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        run = tiny.train("rl_method=sft", "train.max_steps=1")
        fill(tmp_path / "out")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (*run.final.iterdir(), tmp_path / "out/a")} == {mode}
