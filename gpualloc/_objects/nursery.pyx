# An exact-size cache for each context.

cdef size_t DEFAULT_SHARE_OF_CARD = 8


cdef class Nursery:
    """A cache of whole driver allocations, by context and exact size.

    `limit` bounds the idle bytes that it keeps in each context: by default, an eighth of the card.
    """

    cdef dict pools                 # by context id, which unlike a context's address is never reused
    cdef readonly object limit
    cdef object __weakref__

    def __cinit__(self):
        self.pools = {}

    def __init__(self, limit=None):
        if limit is not None:
            parse_size(limit, "limit", 0)   # only to refuse a bad one: each card gives a percentage its own meaning
        self.limit = limit

    def __del__(self):
        if is_exiting():
            return
        for pool in self.usable_pools():
            pool._cap_idle(0)       # buffers keep their pool alive, and nobody is left to reuse what they free
        try:
            self.flush()
        except DriverError:         # the pool tries again when it ends
            pass

    def allocate(self, nbytes, stream=None, *, device=None):
        """A Buffer with a driver allocation of its own, in the context of `device` or else the current one."""
        cdef BaseDevice owner = resolve_device(device)
        pool = self.pools.get(owner.context.id)
        if pool is None:
            pool = self.open_pool(owner)
        return pool.allocate(nbytes, stream)

    def flush(self):
        """Frees every idle allocation, under the context that owns it, and returns the bytes released."""
        released, first_error = 0, None
        for pool in self.usable_pools():
            try:
                # Not `pool.trim()`: that runs Python code, where a Ctrl-C would be raised, and lost inside `__del__`.
                released += internals_of(pool).trim(0)
            except DriverError as error:    # one failing context must not keep the others' memory
                first_error = first_error or error
        if first_error is not None:
            raise first_error
        return released

    cdef object open_pool(self, BaseDevice device):
        cdef size_t total = device.context.total_bytes
        self.usable_pools()
        pool = Pool(device, backing="exact")
        if not pool._is_usable():   # its `allocate` says why
            return pool
        pool._cap_idle(total // DEFAULT_SHARE_OF_CARD if self.limit is None else parse_size(self.limit, "limit", total))
        return self.pools.setdefault(device.context.id, pool)

    cdef list usable_pools(self):
        """Also drops the pools whose context has been destroyed."""
        for context_id, pool in self.pools.copy().items():
            if not pool._is_usable():
                self.pools.pop(context_id, None)
        return list(self.pools.values())

    def __repr__(self):
        stats = [pool.stats() for pool in self.usable_pools()]
        live, reserved = sum([each.live_bytes for each in stats]), sum([each.reserved_bytes for each in stats])
        sizes = f"{format_size(live)} live, {format_size(reserved)} reserved"
        return f"<gpualloc.Nursery of {len(stats)} context(s): {sizes}>"
