"""Device work for tests, with one interface on both devices. `kernels_for(device)` or the `kernels` fixture gives it.

A stream is a Stream or a raw handle (0 and 2 too). A buffer is anything with .ptr and .nbytes. No call here tells a
pool anything, keeps a buffer alive, or waits unless it says so.

    delay(stream, ms=50)            keeps the stream busy; simulated, until a wait needs it and all else has run
    fill(stream, buffer, byte)
    copy(stream, dst, src)
    verify(stream, buffer, byte)    counts the bytes that differ, when its turn comes
    mismatches()                    waits for the device, and returns that count
    read(stream, buffer)            waits for the stream, and returns the bytes
    synchronize(stream)
    with capture(stream) as graph   global mode; raises DriverError at the end if the capture was broken
        graph.launch(stream=None), graph.destroy(); destroying it inside the block abandons the capture
    create_stream(blocking=False), destroy_stream(handle)       raw handles
    private_context()               kernels on a new context, its .device; end it with their destroy_context()
"""

import contextlib
import ctypes
import functools
import threading
from typing import NamedTuple

from gpualloc._base.errors import DriverError
from gpualloc.devices import SimulatedDevice, current_device


class Span(NamedTuple):
    """Stands in for a buffer, also after that is freed."""

    ptr: int
    nbytes: int


def kernels_for(device):
    return SimulatedKernels(device) if isinstance(device, SimulatedDevice) else CudaKernels(device)


def handle_of(stream):
    """The legacy stream is 1, since cuda-bindings can be told to take 0 for the per-thread stream."""
    return (stream if isinstance(stream, int) else stream.__cuda_stream__()[1]) or 1


class SimulatedKernels:
    def __init__(self, device):
        self.device = device
        self._streams = {}
        self._mismatches = 0
        self._lock = threading.Lock()

    def _on(self, stream):
        return self.device._wrap_stream(handle_of(stream))

    def delay(self, stream, ms=50):
        self._on(stream)._delay()

    def fill(self, stream, buffer, byte):
        def kernel(view):
            if len(view):
                ctypes.memset(ctypes.byref(ctypes.c_char.from_buffer(view)), byte, len(view))

        self._on(stream).launch(kernel, buffer)

    def copy(self, stream, dst, src):
        assert dst.nbytes == src.nbytes

        def kernel(target, source):
            target[:] = source

        self._on(stream).launch(kernel, dst, src)

    def verify(self, stream, buffer, byte):
        def kernel(view):
            wrong = len(view) - view.tobytes().count(byte)
            with self._lock:
                self._mismatches += wrong

        self._on(stream).launch(kernel, buffer)

    def mismatches(self):
        self.device.synchronize()
        return self._mismatches

    def read(self, stream, buffer):
        result = []
        self._on(stream).launch(lambda view: result.append(view.tobytes()), buffer)
        self.synchronize(stream)
        return result[0]

    def synchronize(self, stream):
        self._on(stream).synchronize()

    def capture(self, stream):
        return self._on(stream).capture()

    def create_stream(self, blocking=False):
        stream = self.device.stream(blocking=blocking)
        self._streams[stream.handle] = stream
        return stream.handle

    def destroy_stream(self, handle):
        self._streams.pop(handle).close()

    def private_context(self):
        return SimulatedKernels(self.device._new_context())

    def destroy_context(self):
        self.device._destroy_context()


_SPIN_PTX = """
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .pred %again;
    .reg .u64 %now, %end;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %again, %now, %end;
    @%again bra WAIT;
    ret;
}
"""

# A loop over the bytes of `buffer`; BODY sees the byte's address in %at and its offset in %index.
_EACH_BYTE_PTX = """
.visible .entry NAME(.param .u64 buffer, .param .u64 nbytes, .param .u64 other, .param .u64 byte) {
    .reg .pred %done, %differs;
    .reg .u32 %block, %blocks, %thread, %threads, %value, %found;
    .reg .u64 %base, %size, %other, %index, %stride, %at, %wide;
    ld.param.u64 %base, [buffer];
    ld.param.u64 %size, [nbytes];
    ld.param.u64 %other, [other];
    ld.param.u64 %wide, [byte];
    cvt.u32.u64 %value, %wide;
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    mad.lo.u32 %thread, %block, %threads, %thread;
    cvt.u64.u32 %index, %thread;
    mul.wide.u32 %stride, %blocks, %threads;
NEXT:
    setp.ge.u64 %done, %index, %size;
    @%done bra END;
    add.u64 %at, %base, %index;
    BODY
    add.u64 %index, %index, %stride;
    bra NEXT;
END:
    ret;
}
"""

_BODIES = {
    "fill": "st.global.u8 [%at], %value;",
    "copy": "add.u64 %wide, %other, %index; ld.global.u8 %found, [%wide]; st.global.u8 [%at], %found;",
    "verify": "ld.global.u8 %found, [%at]; setp.ne.u32 %differs, %found, %value;"
    " @%differs red.global.add.u64 [%other], 1;",
}

PTX = ".version 7.0\n.target sm_70\n.address_size 64\n" + _SPIN_PTX
PTX += "".join(_EACH_BYTE_PTX.replace("NAME", name).replace("BODY", body) for name, body in _BODIES.items())


def cuda_call(name, *arguments):
    """Calls the driver in the current context; returns its one result, if it has any, or raises DriverError."""
    from cuda.bindings import driver

    code, *results = getattr(driver, name)(*arguments)
    if code:
        raise DriverError(int(code), name, code.name)
    return results[0] if results else None


def _launch(function, blocks, threads, stream, *arguments):
    values = (ctypes.c_uint64 * len(arguments))(*arguments)
    pointers = (ctypes.c_void_p * len(arguments))(*(ctypes.addressof(values) + 8 * i for i in range(len(arguments))))
    cuda_call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(pointers), 0)


@functools.cache
def _loaded_functions(device):
    """Each is launched once here, because a first launch may wait for the whole device."""
    with device:
        module = cuda_call("cuModuleLoadData", PTX.encode() + b"\0")
        functions = {name: cuda_call("cuModuleGetFunction", module, name.encode()) for name in ("spin", *_BODIES)}
        for function in functions.values():
            _launch(function, 1, 1, 0, 0, 0, 0, 0)
    return functions


class CudaKernels:
    def __init__(self, device, context=None):
        self.device = device
        self._context = context
        self._functions = _loaded_functions(device)
        self._counter = int(self._call("cuMemAlloc", 8))
        self._call("cuMemsetD8", self._counter, 0, 8)
        device.synchronize()

    def _call(self, name, *arguments):
        with self.device:
            return cuda_call(name, *arguments)

    def _each_byte(self, name, stream, buffer, other, byte):
        blocks = min(buffer.nbytes // 4096 + 1, 1024)
        with self.device:
            _launch(self._functions[name], blocks, 256, handle_of(stream), buffer.ptr, buffer.nbytes, other, byte)

    def delay(self, stream, ms=50):
        with self.device:
            _launch(self._functions["spin"], 1, 1, handle_of(stream), int(ms * 1e6))

    def fill(self, stream, buffer, byte):
        self._each_byte("fill", stream, buffer, 0, byte)

    def copy(self, stream, dst, src):
        assert dst.nbytes == src.nbytes
        self._each_byte("copy", stream, dst, src.ptr, 0)

    def verify(self, stream, buffer, byte):
        self._each_byte("verify", stream, buffer, self._counter, byte)

    def mismatches(self):
        self.device.synchronize()
        return int.from_bytes(self.read(0, Span(self._counter, 8)), "little")

    def read(self, stream, buffer):
        result = ctypes.create_string_buffer(buffer.nbytes)
        if buffer.nbytes:
            self._call("cuMemcpyAsync", ctypes.addressof(result), buffer.ptr, buffer.nbytes, handle_of(stream))
        self.synchronize(stream)
        return result.raw

    def synchronize(self, stream):
        self._call("cuStreamSynchronize", handle_of(stream))

    def capture(self, stream):
        return CudaGraph(self._call, handle_of(stream))

    def create_stream(self, blocking=False):
        return int(self._call("cuStreamCreate", 0 if blocking else 1))

    def destroy_stream(self, handle):
        self._call("cuStreamDestroy", handle)

    def private_context(self):
        from cuda.bindings import __version__ as version

        parameters = () if version.startswith("12.") else (None,)
        context = cuda_call("cuCtxCreate", *parameters, 0, self.device.ordinal)
        try:
            device = current_device()
        finally:
            cuda_call("cuCtxPopCurrent")
        return CudaKernels(device, context)

    def destroy_context(self):
        assert self._context is not None, "only a private context may be destroyed"
        self.device.synchronize()
        cuda_call("cuCtxDestroy", self._context)


class CudaGraph:
    def __init__(self, call, stream):
        self._call = call
        self._stream = stream
        self._capturing = False
        self._executable = None

    def __enter__(self):
        from cuda.bindings.driver import CUstreamCaptureMode

        self._call("cuStreamBeginCapture", self._stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        self._capturing = True
        return self

    def __exit__(self, exc_type, exc, traceback):
        if exc_type is not None:
            self.destroy()
        elif self._capturing:
            self._capturing = False
            graph = self._call("cuStreamEndCapture", self._stream)
            self._executable = self._call("cuGraphInstantiate", graph, 0)
            self._call("cuGraphDestroy", graph)

    def launch(self, stream=None):
        self._call("cuGraphLaunch", self._executable, self._stream if stream is None else handle_of(stream))

    def replay(self):
        self.launch()

    def destroy(self):
        """The driver runs the graph's destructors a little later, on a thread of its own."""
        executable, self._executable = self._executable, None
        if executable is not None:
            self._call("cuGraphExecDestroy", executable)
        if self._capturing:
            self._capturing = False
            with contextlib.suppress(DriverError):  # a broken capture gives no graph
                self._call("cuGraphDestroy", self._call("cuStreamEndCapture", self._stream))

    def __del__(self):
        with contextlib.suppress(DriverError):  # its context may be gone
            self.destroy()
