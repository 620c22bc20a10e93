"""The kernels that stamp and verify blocks, on each device."""

import ctypes
import functools

from kernels import CudaKernels, SimulatedKernels
from support import KIB, MIB


class SimulatedWork(SimulatedKernels):
    """Stamps both ends of a block, and a grid of addresses that it shares with any block that overlaps it."""

    END, GRID = 2 * KIB, 256 * KIB

    def __init__(self, device):
        super().__init__(device)
        self._on = functools.cache(device._wrap_stream)
        self._patterns = [bytes([byte]) * self.END for byte in range(256)]

    def _write(self, pattern, first, view):
        if len(view) <= self.END:
            view[:] = pattern[: len(view)]
        else:
            view[: self.END] = view[-self.END :] = pattern
            view[first :: self.GRID] = pattern[: len(range(first, len(view), self.GRID))]

    def _compare(self, byte, first, view):
        if len(view) <= self.END:
            found = view.tobytes()
        else:
            found = b"".join((view[: self.END], view[-self.END :], view[first :: self.GRID].tobytes()))
        if wrong := len(found) - found.count(byte):
            with self._lock:
                self._mismatches += wrong

    def fill(self, stream, span, byte):
        self._on(stream).launch(functools.partial(self._write, self._patterns[byte], -span.ptr % self.GRID), span)

    def fill_from_host(self, span, byte):
        view = memoryview((ctypes.c_char * span.nbytes).from_address(span.ptr)).cast("B")
        self._write(self._patterns[byte], -span.ptr % self.GRID, view)

    def verify(self, stream, span, byte):
        self._on(stream).launch(functools.partial(self._compare, byte, -span.ptr % self.GRID), span)

    def wait(self, stream, other):
        self._on(stream).wait_stream(other)


class SparseWork(SimulatedWork):
    """Stamps only the multiples of a power of two that grows with the block, and at least one byte in every page.

    The host pays for each 4 KiB that is ever written. Blocks' ends fall anywhere, so stamping those would in time make
    the whole simulated card real.
    """

    def fill(self, stream, span, byte):
        self._on(stream).launch(functools.partial(self._write_points, self._points(span), byte), span)

    def verify(self, stream, span, byte):
        self._on(stream).launch(functools.partial(self._compare_points, self._points(span), byte), span)

    @staticmethod
    def _points(span):
        stride = min(1 << span.nbytes.bit_length() >> 2, 2 * MIB) or 1
        return slice(-span.ptr % stride, None, stride)

    def _write_points(self, points, byte, view):
        view = view[points]
        view[:] = bytes((byte,)) * len(view)

    def _compare_points(self, points, byte, view):
        found = view[points].tobytes()
        self._mismatches += len(found) - found.count(byte)


class CudaWork(CudaKernels):
    """Stamps every byte."""

    def fill_from_host(self, span, byte):
        ctypes.memset(span.ptr, byte, span.nbytes)

    def wait(self, stream, other):
        event = self._call("cuEventCreate", 2)  # without timing
        self._call("cuEventRecord", event, other)
        self._call("cuStreamWaitEvent", stream, event, 0)
        self._call("cuEventDestroy", event)
