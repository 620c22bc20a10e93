"""How fast `copy_async` runs, beside the driver's own call."""

import ctypes
import functools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import gpualloc
from benchmarks import driver
from benchmarks.contenders import OURS
from benchmarks.results import Figures, Measured, Table
from benchmarks.workers import Workers

CONTENDERS = [OURS]
NBYTES = 64 << 20
COPIES = 8
DIRECTIONS = ("To the device", "To the host")
CALLS = {"copy_async": False, "cuMemcpyAsync": True}


@functools.cache
def copy_ends(ours: Any, memory: str, raw: bool) -> tuple[Any, Any, Any]:
    """The host side, the device side, and what keeps them valid. The raw side owes nothing to gpualloc."""
    array = np.ones(NBYTES, np.uint8) if memory == "registered" else None
    if not raw:
        device = gpualloc.Pool(ours.device).allocate(NBYTES)
        if array is None:
            return gpualloc.Pool(ours.device, kind="pinned").allocate(NBYTES), device, None
        return array, device, gpualloc.host_register(array, ours.device)
    if array is None:
        host = int(driver.call("cuMemHostAlloc", NBYTES, 0))
        ctypes.memset(host, 1, NBYTES)
    else:
        driver.call("cuMemHostRegister", host := array.ctypes.data, NBYTES, 0)
    return host, int(driver.call("cuMemAlloc", NBYTES)), array


def copy_seconds(ours: Any, memory: str, raw: bool, direction: str) -> float:
    host, device, _ = copy_ends(ours, memory, raw)
    ends = (device, host) if direction == DIRECTIONS[0] else (host, device)
    stream = ours.device.stream()
    copy: Callable[[], object] = functools.partial(gpualloc.copy_async, *ends, stream)
    if raw:
        copy = functools.partial(driver.call, "cuMemcpyAsync", *ends, NBYTES, stream.__cuda_stream__()[1])
    copy()
    stream.synchronize()
    began = time.perf_counter()
    for _ in range(COPIES):
        copy()
    stream.synchronize()
    return (time.perf_counter() - began) / COPIES


def measure(workers: Workers, options: Namespace) -> Measured:
    for memory in ("pinned", "registered"):
        for direction in DIRECTIONS:
            probes = {call: (OURS, copy_seconds, memory, raw, direction) for call, raw in CALLS.items()}
            yield f"{direction}, {memory}", workers.least(probes, options.rounds)


def tables(figures: Figures) -> Iterator[Table]:
    note = f"GB/s over {COPIES} copies of {NBYTES >> 20} MiB; the best of interleaved rounds."
    table = Table("copies", "Copy bandwidth", "Copy", dict.fromkeys(CALLS, ".1f"), note)
    for case, seconds in figures.items():
        ours, raw = (NBYTES / 1e9 / seconds[call] for call in CALLS)
        table.add(case, ours, raw)
    yield table
