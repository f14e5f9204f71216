"""MLA on Hopper encodes tensor maps, for which the driver wants a context."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch
from attention_helpers import assert_right, random_call

from kernelcut._ops.attention.verify.calls import attend
from kernelcut._runtime.routing import use_implementation


def latent_call(gpu):
    options = {"heads": (16, 1), "layout": 64, "latent": "view", "causal": True}
    return random_call(gpu, [(1, 300), (2, 70)], head_dim=(576, 512), **options)


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_that_has_launched_nothing(implementation, gpu):
    call = latent_call(gpu) | {"return_softmax_lse": False, "num_splits": 1}  # allocates nothing
    wanted = attend(call).clone()
    call["out"].zero_()

    def on_the_same_kernel():
        with use_implementation(implementation):
            return attend(call)

    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(on_the_same_kernel).result()
    assert out[:3].equal(wanted[:3])


def test_a_green_context_stays_current(gpu):
    call = latent_call(gpu)
    primary = current_context()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        before = current_context()
        result = attend(call)
        assert current_context() == before != primary
    finally:
        green.pop_context()
    torch.cuda.synchronize()
    assert_right(call, result)
