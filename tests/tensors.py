"""Small helpers for the tests of every op."""

import torch


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(got.contiguous().view(torch.uint8), wanted.contiguous().view(torch.uint8))
