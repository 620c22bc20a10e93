"""Ten times the busy streams or tags cost about ten times the host memory and driver calls, not a hundred."""

import ctypes

import pytest
from support import run_program

PROGRAM = """
import contextlib, ctypes

class Heap(ctypes.Structure):
    _fields_ = [("at", ctypes.c_size_t * 10)]

def host_bytes():
    (ask := ctypes.CDLL(None).mallinfo2).restype = Heap
    return ask().at[4] + ask().at[7]  # in use, in mappings of their own and in the heap

def measure(count, crowd, is_watched):
    device = gpualloc.SimulatedDevice("80GiB", _watched=is_watched)
    pool, streams = gpualloc.Pool(device), [device.stream() for _ in range(1 if crowd == "tags" else count)]
    for stream in streams:
        stream._delay()
    before = host_bytes(), device._counts()["calls"]
    for number in range(count):
        with pool.tag(str(number)) if crowd == "tags" else contextlib.nullcontext():
            for nbytes in (512, 3 << 20):
                with pool.allocate(nbytes, streams[number % len(streams)]) as buffer:
                    if crowd == "readers":
                        buffer.record_stream(streams[number - 1])
    print(host_bytes() - before[0], device._counts()["calls"] - before[1])
    return pool
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize(("crowd", "is_watched"), [("streams", False), ("readers", True), ("tags", True)])
def test_the_costs_grow_in_step_with_the_crowd(sim, crowd, is_watched):
    result = run_program(PROGRAM + f"pools = [measure(count, {crowd!r}, {is_watched}) for count in (200, 2000)]", sim)
    assert result.returncode == 0, result.stderr
    few_bytes, few_calls, many_bytes, many_calls = map(int, result.stdout.split())
    assert few_calls < many_calls < 20 * few_calls
    assert many_bytes <= 20 * few_bytes
