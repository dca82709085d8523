import pytest
import torch


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield
