import pytest
import torch

from runner_kernels import onednn


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    onednn.set_enabled(False)
    yield
    onednn.set_enabled(False)


@pytest.fixture(params=["blas", "onednn"])
def either_matmul(request, fresh_state):
    if request.param == "onednn" and not onednn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    onednn.set_enabled(request.param == "onednn")
