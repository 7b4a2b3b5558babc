import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Before torch loads. Tiny models gain nothing from threads, and the test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# DeepSpeed compiles an extension, which should outlive the cache folder below.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path.home() / ".cache" / "torch_extensions" / "py311_cpu"))
_cache = tempfile.TemporaryDirectory(prefix="espalier-tests-")
os.environ["XDG_CACHE_HOME"] = _cache.name

import pytest  # noqa: E402

# These take minutes for few tests. At the end, one process would run them while the other idles.
SLOW_FILES = ("tests/simulated/", "tests/sweep/test_slurm.py", "tests/engines/parallel/", "tests/test_packaging.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FILES))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin"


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
