"""verify watches the public functions. This checks that they reach all that the ops declare."""

import importlib
import pkgutil

from kernelcut import _C
from kernelcut._verify import coverage
from kernelcut.codegen import families
from kernelcut.codegen.families.arguments import Call

KERNELS = [
    "decode_cpu_e4m3_e4m3_bf16_d64",
    "sparse_cpu_bf16_bf16_bf16_d576v512",
    "indexer_cpu_e4m3_e4m3_fp32_d128",
    "cache_cpu",
    "merge_cpu",
]
BINDINGS = {"reshape_and_cache": "cache_write"}
# No kernel sees these: a traced call sets the first, and compat the second.
NOT_PUBLIC = {("attention", "out_is_new"), ("attention", "descales_are_optional")}


def declared_calls():
    found = pkgutil.walk_packages(families.__path__, f"{families.__name__}.")
    modules = [importlib.import_module(each.name) for each in found]
    values = (value for module in modules for value in vars(module).values())
    return {value.name: value for value in values if isinstance(value, Call)}


def test_verify_gives_every_declared_argument_to_the_extension(monkeypatch):
    calls, given = declared_calls(), set()

    def watch(name, binding):
        def watched(*arguments):
            (call,) = (each for each in arguments[1:] if isinstance(each, dict))
            given.update((name, key) for key, value in call.items() if value is not None)
            return binding(*arguments)

        return watched

    for name in calls:
        binding = BINDINGS.get(name, name)
        monkeypatch.setattr(_C, binding, watch(name, getattr(_C, binding)))
    for kernel in coverage.choose_kernels():
        if kernel.name in KERNELS:
            assert coverage.check_kernel(kernel, "cpu").problems == []
    declared = {(name, each.name) for name, call in calls.items() for each in call.arguments}
    assert declared - given == NOT_PUBLIC
