"""If the bytes fit, the pool allocates; and what happens when they do not."""

import pickle
import random
import threading
import time

import pytest
from kernels import kernels_for
from support import BACKINGS, GIB, KIB, MIB, abandon, host_waits, pool_of, run_program, span_of

from gpualloc import Nursery, OutOfMemoryError, Pool, mem_info


def fill_up(pool, nbytes, stream=None):
    return [pool.allocate(nbytes, stream) for _ in range(pool.limit // nbytes)]


def test_holes_between_live_blocks_are_put_together(device, kernels):
    pool = Pool(device, limit=GIB)
    blocks = fill_up(pool, 64 * MIB)
    survivors = blocks[::2]
    edges = [block.view(offset, 4 * KIB) for block in survivors for offset in (0, 64 * MIB - 4 * KIB)]
    addresses = [block.ptr for block in survivors]
    for edge in edges:
        kernels.fill(0, edge, 1)
    del blocks
    large = pool.allocate(GIB * 3 // 8)
    kernels.fill(0, large, 2)
    for edge in edges:
        kernels.verify(0, edge, 1)
    assert kernels.mismatches() == 0
    assert [block.ptr for block in survivors] == addresses
    assert pool.stats().pages_moved > 0
    pool.check()


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("sizes", [(64 * KIB, 16 * MIB), (16 * MIB, 64 * KIB)])
def test_memory_passes_between_small_and_large_blocks(device, backing, sizes):
    pool = Pool(device, backing=backing, limit=32 * MIB)
    for nbytes in sizes:
        assert sum(buffer.nbytes for buffer in fill_up(pool, nbytes)) == 32 * MIB
    assert pool.stats().peak_reserved_bytes == 32 * MIB


def test_a_small_block_fits_in_what_a_large_one_leaves(device):
    pool = Pool(device, limit=4 * MIB)
    large = pool.allocate(4 * MIB - KIB)
    assert pool.allocate(KIB).ptr == large.ptr + large.nbytes


@pytest.mark.parametrize(("backing", "bound"), [("paged", 1.05), ("slab", 2.5)])
def test_rising_sizes_do_not_pile_up(device, backing, bound):
    pool = Pool(device, backing=backing)
    for step in range(1, 40):
        [pool.allocate(step * 10 * MIB) for _ in range(2)]
    assert pool.stats().peak_reserved_bytes <= bound * pool.stats().peak_live_bytes


def test_moved_pages_keep_their_fences(device, kernels):
    pool, reader, writer = Pool(device, limit=16 * MIB), device.stream(), device.stream()
    blocks = fill_up(pool, 2 * MIB, reader)
    for block in blocks:
        kernels.fill(reader, block, 1)
    kernels.delay(reader, 200)
    for block in blocks[1::2]:
        kernels.verify(reader, block, 1)
        block.free()
    waits = host_waits(device)
    large = pool.allocate(8 * MIB, writer)
    assert (host_waits(device), reader.query()) == (waits, False)
    kernels.fill(writer, large, 2)
    writer.synchronize()
    assert kernels.mismatches() == 0
    assert pool.stats().pages_moved >= 3


@pytest.mark.parametrize("stream_count", [1, 2, 32])
def test_more_streams_need_no_more_memory(device, kernels, stream_count):
    pool, chance = Pool(device, limit=100 * MIB), random.Random(3)
    streams = [device.stream() for _ in range(stream_count)]
    for stream in streams:
        kernels.delay(stream, 5)
    live = []
    for step in range(600):
        nbytes = chance.choice([4 * KIB, 300 * KIB, 3 * MIB, 7 * MIB, 20 * MIB])
        while sum(buffer.nbytes for buffer in live) + nbytes > 70 * MIB:
            live.pop(chance.randrange(len(live)))
        live.append(pool.allocate(nbytes, streams[step % stream_count]))
    assert pool.stats().peak_live_bytes > 65 * MIB
    pool.check()


@pytest.mark.parametrize("backing", BACKINGS)
def test_another_pools_cache_is_released(make_sim, backing):
    sim = make_sim("256MiB")
    hoarder, bystander = Pool(sim, backing=backing), Pool(make_sim())
    hoarder.allocate(256 * MIB)
    bystander.allocate(8 * MIB)
    assert Pool(sim).allocate(200 * MIB).nbytes == 200 * MIB
    assert (hoarder.stats().reserved_bytes, bystander.stats().reserved_bytes) == (0, 8 * MIB)


def test_a_nursery_and_a_pool_release_each_others_cache(make_sim):
    sim = make_sim("256MiB")
    nursery, pool = Nursery("100%"), Pool(sim)
    cache = nursery.allocate(256 * MIB, device=sim).pool
    assert cache.stats().reserved_bytes == 256 * MIB
    pool.allocate(256 * MIB)
    assert cache.stats().reserved_bytes == 0
    nursery.allocate(256 * MIB, device=sim)
    assert pool.stats().reserved_bytes == 0


@pytest.mark.whole_card
@pytest.mark.parametrize("backing", ["paged", "slab"])
def test_a_whole_gpu_can_be_taken_and_is_released_for_another_pool(gpu, backing):
    hoarder = Pool(gpu, backing=backing, headroom=0)  # or it would leave the card's end free
    hoarder.allocate(hoarder.largest_allocatable())
    assert mem_info(gpu).free < 64 * MIB
    assert Pool(gpu).allocate(4 * GIB).nbytes == 4 * GIB


def test_a_pool_at_its_own_limit_leaves_the_others_alone(sim):
    other, pool = Pool(sim), Pool(sim, limit=4 * MIB)
    other.allocate(8 * MIB)
    with pool.allocate(4 * MIB), pytest.raises(OutOfMemoryError):
        pool.allocate(1)
    assert other.stats().reserved_bytes == 8 * MIB


def test_unreachable_cycles_are_collected(make_any, collector_off):
    allocator = make_any()
    pool_of(allocator).limit = 4 * MIB
    abandon(allocator.allocate(4 * MIB, 2))
    assert allocator.allocate(4 * MIB).nbytes == 4 * MIB


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("seed", range(4))
def test_largest_allocatable_can_be_allocated(device, backing, seed):
    pool, chance = Pool(device, backing=backing, limit=GIB + seed * 3 * MIB), random.Random(seed)
    buffers = [pool.allocate(chance.randrange(1, 1 << chance.randrange(10, 26))) for _ in range(100)]
    del buffers[::2]
    largest = pool.largest_allocatable()
    if backing == "paged":
        with pytest.raises(OutOfMemoryError):
            pool.allocate(largest + 24 * MIB)
    assert pool.allocate(largest).nbytes > GIB // 2


def test_the_error_says_where_the_memory_is(make_sim):
    sim = make_sim("1GiB")
    pool, outside = Pool(sim, limit=64 * MIB), Pool(sim).allocate(128 * MIB)
    buffers = [pool.allocate(nbytes * MIB) for nbytes in (2, 40, 4, 1, 3, 6)]
    with pytest.raises(MemoryError) as caught:
        pool.allocate(30 * MIB)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.requested_bytes, error.limit, error.stats.live_bytes) == (30 * MIB, 64 * MIB, 56 * MIB)
    assert (error.outside_bytes, error.device_free_bytes) == (outside.nbytes, 840 * MIB)
    assert [block.nbytes // MIB for block in error.largest_blocks] == [40, 6, 4, 3, 2]
    assert error.largest_blocks[0][:2] == span_of(buffers[1])
    for part in ("30.00 MiB", "56.00 MiB live", "56.00 MiB reserved", "limit of 64.00 MiB", "840.00 MiB free"):
        assert part in str(error)


def test_the_callback_runs_while_live_bytes_fall(device):
    pool, calls = Pool(device, limit=16 * MIB), []
    cache = fill_up(pool, 2 * MIB)

    def evict_one(given, nbytes):
        calls.append((given is pool, nbytes))
        return bool(cache.pop())

    pool.on_out_of_memory = evict_one
    assert pool.allocate(6 * MIB).nbytes == 6 * MIB
    assert calls == [(True, 6 * MIB)] * 3


@pytest.mark.parametrize("answer", [True, False])
def test_a_callback_that_frees_nothing_runs_once_and_never_recursively(device, answer):
    pool, calls = Pool(device, limit=2 * MIB), []

    def callback(pool, nbytes):
        calls.append(nbytes)
        with pytest.raises(OutOfMemoryError):
            pool.allocate(7)
        return answer

    pool.on_out_of_memory = callback
    with pool.allocate(2 * MIB), pytest.raises(OutOfMemoryError) as caught:
        pool.allocate(5)
    assert (calls, caught.value.requested_bytes) == ([5], 5)


def test_a_callback_may_raise_the_limit_or_an_error(sim):
    pool = Pool(sim, limit=2 * MIB)
    held = pool.allocate(2 * MIB)
    pool.on_out_of_memory = lambda pool, nbytes: 1 / 0
    with pytest.raises(ZeroDivisionError):
        pool.allocate(1)
    pool.on_out_of_memory = lambda pool, nbytes: setattr(pool, "limit", None) or True
    assert pool.allocate(1).ptr != held.ptr
    with pytest.raises(TypeError, match="callable"):
        pool.on_out_of_memory = 3


def test_an_impossible_request_does_not_run_the_callback(sim):
    pool = Pool(sim, limit=2 * MIB)
    pool.on_out_of_memory = lambda pool, nbytes: pytest.fail("nothing could make this fit")
    with pytest.raises(OutOfMemoryError):
        pool.allocate(3 * MIB)


def test_a_pool_outgrows_its_first_reservation(sim):
    pool = Pool(sim, limit=2 * MIB)
    first = pool.allocate(2 * MIB)
    pool.limit = None
    buffers = [pool.allocate(96 * MIB) for _ in range(3)]
    assert pool.stats().reserved_bytes == first.nbytes + sum(buffer.nbytes for buffer in buffers)
    pool.check()


def test_a_page_that_two_busy_streams_share_can_move(device, kernels):
    pool, streams = Pool(device, limit=16 * MIB), [device.stream(), device.stream()]
    blocks = [pool.allocate(MIB, streams[position % 2]) for position in range(16)]
    for stream in streams:
        kernels.delay(stream, 200)
    del blocks[12:14], blocks[8:10], blocks[4:6], blocks[:2]
    waits = host_waits(device)
    assert pool.allocate(8 * MIB).nbytes == 8 * MIB
    assert (host_waits(device), streams[0].query()) == (waits, False)


def test_slabs_that_another_thread_is_freeing_are_waited_for(sim):
    pool, is_freeing = Pool(sim, backing="slab", limit=8 * MIB), threading.Event()
    pool.allocate(8 * MIB)
    pool.stats()
    stream = sim.stream()
    stream.launch(lambda: (is_freeing.set(), time.sleep(0.2)))  # runs inside the free, which waits for the device
    trimmer = threading.Thread(target=pool.trim)
    trimmer.start()
    assert is_freeing.wait(10)
    assert pool.allocate(MIB).nbytes == MIB
    trimmer.join()


@pytest.mark.parametrize("backing", BACKINGS)
def test_a_limit_below_the_live_bytes_takes_hold_as_they_are_freed(device, kernels, backing):
    pool, stream = Pool(device, backing=backing, limit=16 * MIB), device.stream()
    buffers = fill_up(pool, 2 * MIB, stream)
    pool.limit = 4 * MIB
    assert pool.stats().reserved_bytes == 16 * MIB
    kernels.delay(stream, 20)
    del buffers[3:]
    with pytest.raises(OutOfMemoryError):
        pool.allocate(2 * MIB, stream)
    del buffers[1:]
    buffers.append(pool.allocate(2 * MIB, stream))
    assert pool.stats().reserved_bytes == 4 * MIB


def test_largest_allocatable_leaves_out_what_a_lowered_limit_is_about_to_take(sim):
    pool, stream = Pool(sim, limit=16 * MIB), sim.stream()
    buffers = fill_up(pool, 2 * MIB, stream)
    pool.limit = 4 * MIB
    kernels_for(sim).delay(stream)
    del buffers[2:]
    assert pool.largest_allocatable() == 0


def test_frees_alone_bring_a_pool_back_under_its_limit_and_onto_its_fast_path(sim):
    pool = Pool(sim, limit=16 * MIB)
    buffers = fill_up(pool, 2 * MIB)
    pool.limit = 4 * MIB
    buffers.clear()
    assert pool.stats().reserved_bytes == 4 * MIB
    calls = sim._counts()["calls"]
    pool.allocate(2 * MIB)
    assert sim._counts()["calls"] == calls


def run_with_4_gib_of_addresses(source, device):
    prelude = """
        import mmap, pickle, resource
        with open("/proc/self/statm") as sizes:
            in_use = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (4 << 30), resource.getrlimit(resource.RLIMIT_AS)[1]))
    """
    result = run_program(prelude + source, device)
    assert result.stderr == ""
    return result.stdout


def test_a_process_that_is_short_of_addresses_still_gets_its_bytes(sim):
    source = """
        pool = gpualloc.Pool(device)
        buffers = [pool.allocate(nbytes) for nbytes in (1000, 12 << 20) * 100]
        del buffers[1::4]
        buffers.append(pool.allocate(600 << 20))
        pool.check()
        print(pool.stats().live_bytes, pool.stats().pages_moved > 0)
    """
    assert run_with_4_gib_of_addresses(source, sim) == f"{100 * 1000 + 1200 * MIB} True\n"


@pytest.mark.parametrize(("limit", "asked_mib", "blames_addresses"), [("2GiB", 1200, False), (None, 5000, True)])
def test_a_refusal_keeps_no_addresses_and_says_if_they_ran_out(sim, limit, asked_mib, blames_addresses):
    source = f"""
        pool = gpualloc.Pool(device, limit={limit!r})
        held = pool.allocate(1000 << 20)
        try:
            pool.allocate({asked_mib} << 20)
        except gpualloc.OutOfMemoryError as error:
            print("ulimit -v" in str(pickle.loads(pickle.dumps(error))))
        mmap.mmap(-1, 2 << 30, prot=0)
    """
    assert run_with_4_gib_of_addresses(source, sim) == f"{blames_addresses}\n"
