"""The capsule's functions, called as C would call them."""

import pytest
from capsule import CBlock, c_api
from support import KIB, MIB, abandon, next_line, pool_of, read_slowly

from gpualloc import CorruptionError, DriverError, OutOfMemoryError, Pool, Stack

OK, OUT_OF_MEMORY, INVALID_ARGUMENT, INVALID_STREAM, DRIVER_ERROR, CONTEXT_LOST, FORKED, NO_HOST_MEMORY, CORRUPTED = (
    range(9)
)


def try_allocate(allocator, nbytes, stream=None):
    block = CBlock()
    if isinstance(allocator, Stack):
        return c_api.stack_allocate(c_api.stack_handle(allocator), nbytes, stream, block), block
    return c_api.pool_allocate(c_api.pool_handle(allocator), nbytes, stream, block), block


def free(allocator, block):
    if isinstance(allocator, Stack):
        return c_api.stack_free(c_api.stack_handle(allocator), block)
    return c_api.pool_free(c_api.pool_handle(allocator), block)


def allocate(allocator, nbytes, stream=None):
    """The usual loop: try, and try again for as long as reclaiming makes room."""
    status, block = try_allocate(allocator, nbytes, stream)
    while status == OUT_OF_MEMORY and c_api.pool_reclaim(pool_of(allocator), nbytes):
        status, block = try_allocate(allocator, nbytes, stream)
    c_api.check(status)
    return block


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("on_stack", [False, True])
def test_a_stale_or_foreign_block_is_refused_and_frees_nothing(device, debug, on_stack):
    pools = Pool(device, debug=debug), Pool(device, debug=debug)
    own, other = (Stack.over(pool.allocate(MIB)) for pool in pools) if on_stack else pools
    block = allocate(own, KIB)
    stale = CBlock.from_buffer_copy(block)
    assert free(other, block) == INVALID_ARGUMENT
    assert (free(own, block), block.ptr, block.nbytes, block.token) == (OK, None, 0, 0)
    assert free(own, block) == OK
    assert free(own, stale) == INVALID_ARGUMENT
    pools[0].check()
    successor = allocate(own, KIB)
    assert successor.ptr == stale.ptr
    assert c_api.pool_record_stream(c_api.pool_handle(pools[0]), stale, None) == INVALID_ARGUMENT
    assert (free(own, stale), free(own, successor)) == (INVALID_ARGUMENT, OK)


@pytest.mark.parametrize("place", ["quarantine", "heap", "stack"])
def test_debug_mode_names_the_line_of_a_block_that_is_freed_twice(device, place, capfd):
    pool, block = Pool(device, debug=True), CBlock()
    allocator = Stack.over(pool.allocate(MIB)) if place == "stack" else pool
    call, handle = (
        (c_api.pool_allocate, c_api.pool_handle) if allocator is pool else (c_api.stack_allocate, c_api.stack_handle)
    )
    site = next_line()
    call(handle(allocator), 100, None, block)
    stale = CBlock.from_buffer_copy(block)
    free(allocator, block)
    if place == "heap":
        pool.check()
    with pytest.raises(ValueError, match="freed twice"):
        c_api.check(free(allocator, stale))
    assert capfd.readouterr().err == f"gpualloc: the 100-byte block allocated at {site} has already been freed\n"


@pytest.mark.parametrize("make_other", [Pool, Stack], ids=["pool", "stack"])
def test_debug_mode_names_the_line_of_a_foreign_block(device, make_other, capfd):
    pool, other, block = Pool(device, debug=True), Pool(device, debug=True), CBlock()
    site = next_line()
    c_api.pool_allocate(c_api.pool_handle(pool), 100, None, block)
    assert free(other if make_other is Pool else Stack(KIB, other), block) == INVALID_ARGUMENT
    assert f"the 100-byte block allocated at {site} belongs to another pool" in capfd.readouterr().err
    assert free(pool, block) == OK


def test_debug_mode_refuses_garbage(device, capfd):
    pool = Pool(device, debug=True)
    for allocator in (pool, Stack(KIB, pool)):
        assert free(allocator, CBlock(256, 1, 0xDEAD)) == INVALID_ARGUMENT
        assert "no pool has allocated" in capfd.readouterr().err


@pytest.mark.parametrize("nbytes", [5 * MIB, 2**47, 2**64 - 1])
def test_check_raises_out_of_memory_with_the_request(sim, nbytes):
    pool = Pool(sim, limit=4 * MIB)
    with pytest.raises(OutOfMemoryError) as caught:
        allocate(pool, nbytes)
    assert (caught.value.requested_bytes, caught.value.limit) == (nbytes, 4 * MIB)


def test_check_raises_what_the_device_reported(sim):
    pool, stream = Pool(sim, debug=True), sim.stream()
    dead = stream.handle
    stream.close()
    with pytest.raises(ValueError, match="cannot use this stream"):
        allocate(pool, 1, dead)
    sim._forget_dead_handles()

    sim.fail_call(1)
    with pytest.raises(DriverError, match="cuCtxPushCurrent failed with CUDA error 999"):
        allocate(pool, 1)

    block = allocate(pool, 1)
    block.nbytes += 1
    sim.default_stream.launch(lambda view: view.__setitem__(1, 0), block)
    with pytest.raises(CorruptionError, match="overrun at byte 1"):
        c_api.check(free(pool, block))

    private = sim._new_context()
    orphan = Pool(private)
    private._destroy_context()
    assert try_allocate(orphan, 1)[0] == CONTEXT_LOST


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (INVALID_ARGUMENT, ValueError, "not a live block"),
        (INVALID_STREAM, ValueError, "stream"),
        (CONTEXT_LOST, DriverError, "context is gone"),
        (FORKED, RuntimeError, "forked child"),
        (NO_HOST_MEMORY, MemoryError, "host has no memory"),
        (CORRUPTED + 1, ValueError, "not a status"),
        (-1, ValueError, "not a status"),
    ],
)
def test_check_raises_for_a_status_without_detail(status, error, message):
    assert c_api.check(OK) == 0
    with pytest.raises(error, match=message):
        c_api.check(status)


def test_reclaim_runs_the_collector_and_only_then_the_callback(device, collector_off):
    pool, calls = Pool(device, limit=4 * MIB), []
    cache = [pool.allocate(2 * MIB)]
    abandon(pool.allocate(2 * MIB))
    pool.on_out_of_memory = lambda pool, nbytes: (calls.append(nbytes), cache.clear())
    first = allocate(pool, 2 * MIB)
    assert calls == []
    second = allocate(pool, MIB)
    with pytest.raises(OutOfMemoryError):
        allocate(pool, 2 * MIB)
    assert calls == [MIB, 2 * MIB]
    assert (free(pool, first), free(pool, second)) == (OK, OK)


@pytest.mark.parametrize("held_by", ["another pool", "a stack"])
@pytest.mark.parametrize("caller", ["C", "Python"])
def test_what_the_collector_frees_elsewhere_is_enough(make_sim, collector_off, held_by, caller):
    sim = make_sim("8MiB")
    pool = Pool(sim)
    holder = Pool(sim) if held_by == "another pool" else Stack(8 * MIB, pool)
    abandon(holder.allocate(8 * MIB))
    pool.on_out_of_memory = lambda pool, nbytes: pytest.fail("the collector has made room")
    if caller == "C":
        assert free(pool, allocate(pool, 8 * MIB)) == OK
    else:
        assert pool.allocate(8 * MIB).nbytes == 8 * MIB


def test_a_callback_that_raises_the_limit_earns_tries_until_the_card_is_the_limit(make_sim):
    pool = Pool(make_sim("16MiB"), limit=8 * MIB)
    pool.on_out_of_memory = lambda pool, nbytes: setattr(pool, "limit", pool.limit + 2 * MIB) or True
    with pool.allocate(8 * MIB):
        block = allocate(pool, 6 * MIB)
        assert pool.limit == 14 * MIB
        with pytest.raises(OutOfMemoryError):
            allocate(pool, 6 * MIB)
    free(pool, block)


def test_reclaim_passes_on_errors(sim):
    pool = Pool(sim, limit=2 * MIB)
    pool.on_out_of_memory = lambda pool, nbytes: 1 / 0
    with pool.allocate(2 * MIB), pytest.raises(ZeroDivisionError):
        allocate(pool, 1)
    for other in (None, sim):
        with pytest.raises(TypeError):
            c_api.pool_reclaim(other, 1)


def test_attaching_is_counted(sim):
    pool, stream = Pool(sim), sim.stream()
    handle = c_api.pool_handle(pool)

    def asks_which_stream():
        before = sim._counts()["stream_id"]
        free(pool, allocate(pool, KIB, stream.handle))
        return sim._counts()["stream_id"] - before

    asks_which_stream()

    steps = [c_api.pool_attach_stream] * 2 + [c_api.pool_detach_stream] * 3
    results = [(step(handle, stream.handle), asks_which_stream()) for step in steps]
    assert results == [(OK, 0), (OK, 0), (OK, 0), (OK, 1), (INVALID_ARGUMENT, 1)]


def test_a_stream_may_die_once_it_is_detached(device, kernels):
    pool, stream, other = Pool(device, limit=2 * MIB), kernels.create_stream(), device.stream()
    assert c_api.pool_attach_stream(c_api.pool_handle(pool), stream) == OK
    block = allocate(pool, 2 * MIB, stream)
    read_slowly(kernels, stream, block)
    free(pool, block)
    assert c_api.pool_detach_stream(c_api.pool_handle(pool), stream) == OK
    kernels.destroy_stream(stream)
    kernels.fill(other, pool.allocate(2 * MIB, other), 2)
    other.synchronize()
    assert kernels.mismatches() == 0


def test_which_streams_can_be_attached(device, kernels):
    pool, stream = Pool(device), device.stream()
    handle = c_api.pool_handle(pool)
    assert (c_api.pool_attach_stream(handle, None), c_api.pool_detach_stream(handle, None)) == (OK, OK)
    assert c_api.pool_attach_stream(handle, 2) == INVALID_STREAM
    with kernels.capture(stream):
        assert c_api.pool_attach_stream(handle, stream.handle) == INVALID_STREAM


def test_an_ended_stacks_block_is_refused_by_the_stack_that_follows_it(sim):
    pool = Pool(sim)
    ended = Stack("1MiB", pool)
    blocks = [allocate(ended, KIB) for _ in range(3)]
    stale = [CBlock.from_buffer_copy(block) for block in blocks]
    assert [free(ended, block) for block in reversed(blocks)] == [OK] * 3
    del ended
    successor = Stack("1MiB", pool)
    blocks = [allocate(successor, KIB) for _ in range(5)]
    assert [free(successor, block) for block in stale] == [INVALID_ARGUMENT] * 3
    pool.check()
    assert [free(successor, block) for block in blocks] == [OK] * 5
    assert successor.available == MIB
