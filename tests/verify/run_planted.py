"""Verifies an install that holds the planted bugs: first with none awake, and then with each."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from planted_bugs import BUGS
from planting import SWITCH

from kernelcut._verify import coverage

KERNELS = {kernel.name: kernel for kernel in coverage.choose_kernels()}


def problems(kernel):
    return coverage.check_kernel(KERNELS[kernel], "cpu", most_problems=1).problems


def problems_with(number):
    os.environ[SWITCH] = str(number)
    return problems(BUGS[number].kernel)


def in_a_fork(number):
    """A fork inherits the reference results, and what its bug overwrites ends with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(problems_with, number).result()
        except BrokenProcessPool:
            return None


report = {}
for kernel in dict.fromkeys(bug.kernel for bug in BUGS):
    report[kernel] = problems(kernel)
    for number, bug in enumerate(BUGS):
        if bug.kernel == kernel:
            report[bug.name] = in_a_fork(number)
print(json.dumps(report))
