"""Each library's real classes over a simulated pool, with only its questions to the driver answered here."""

import gc
import pickle
from itertools import pairwise
from types import SimpleNamespace

import harness
import pytest
from harness import BLOCK, LIMIT, MIB
from kernels import kernels_for

import gpualloc
from gpualloc.integrations._by_address import AddressTable
from gpualloc.integrations._cupy_allocator import Allocator
from gpualloc.integrations.pycuda import DeviceMemoryPool


@pytest.fixture
def pool(monkeypatch):
    device = gpualloc.SimulatedDevice("1GiB")
    monkeypatch.setattr("gpualloc._pools.defaults.resolve_device", lambda _: device)  # in place of GPU 0
    with harness.fresh_default_pool(device) as pool:
        yield pool


def test_an_address_is_reused_only_after_the_stream_of_its_free(pool):
    table = AddressTable(0)
    writer, reader = pool.device.stream(), pool.device.stream()
    kernels_for(pool.device).delay(reader)
    address = table.allocate(BLOCK, writer.__cuda_stream__()[1])
    finished = []
    reader.launch(lambda: finished.append("reader"))
    table.free(address, reader.__cuda_stream__()[1])
    with pytest.raises(ValueError, match="not a live allocation"):
        table.free(address, None)
    with pool.allocate(BLOCK, writer):
        writer.launch(lambda: finished.append("writer"))
        writer.synchronize()
    assert finished == ["reader", "writer"]


def test_pycuda_pool_counts(pool):
    memory = DeviceMemoryPool()
    first, second = memory.allocate(1000), memory.allocate(BLOCK)
    assert (len(first), int(first) % 256) == (1000, 0)
    assert (memory.active_blocks, memory.active_bytes) == (2, BLOCK + 1000)
    first.free()
    with pytest.raises(ValueError, match="already been freed"):
        first.free()
    with pytest.raises(ValueError):
        int(first)
    del second
    assert (memory.active_blocks, memory.active_bytes) == (0, 0)
    assert memory.held_blocks > 0
    assert memory.managed_bytes >= BLOCK
    memory.stop_holding()
    memory.allocate(MIB)
    assert (memory.held_blocks, memory.managed_bytes) == (0, 0)


def test_pycuda_pool_takes_a_pool_and_nothing_else(pool):
    other = gpualloc.Pool(pool.device)
    allocation = DeviceMemoryPool(other).allocate(MIB)
    assert (other.stats().live_bytes, pool.stats().live_bytes) == (len(allocation), 0)
    with pytest.raises(TypeError, match=r"gpualloc\.Pool"):
        DeviceMemoryPool(0)
    harness.check_follows_the_default_pool(pool, DeviceMemoryPool().allocate)


@pytest.fixture
def cupy(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda ordinal=0: cupy.cuda.Stream.null)
    monkeypatch.setattr(cupy, "_default_memory_pool", SimpleNamespace(free_all_blocks=lambda: None))
    gpualloc.install("cupy")
    return cupy


def test_cupy(pool, cupy):
    array = cupy.empty(1000, "u1")
    assert cupy.get_default_memory_pool().used_bytes() == pool.stats().live_bytes == 1024
    del array
    harness.check_out_of_memory(pool, cupy.cuda.alloc, cupy.cuda.memory.OutOfMemoryError)
    with pytest.raises(MemoryError) as caught:
        cupy.cuda.alloc(2 * LIMIT)
    assert type(pickle.loads(pickle.dumps(caught.value))) is cupy.cuda.memory.OutOfMemoryError
    harness.check_follows_the_default_pool(pool, cupy.cuda.alloc)


def test_cupy_arrays_are_aligned_for_textures_among_other_libraries_blocks(pool, cupy):
    blocks = [(pool.allocate(256), cupy.cuda.alloc(size)) for size in [1, 256, 512, 700] * 4]
    assert {pointer.ptr % 512 for _, pointer in blocks} == {0}
    ranges = sorted(span for other, ours in blocks for span in [(other.ptr, 256), (ours.ptr, ours.mem.size)])
    assert all(start + size <= following for (start, size), (following, _) in pairwise(ranges))
    assert cupy.cuda.alloc(0).ptr == 0
    with pytest.raises((MemoryError, OverflowError, ValueError)):
        cupy.cuda.alloc(2**64 - 1)


@pytest.mark.parametrize("known_layout", [True, False])
def test_cupy_pointers_are_the_same_however_they_are_made(pool, cupy, known_layout):
    class Larger(cupy.cuda.UnownedMemory):
        __slots__ = ("extra",)

    memory_type = cupy.cuda.UnownedMemory if known_layout else Larger
    allocator = Allocator(SimpleNamespace(**{**vars(cupy.cuda), "UnownedMemory": memory_type}), MemoryError)
    assert allocator.fills_fields == known_layout
    pointer = allocator.malloc(1000) + 8
    memory = pointer.mem
    assert type(memory) is memory_type
    assert (pointer.ptr - 8, pointer.device_id) == (memory.ptr, memory.device_id) == (memory._owner.ptr, 0)
    assert memory.size == pool.stats().live_bytes == 1024


def test_cupy_pool_object(pool, cupy):
    face = cupy.get_default_memory_pool()
    face.malloc(BLOCK)
    assert face.n_free_blocks() > 0
    assert face.free_bytes() == face.total_bytes() >= BLOCK
    face.free_all_blocks()
    assert face.total_bytes() == 0
    for arguments, limit in [({"size": 5e7}, 50_000_000), ({"fraction": 0.25}, 256 * MIB), ({"size": 0}, 0), ({}, 0)]:
        face.set_limit(**arguments)
        assert face.get_limit() == limit
    for arguments in [{"size": -1}, {"fraction": 1.5}, {"size": 1, "fraction": 0.5}]:
        with pytest.raises(ValueError):
            face.set_limit(**arguments)


def test_cupy_pinned_memory(pool, cupy):
    with harness.fresh_default_pool(pool.device, kind="pinned") as pinned:
        view = memoryview(cupy.cuda.alloc_pinned_memory(MIB))
        view[-1] = 5
        assert (len(view), view[-1], pinned.stats().live_bytes) == (MIB, 5, MIB)
        del view
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="gpualloc is out of memory") as caught:
            cupy.cuda.alloc_pinned_memory(2 * LIMIT)
        assert caught.value.status == 2
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        assert pinned.stats().reserved_bytes == 0


def test_numba(pool):
    pytest.importorskip("numba_cuda")
    from numba.cuda.cudadrv import driver

    gpualloc.install("numba")
    context = driver.Context(SimpleNamespace(id=0), handle=None)
    context.prepare_for_use()
    memory = context.memalloc(MIB)
    view = memory.view(256)
    del memory
    gc.collect()
    assert pool.stats().live_bytes == MIB
    del view
    assert context.get_memory_info() == (1024 * MIB, 1024 * MIB)
    harness.check_out_of_memory(pool, context.memalloc, driver.CudaAPIError)
    harness.check_follows_the_default_pool(pool, context.memalloc)
    abandoned = context.memalloc(MIB)
    context.memory_manager.reset()
    assert pool.stats().live_bytes == 0
    del abandoned


def test_rmm(pool):
    rmm = pytest.importorskip("rmm")
    gpualloc.install("rmm")
    resource = rmm.mr.get_per_device_resource(0)
    address = resource.allocate(BLOCK)
    assert pool.stats().live_bytes == BLOCK
    with pytest.raises(MemoryError, match="out_of_memory: gpualloc is out of memory"):
        resource.allocate(BLOCK)
    resource.deallocate(address, BLOCK)
    resource.deallocate(resource.allocate(0), 0)
