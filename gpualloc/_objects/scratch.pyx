# One weakly held workspace for each thread, pool, stream and tag.


class _ThreadState(threading.local):
    def __init__(self):
        self.workspaces = {}        # of WeakBuffers. A live one keeps the pool's id, which is in its key, taken
        self.prune_at = 0


cdef object this_thread = _ThreadState()


cdef object queue_of(Internals internals, void* stream):
    """What orders the work queued on `stream` now: no other stream or graph has the same. None if it is unusable."""
    cdef const Context* context = &internals.device.context
    cdef CaptureStatus capture = NOT_CAPTURING
    cdef uint64_t number = 0
    cdef Scope scope
    if is_legacy(stream):
        return "legacy" if context.driver.is_alive(context) else None
    if context.driver.enter(context, &scope) != DRIVER_OK:
        return None
    cdef int code = context.driver.stream_capture_status(context, stream, &capture)
    if code == DRIVER_OK and capture == NOT_CAPTURING:
        code = context.driver.stream_id(context, stream, &number)   # unlike the handle, it is never reused
    elif code == DRIVER_OK:
        code = context.driver.capture_id(context, stream, &number)
    context.driver.leave(context, &scope)
    if code != DRIVER_OK:
        return None
    if capture == CAPTURING:
        return number, <uintptr_t>stream
    return number


def scratch(nbytes, stream=None, pool=None):
    """A share of this thread's workspace for `stream`. Nested callers get the same bytes.

    The workspace is replaced when it is too small, and goes back to the pool with its last share.
    """
    pool = pool_or_default(pool)
    cdef Internals internals = <Internals>(<Pool>pool)._state
    size = PyNumber_Index(nbytes) if PyIndex_Check(nbytes) else 0
    if size <= 0 or internals is None or is_forked(internals.engine):
        return pool.allocate(nbytes, stream)    # a null buffer, or the error
    cdef StreamRef ref = resolve_stream(internals.streams, stream)
    queue = queue_of(internals, ref.handle)
    if queue is None:
        return pool.allocate(size, stream)

    cdef dict workspaces = this_thread.workspaces
    cdef Space* space = &internals.engine.space
    if has_flag(internals.engine, HAS_ROUTES):
        with nogil:
            space = pool_space_of_caller(internals.engine)
    key = id(pool), queue, space.number, space.tag.sleeps       # one from before a sleep may have no pages
    known = workspaces.get(key)
    cdef Buffer workspace = None if known is None else known.lock()
    if workspace is not None and size <= workspace.block.nbytes:
        return workspace.view(0, size)
    workspace = pool.allocate(size, stream)
    if len(workspaces) >= this_thread.prune_at:     # only when they have doubled, so that the cost for each is constant
        for other, reference in list(workspaces.items()):
            if reference.lock() is None:
                workspaces.pop(other, None)
        this_thread.prune_at = 2 * len(workspaces) + 16
    workspaces[key] = workspace.weak()
    return workspace
