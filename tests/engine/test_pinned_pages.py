"""Pinned pools with the paged backing."""

import collections
import ctypes
import random

import numpy
import pytest
from support import KIB, MIB, overlap, read_slowly, span_of

from gpualloc import OutOfMemoryError, Pool


def paged(device, **settings):
    return Pool(device, kind="pinned", backing="paged", **settings)


def test_the_host_and_kernels_see_the_same_bytes_after_pages_have_moved(device, kernels):
    pool = paged(device, limit=16 * MIB)
    buffers = [pool.allocate(2 * MIB) for _ in range(8)]
    for buffer in buffers:
        ctypes.memset(buffer.ptr, 5, buffer.nbytes)
    del buffer, buffers[::2]
    joined = pool.empty(8 * MIB, "u1")
    assert pool.stats().pages_moved > 0
    kernels.fill(0, joined.buffer, 7)
    assert (numpy.asarray(joined) == 7).all()
    for buffer in buffers:
        kernels.verify(0, buffer, 5)
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("limit", [None, 8 * MIB])
def test_a_page_that_work_still_reads_is_not_moved_to_the_host(device, kernels, limit):
    pool, stream = paged(device, limit=limit), device.stream()
    buffers = [pool.allocate(2 * MIB, stream) for _ in range(4)]
    read_slowly(kernels, stream, buffers[0])
    freed = span_of(buffers[0])
    del buffers[::2]
    joined = pool.allocate(4 * MIB, stream)
    ctypes.memset(joined.ptr, 2, joined.nbytes)
    assert not overlap(joined, freed)
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("in_flight", [2, 8])
def test_ragged_batches_pin_little_more_than_their_peak(sim, in_flight):
    pool, sizes, batches = paged(sim, slack=0.05), random.Random(in_flight), collections.deque(maxlen=in_flight)
    for _ in range(500):
        batches.append(pool.allocate(sizes.randint(16 * MIB, 128 * MIB)))
    stats = pool.stats()
    assert stats.peak_reserved_bytes <= 1.1 * stats.peak_live_bytes


def test_it_takes_the_hosts_memory_and_none_of_the_cards(make_sim):
    pool = paged(make_sim("2MiB", _host_memory="64MiB"))
    with pool.allocate(60 * MIB), pytest.raises(OutOfMemoryError):
        pool.allocate(6 * MIB)
    assert pool.allocate(64 * MIB).nbytes == 64 * MIB
    pool.allocate(KIB).free()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_a_device_that_cannot_page_host_memory_says_so(make_sim):
    with pytest.raises(ValueError, match="virtual memory management"):
        paged(make_sim(_host_pages=False))
