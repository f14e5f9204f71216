"""Small helpers for the tests of every op."""

import torch


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
