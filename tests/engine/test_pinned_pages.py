"""Pinned pools with the paged backing."""

import collections
import ctypes
import random

import numpy
import pytest
from kernels import kernels_for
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


def test_ragged_batches_come_to_move_no_pages_and_pin_far_less_than_twice_their_peak(sim):
    pool, sizes, batches, moved = paged(sim), random.Random(0), collections.deque(maxlen=7), []
    for _ in range(2):
        for _ in range(1000):
            batches.append(pool.allocate(sizes.randint(8 * MIB, 64 * MIB)))
        moved.append(pool.stats().pages_moved)
    assert moved[1] == moved[0]
    assert pool.stats().peak_reserved_bytes <= 1.6 * pool.stats().peak_live_bytes


def test_a_block_that_is_freed_at_once_is_reused_without_a_miss(sim):
    pool, stream = paged(sim), sim.stream()
    copied = pool.allocate(2 * MIB, stream)
    first = pool.allocate(4 * MIB)
    address = first.ptr
    read_slowly(kernels_for(sim), stream, copied)
    del copied, first
    polls = sim._counts()["event_query"]
    assert {pool.allocate(4 * MIB).ptr for _ in range(10)} == {address}
    assert sim._counts()["event_query"] == polls


@pytest.mark.parametrize("shrinks_cutoffs", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_every_page_that_no_live_block_touches_can_be_had(sim, seed, shrinks_cutoffs):
    pool, chance, live, page = paged(sim, limit=256 * MIB), random.Random(seed), [], 2 * MIB
    if shrinks_cutoffs:
        pool._shrink_cutoffs()
    for _ in range(400):
        touched = {
            n for buffer in live for n in range(buffer.ptr // page, (buffer.ptr + buffer.nbytes - 1) // page + 1)
        }
        room = pool.limit - len(touched) * page
        if room == 0 or (live and chance.random() < 0.4):
            live.pop(chance.choice([0, chance.randrange(len(live))])).free()
        elif chance.random() < 0.2:
            pool.allocate(room).free()
        else:
            live.append(pool.allocate(chance.randint(1, min(room, 24 * MIB))))
    assert pool.stats().pages_moved > 0
    pool.check()


def test_it_takes_the_hosts_memory_and_none_of_the_cards(make_sim):
    pool = paged(make_sim("2MiB", _host_memory="64MiB"))
    with pool.allocate(60 * MIB), pytest.raises(OutOfMemoryError, match="pins the host's memory") as caught:
        pool.allocate(6 * MIB)
    assert "The device has" not in str(caught.value)
    assert pool.allocate(64 * MIB).nbytes == 64 * MIB
    pool.allocate(KIB).free()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_a_device_that_cannot_page_host_memory_says_so(make_sim):
    with pytest.raises(ValueError, match="virtual memory management"):
        paged(make_sim(_host_pages=False))
