"""The rules on imports that `make lint` checks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINT_IMPORTS = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
CHECK_CYCLES = [sys.executable, ROOT / "scripts" / "check_import_cycles.py"]


@pytest.fixture
def run_on_copy(tmp_path):
    for package in ("runner", "kernels/runner_kernels"):
        shutil.copytree(ROOT / package, tmp_path / Path(package).name, ignore=shutil.ignore_patterns("__pycache__"))

    def run(command):
        environment = os.environ | {"PYTHONPATH": "."}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_an_upward_import_breaks_the_contract(run_on_copy, tmp_path):
    (tmp_path / "runner/runs/upward.py").write_text("def lazily():\n    from runner.models.base import loading\n")
    done = run_on_copy(LINT_IMPORTS)
    assert done.returncode == 1 and "runner.runs.upward -> runner.models.base.loading" in done.stdout


def test_an_engine_may_not_import_the_config(run_on_copy, tmp_path):
    (tmp_path / "runner/engines/greedy.py").write_text("from runner.config.schema import RunConfig\n")
    done = run_on_copy(LINT_IMPORTS)
    assert done.returncode == 1 and "runner.engines.greedy -> runner.config.schema" in done.stdout


def test_a_circle_of_files_within_one_package_is_found(run_on_copy, tmp_path):
    assert run_on_copy(CHECK_CYCLES).returncode == 0
    (tmp_path / "runner/core/hen.py").write_text("import runner.core.egg\n")
    (tmp_path / "runner/core/egg.py").write_text("def lazily():\n    from runner.core import hen\n")
    done = run_on_copy(CHECK_CYCLES)
    assert done.returncode == 1 and "runner.core.hen" in done.stdout and "runner.core.egg" in done.stdout
