"""Memory is never handed out while another stream still uses it."""

import ctypes
import gc
import threading
import weakref

import pytest
from kernels import kernels_for
from support import KIB, MIB, host_waits, overlap, pool_of, read_slowly, span_of

from gpualloc import Pool


def overwrite_everything(kernels, allocator, stream, nbytes):
    """Takes all that a 2 MiB allocator has, so that the block just freed must be among it."""
    buffers = [allocator.allocate(nbytes, stream) for _ in range(2 * MIB // nbytes)]
    spans = [span_of(buffer) for buffer in buffers]
    for span in spans:
        kernels.fill(stream, span, 2)
    kernels.synchronize(stream)
    return spans


@pytest.mark.parametrize("nbytes", [256 * KIB, 2 * MIB])
@pytest.mark.parametrize("as_given", [lambda stream: stream, lambda stream: stream.handle], ids=["held", "borrowed"])
def test_reuse_by_another_stream_waits_on_the_device(device, kernels, make_allocator, nbytes, as_given):
    allocator, busy, other = make_allocator(2 * MIB), device.stream(), device.stream()
    buffers = [allocator.allocate(nbytes, as_given(busy)) for _ in range(2 * MIB // nbytes)]
    freed = span_of(buffers[0])
    read_slowly(kernels, busy, freed)
    waits = host_waits(device)
    del buffers
    allocator.allocate(nbytes, as_given(other))
    assert (host_waits(device), busy.query()) == (waits, False)
    assert freed in overwrite_everything(kernels, allocator, as_given(other), nbytes)
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("nbytes", [256 * KIB, 2 * MIB])
@pytest.mark.parametrize("how", ["record_stream", "free", "view"])
def test_reuse_waits_for_recorded_streams(device, kernels, make_allocator, nbytes, how):
    allocator, own, reader = make_allocator(2 * MIB), device.stream(), device.stream()
    buffer = allocator.allocate(nbytes, own)
    freed = span_of(buffer)
    if how != "free":
        (buffer.view(8, 8) if how == "view" else buffer).record_stream(reader)
    read_slowly(kernels, reader, freed)
    buffer.free(reader if how == "free" else None)
    assert freed in overwrite_everything(kernels, allocator, own, nbytes)
    assert kernels.mismatches() == 0


def test_a_lone_buffer_is_reused_only_after_its_reader(device, kernels, make_any):
    allocator, own, reader = make_any(2 * MIB), device.stream(), device.stream()
    with allocator.allocate(2 * MIB, own) as buffer:
        buffer.record_stream(reader)
        read_slowly(kernels, reader, buffer)
        freed = span_of(buffer)
    assert overwrite_everything(kernels, allocator, own, 2 * MIB) == [freed]
    assert kernels.mismatches() == 0


def test_a_host_that_runs_far_ahead_keeps_to_the_limit_and_never_blocks(device, kernels, make_any):
    allocator, producer, consumer = make_any(16 * MIB), device.stream(), device.stream()
    allocator.allocate(8 * MIB, producer)
    kernels.delay(consumer, 500)
    waits = host_waits(device)
    for step in range(100):
        with allocator.allocate(8 * MIB, producer) as buffer:
            kernels.fill(producer, buffer.view(0, KIB), step)
            consumer.wait_stream(producer)
            buffer.record_stream(consumer)
            kernels.verify(consumer, buffer.view(0, KIB), step)
    assert (host_waits(device), consumer.query()) == (waits, False)
    assert pool_of(allocator).stats().peak_reserved_bytes <= 16 * MIB
    assert kernels.mismatches() == 0


def test_a_new_stream_with_an_old_handle_is_another_stream(kernels, make_any):
    allocator, old = make_any(2 * MIB), kernels.create_stream()
    with allocator.allocate(2 * MIB, old) as buffer:
        read_slowly(kernels, old, buffer)
        freed = span_of(buffer)
    kernels.destroy_stream(old)
    new = kernels.create_stream()
    assert overwrite_everything(kernels, allocator, new, 2 * MIB) == [freed]
    assert kernels.mismatches() == 0
    kernels.destroy_stream(new)


@pytest.mark.parametrize("closes", [True, False])
def test_a_stream_may_be_dropped_before_its_buffers(device, kernels, make_any, closes):
    allocator, own, recorded = make_any(2 * MIB), device.stream(), device.stream()
    buffer = allocator.allocate(2 * MIB, own)
    buffer.record_stream(recorded)
    read_slowly(kernels, recorded, buffer)
    if closes:
        own.close()
        recorded.close()
    del own, recorded
    buffer.pool.trim()
    del buffer
    overwrite_everything(kernels, allocator, device.stream(), 2 * MIB)
    assert kernels.mismatches() == 0


def test_a_foreign_stream_in_a_cycle_outlives_its_buffer(sim):
    kernels = kernels_for(sim)

    class Foreign:
        def __init__(self):
            self.handle = kernels.create_stream()

        def __cuda_stream__(self):
            return 0, self.handle

        def __del__(self):
            kernels.destroy_stream(self.handle)

    stream = Foreign()
    cycle, alive = [stream, Pool(sim).allocate(1, stream)], weakref.ref(stream)
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    assert (alive(), sim._counts()["dead_handles"]) == (None, 0)


def test_a_free_on_a_held_stream_makes_no_driver_call(sim):
    pool, stream = Pool(sim), sim.stream()
    buffer = pool.allocate(4 * KIB, stream)
    before = sim._counts()["calls"]
    buffer.free()
    assert sim._counts()["calls"] == before


@pytest.mark.parametrize("as_given", [lambda stream: stream, lambda stream: stream.handle], ids=["held", "borrowed"])
def test_streams_that_come_and_go_leave_little_behind(sim, as_given):
    pool = Pool(sim)
    for _ in range(500):
        with sim.stream() as stream:
            pool.allocate(4 * KIB, as_given(stream))
    assert sim._counts()["events"] < 30
    assert sim._counts()["streams"] <= 2
    pool.check()


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_each_thread_has_its_own_per_thread_stream(kernels, make_any):
    allocator = make_any(2 * MIB)
    with allocator.allocate(2 * MIB, 2) as buffer:
        read_slowly(kernels, 2, buffer)
    on_another_thread(lambda: overwrite_everything(kernels, allocator, 2, 2 * MIB))
    assert kernels.mismatches() == 0


def test_a_per_thread_block_may_be_freed_on_another_thread(device, kernels, make_any):
    allocator = make_any(2 * MIB)
    buffer = allocator.allocate(2 * MIB, 2)
    read_slowly(kernels, 2, buffer)
    on_another_thread(buffer.free)
    overwrite_everything(kernels, allocator, device.stream(), 2 * MIB)
    assert kernels.mismatches() == 0


def test_trim_does_not_unmap_under_running_work(device, kernels):
    pool, stream = Pool(device), device.stream()
    with pool.allocate(2 * MIB, stream) as buffer:
        read_slowly(kernels, stream, buffer)
    assert pool.trim() > 0
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("kind", ["pinned", "managed"])
@pytest.mark.parametrize("limit", [None, 2 * MIB])
def test_the_host_gets_only_memory_whose_work_has_finished(device, kernels, kind, limit):
    pool, stream = Pool(device, kind=kind, limit=limit), device.stream()
    with pool.allocate(2 * MIB, stream) as buffer:
        read_slowly(kernels, stream, buffer)
        freed = span_of(buffer)
    again = pool.allocate(2 * MIB, stream)
    ctypes.memset(again.ptr, 2, again.nbytes)
    assert overlap(again, freed) == (limit is not None)
    assert kernels.mismatches() == 0


def test_pinned_memory_that_is_freed_on_an_idle_stream_is_reused_at_once(sim):
    pool = Pool(sim, kind="pinned")
    assert len({pool.allocate(4 * KIB).ptr for _ in range(10)}) == 1
    assert sim._counts()["event_record"] == 0


@pytest.mark.parametrize("per_thread", [False, True])
def test_the_legacy_stream_is_not_idle_while_a_stream_that_it_follows_is_busy(device, kernels, per_thread):
    pool, stream = Pool(device, kind="pinned"), 2 if per_thread else device.stream(blocking=True)
    with pool.allocate(2 * MIB) as buffer:
        read_slowly(kernels, stream, buffer)
    again = pool.allocate(2 * MIB)
    ctypes.memset(again.ptr, 2, again.nbytes)
    assert kernels.mismatches() == 0


def test_pending_pinned_memory_keeps_to_the_limit(device, kernels):
    pool, stream = Pool(device, kind="pinned", limit=80 * MIB), device.stream()
    for _ in range(40):
        with pool.allocate(8 * MIB, stream):
            kernels.delay(stream, 10)
    assert pool.stats().peak_reserved_bytes <= 80 * MIB


def test_pinned_sizes_are_not_rounded_to_a_power_of_two(device):
    buffer = Pool(device, kind="pinned").allocate(129 * MIB + MIB // 2)
    assert buffer.pool.stats().reserved_bytes == 130 * MIB


def test_managed_memory_can_run_out(make_sim):
    pool = Pool(make_sim("64MiB"), kind="managed")
    with pool.allocate(60 * MIB), pytest.raises(MemoryError, match="out of memory"):
        pool.allocate(6 * MIB)
    assert pool.allocate(64 * MIB).nbytes == 64 * MIB


def test_two_uses_that_end_on_one_lane_become_one_fence(device, kernels):
    pool = Pool(device, limit=8 * MIB)
    buffer = pool.allocate(8 * MIB, 2)
    buffer.record_stream(0)
    read_slowly(kernels, 2, buffer)
    on_another_thread(buffer.free)
    overwrite_everything(kernels, pool, device.stream(), 2 * MIB)
    pool.check()
    assert kernels.mismatches() == 0
