"""Driver calls that fail, and contexts that someone else destroys."""

import contextlib
import itertools
import weakref

import pytest
from kernels import kernels_for
from support import BACKINGS, KIB, MIB, span_of

from gpualloc import DriverError, Nursery, OutOfMemoryError, Pool, Stack, default_pool, scratch


def grow(pool, buffers, streams):
    buffers.append(pool.allocate(6 * MIB, streams[1]))


def move(pool, buffers, streams):
    buffers.append(pool.allocate(16 * MIB, streams[1]))


def trim(pool, buffers, streams):
    pool.trim()


def use_scratch(pool, buffers, streams):
    buffers.append(scratch(6 * MIB, streams[1], pool))


def free_borrowed(pool, buffers, streams):
    pool.allocate(KIB, streams[1].handle).free(streams[0].handle)


def push(pool, buffers, streams):
    stack = Stack(4 * MIB, pool)
    stack.allocate(KIB, streams[0])
    stack.allocate(KIB, streams[1])


@pytest.mark.parametrize("code", [2, 999], ids=["out of memory", "unknown"])
@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("action", [grow, move, trim, use_scratch, free_borrowed, push])
def test_every_driver_call_may_fail(make_sim, action, backing, code):
    for call in itertools.count(1):
        sim = make_sim()
        sim._fail_with(code)
        kernels, pool, streams = (
            kernels_for(sim),
            Pool(sim, backing=backing, limit=24 * MIB),
            [sim.stream(), sim.stream()],
        )
        buffers = [pool.allocate(2 * MIB, streams[0]) for _ in range(8)]
        for buffer in buffers:
            kernels.fill(streams[0], buffer.view(0, KIB), 1)
        kernels.delay(streams[0])
        for buffer in buffers:
            kernels.verify(streams[0], buffer.view(0, KIB), 1)
        del buffers[1::2], buffer

        sim.fail_call(call)
        with contextlib.suppress(DriverError, OutOfMemoryError):
            action(pool, buffers, streams)
        has_failed = sim._failure_fired
        sim.fail_call(None)
        pool.check()
        del buffers[4:]
        action(pool, buffers, streams)
        for buffer in buffers[4:]:
            kernels.fill(streams[1], buffer, 2)
        streams[1].synchronize()
        assert kernels.mismatches() == 0
        buffers = buffer = None
        pool.trim()
        pool.check()
        assert (pool.stats().reserved_bytes, sim._counts()["device_bytes"], sim._counts()["mappings"]) == (0, 0, 0)
        if not has_failed:
            assert call > 2
            break


def test_every_driver_call_of_a_nursery_may_fail(make_sim):
    for call in itertools.count(1):
        sim, nursery = make_sim(), Nursery("2MiB")
        stream = sim.stream()
        sim.fail_call(call)
        with contextlib.suppress(DriverError):
            for nbytes in (MIB, 2 * MIB, KIB):
                nursery.allocate(nbytes, stream, device=sim)
            nursery.flush()
        has_failed = sim._failure_fired
        sim.fail_call(None)
        nursery.allocate(KIB, stream, device=sim).pool.check()
        nursery.flush()
        assert sim._counts()["allocations"] == 0
        if not has_failed:
            assert call > 10
            break


def test_a_failed_call_of_debug_mode_leaves_no_work_on_freed_memory(make_sim):
    for call in itertools.count(1):
        sim = make_sim()
        pool = Pool(sim, debug=True)
        sim.fail_call(call)
        with contextlib.suppress(DriverError):
            pool.allocate(4 * KIB).free()
        has_failed = sim._failure_fired
        sim.fail_call(None)
        pool.trim()
        sim.synchronize()  # raises if work ran on memory that is gone
        pool.check()
        if not has_failed:
            assert call > 10
            break


def test_a_failed_call_is_named(sim):
    pool = Pool(sim)
    sim.fail_call(1)
    with pytest.raises(DriverError) as caught:
        pool.allocate(1)
    assert (caught.value.code, caught.value.call) == (999, "cuCtxPushCurrent")


@pytest.mark.parametrize("settings", [{"backing": "slab"}, {"backing": "exact"}, {"kind": "pinned"}])
def test_whole_allocations_are_not_handed_out_after_their_context(kernels, settings):
    private = kernels.private_context()
    pool = Pool(private.device, **settings)
    stack = Stack(MIB, pool)
    old = [pool.allocate(2 * MIB), stack.allocate(KIB)]
    pool.allocate(KIB)
    private.destroy_context()

    successor = kernels.private_context()
    new = Pool(successor.device, **settings).allocate(2 * MIB)
    successor.fill(0, new, 5)
    for allocator in (pool, stack):
        with pytest.raises(DriverError, match="context is gone"):
            allocator.allocate(KIB)
    del old, stack, allocator
    pool.trim()
    assert pool.stats().reserved_bytes == 0
    assert successor.read(0, span_of(new)) == b"\5" * new.nbytes
    del new
    successor.destroy_context()


def test_a_paged_pool_releases_its_pages_after_its_context(kernels):
    private = kernels.private_context()
    pool, stream = Pool(private.device), private.device.stream()
    old = pool.allocate(8 * MIB, stream)
    pool.allocate(8 * MIB, stream.handle)
    private.destroy_context()
    for named in (stream, stream.handle, None):
        with pytest.raises(DriverError, match="context is gone"):
            pool.allocate(64 * MIB, named)
    del old
    assert pool.trim() == 16 * MIB
    pool.check()


def test_a_default_pool_goes_with_its_context(kernels):
    private = kernels.private_context()
    default_pool(private.device).allocate(KIB)
    former = weakref.ref(default_pool(private.device))
    private.destroy_context()
    successor = kernels.private_context()
    default_pool(successor.device)
    assert former() is None
    successor.destroy_context()
