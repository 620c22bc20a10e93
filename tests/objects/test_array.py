"""Array and its three protocols, as far as NumPy and ctypes can consume them."""

import ctypes
import pickle
import threading

import numpy
import pytest
from support import KIB

from gpualloc import Array, Pool, memset_async


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes calls it without the GIL


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", ctypes.c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


def consume(capsule, layout):
    name = b"dltensor" if layout is Legacy else b"dltensor_versioned"
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    signature(("PyCapsule_SetName", ctypes.pythonapi))(capsule, USED[name])
    return layout.from_address(address)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), 5, [2, 3, 4], numpy.array([2, 2])], ids=str)
@pytest.mark.parametrize("dtype", ["?", "i1", numpy.uint16, "f2", float, "c8"], ids=str)
def test_an_array_describes_itself_as_numpy_would(device, shape, dtype):
    array, model = Pool(device, kind="pinned").empty(shape, dtype), numpy.empty(shape, dtype)
    interface = array.__cuda_array_interface__
    assert (interface["version"], interface["shape"], interface["typestr"]) == (3, model.shape, model.dtype.str)
    assert interface["data"] == (array.buffer.ptr, False)
    assert (interface["strides"], interface["stream"]) == (None, 1)
    for found in (array, numpy.asarray(array), numpy.from_dlpack(array)):
        assert (found.shape, found.dtype, found.nbytes) == (model.shape, model.dtype, model.nbytes)


@pytest.mark.parametrize("kind", ["pinned", "managed"])
@pytest.mark.parametrize("take", [numpy.asarray, numpy.from_dlpack])
def test_numpy_sees_finished_work_and_holds_its_own_share(device, kernels, kind, take):
    pool, stream = Pool(device, kind=kind), device.stream()
    array = pool.empty((4, 8), "u1", stream)
    kernels.delay(stream)
    kernels.fill(stream, array, 6)
    view = take(array)
    assert (view == 6).all()
    assert view.ctypes.data == array.ptr
    array.buffer.free()
    assert pool.stats().live_bytes == 32
    del view
    assert pool.stats().live_bytes == 0


def test_numpy_copies_converts_and_takes_records(sim):
    array = Pool(sim, kind="pinned").empty(3, [("a", "u1"), ("b", "f8")])
    numpy.asarray(array)["b"] = 1.5
    assert numpy.array(array).ctypes.data != array.ptr
    assert numpy.array(array)["b"].tolist() == [1.5] * 3
    assert numpy.asarray(array.buffer.as_array("u1"), "f4").dtype == "f4"
    with pytest.raises(BufferError, match="cannot describe"):
        array.__dlpack__()


def test_the_host_is_refused_device_memory(device):
    array = Pool(device).empty(4, "f4")
    with pytest.raises(TypeError, match="cannot view device memory"):
        numpy.asarray(array)
    with pytest.raises(BufferError, match="cannot be exported"):
        array.__dlpack__(dl_device=(1, 0))


@pytest.mark.parametrize(("layout", "version"), [(Legacy, None), (Legacy, (0, 8)), (Versioned, (1, 3))])
@pytest.mark.parametrize(("dtype", "item"), [("i4", (0, 32, 1)), ("bfloat16", (4, 16, 1))])
def test_a_capsule_holds_the_memory_until_its_deleter_runs(device, layout, version, dtype, item):
    pool = Pool(device)
    array = pool.empty((2, 3), dtype)
    assert array.dtype == dtype
    array.__dlpack__(max_version=version)  # never consumed
    managed = consume(array.__dlpack__(max_version=version), layout)
    tensor = managed.tensor
    assert (tensor.data, tensor.byte_offset, tuple(tensor.device)) == (array.ptr, 0, (2, device.ordinal))
    assert (tensor.ndim, tensor.shape[:2], tensor.strides[:2]) == (2, [2, 3], [3, 1])
    assert (tensor.code, tensor.bits, tensor.lanes) == item
    assert layout is Legacy or (managed.version[:], managed.flags) == ([1, 0], 0)
    del array
    assert pool.stats().live_blocks == 1
    thread = threading.Thread(target=managed.deleter, args=(ctypes.addressof(managed),))
    thread.start()
    thread.join()
    assert pool.stats().live_blocks == 0


@pytest.mark.parametrize(
    ("kind", "announced", "asked", "given"),
    [
        ("pinned", 3, None, 1),
        ("pinned", 3, 3, 3),
        ("managed", 13, None, 13),
        ("managed", 13, 1, 1),
        ("managed", 13, 2, 2),
    ],
)
def test_host_visible_memory_is_exported_to_any_device_that_can_reach_it(sim, kind, announced, asked, given):
    array = Pool(sim, kind=kind).empty(4, "u1")
    managed = consume(array.__dlpack__(dl_device=asked and (asked, 0)), Legacy)
    assert (array.__dlpack_device__(), managed.tensor.device[:]) == ((announced, 0), [given, 0])
    managed.deleter(ctypes.addressof(managed))


def test_dlpack_copies_on_request(device, kernels):
    array = Pool(device).empty(KIB, "u1", device.stream())
    memset_async(array, 3)
    managed = consume(array.__dlpack__(max_version=(1, 0), copy=True), Versioned)
    assert managed.flags == 2
    assert managed.tensor.data != array.ptr
    assert kernels.read(0, type("Copy", (), {"ptr": managed.tensor.data, "nbytes": KIB})) == b"\3" * KIB
    managed.deleter(ctypes.addressof(managed))


@pytest.mark.parametrize("consumer", [None, 1, 2, "own handle"])
def test_the_consumers_stream_waits_and_may_then_be_destroyed(device, kernels, consumer):
    pool, producer = Pool(device), device.stream()
    array, handle = pool.empty(KIB, "u1", producer), kernels.create_stream()
    consumer = handle if consumer == "own handle" else consumer
    kernels.delay(producer)
    kernels.fill(producer, array, 4)
    capsule = array.__dlpack__(stream=consumer)
    assert kernels.read(consumer or 0, array) == b"\4" * KIB
    kernels.destroy_stream(handle)
    del array, capsule
    assert pool.trim() > 0


def test_a_consumer_can_ask_for_no_wait(sim):
    array = Pool(sim).empty(4, "u1", sim.stream())
    array.__dlpack__(stream=-1)
    assert sim._counts()["stream_wait_event"] == 0


@pytest.mark.parametrize("export", [Array.__dlpack__, lambda array: array.__cuda_array_interface__])
def test_reuse_is_ordered_after_a_consumer_on_the_legacy_stream(device, kernels, export):
    pool, producer = Pool(device), device.stream()
    array = pool.empty(KIB, "u1", producer)
    array.buffer.copy_from(b"\4" * KIB)
    export(array)
    kernels.delay(0)
    kernels.verify(0, array, 4)
    del array
    successor = pool.allocate(KIB, producer)
    kernels.fill(producer, successor, 9)
    producer.synchronize()
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("blocking", [False, True])
def test_exporting_leaves_a_capture_valid(device, kernels, blocking):
    pool, stream = Pool(device), device.stream(blocking=blocking)
    earlier, elsewhere = pool.empty(8, "u1"), pool.empty(8, "u1", device.stream())
    with kernels.capture(stream) as graph:
        for array in (earlier, elsewhere, pool.empty(8, "u1", stream)):
            array.__dlpack__(stream=stream.handle)
            assert array.__cuda_array_interface__["shape"] == (8,)
            kernels.fill(stream, array, 2)
        with pytest.raises(BufferError, match="capturing"):
            array.__dlpack__(stream=elsewhere.buffer.stream.handle)
    graph.launch()
    assert kernels.read(stream, array) == b"\2" * 8


def test_as_array_is_another_share_of_the_start(device):
    buffer = Pool(device).allocate(24)
    whole, part = buffer.as_array("f8"), buffer.as_array("u2", (2, 2))
    address = buffer.ptr
    buffer.free()
    assert (whole.shape, whole.ptr, part.nbytes, part.ptr) == ((3,), address, 8, address)
    assert "(2, 2) of uint16" in repr(part)


def test_bad_arrays_are_refused(sim):
    pool = Pool(sim)
    buffer, freed = pool.allocate(10), pool.empty(1, "u1")
    freed.buffer.free()
    for call, error, message in [
        (lambda: pool.empty((-1, -1), "u1"), ValueError, "negative"),
        (lambda: pool.empty(1.5, "u1"), TypeError, "a shape is"),
        (lambda: pool.empty((0, 2**64), "u1"), OverflowError, "too many"),
        (lambda: pool.empty(1, object), TypeError, "plain bytes"),
        (lambda: pool.empty(1, None), TypeError, "None"),
        (lambda: pool.empty(1, "float17"), TypeError, "not understood"),
        (lambda: buffer.as_array("f4"), ValueError, "whole number"),
        (lambda: buffer.as_array("f4", 3), ValueError, "needs 12 bytes"),
        (lambda: buffer.view(2).as_array("f4"), ValueError, "multiple of 4"),
        (lambda: buffer.as_array(">u2").__dlpack__(), BufferError, "cannot describe"),
        (lambda: buffer.as_array("bfloat16").__cuda_array_interface__, AttributeError, "use DLPack"),
        (lambda: buffer.as_array("u1").__dlpack__(stream=-2), ValueError, "stream"),
        (lambda: pickle.dumps(buffer.as_array("u1")), TypeError, "pickled"),
        (freed.__dlpack__, ValueError, "freed"),
        (Array, TypeError, "comes from"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.skipif(numpy.lib.NumpyVersion(numpy.__version__) < "2.1.0", reason="from_dlpack takes no device yet")
@pytest.mark.parametrize("kind", ["device", "pinned", "managed"])
@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 4)])
def test_numpy_gets_any_array_on_the_cpu_after_its_streams_work(device, kernels, kind, copy, shape):
    stream = device.stream()
    array = Pool(device, kind=kind).empty(shape, "u2", stream)
    kernels.delay(stream)
    memset_async(array, 0x0102, itemsize=2)
    host = numpy.from_dlpack(array, device="cpu", copy=copy)
    assert (host.shape, host.dtype, (host == 0x0102).all()) == (shape, "u2", True)
    if host.size:
        assert (host.ctypes.data == array.ptr) == (kind != "device" and not copy)


@pytest.mark.parametrize("dtype", ["u2", "bfloat16"])
def test_a_copy_for_the_cpu_says_so_and_holds_no_device_memory(device, dtype):
    pool = Pool(device)
    array = pool.empty(3, dtype)
    array.buffer.copy_from(b"abcdef")
    with pytest.raises(BufferError, match="without copy=True"):
        array.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=False)
    managed = consume(array.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=True), Versioned)
    legacy = consume(array.__dlpack__(dl_device=(1, 0), copy=True), Legacy)
    del array
    assert (managed.flags, pool.stats().live_blocks) == (2, 0)
    for each in (managed, legacy):
        assert (each.tensor.device[:], each.tensor.data % 256) == ([1, 0], 0)
        assert ctypes.string_at(each.tensor.data, 6) == b"abcdef"
        each.deleter(ctypes.addressof(each))


def test_a_copy_for_the_cpu_is_refused_in_a_capture_which_stays_valid(device, kernels):
    stream = device.stream()
    array = Pool(device).empty(8, "u1", stream)
    with kernels.capture(stream) as graph:
        memset_async(array, 5)
        with pytest.raises(BufferError, match="captures a graph"):
            array.__dlpack__(dl_device=(1, 0), copy=True)
    graph.launch()
    assert array.buffer.copy_to(bytearray(8)) == b"\5" * 8


def test_a_capsule_describes_shapes_past_32_bits_and_past_numpys_dimensions(sim):
    pool = Pool(sim)
    for shape, first_stride in [((1, 2**32 + 1), 2**32 + 1), ((0, 2**63 - 1), 2**63 - 1), ((1,) * 70_000, 1)]:
        managed = consume(pool.empty(shape, "u1").__dlpack__(), Legacy)
        assert (managed.tensor.shape[: managed.tensor.ndim], managed.tensor.strides[0]) == (list(shape), first_stride)
        managed.deleter(ctypes.addressof(managed))
    for shape, dtype in [((0, 2**63), "u1"), (2**62, "f8")]:
        with pytest.raises(OverflowError):
            pool.empty(shape, dtype)
    with pytest.raises(BufferError, match="cannot be exported"):
        pool.empty(1, "u1").__dlpack__(dl_device=(2, 2**32))


def test_the_widest_item_fits_a_capsule(sim):
    managed = consume(Pool(sim).empty(1, "c16").__dlpack__(), Legacy)
    assert (managed.tensor.code, managed.tensor.bits) == (5, 128)
    managed.deleter(ctypes.addressof(managed))
    with pytest.raises(BufferError, match="cannot describe"):
        Pool(sim).empty(1, "clongdouble").__dlpack__()
