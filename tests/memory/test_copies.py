"""Buffer's copies, copy_async and memset_async."""

import array
import gc
import weakref

import numpy
import pytest
from support import KIB, MIB, eventually, host_waits, overlap, run_program, span_of

from gpualloc import DriverError, Pool, Stack, copy_async, host_register, memset_async

KINDS = ["device", "pinned", "managed"]


class Foreign:
    """Another library's CUDA array, over a Buffer that only it holds."""

    def __init__(self, buffer, **changes):
        self.memory = buffer
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__ | changes


def contents(buffer):
    return bytes(buffer.copy_to(bytearray(buffer.nbytes)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "source",
    [
        b"bytes",
        bytearray(b"a bytearray"),
        array.array("i", range(9)),
        numpy.arange(24.0).reshape(2, 3, 4),
        numpy.array(["2001-02-03"], "datetime64[D]"),
        numpy.float32(1.5),
        b"",
    ],
    ids=lambda source: type(source).__name__,
)
def test_host_buffers_make_the_round_trip(device, kind, source):
    expected = source.tobytes() if hasattr(source, "tobytes") else bytes(source)
    buffer, result = Pool(device, kind=kind).allocate(len(expected)), bytearray(len(expected))
    buffer.copy_from(source)
    assert buffer.copy_to(result) is result
    assert result == expected


def test_a_shorter_source_fills_the_start(device):
    buffer = Pool(device).allocate(4)
    buffer.copy_from(b"abcd")
    buffer.copy_from(b"X")
    assert buffer.copy_to(bytearray(b"......")) == b"Xbcd.."


@pytest.mark.parametrize("wrap", [lambda buffer: buffer, lambda buffer: buffer.as_array("u2"), Foreign])
@pytest.mark.parametrize("named", [False, True])
def test_a_copy_follows_the_streams_of_both_sides_and_is_complete(device, kernels, wrap, named):
    pool, one, other, third = Pool(device), device.stream(), device.stream(), device.stream()
    source, target = pool.allocate(KIB, one), pool.allocate(KIB, other)
    for stream, buffer, byte in ((one, source, 7), (other, target, 1)):
        kernels.delay(stream)
        kernels.fill(stream, buffer, byte)
    target.copy_from(wrap(source), third if named else None)
    assert kernels.read(0, target) == b"\7" * KIB
    device.synchronize()
    assert contents(target) == b"\7" * KIB


@pytest.mark.parametrize("copy", [lambda dst, src: src.copy_to(dst), copy_async])
def test_a_bad_destination_is_refused(device, copy):
    pool = Pool(device)
    buffer, other, host = pool.allocate(8), pool.allocate(16), numpy.zeros(16, "u1")
    buffer.copy_from(b"12345678")
    for bad, error, message in [
        (bytes(8), ValueError, "read-only"),
        (host[::2], ValueError, "contiguous"),
        (host[:8].reshape(2, 4).T, ValueError, "contiguous"),
        (host[:7], ValueError, "8 bytes"),
        (Foreign(other, shape=(8,), strides=(2,)), ValueError, "contiguous"),
        (Foreign(other, shape=(8,), data=(other.ptr, True)), ValueError, "read-only"),
        (numpy.array([None]), TypeError, "Python objects"),
        ([0] * 8, TypeError, "not list"),
        (other.ptr, TypeError, "not int"),
    ]:
        with pytest.raises(error, match=message):
            copy(bad, buffer)
    device.synchronize()
    assert not host.any()


def test_bad_ranges_are_refused(device):
    buffer = Pool(device).allocate(8)
    with pytest.raises(ValueError, match="9 bytes"):
        buffer.copy_from(bytes(9))
    with pytest.raises(ValueError, match="must be equal"):
        copy_async(buffer, bytes(7))
    with pytest.raises(ValueError, match="overlap"):
        copy_async(buffer.view(0, 6), buffer.view(2, 6))
    with pytest.raises(TypeError, match="stream"):
        copy_async(buffer, bytes(8), "default")
    buffer.free()
    with pytest.raises(ValueError, match="freed"):
        copy_async(bytearray(8), buffer)


def test_a_copy_crosses_contexts_but_not_simulated_cards(make_sim):
    first = make_sim()
    source, target = Pool(first).allocate(3), Pool(first._new_context()).allocate(3)
    source.copy_from(b"abc")
    copy_async(target, source)
    assert contents(target) == b"abc"
    with pytest.raises(ValueError, match="cannot be reached"):
        Pool(make_sim()).allocate(3).copy_from(source)


def test_a_waiting_copy_is_refused_in_a_capture_which_stays_valid(device, kernels):
    pool, stream = Pool(device), device.stream()
    inside, outside = pool.allocate(8, stream), pool.allocate(8)
    with kernels.capture(stream) as graph:
        kernels.fill(stream, inside, 3)
        for buffer, source in ((inside, bytes(8)), (outside, inside)):
            with pytest.raises(RuntimeError, match="use copy_async"):
                buffer.copy_from(source)
        with pytest.raises(RuntimeError, match="pass that stream"):
            copy_async(outside, inside)
    graph.launch()
    assert contents(inside) == b"\3" * 8


@pytest.mark.parametrize("source_kind", [*KINDS, "host"])
@pytest.mark.parametrize("target_kind", [*KINDS, "host"])
def test_copy_async_goes_in_any_direction(device, source_kind, target_kind):
    stream, data = device.stream(), bytes(range(256))
    source, target = (
        bytearray(256) if kind == "host" else Pool(device, kind=kind).allocate(256)
        for kind in (source_kind, target_kind)
    )
    result = bytearray(256)
    for dst, src in ((source, data), (target, source), (result, target)):
        copy_async(dst, src, stream)
    stream.synchronize()
    assert result == data


@pytest.mark.parametrize("named", [False, True])
def test_a_pinned_buffer_is_not_handed_out_while_a_copy_reads_it(device, kernels, named):
    pinned, stream = Pool(device, kind="pinned"), device.stream()
    target, staging = Pool(device).allocate(256 * KIB, stream), pinned.allocate(256 * KIB)
    numpy.asarray(staging.as_array("u1"))[:] = 5
    kernels.delay(stream, 200)
    waits = host_waits(device)
    copy_async(target, staging, stream if named else None)
    staging.free()
    assert host_waits(device) == waits
    numpy.asarray(pinned.empty(256 * KIB, "u1", device.stream()))[:] = 9
    assert contents(target) == b"\5" * 256 * KIB


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("make", [lambda pool: pool, lambda pool: Stack(MIB, pool)], ids=["pool", "stack"])
def test_a_device_source_is_not_overwritten_while_a_copy_reads_it(device, kernels, named, make):
    pool, owner, copier = Pool(device), device.stream(), device.stream()
    allocator = make(pool)
    source, target = allocator.allocate(KIB, owner), pool.allocate(KIB, copier)
    source.copy_from(b"\5" * KIB)
    kernels.delay(copier)
    copy_async(target, source, copier if named else None)
    source.free()
    successor = allocator.allocate(KIB, owner)
    kernels.fill(owner, successor, 9)
    owner.synchronize()
    assert contents(target) == b"\5" * KIB


def test_without_a_stream_copy_async_follows_the_source(device, kernels):
    pool, producer = Pool(device), device.stream()
    source, target = pool.allocate(KIB, producer), pool.allocate(KIB, device.stream())
    kernels.delay(producer)
    kernels.fill(producer, source, 4)
    copy_async(target, source)
    assert contents(target) == b"\4" * KIB


def test_a_foreign_array_is_followed_and_kept_until_the_copy_is_done(device, kernels):
    pool, producer, copier = Pool(device), device.stream(), device.stream()
    source, target = Foreign(pool.allocate(KIB, producer)), pool.allocate(KIB, copier)
    watch = weakref.ref(source)
    gc.collect()
    kernels.delay(producer, 1000)
    kernels.fill(producer, source.memory, 4)
    copy_async(target, source, copier)
    del source
    memset_async(target.view(0, 1), 4)
    assert watch() is not None
    assert not copier.query()
    copier.synchronize()
    gc.collect()
    assert watch() is None
    assert contents(target) == b"\4" * KIB


def test_memory_that_only_a_finished_copy_holds_does_not_fail_an_allocation(sim):
    pool, stream = Pool(sim, limit=16 * MIB), sim.stream()
    copy_async(bytearray(12 * MIB), Foreign(pool.allocate(12 * MIB)), stream)
    stream.synchronize()
    assert pool.allocate(12 * MIB).nbytes == 12 * MIB


def test_a_graph_keeps_both_sides_of_a_captured_copy(device, kernels):
    pool, stream, host = Pool(device), device.stream(), numpy.full(KIB, 6, "u1")
    middle, target, watch = pool.allocate(KIB, stream), pool.allocate(KIB), weakref.ref(host)
    registration, kept = host_register(host, device), span_of(middle)
    with kernels.capture(stream) as graph:
        copy_async(middle, host)
        copy_async(target, middle, stream)
        memset_async(target.view(0, 8), 1, stream, itemsize=8)
    registration.unregister()
    del host, middle
    gc.collect()
    assert not overlap(pool.allocate(KIB, stream), kept)
    watch()[:] = 8
    graph.launch()
    stream.synchronize()
    assert contents(target) == b"\1" + bytes(7) + b"\10" * (KIB - 8)
    graph.destroy()
    assert eventually(lambda: gc.collect() >= 0 and watch() is None)


def test_letting_go_of_a_finished_copy_leaves_a_capture_valid(device, kernels):
    pool, copier, capturer = Pool(device), device.stream(), device.stream()
    buffer, host = pool.allocate(KIB), numpy.ones(KIB, "u1")
    watch = weakref.ref(host)
    copy_async(buffer, host, copier)
    copier.synchronize()
    del host
    with kernels.capture(capturer) as graph:
        gc.collect()
        kernels.fill(capturer, buffer, 2)
    assert watch() is None
    graph.launch()
    assert kernels.read(capturer, buffer) == b"\2" * KIB


def test_any_failing_driver_call_leaves_nothing_behind(sim):
    buffer, stream = Pool(sim).allocate(KIB), sim.stream()
    for call in range(1, 100):
        host = numpy.full(KIB, call, "u1")
        with host_register(host[100:200], sim):
            sim.fail_call(call)
            try:
                copy_async(buffer, host, stream)
            except DriverError:
                assert sim._failure_fired
            sim.fail_call(None)
            stream.synchronize()
        if not sim._failure_fired:
            break
    assert 3 < call < 99
    assert contents(buffer) == bytes([call]) * KIB


def test_exit_and_fork_with_transfers_in_flight_are_silent(device):
    child = run_program(
        """
        import gc, os, numpy
        stream, host, nursery = device.stream(), numpy.ones(1 << 20, "u1"), gpualloc.Nursery()
        buffer = nursery.allocate(1 << 20, stream, device=device)
        registration = gpualloc.host_register(host, device)
        capsule = buffer.as_array("u1").__dlpack__()
        workspace = gpualloc.scratch(64, stream, buffer.pool)
        kernels.delay(stream, 200)
        gpualloc.copy_async(buffer, host)
        if os.fork() == 0:
            registration.unregister()
            del nursery, capsule, workspace
            gc.collect()
            try:
                gpualloc.copy_async(buffer, b"x" * (1 << 20))
            except gpualloc.DriverError as error:
                os._exit(0 if "fork" in str(error) else 2)
            os._exit(1)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        device,
    )
    assert (child.returncode, child.stderr) == (0, "")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("value", "itemsize"), [(255, 1), (-128, 1), (0x1234, 2), (-2, 4), (0x0123456789ABCDEF, 8), (2**64 - 1, 8), (-2, 8)]
)
def test_memset_async_fills_exactly_its_range(device, kind, value, itemsize):
    buffer = Pool(device, kind=kind).allocate(4 * KIB, device.stream())
    memset_async(buffer, 0x55)
    memset_async(buffer.view(8, 4 * KIB - 16), value, itemsize=itemsize)
    item = value.to_bytes(itemsize, "little", signed=value < 0)
    assert contents(buffer) == b"\x55" * 8 + item * ((4 * KIB - 16) // itemsize) + b"\x55" * 8


def test_a_bad_fill_is_refused(device):
    buffer = Pool(device).allocate(12)
    memset_async(buffer, 1)
    for target, value, itemsize, error, message in [
        (buffer, 256, 1, ValueError, "does not fit"),
        (buffer, -129, 1, ValueError, "does not fit"),
        (buffer.view(0, 8), 2**64, 8, ValueError, "does not fit"),
        (buffer, 0, 3, ValueError, "itemsize"),
        (buffer, 0, 8, ValueError, "whole"),
        (buffer.view(1, 4), 0, 4, ValueError, "aligned"),
        (buffer, 1.0, 4, TypeError, "integer"),
        (bytearray(4), 0, 1, TypeError, "not bytearray"),
    ]:
        with pytest.raises(error, match=message):
            memset_async(target, value, itemsize=itemsize)
    assert contents(buffer) == b"\1" * 12
