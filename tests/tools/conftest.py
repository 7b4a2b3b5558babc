import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="session")
def example_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    flags = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check", "--target", str(site)]
    done = subprocess.run([sys.executable, "-m", "pip", "install", *flags, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return site


@pytest.fixture
def example(example_site, monkeypatch):
    """The example plugin's import path, with its package installed for this process and its workers."""
    monkeypatch.syspath_prepend(example_site)
    monkeypatch.setenv("PYTHONPATH", str(example_site))
    return "espalier_example.Example"
