"""Every op's workloads, by id."""

from functools import cache

from kernelcut._bench.workload import Workload
from kernelcut._ops.append import workloads as append
from kernelcut._ops.attention.workloads import caches, dense, masks, sharing, stand_in, sycl, wide
from kernelcut._ops.cache import workloads as cache_writes
from kernelcut._ops.indexer import workloads as indexer
from kernelcut._ops.merge import workloads as merge
from kernelcut._ops.sparse.workloads import rows as latent

_OF_ATTENTION = (dense, sharing, stand_in, masks, caches)


@cache
def workloads() -> dict[str, Workload]:
    found: dict[str, Workload] = {}
    for module in (*_OF_ATTENTION, append, cache_writes, indexer, merge, latent, sycl, wide):
        for workload in module.WORKLOADS:
            if found.setdefault(workload.name, workload) is not workload:
                raise RuntimeError(f"{module.__name__} takes the id {workload.name} a second time")
    return found
