import zlib

import pytest

from tests.support.tiny import Tiny


class WithOwnCaches(Tiny):
    """A reference log-prob from another run's pack differs in its last bits, and these tests compare bit for bit."""

    def overrides(self, *overrides):
        merged = super().overrides(*overrides)
        folder = next(text for text in merged if text.startswith("output_dir="))
        shared, own = (
            f"cache_dir={self.root / 'cache'}",
            f"cache_dir={self.root / f'cache{zlib.crc32(folder.encode())}'}",
        )
        return [own if text == shared else text for text in merged]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return WithOwnCaches(tmp_path_factory.mktemp("tiny"))
