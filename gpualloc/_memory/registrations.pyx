"""The calls of `host_register` that have not been undone."""

cimport cython

from collections import OrderedDict

from gpualloc._base.sizes import format_size
from gpualloc._memory.in_flight import release_finished
from gpualloc._memory.page_locks import lock_pages

# (address, nbytes) -> its registrations, oldest first. A plain dict finds its last key by passing the deleted ones.
cdef dict by_range = {}


@cython.final
@cython.auto_pickle(False)
cdef class Registration:
    """One `host_register`. It lasts until it is undone, whether or not this object is kept."""

    cdef tuple extent
    cdef list held                  # the host buffer and the claim, or empty; popping is atomic
    cdef object __weakref__

    def __cinit__(self, host):
        self.extent, self.held = (host.address, host.nbytes), []

    def _begin(self, device, host):
        release_finished()
        self.hold(host, lock_pages(device, host))

    cdef int hold(self, host, claim) except -1:
        peers = OrderedDict()
        with cython.critical_section(by_range):
            self.held.append((host, claim))
            by_range.setdefault(self.extent, peers)[self] = None
        return 0

    def _undo(self):
        """False if there was nothing to undo."""
        with cython.critical_section(by_range):
            if not self.held:
                return False
            host, claim = self.held.pop()
            del by_range[self.extent][self]
            if not by_range[self.extent]:
                del by_range[self.extent]
        try:
            release_finished()
            claim.release()
        except BaseException:
            self.hold(host, claim)
            raise
        return True

    def unregister(self):
        """Undoes it. Pages stay locked while another registration, or an unfinished copy, covers them."""
        if not self._undo():
            raise ValueError("this registration has been undone already")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._undo()

    def __repr__(self):
        address, nbytes = self.extent
        return f"<gpualloc.Registration of {format_size(nbytes)} at {address:#x}{'' if self.held else ', undone'}>"


def undo_latest(host):
    """False if no registration has exactly this range."""
    extent = host.address, host.nbytes
    while True:                     # another thread may undo the latest first
        with cython.critical_section(by_range):
            latest = next(reversed(by_range.get(extent, ())), None)
        if latest is None or latest._undo():
            return latest is not None
