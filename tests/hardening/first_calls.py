"""Makes first calls in awkward ways, each in a child that has torch and no kernelcut."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

TOKENS = 256
Q = torch.ones(TOKENS, 4, 128, dtype=torch.bfloat16)
OFFSETS = torch.tensor([0, TOKENS], dtype=torch.int32)


def native():
    import kernelcut

    return kernelcut.flash_attn_varlen_func(Q, Q, Q, TOKENS, OFFSETS, TOKENS, OFFSETS)


def through_compat():
    from kernelcut.compat import flash_attn_func

    return flash_attn_func(Q[None], Q[None], Q[None])[0]


def through_an_attribute():
    import kernelcut

    return kernelcut.compat.flash_attn_func(Q[None], Q[None], Q[None])[0]


def from_threads():
    calls = native, through_compat, through_an_attribute
    start = threading.Barrier(len(calls))
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (start.wait(), call())[1], calls))


def in_a_child(calls):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(120)
    try:
        # NumPy compares, since torch's own threaded ops hang after a fork.
        ones = Q.view(torch.int16).numpy()
        assert all((out.view(torch.int16).numpy() == ones).all() for out in calls())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for _ in range(6):
        in_a_child(from_threads)
    torch.set_num_threads(2)
    torch.ones(1 << 22).exp().sum()  # starts OpenMP's team
    in_a_child(lambda: [native()])
