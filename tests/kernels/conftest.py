import pytest
import torch

from runner_kernels import attention, native, onednn, products


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    # So that tiny shapes reach oneDNN.
    monkeypatch.setattr(products, "FEWEST_ROWS", 2)
    monkeypatch.setattr(attention, "SHALLOWEST_FOR_BLOCKS", 0)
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
