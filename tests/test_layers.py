"""The contract that `make lint` checks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_an_upward_import_breaks_the_contract(tmp_path):
    for package in ("runner", "kernels/runner_kernels"):
        shutil.copytree(ROOT / package, tmp_path / Path(package).name, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "runner/data/upward.py").write_text("def lazily():\n    from runner.models import loading\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, capture_output=True, text=True)
    assert done.returncode == 1 and "runner.data.upward -> runner.models.base.loading" in done.stdout
