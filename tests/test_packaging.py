import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny import column, folder_of

ROOT = Path(__file__).parent.parent


@pytest.mark.full
def test_the_wheel_runs_the_main_job_from_another_folder(tiny, tmp_path):
    def python(*arguments, **options):
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, next(tmp_path.glob("*.whl")))
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "import runner_kernels as k; from runner.config.composition.compose import CONF; print(CONF, k.__file__)"
    assert all(Path(path).is_relative_to(site) for path in python("-c", where, **elsewhere).split())
    assert (site / "runner" / "data" / "demo.jsonl").is_file()
    # An __init__.py there would hide every other Hydra plugin.
    assert [file.name for file in (site / "hydra_plugins").glob("*.py")] == ["espalier_launcher.py"]

    overrides = tiny.overrides("rl_method=kto", "adapter=qlora", f"output_dir={tmp_path / 'run'}")
    assert "rope, native" in python("-m", "runner", *overrides, **elsewhere).replace("onednn, ", "")  # its C files
    assert len(column(folder_of(tiny.config(*overrides)), "loss")) == 2
