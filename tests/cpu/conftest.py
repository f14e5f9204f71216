import pytest
import torch


@pytest.fixture
def device():
    """The CPU alone, whatever else the machine has."""
    return "cpu"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
