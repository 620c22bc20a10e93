"""Very many free ranges, and streams that never finish: nothing is lost, and nothing piles up."""

import pytest
from kernels import kernels_for
from support import KIB, MIB, host_waits, read_slowly

from gpualloc import Pool


def busy_streams(sim, count):
    streams = [sim.stream() for _ in range(count)]
    for stream in streams:
        kernels_for(sim).delay(stream)
    return streams


def test_one_long_run_of_two_busy_streams_is_taken_without_blocking(sim):
    pool, streams = Pool(sim, limit=4 * MIB), busy_streams(sim, 3)
    for position, buffer in enumerate([pool.allocate(512, streams[0]) for _ in range(8192)]):
        buffer.free(streams[position % 2])
    waits = host_waits(sim)
    assert sum(buffer.nbytes for buffer in [pool.allocate(512 * KIB, streams[2]) for _ in range(8)]) == 4 * MIB
    assert host_waits(sim) == waits
    pool.check()


@pytest.mark.parametrize("backing", ["paged", "slab"])
def test_a_run_behind_a_crowd_of_smaller_ranges_is_still_found(sim, backing):
    pool, streams = Pool(sim, backing=backing, limit=2 * MIB), busy_streams(sim, 2)
    halves = [pool.allocate(256 * KIB, streams[0]) for _ in range(2)]
    crowd = [pool.allocate(256, streams[0]) for _ in range(6144)]
    del crowd[::2]
    address = halves[0].ptr
    for half, stream in zip(halves, streams, strict=True):
        half.free(stream)
    assert pool.allocate(512 * KIB).ptr == address


def test_old_addresses_stay_mapped_while_a_stream_is_busy_and_then_go(sim):
    pool, (stream,) = Pool(sim, limit=16 * MIB), busy_streams(sim, 1)

    def move():
        buffers = [pool.allocate(2 * MIB, stream) for _ in range(8)]
        del buffers[::2]
        pool.allocate(8 * MIB, stream)

    for _ in range(50):
        move()
    assert (host_waits(sim), sim._counts()["pages"]) == (0, 8)
    assert sim._counts()["mappings"] > 100 and sim._counts()["events"] <= 16
    addresses = sim._counts()["address_bytes"]
    for _ in range(200):
        stream.synchronize()
        move()
    assert sim._counts()["mappings"] <= 16 and sim._counts()["address_bytes"] == addresses


def test_another_streams_progress_does_not_unmap_a_busy_streams_old_addresses(sim):
    pool, kernels = Pool(sim, limit=32 * MIB), kernels_for(sim)
    reader, other = sim.stream(), sim.stream()
    blocks = [pool.allocate(2 * MIB, reader) for _ in range(12)]
    passing = pool.allocate(8 * MIB, other)
    for block in blocks[1::2]:
        read_slowly(kernels, reader, block)
        block.free()
    moved = pool.allocate(12 * MIB, reader)
    assert pool.stats().pages_moved > 0
    passing.free()
    pool.stats()  # gives that free its event
    other.synchronize()
    assert pool.allocate(8 * MIB).ptr != moved.ptr  # a miss, which unmaps what it can
    assert not reader.query()
    reader.synchronize()
    assert kernels.mismatches() == 0


def test_survivors_freed_in_a_later_capture_share_one_lane(sim):
    pool, stream = Pool(sim), sim.stream()
    with stream.capture() as first:
        survivors = [pool.allocate(KIB, stream.handle) for _ in range(100)]
    with stream.capture() as second:
        survivors.clear()
    first.destroy()
    second.destroy()
    waits = host_waits(sim)
    assert pool.trim() == 2 * MIB
    assert host_waits(sim) - waits <= 2  # each such lane costs a wait for the whole device
