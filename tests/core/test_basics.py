"""Allocating, freeing, counting and trimming, and what bad input gets."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from kernels import Span
from support import BACKINGS, GIB, KIB, MIB, overlap, pool_of

import gpualloc
from gpualloc import Buffer, DriverError, OutOfMemoryError, Pool, SimulatedDevice


@pytest.mark.parametrize("backing", BACKINGS)
def test_buffers_are_aligned_apart_and_keep_their_bytes(device, kernels, backing):
    pool = Pool(device, backing=backing)
    sizes = [1, 255, 256, 257, 4 * KIB, MIB - 1, MIB, MIB + 1, 9 * MIB]
    buffers = [pool.allocate(nbytes) for nbytes in sizes]
    for byte, buffer in enumerate(buffers):
        kernels.fill(0, buffer, byte)
    for byte, buffer in enumerate(buffers):
        kernels.verify(0, buffer, byte)
    assert kernels.mismatches() == 0
    assert [buffer.nbytes for buffer in buffers] == sizes
    assert all(buffer.ptr % 256 == 0 for buffer in buffers)
    assert not any(overlap(one, other) for one in buffers for other in buffers if one is not other)
    assert (pool.backing, pool.kind, pool.device) == (backing, "device", device)
    pool.check()


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("nbytes", [4 * KIB, 3 * MIB + 256])
def test_a_warm_pair_makes_no_driver_call(sim, backing, nbytes):
    pool = Pool(sim, backing=backing)
    address = pool.allocate(nbytes).ptr
    before = sim._counts()
    assert all(pool.allocate(nbytes).ptr == address for _ in range(5000))
    made = set(sim._counts() - before) - {"calls"}
    assert made <= (set() if backing == "paged" else {"is_alive"})


def test_an_exact_fit_is_found_among_many_of_its_class(sim):
    pool = Pool(sim, limit=512 * MIB)
    sizes = [16 * MIB + 256 * step for step in range(20, 0, -1)]
    buffers, walls = zip(*[(pool.allocate(nbytes), pool.allocate(MIB)) for nbytes in sizes], strict=True)
    address = buffers[0].ptr
    for buffer in buffers:
        buffer.free()
    assert pool.allocate(sizes[0]).ptr == address
    assert len(walls) == pool.stats().live_blocks


def test_stats_follow_the_buffers(device):
    pool = Pool(device)
    small, large = pool.allocate(1000), pool.allocate(20 * MIB)
    stats = pool.stats()
    assert (stats.live_bytes, stats.live_blocks) == (1000 + 20 * MIB, 2)
    assert stats.reserved_bytes == 22 * MIB == 1024 + 20 * MIB + stats.idle_bytes
    large.free()
    assert (pool.stats().live_bytes, pool.stats().peak_live_bytes) == (1000, 1000 + 20 * MIB)
    assert pool.trim() == 20 * MIB
    assert pool.stats().peak_reserved_bytes == 22 * MIB
    pool.reset_peaks()
    assert (pool.stats().peak_live_bytes, pool.stats().peak_reserved_bytes) == (small.nbytes, 2 * MIB)
    with pytest.raises(AttributeError):
        stats.live_bytes = 0


def test_bytes_are_pending_until_their_stream_has_finished(device, kernels):
    pool, stream = Pool(device), device.stream()
    buffer = pool.allocate(8 * MIB, stream)
    kernels.delay(stream, 300)
    buffer.free()
    assert (pool.stats().pending_bytes, pool.stats().idle_bytes) == (8 * MIB, 0)
    stream.synchronize()
    assert (pool.stats().pending_bytes, pool.stats().idle_bytes) == (0, 8 * MIB)


@pytest.mark.parametrize("backing", BACKINGS)
def test_trim_keeps_what_it_is_told_to(device, backing):
    pool = Pool(device, backing=backing)
    [pool.allocate(8 * MIB) for _ in range(4)]
    assert pool.trim(keep="16MiB") == 16 * MIB
    assert pool.free_all() == 16 * MIB
    assert pool.trim() == pool.stats().reserved_bytes == 0


def test_lowering_the_limit_trims(device):
    pool = Pool(device)
    kept = pool.allocate(8 * MIB)
    pool.allocate(64 * MIB)
    pool.limit = "16MiB"
    assert pool.stats().reserved_bytes <= pool.limit == 16 * MIB
    pool.allocate(8 * MIB)
    pool.limit = 1
    assert pool.stats().reserved_bytes == kept.nbytes
    pool.limit = None
    assert pool.allocate(64 * MIB).nbytes == 64 * MIB


def test_headroom_stays_free_and_raising_it_trims(make_sim):
    sim = make_sim("1GiB")
    pool = Pool(sim, headroom="25%")
    with pytest.raises(OutOfMemoryError):
        pool.allocate(769 * MIB)
    pool.allocate(768 * MIB)
    pool.headroom = 512 * MIB
    assert gpualloc.mem_info(sim).free == pool.headroom == 512 * MIB


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 * GIB), ("1.5 GB", 1_500_000_000), ("50%", 8 * GIB), ("4096", 4096), ("2mib", 2 * MIB)],
)
def test_sizes_in_settings(sim, text, nbytes):
    assert Pool(sim, limit=text).limit == nbytes


@pytest.mark.parametrize("setting", ["limit", "headroom"])
@pytest.mark.parametrize(
    ("value", "error"),
    [
        (0.5, TypeError),
        (True, TypeError),
        (-1, ValueError),
        ("lots", ValueError),
        ("120%", ValueError),
        (2**70, ValueError),
    ],
)
def test_a_bad_setting_changes_nothing(sim, setting, value, error):
    with pytest.raises(error, match=setting):
        Pool(sim, **{setting: value})
    pool = Pool(sim, **{setting: GIB})
    with pytest.raises(error, match=setting):
        setattr(pool, setting, value)
    assert getattr(pool, setting) == GIB


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"kind": "host"}, ValueError),
        ({"kind": 1}, TypeError),
        ({"backing": "arena"}, ValueError),
        ({"kind": "managed", "backing": "paged"}, ValueError),
        ({"debug": "yes"}, TypeError),
        ({"device": "cuda:0"}, TypeError),
    ],
)
def test_bad_arguments_to_pool(sim, settings, error):
    with pytest.raises(error):
        Pool(**{"device": sim, **settings})


def test_a_device_without_pages_gets_slabs(make_sim):
    assert Pool(make_sim(_paged=False)).backing == "slab"


def test_without_a_gpu_the_error_names_the_simulated_device():
    try:
        pool = Pool()
    except DriverError as error:
        assert "SimulatedDevice" in str(error)
    else:
        assert not isinstance(pool.device, SimulatedDevice)


@pytest.mark.parametrize(
    ("nbytes", "error"),
    [
        (-1, ValueError),
        (1.0, TypeError),
        ("1MiB", TypeError),
        (None, TypeError),
        (2**47, OutOfMemoryError),
        (2**63, OutOfMemoryError),
        (2**64 - 1, OutOfMemoryError),
        (2**64, OverflowError),
    ],
)
def test_a_bad_size_leaves_the_cache_alone(make_any, nbytes, error):
    allocator = make_any()
    pool = pool_of(allocator)
    allocator.allocate(MIB)
    before = pool.stats()
    with pytest.raises(error):
        allocator.allocate(nbytes)
    assert pool.stats().reserved_bytes == before.reserved_bytes > 0
    pool.check()


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        ("default", TypeError),
        (1.0, TypeError),
        (True, TypeError),
        (-5, ValueError),
        (12345, ValueError),
        (2**64, ValueError),
    ],
)
def test_a_bad_stream(device, stream, error):
    pool = Pool(device)
    buffer = pool.allocate(1)
    for call in (lambda: pool.allocate(1, stream), lambda: buffer.record_stream(stream), lambda: buffer.free(stream)):
        with pytest.raises(error, match="stream"):
            call()
    assert (buffer.nbytes, pool.stats().live_blocks) == (1, 1)


def test_a_closed_stream_and_another_contexts(device, kernels):
    pool, stream, other = Pool(device), device.stream(), kernels.private_context()
    pool.allocate(1, stream)
    stream.close()
    foreign = other.device.stream()
    for bad in (stream, foreign, foreign.handle):
        with pytest.raises(ValueError, match=r"closed|another"):
            pool.allocate(1, bad)
    foreign.close()
    other.destroy_context()


def test_sizes_come_from_anything_with_index(sim):
    assert Pool(sim).allocate(nbytes=np.int16(300), stream=np.int64(0)).nbytes == 300


def test_no_bytes_give_a_null_buffer(make_any):
    buffer = make_any().allocate(0)
    assert (buffer.ptr, buffer.nbytes, bool(buffer), buffer.pool.stats().reserved_bytes) == (0, 0, True, 0)
    buffer.record_stream(2)
    buffer.view().free()
    buffer.free()


@pytest.mark.parametrize("backing", BACKINGS)
@pytest.mark.parametrize("nbytes", [2**31 - 1, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 1, 2**33 + 1])
def test_sizes_past_32_bits_get_their_full_capacity(device, kernels, backing, nbytes):
    pool = Pool(device, backing=backing)
    large, following = pool.allocate(nbytes), pool.allocate(MIB)
    end = Span(large.ptr + nbytes - 64, 64)
    kernels.fill(0, end, 7)
    kernels.fill(0, following, 9)
    assert kernels.read(0, end) == b"\7" * 64
    assert not overlap(large, following)
    assert pool.stats().reserved_bytes >= pool.stats().live_bytes == nbytes + MIB


def test_every_system_gives_a_size_past_32_bits_its_full_capacity(kernels, make_any):
    allocator = make_any(2**32 + 16 * MIB)
    large, following = allocator.allocate(2**32 + 1), allocator.allocate(MIB, 2)
    end = Span(large.ptr + 2**32, 1)
    kernels.fill(0, end, 7)
    assert (kernels.read(0, end), large.nbytes, overlap(large, following)) == (b"\7", 2**32 + 1, False)


@pytest.mark.parametrize(
    "use",
    [
        int,
        Buffer.free,
        Buffer.view,
        Buffer.weak,
        Buffer.__enter__,
        lambda buffer: buffer.ptr,
        lambda buffer: buffer.nbytes,
        lambda buffer: buffer.record_stream(0),
        lambda buffer: buffer.copy_from(b"1"),
        lambda buffer: buffer.copy_to(bytearray(1)),
        lambda buffer: buffer.__cuda_array_interface__,
    ],
)
def test_use_after_free(sim, use):
    pool = Pool(sim)
    with pool.allocate(1) as buffer:
        pass
    with pytest.raises(ValueError, match="freed"):
        use(buffer)
    assert "freed" in repr(buffer)
    pool.check()


def test_a_buffer_describes_itself(device):
    pool, stream = Pool(device), device.stream()
    buffer = pool.allocate(2048, stream)
    assert (buffer.pool, buffer.stream, int(buffer)) == (pool, stream, buffer.ptr)
    interface = buffer.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"], interface["stream"]) == ((2048,), "|u1", stream.handle)
    assert pool.allocate(1).__cuda_array_interface__["stream"] == 1
    assert "2.00 KiB" in repr(buffer) and "2.00 KiB live" in repr(pool) and "2.00 KiB" in str(pool.stats())


@pytest.mark.parametrize("duplicate", [copy.copy, pickle.dumps])
def test_ownership_cannot_be_copied(sim, duplicate):
    pool = Pool(sim)
    for owner in (pool, pool.allocate(1), pool.allocate(1).weak(), gpualloc.Stack(MIB, pool)):
        with pytest.raises(TypeError):
            duplicate(owner)


def test_a_buffer_keeps_its_pool_and_a_cycle_through_the_callback_does_not(sim):
    pool = Pool(sim)
    cache, alive = [pool.allocate(MIB)], weakref.ref(pool)
    pool.on_out_of_memory = lambda pool, nbytes, cache=cache: cache.clear()
    del pool
    gc.collect()
    assert alive() is cache[0].pool
    del cache
    gc.collect()
    assert alive() is None
    assert gpualloc.mem_info(sim).free == 16 * GIB


def test_default_pools_are_per_device_and_kind(make_sim):
    one, other = make_sim(), make_sim()
    with one:
        assert gpualloc.default_pool() is gpualloc.default_pool(one) is not gpualloc.default_pool(other)
        assert gpualloc.default_pool(kind="pinned").kind == "pinned"
        gpualloc.set_default_pool(mine := Pool())
        assert gpualloc.default_pool() is mine
    with pytest.raises(TypeError, match="Pool"):
        gpualloc.set_default_pool(one)


def test_bitlog2():
    assert [gpualloc.bitlog2(n) for n in (0, 1, 2, 3, 4, 2**32 - 1, 2**32, 2**63 + 5)] == [0, 0, 1, 1, 2, 31, 32, 63]
    with pytest.raises(ValueError, match="negative"):
        gpualloc.bitlog2(-1)


def test_records_keep_every_field_as_tuples_and_as_pickles(sim):
    pool = Pool(sim)
    with pool.tag("kv"):
        buffer = pool.allocate(2 * MIB)
    block = pool.snapshot().blocks[0]
    pool.sleep()
    stats, block = pickle.loads(pickle.dumps((pool.stats(), block)))
    assert stats._replace(pages_moved=0)._asdict()["host_bytes"] == 2 * MIB
    assert block == (buffer.ptr, 2 * MIB, 2 * MIB, "live", 0, None, "kv")
