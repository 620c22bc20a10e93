"""What a worker holds: blocks from Python or from C, and graphs."""

from typing import NamedTuple

from capsule import CBlock, c_api

from stress.lanes import Lane


class CBuffer:
    """A block from the C API, whose calls run without the GIL."""

    def __init__(self, run, nbytes, stream, on_stack):
        self.run, self.on_stack, self.block = run, on_stack, CBlock()
        if on_stack:
            self.status = c_api.stack_allocate(run.stack_handle, nbytes, stream, self.block)
        else:
            self.status = c_api.pool_allocate(run.pool_handle, nbytes, stream, self.block)
        self.ptr = self.block.ptr

    def record_stream(self, stream):
        c_api.check(c_api.pool_record_stream(self.run.pool_handle, self.block, stream))

    def free(self):
        if self.on_stack:
            c_api.check(c_api.stack_free(self.run.stack_handle, self.block))
        else:
            c_api.check(c_api.pool_free(self.run.pool_handle, self.block))


class Block:
    """`lanes` starts with its own, and keeps each borrowed one alive until the buffer has been freed."""

    __slots__ = ("buffer", "byte", "lanes", "span")

    def __init__(self, buffer, span, byte, lanes):
        self.buffer, self.span, self.byte, self.lanes = buffer, span, byte, lanes


class Graph(NamedTuple):
    executable: object
    lane: Lane
    survivors: list  # blocks that were allocated in its capture, and are still live
