"""Past each cutoff, fixed array and narrow field of the engine, at its usual size. The model and the stress also run
with all cutoffs shrunk."""

import ctypes
import heapq
import random

import pytest
from capsule import CBlock, c_api
from kernels import Span, kernels_for
from support import BACKINGS, GIB, KIB, MIB, overlap, read_slowly, run_program, span_of

import gpualloc
from gpualloc import CorruptionError, OutOfMemoryError, Pool, Stack


@pytest.mark.parametrize("crowd", [60, 130, 2200])
def test_a_run_that_the_search_never_reached_is_not_mapped_over(make_sim, crowd):
    sim = make_sim("80GiB")
    pool, kernels, one, other = Pool(sim), kernels_for(sim), sim.stream(), sim.stream()
    small = [pool.allocate(MIB, one) for _ in range(crowd)]
    halves = [pool.allocate(24 * MIB, stream) for stream in (one, other)]
    del small[::2]
    sim.synchronize()
    pool.stats()
    kernels.delay(one)
    kernels.delay(other)
    halves.clear()
    block = pool.allocate(32 * MIB, one)
    kernels.fill(one, block, 1)
    sim.synchronize()
    assert not any(overlap(block, survivor) for survivor in small)
    pool.check()


@pytest.mark.parametrize("shrinks_cutoffs", [False, True])
def test_thousands_of_survivors_on_two_streams(make_sim, shrinks_cutoffs):
    sim, chance, live = make_sim("80GiB"), random.Random(1), []
    pool, streams = Pool(sim), [sim.stream(), sim.stream()]
    if shrinks_cutoffs:
        pool._shrink_cutoffs()
    for step in range(30_000):
        survives = chance.random() < 0.2
        nbytes = chance.randint(MIB, 2 * MIB) if survives else chance.randint(4 * MIB, 256 * MIB)
        dies = step + chance.expovariate(1 / 8000 if survives else 1 / 10)
        heapq.heappush(live, (dies, step, pool.allocate(nbytes, chance.choice(streams))))
        while live and live[0][0] <= step:
            heapq.heappop(live)
    assert len(live) > 1000
    pool.check()


def test_the_only_hole_that_fits_is_found_behind_many_smaller_ones(sim):
    pool = Pool(sim, limit=900 * MIB)
    buffers = [pool.allocate(2 * MIB) for _ in range(400)]
    del buffers[::2]
    pool.trim()
    addresses = sim._counts()["address_bytes"]
    assert pool.allocate(500 * MIB).nbytes == 500 * MIB
    assert sim._counts()["address_bytes"] <= 2 * addresses
    pool.check()


def test_a_fit_behind_many_near_misses_of_its_class_is_found(sim):
    pool, size = Pool(sim, limit=128 * MIB), 512 * KIB
    fit, *misses = [(pool.allocate(size + extra), pool.allocate(256)) for extra in [4 * KIB] + [0] * 200]
    address = fit[0].ptr
    for block, _ in (fit, *misses):
        block.free()
    pool.limit = pool.stats().reserved_bytes
    blocks = [pool.allocate(size + 4 * KIB)]
    with pytest.raises(OutOfMemoryError):
        while True:
            blocks.append(pool.allocate(size + 4 * KIB))
    assert address in {block.ptr for block in blocks}


def test_blocks_beyond_a_bins_depth_are_not_lost(sim):
    pool = Pool(sim, limit=2 * MIB)
    assert len([pool.allocate(KIB) for _ in range(2048)]) == 2048
    pool.check()
    assert pool.allocate(2 * MIB).nbytes == 2 * MIB


def test_a_stale_token_is_refused_however_often_its_block_was_reused(sim):
    pool, block = Pool(sim), CBlock()
    handle = c_api.pool_handle(pool)
    c_api.check(c_api.pool_allocate(handle, KIB, None, block))
    stale = CBlock(block.ptr, block.nbytes, block.token)
    c_api.check(c_api.pool_free(handle, block))
    uses = 1
    for width in (16, 23):  # the generation would wrap at one of these
        for _ in range((1 << width) - uses):
            pool.allocate(KIB)
        uses = (1 << width) + 1
        with pool.allocate(KIB) as current:
            assert current.ptr == stale.ptr
            assert c_api.pool_free(handle, stale) != 0
            assert pool.stats().live_blocks == 1
    pool.check()


@pytest.mark.parametrize("on_stack", [False, True])
def test_no_token_repeats(sim, on_stack):
    pool, block, tokens = Pool(sim), CBlock(), set()
    stack = Stack(MIB, pool)
    pool._shrink_cutoffs()
    allocate, free = (c_api.stack_allocate, c_api.stack_free) if on_stack else (c_api.pool_allocate, c_api.pool_free)
    handle = c_api.stack_handle(stack) if on_stack else c_api.pool_handle(pool)
    for _ in range(100):
        c_api.check(allocate(handle, KIB, None, ctypes.byref(block)))
        tokens.add(block.token)
        c_api.check(free(handle, block))
    assert len(tokens) == 100
    pool.check()


@pytest.mark.parametrize("slow_reader", [0, 20, 39])
def test_each_of_many_recorded_uses_is_waited_for(sim, slow_reader):
    pool, kernels, readers = Pool(sim, limit=2 * MIB), kernels_for(sim), [sim.stream() for _ in range(40)]
    with pool.allocate(2 * MIB) as buffer:
        read_slowly(kernels, readers[slow_reader], buffer)
        for reader in readers * 3:
            buffer.record_stream(reader)
    kernels.fill(0, pool.allocate(2 * MIB), 2)
    kernels.synchronize(0)
    assert kernels.mismatches() == 0


def test_a_free_beyond_a_lanes_last_event_is_waited_for(sim):
    pool, kernels, reader = Pool(sim, limit=80 * MIB), kernels_for(sim), sim.stream()
    buffers = [pool.allocate(2 * MIB, reader.handle) for _ in range(40)]
    for buffer in buffers:
        kernels.fill(0, buffer, 1)
    sim.synchronize()
    for buffer in buffers:
        kernels.delay(reader, 5)
        kernels.verify(reader, buffer, 1)
        buffer.free()
    kernels.fill(0, pool.allocate(80 * MIB), 2)
    kernels.synchronize(0)
    assert kernels.mismatches() == 0
    assert sim._counts()["events"] <= 17


def test_streams_beyond_those_that_stay_awake_keep_their_order(sim):
    pool, kernels, streams = Pool(sim, limit=2 * MIB), kernels_for(sim), [sim.stream() for _ in range(512)]
    buffers = [pool.allocate(4 * KIB, stream) for stream in streams]
    pool.trim()
    read_slowly(kernels, streams[0], buffers[0])
    buffers.clear()
    kernels.fill(0, pool.allocate(2 * MIB), 2)
    kernels.synchronize(0)
    assert kernels.mismatches() == 0
    pool.check()


@pytest.mark.parametrize(
    "use",
    [
        "weights.copy_to(bytearray(256), stream)",
        "weights.record_stream(stream)",
        "with stream.capture() as graph: weights.record_stream(stream)\n                graph.destroy()",
    ],
    ids=["copies", "records", "graphs"],
)
def test_a_long_lived_buffer_keeps_nothing_for_streams_and_graphs_that_are_gone(sim, use):
    source = f"""
        import ctypes
        heap_statistics = ctypes.CDLL(None).mallinfo2
        heap_statistics.restype = type("Fields", (ctypes.Structure,), dict(_fields_=[("at", ctypes.c_size_t * 10)]))
        pool = gpualloc.Pool(device)
        weights = pool.allocate(256)
        for _ in range(2):
            before = heap_statistics().at[7]
            for _ in range(2000):
                stream = device.stream()
                {use}
                stream.close()
        pool.check()
        print(heap_statistics().at[7] - before < 2_000_000, device._counts()["events"] < 100)
    """
    result = run_program(source, sim)
    assert (result.stdout, result.stderr) == ("True True\n", "")


@pytest.mark.parametrize("backing", BACKINGS)
def test_hundreds_of_graphs_keep_their_memory_apart(sim, backing):
    pool, stream, graphs, spans = Pool(sim, backing=backing), sim.stream(), [], []
    for _ in range(300):
        with stream.capture() as graph:
            spans.append(span_of(pool.allocate(4 * KIB, stream)))
        graphs.append(graph)
    assert len({span.ptr for span in spans}) == 300
    assert pool.stats().graph_bytes == 300 * 4 * KIB
    assert sum(block.state == "graph" for block in pool.snapshot().blocks) == 300
    pool.check()
    for graph in graphs:
        graph.destroy()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_a_pool_outgrows_the_most_addresses_that_it_reserves_at_once(make_sim):
    pool = Pool(make_sim(2**63 - 1))
    buffers = [pool.allocate(nbytes) for nbytes in (1, 3000 * GIB, 3000 * GIB)]
    assert not overlap(buffers[1], buffers[2])
    assert pool.stats().live_bytes == 6000 * GIB + 1
    pool.check()
    with pytest.raises(OutOfMemoryError):
        pool.allocate(2**62)


def test_a_fault_at_a_site_too_long_for_its_text_is_still_raised(sim, capfd):
    pool, names = Pool(sim, debug=True), {}
    for padding in ("", "x"):  # one of the two is cut inside a character
        exec(compile("buffer = pool.allocate(1)", padding + "é" * 2000, "exec"), {"pool": pool}, names)
        kernels_for(sim).fill(0, Span(names["buffer"].ptr, 2), 0)
        with pytest.raises(CorruptionError, match=r"overrun at byte 1 .*éé"):
            names["buffer"].free()


def test_largest_allocatable_keeps_its_promise_below_the_headroom(make_sim):
    sim = make_sim("100MiB")
    pool = Pool(sim, headroom="50MiB")
    small = [pool.allocate(MIB // 2) for _ in range(16)]
    del small[1:]
    with Pool(sim).allocate(56 * MIB):
        largest = pool.largest_allocatable()
        assert pool.allocate(largest).nbytes == largest > 0


def test_a_managed_pool_promises_no_more_than_the_card(make_sim):
    pool = Pool(make_sim("100MiB"), kind="managed")
    assert 90 * MIB <= pool.allocate(pool.largest_allocatable()).nbytes <= 100 * MIB


@pytest.mark.parametrize("backing", BACKINGS)
def test_memory_that_the_driver_does_not_report_as_free_is_used_unless_headroom_is_set(make_sim, backing):
    sim = make_sim("256MiB")
    sim._hide_free_bytes(200 * MIB)
    assert gpualloc.mem_info(sim).free == 56 * MIB
    with pytest.raises(OutOfMemoryError):
        Pool(sim, backing=backing, headroom=MIB).allocate(128 * MIB)
    pool = Pool(sim, backing=backing)
    with pool.allocate(128 * MIB), pytest.raises(OutOfMemoryError):
        pool.allocate(130 * MIB)
