"""Captured memory belongs to its graph, and no call of the pool breaks a capture."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BACKINGS, KIB, MIB, eventually, overlap, pool_of, read_slowly, span_of

from gpualloc import DriverError, Nursery, OutOfMemoryError, Pool


def is_emptied(pool):
    pool.device.synchronize()
    pool.trim()
    return pool.stats().reserved_bytes == 0


@pytest.mark.parametrize("nbytes", [4 * KIB, 2 * MIB])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_replay_does_not_touch_later_allocations(device, kernels, make_any, nbytes, blocking):
    allocator, stream = make_any(8 * MIB), device.stream(blocking=blocking)
    allocator.allocate(nbytes, stream)
    with kernels.capture(stream) as graph, allocator.allocate(nbytes, stream) as temporary:
        kernels.fill(stream, temporary, 1)
        kernels.verify(stream, temporary, 1)
    pool_of(allocator).trim()
    sentinels = [allocator.allocate(nbytes, stream), allocator.allocate(nbytes)]
    for sentinel in sentinels:
        kernels.fill(sentinel.stream, sentinel, 2)
    device.synchronize()
    graph.launch()
    for sentinel in sentinels:
        kernels.verify(stream, sentinel, 2)
    assert kernels.mismatches() == 0
    assert pool_of(allocator).stats().graph_bytes == nbytes
    pool_of(allocator).check()


def test_a_capture_reuses_memory_only_on_the_same_stream(device, kernels):
    pool, stream, side = Pool(device), device.stream(), device.stream()
    with kernels.capture(stream) as graph:
        side.wait_stream(stream)
        first = span_of(pool.allocate(MIB, stream))
        on_side = span_of(pool.allocate(MIB, side))
        again = span_of(pool.allocate(MIB, stream))
        stream.wait_stream(side)
    assert again == first
    assert not overlap(on_side, first)
    assert pool.stats().graph_bytes == 2 * MIB
    graph.destroy()


def test_a_capture_takes_no_memory_that_earlier_work_still_uses(device, kernels):
    pool, stream = Pool(device), device.stream()
    with pool.allocate(8 * MIB, stream) as earlier:
        kernels.delay(stream)
        busy = span_of(earlier)
    with kernels.capture(stream):
        assert not overlap(pool.allocate(8 * MIB, stream), busy)


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("ending", ["destroyed", "abandoned", "broken"])
def test_a_graph_that_is_gone_gives_its_memory_back(device, kernels, backing, ending):
    pool, stream = Pool(device, backing=backing), device.stream()
    with kernels.capture(stream) as graph:
        survivor = pool.allocate(3 * MIB, stream)
        kernels.fill(stream, pool.allocate(MIB, stream), 1)
        if ending == "broken":
            with pytest.raises(DriverError):
                stream.synchronize()
            with pytest.raises(DriverError):
                pool.allocate(1, stream)
        if ending != "destroyed":
            graph.destroy()
    graph.destroy()
    assert eventually(lambda: pool.stats().graph_bytes == 0)
    survivor.free()
    assert is_emptied(pool)


def test_a_block_that_outlives_its_graph_is_an_ordinary_one(device, kernels):
    pool, stream, other = Pool(device, limit=2 * MIB), device.stream(), device.stream()
    with kernels.capture(stream) as graph:
        output = pool.allocate(2 * MIB, stream)
        kernels.fill(stream, output, 1)
    graph.launch()
    stream.synchronize()
    graph.destroy()
    kernels.delay(stream, 200)
    kernels.verify(stream, output, 1)
    output.free()
    assert eventually(lambda: pool.stats().graph_bytes == 0)
    kernels.fill(other, pool.allocate(2 * MIB, other), 2)
    other.synchronize()
    assert kernels.mismatches() == 0


def test_a_block_recorded_on_a_capturing_stream_stays_with_the_graph(device, kernels):
    pool, stream = Pool(device), device.stream()
    weights = pool.allocate(MIB)
    used = span_of(weights)
    with kernels.capture(stream) as graph:
        kernels.fill(stream, weights, 1)
        weights.free(stream)
    assert not overlap(pool.allocate(MIB), used)
    graph.destroy()
    assert eventually(lambda: is_emptied(pool))


def test_a_graph_may_outlive_its_pool(device, kernels):
    stream = device.stream()
    with kernels.capture(stream) as graph:
        temporary = Pool(device).allocate(MIB, stream)
        kernels.fill(stream, temporary, 1)
        kernels.verify(stream, temporary, 1)
        del temporary
    graph.launch()
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("abandons", [False, True])
def test_a_first_allocation_may_be_captured_and_on_a_side_stream(device, kernels, make_any, abandons):
    allocator, stream, side = make_any(8 * MIB), device.stream(), device.stream()
    with kernels.capture(stream) as graph:
        side.wait_stream(stream)
        with allocator.allocate(MIB, side) as temporary:
            kernels.fill(side, temporary, 1)
            kernels.verify(side, temporary, 1)
        stream.wait_stream(side)
        pool_of(allocator).trim()
        assert pool_of(allocator).stats().graph_bytes == MIB
        if abandons:
            graph.destroy()
    if not abandons:
        graph.launch()
    assert kernels.mismatches() == 0
    graph.destroy()
    assert eventually(lambda: is_emptied(pool_of(allocator)))


def test_a_nursery_may_be_flushed_and_collected_during_a_capture(device, kernels):
    nursery, stream = Nursery(), device.stream()
    output = nursery.allocate(KIB, stream, device=device)
    nursery.allocate(MIB, device=device)
    with kernels.capture(stream) as graph:
        kernels.fill(stream, output, 3)
        nursery.flush()
        nursery.allocate(MIB, device=device)
        del nursery
    graph.launch()
    assert kernels.read(stream, output) == b"\3" * KIB


def disturb(pool, garbage, streams):
    """A free by the collector, misses, a failure, a trim and every question."""
    garbage.append(garbage[:])
    garbage[-1].append(garbage[-1])
    garbage.clear()
    gc.collect()
    for stream in streams:
        with pool.allocate(5 * MIB, stream), pytest.raises(OutOfMemoryError):
            pool.allocate(pool.limit - MIB, stream)
    pool.trim()
    pool.stats()
    pool.largest_allocatable()
    pool.check()


@pytest.mark.parametrize("elsewhere", [False, True], ids=["this thread", "another thread"])
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"backing": "slab"}, {"backing": "exact"}, {"kind": "pinned"}, {"debug": True}],
    ids=lambda settings: "-".join(map(str, settings.values())) or "paged",
)
def test_nothing_that_the_pool_does_breaks_a_capture(device, kernels, settings, blocking, elsewhere):
    pool, stream, other = Pool(device, limit=32 * MIB, **settings), device.stream(blocking=blocking), device.stream()
    borrowed = kernels.create_stream()
    garbage = [pool.allocate(MIB, on) for on in (None, stream, other, borrowed)]
    pool.allocate(2 * MIB, stream)
    with kernels.capture(stream) as graph, ThreadPoolExecutor(1) as worker:
        borrowed_output = Pool(device, **settings).allocate(KIB, stream.handle)
        kernels.fill(stream, borrowed_output, 3)
        arguments = pool, garbage, [stream, other, None]
        worker.submit(disturb, *arguments).result() if elsewhere else disturb(*arguments)
    graph.launch()
    assert kernels.read(stream, borrowed_output) == b"\3" * KIB
    borrowed_output.free()
    kernels.destroy_stream(borrowed)


def test_a_free_on_a_borrowed_stream_that_is_capturing_is_parked(device, kernels):
    pool, stream = Pool(device), kernels.create_stream()
    buffer = pool.allocate(8 * MIB, stream)
    read_slowly(kernels, stream, buffer, 200)
    with kernels.capture(stream) as graph:
        buffer.free()
        assert pool.trim() == 0
    kernels.destroy_stream(stream)
    graph.destroy()
    gc.collect()
    assert eventually(pool.trim)
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("asks_elsewhere", [False, True])
def test_the_callback_does_not_run_during_a_capture(device, kernels, asks_elsewhere):
    pool, stream = Pool(device, limit=2 * MIB), device.stream()
    pool.on_out_of_memory = lambda pool, nbytes: pytest.fail("it could break the capture")
    with pool.allocate(2 * MIB, stream), kernels.capture(stream), pytest.raises(OutOfMemoryError):
        pool.allocate(1, None if asks_elsewhere else stream)


@pytest.mark.parametrize("as_given", [lambda stream: stream, lambda stream: stream.handle], ids=["held", "borrowed"])
def test_a_survivor_freed_in_a_later_capture_waits_for_the_work_before_it(device, kernels, as_given):
    pool, stream, other = Pool(device, limit=2 * MIB), device.stream(), device.stream()
    pool.allocate(1, as_given(stream))
    pool.stats()
    with kernels.capture(stream) as first:
        survivor = pool.allocate(2 * MIB, as_given(stream))
    first.destroy()
    read_slowly(kernels, stream, survivor, 200)
    with kernels.capture(stream) as second:
        survivor.free()
    second.destroy()
    gc.collect()
    assert eventually(pool.largest_allocatable if as_given(stream) is stream else pool.trim)
    kernels.fill(other, pool.allocate(2 * MIB, other), 2)
    other.synchronize()
    assert kernels.mismatches() == 0


def test_a_trim_during_a_capture_does_not_strand_the_streams_memory(device, kernels):
    pool, stream = Pool(device, limit=8 * MIB), device.stream()
    pool.allocate(8 * MIB, stream)
    with kernels.capture(stream) as graph:
        pool.trim()
    assert pool.allocate(8 * MIB).nbytes == 8 * MIB
    graph.destroy()
