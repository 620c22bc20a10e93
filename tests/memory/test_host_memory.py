"""Registered, pinned and managed memory."""

import gc
import mmap
import random
import weakref

import numpy
import pytest
from support import KIB, MIB, host_waits

from gpualloc import Pool, advise, copy_async, host_register, host_unregister, prefetch
from gpualloc._memory.managed import ADVICE
from gpualloc._memory.ranges import kind_at


def is_locked(device, host, offset=0):
    return kind_at(device, host.ctypes.data + offset) == "pinned"


def round_trip(device, host):
    buffer = Pool(device).allocate(host.nbytes)
    copy_async(buffer, host)
    return buffer.copy_to(numpy.empty_like(host))


def test_registrations_are_counted_and_keep_their_owner(device):
    host = numpy.zeros(MIB, "u1")
    watch = weakref.ref(host)
    host_register(host, device)
    with host_register(host, device), host_register(host[KIB:], device):
        pass
    del host
    gc.collect()
    assert is_locked(device, watch())
    address = watch().ctypes.data
    host_unregister(watch())
    assert watch() is None
    assert kind_at(device, address) is None


def test_copies_span_overlapping_registrations_undone_in_any_order(device):
    random_ = random.Random(3)
    host = numpy.random.default_rng(3).integers(0, 256, 200_000, "u1")
    buffer, live = Pool(device).allocate(host.nbytes), []
    for _ in range(40):
        if len(live) > 4 or (live and random_.random() < 0.4):
            live.pop(random_.randrange(len(live)))[1].unregister()
        else:
            start, end = sorted(random_.sample(range(host.nbytes), 2))
            live.append(((start, end - 1), host_register(host[start:end], device)))
        assert all(is_locked(device, host, offset) for ends, _ in live for offset in ends)
        for start in (0, *(ends[0] for ends, _ in live)):  # the driver refuses only what starts inside a registration
            expected = host.copy()
            copy_async(buffer.view(start), host[start:])
            device.synchronize()
            host[start:] = 0
            buffer.view(start).copy_to(host[start:])
            assert (host == expected).all()
    for _, registration in live:
        registration.unregister()
    assert not any(is_locked(device, host, offset) for offset in range(0, host.nbytes, 1000))


def test_an_mmap_stays_open_while_registered(device):
    memory = mmap.mmap(-1, MIB)
    with host_register(memory, device), pytest.raises(BufferError):
        memory.close()
    memory.close()


def test_read_only_memory_can_be_registered(device, tmp_path):
    (tmp_path / "data").write_bytes(b"r" * MIB)
    for host in (numpy.frombuffer(b"r" * MIB, "u1"), numpy.memmap(tmp_path / "data", mode="r")):
        with host_register(host, device):
            assert is_locked(device, host)
            assert round_trip(device, host).tobytes() == b"r" * MIB


def test_registering_a_read_only_view_leaves_its_base_writable(device):
    host, buffer = numpy.zeros(KIB, "u1"), Pool(device).allocate(KIB)
    buffer.copy_from(b"\1" * KIB)
    with host_register(memoryview(host).toreadonly(), device):
        assert buffer.copy_to(host).all()


def test_pinned_memory_and_empty_or_fortran_arrays_can_be_registered(device):
    pinned = numpy.asarray(Pool(device, kind="pinned").empty(KIB, "u1"))
    fortran = numpy.zeros((64, 64), order="F")
    with host_register(pinned, device), host_register(b"", device), host_register(fortran, device):
        assert is_locked(device, fortran)
    assert is_locked(device, pinned)


def test_pages_stay_locked_for_an_unfinished_copy_without_blocking(device, kernels):
    host, stream = numpy.full(MIB, 3, "u1"), device.stream()
    buffer = Pool(device).allocate(MIB, stream)
    with host_register(host, device):
        kernels.delay(stream, 500)
        waits = host_waits(device)
        copy_async(buffer, host)
    assert is_locked(device, host)
    assert host_waits(device) == waits
    assert buffer.copy_to(bytearray(MIB)) == b"\3" * MIB
    assert not is_locked(device, host)


def test_a_range_can_be_registered_again_after_its_context_was_destroyed(device, kernels):
    private, host = kernels.private_context(), numpy.ones(MIB, "u1")
    lost = host_register(host, private.device)
    private.destroy_context()
    with host_register(host, device):
        lost.unregister()
        assert is_locked(device, host)


def test_registering_and_unregistering_leave_a_capture_valid(device, kernels):
    host, stream = numpy.zeros(MIB, "u1"), device.stream()
    buffer = Pool(device).allocate(KIB, stream)
    with kernels.capture(stream) as graph:
        host_register(host, device).unregister()
        kernels.fill(stream, buffer, 2)
    graph.launch()
    assert kernels.read(stream, buffer) == b"\2" * KIB


def test_bad_registrations_are_refused(device):
    host = numpy.zeros(KIB, "u1")
    with pytest.raises(ValueError, match="contiguous"):
        host_register(host[::2], device)
    with pytest.raises(TypeError, match="host buffer"):
        host_register(Pool(device).allocate(8), device)
    registration = host_register(host, device)
    with pytest.raises(ValueError, match="not a range that was given"):
        host_unregister(host[1:])
    registration.unregister()
    with pytest.raises(ValueError, match="already"):
        registration.unregister()
    with pytest.raises(ValueError, match="not a range that was given"):
        host_unregister(host)


def test_pinning_takes_little_more_than_was_asked_for(device):
    pool = Pool(device, kind="pinned")
    buffer = pool.allocate(129 * MIB + MIB // 2)
    assert pool.stats().reserved_bytes <= buffer.nbytes + 2 * MIB


def test_managed_memory_takes_every_hint_and_keeps_its_bytes(device):
    stream = device.stream()
    array = Pool(device, kind="managed").empty(MIB, "u1", stream)
    numpy.asarray(array)[:] = 7
    for place in (device, device.ordinal, "cpu"):
        for advice in ADVICE:
            advise(array, advice, place)
        prefetch(array, place)
        prefetch(array.buffer.view(0, 0), place, stream)
    assert (numpy.asarray(array) == 7).all()


@pytest.mark.parametrize("to_host", [False, True])
def test_hints_reach_the_driver(gpu, to_host):
    from cuda.bindings.driver import CUmem_range_attribute as Attribute
    from kernels import cuda_call

    buffer, place = Pool(gpu, kind="managed", backing="exact").allocate(2 * MIB), "cpu" if to_host else gpu
    prefetch(buffer, place)
    advise(buffer, "preferred_location", place)
    advise(buffer, "read_mostly")
    gpu.synchronize()
    with gpu:
        found = [
            cuda_call(
                "cuMemRangeGetAttribute", 4, getattr(Attribute, "CU_MEM_RANGE_ATTRIBUTE_" + name), buffer.ptr, 2 * MIB
            )
            for name in ("LAST_PREFETCH_LOCATION", "PREFERRED_LOCATION", "READ_MOSTLY")
        ]
    assert found == [-1 if to_host else 0] * 2 + [1]


def test_bad_hints_are_refused(device):
    managed = Pool(device, kind="managed").allocate(KIB)
    with device:
        for other in (Pool().allocate(KIB), Pool(kind="pinned").allocate(KIB), bytearray(KIB)):
            with pytest.raises(ValueError, match="needs managed memory"):
                prefetch(other, "cpu")
            with pytest.raises(ValueError, match="needs managed memory"):
                advise(other, "read_mostly", device)
    with pytest.raises(ValueError, match="read_mostly"):
        advise(managed, "fast", device)
    for place, error in (("gpu", ValueError), (-1, ValueError), (None, TypeError), (0.0, TypeError)):
        with pytest.raises(error, match="ordinal"):
            prefetch(managed, place)
