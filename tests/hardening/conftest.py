import pytest
from op_samples import SAMPLES, make_sample


@pytest.fixture(params=SAMPLES)
def sample(request, device):
    return make_sample(request.param, device)
