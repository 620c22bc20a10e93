"""Pinned pools with the paged backing."""

import collections
import contextlib
import ctypes
import itertools
import random

import numpy
import pytest
from kernels import kernels_for
from support import KIB, MIB, overlap, read_slowly, span_of

from gpualloc import DriverError, OutOfMemoryError, Pool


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


def test_ragged_batches_come_to_move_few_pages(sim):
    pool, sizes, batches, moved = paged(sim, slack=0.09), random.Random(0), collections.deque(maxlen=7), []
    stream = sim.stream()
    for _ in range(2):
        for _ in range(3000):
            batches.append(pool.allocate(sizes.randint(8 * MIB, 64 * MIB)))
            batches[-1].record_stream(stream)
        moved.append(pool.stats().pages_moved)
    assert moved[1] - moved[0] < 60  # of some 54,000 that the batches cover


def test_a_block_follows_the_one_before_although_a_tighter_range_is_free(sim):
    pool = paged(sim)
    pool.allocate(64 * MIB).free()
    oldest, latest = pool.allocate(4 * MIB), pool.allocate(8 * MIB)
    oldest.free()
    assert pool.allocate(4 * MIB).ptr == latest.ptr + latest.nbytes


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


@pytest.mark.parametrize("gaps", [10, 200])  # past what a hit examines, and past what a miss does
def test_a_block_gets_idle_memory_however_many_gaps_hide_the_latest(sim, gaps):
    pool = paged(sim)
    pool.allocate((4 * gaps + 64) * MIB).free()
    buffers = [pool.allocate(2 * MIB) for _ in range(2 * gaps)]
    del buffers[::2]
    reserved = pool.stats().reserved_bytes
    buffers += [pool.allocate(2 * MIB) for _ in range(gaps + 32)]
    assert (pool.stats().reserved_bytes, pool.stats().pages_moved) == (reserved, 0)
    assert len({buffer.ptr for buffer in buffers}) == len(buffers)
    pool.check()


def test_pages_move_from_the_end_of_the_ring_so_that_it_stays_in_one_piece(sim):
    pool = paged(sim, slack=0)
    buffers = [pool.allocate(mebibytes * MIB) for mebibytes in (10, 2, 6, 2, 10)]
    del buffers[::2]
    with pool.allocate(14 * MIB):
        assert (pool.stats().pages_moved, len(pool.snapshot().segments)) == (2, 1)


def ring_with_a_gap(pool):
    """Its pages have gone to the end, for a block that has since been freed."""
    buffers = [pool.allocate(mebibytes * MIB) for mebibytes in (4, 2, 8, 2)]
    del buffers[::2]
    with pool.allocate(10 * MIB):
        buffers.append(pool.allocate(2 * MIB))  # the next block is due at the gap
    assert len(pool.snapshot().segments) == 2
    return buffers


@pytest.mark.parametrize(("slack", "limit", "moves"), [(0, None, 3), (1, None, 0), (1, 18 * MIB, 2)])
def test_a_gap_in_the_ring_gets_new_pages_where_they_are_allowed_and_else_idle_ones(sim, slack, limit, moves):
    pool = paged(sim, slack=0)
    buffers = ring_with_a_gap(pool)
    pool.slack, pool.limit, moved = slack, limit, pool.stats().pages_moved
    assert pool.allocate(4 * MIB).ptr == buffers[-1].ptr + buffers[-1].nbytes
    assert (len(pool.snapshot().segments), pool.stats().pages_moved - moved) == (1, moves)
    pool.check()


def test_a_gap_gets_none_of_the_room_that_a_request_for_a_new_peak_brings(sim):
    pool = paged(sim, slack=0.09, limit=1024 * MIB)
    buffers = [pool.allocate(mebibytes * MIB) for mebibytes in (64, 512, 64)]
    del buffers[1]
    pool.trim()
    with pytest.raises(OutOfMemoryError):
        pool.allocate(1000 * MIB)
    assert pool.stats().reserved_bytes == 128 * MIB
    with pool.allocate(600 * MIB):
        assert pool.stats().pages_moved == 0


@pytest.mark.parametrize("code", [2, 999], ids=["out of memory", "unknown"])
@pytest.mark.parametrize("slack", [0, 1], ids=["with idle pages", "with new pages"])
def test_every_driver_call_of_mending_may_fail(make_sim, slack, code):
    for call in itertools.count(1):
        sim = make_sim()
        sim._failure_code, pool = code, paged(sim, slack=0)
        buffers = ring_with_a_gap(pool)
        pool.slack = slack
        sim.fail_call(call)
        with contextlib.suppress(DriverError, OutOfMemoryError):
            buffers.append(pool.allocate(4 * MIB))
        has_failed = sim._failure_fired
        sim.fail_call(None)
        pool.check()
        buffers.clear()
        pool.trim()
        assert (pool.stats().reserved_bytes, sim._counts()["mappings"]) == (0, 0)
        if not has_failed:
            assert call > 5
            break


@pytest.mark.parametrize("most", [64 * MIB, 512 * MIB, 2560 * MIB])  # the pages of the last two differ in size
def test_the_ring_comes_back_to_one_piece(make_sim, most):
    pool, pieces = paged(make_sim(_host_memory="64GiB"), slack=0.09), []
    sizes, batches, stream = random.Random(1), collections.deque(maxlen=7), pool.device.stream()
    for _ in range(20):
        for _ in range(100):
            batches.append(pool.allocate(sizes.randint(most // 8, most)))
            batches[-1].record_stream(stream)
        pieces.append(len(pool.snapshot().segments))
    pool.check()
    assert sum(pieces) / len(pieces) <= 1.2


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
