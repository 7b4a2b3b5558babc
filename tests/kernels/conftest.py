import pytest
import torch

from runner_kernels import native, onednn, products


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    # So that tiny shapes reach oneDNN.
    monkeypatch.setattr(products, "MIN_ROWS", 2)
    torch.manual_seed(0)
    for library in (onednn, native):
        library.set_enabled(False)
    yield
    for library in (onednn, native):
        library.set_enabled(False)


@pytest.fixture(params=["blas", "onednn", "native"])
def either_matmul(request, fresh_state):
    if request.param == "onednn" and not onednn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    onednn.set_enabled(request.param == "onednn")
    native.set_enabled(request.param == "native")


@pytest.fixture(params=["sdpa", "native"])
def either_attention(request, fresh_state):
    native.set_enabled(request.param == "native")
