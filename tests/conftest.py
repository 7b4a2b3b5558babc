import os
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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.tiny import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))
