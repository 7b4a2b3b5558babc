from tests.launch.conftest import tiny

__all__ = ["tiny"]
