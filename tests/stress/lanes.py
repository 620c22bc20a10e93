"""Streams of each kind that a pool tells apart."""

from capsule import c_api

LEGACY, PER_THREAD = 0, 2


class Lane:
    """A stream: `name` is what the pool is given, and `handle` what work is queued on."""

    def __init__(self, name, handle, can_capture=False):
        self.name, self.handle, self.can_capture = name, handle, can_capture
        self.is_raw = isinstance(name, int)

    def retire(self):
        pass


class HeldLane(Lane):
    """A Stream object. Once it is closed, only the buffers that were used on it keep its handle valid."""

    def __init__(self, run, blocking):
        stream = run.device.stream(blocking=blocking)
        super().__init__(stream, stream.handle, not blocking)

    def retire(self):
        self.name.close()


class BorrowedLane(Lane):
    """A raw handle, destroyed the moment that its last block has been freed."""

    def __init__(self, run, blocking):
        self.run = run
        handle = run.work.create_stream(blocking)
        super().__init__(handle, handle, not blocking)

    def __del__(self):
        self.run.work.destroy_stream(self.handle)


class AttachedLane(BorrowedLane):
    def __init__(self, run, blocking):
        super().__init__(run, blocking)
        c_api.check(c_api.pool_attach_stream(run.pool_handle, self.handle))

    def __del__(self):
        c_api.check(c_api.pool_detach_stream(self.run.pool_handle, self.handle))
        super().__del__()
