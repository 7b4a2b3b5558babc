import socket

import pytest

from tests.docs.workspace import Workspace, write_models


@pytest.fixture(scope="session")
def stand_in_models(tiny, tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"), tiny)


@pytest.fixture
def workspace(stand_in_models, tmp_path, monkeypatch):
    """The working folder of a reader. The docs name addresses, so any connection fails the test before it is made."""

    def refuse(*arguments, **_):
        pytest.fail(f"A command from the docs tried to connect: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path.resolve(), stand_in_models)
