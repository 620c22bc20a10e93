# Starts and ends recordings. It is compiled so that Ctrl-C, which strikes between bytecodes, cannot stop halfway.

# Pool -> its _Log. An entry keeps the pool alive, and outlives a Recording that its caller has dropped.
cdef dict logs = {}
cdef list site_watchers = []


cdef class _Log:
    cdef Pool pool
    cdef object path
    cdef bint with_sites
    cdef object owner               # gives the Recording, or None once nobody can close it
    cdef object finalizer

    cdef int start(self, int descriptor) except -1:
        cdef PoolState* engine = (<Internals>self.pool._state).engine
        cdef Recorder* recorder
        cdef bint has_started = False
        if is_forked(engine):
            check_status(FORKED)
        descriptor = os.dup(descriptor)
        with nogil:
            recorder = recorder_open(descriptor, self.with_sites,
                                     &engine.context if engine.kind == DEVICE_MEMORY else NULL,
                                     &engine.counters.reserved_bytes)
            if recorder != NULL:
                has_started = pool_start_recording(engine, recorder, self.with_sites)
                if not has_started:
                    recorder_close(recorder)
        if recorder == NULL:
            raise OSError(ENOMEM, os.strerror(ENOMEM))
        if not has_started:         # another thread came first
            raise RuntimeError("the pool is already recording")
        logs[self.pool] = self
        return 0

    cdef int end(self) except -1:
        cdef Pool pool = self.pool
        cdef Recorder* recorder
        cdef int error = 0
        if pool is None or logs.get(pool) is not self:
            return 0
        self.pool = None
        del logs[pool]
        cdef PoolState* engine = (<Internals>pool._state).engine
        with nogil:
            recorder = pool_stop_recording(engine)
            if recorder != NULL:    # in a forked child, the file is the parent's
                error = recorder_close(recorder)
        if self.finalizer is not None:
            self.finalizer.cancel()
        if self.with_sites:
            tell_watchers()
        if error:
            raise OSError(error, f"the recording is incomplete: {os.strerror(error)}", str(self.path))
        return 0

    def end_quietly(self):
        try:
            self.end()
        except OSError as error:
            print(f"gpualloc: {error}", file=sys.stderr)


cdef class Recording:
    """A recording under way, in the file `path`. It ends with `close`, the `with` block or the process."""

    cdef _Log log
    cdef object __weakref__

    def __init__(self, Pool pool not None, int descriptor, path, bint sites, bint is_held):
        """Unless `is_held`, a recording whose Recording is gone gives way to the next one.

        That is what Ctrl-C leaves if it comes between `pool.record()` and the start of its `with` block.
        """
        cdef _Log earlier = logs.get(pool)
        if earlier is not None and earlier.owner() is None:
            earlier.end_quietly()
        cdef _Log log = _Log()
        self.log = log
        log.pool, log.path, log.with_sites = pool, path, sites
        log.owner = (lambda: self) if is_held else weakref.ref(self)
        log.start(descriptor)
        try:
            # A child that multiprocessing forked leaves without running atexit's functions.
            util = sys.modules.get("multiprocessing.util")
            log.finalizer = util.Finalize(None, log.end_quietly, exitpriority=-1000) if util else None
            if sites:
                tell_watchers()
        except BaseException:
            log.end()
            raise

    @property
    def path(self):
        return self.log.path

    def close(self):
        """Writes what is buffered and closes the file. Raises OSError if any write failed."""
        self.log.end()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.log.end()

    def __repr__(self):
        return f"<gpualloc recording to {str(self.path)!r}{', closed' if self.log.pool is None else ''}>"


def watch_sites(watcher):
    """Tells `watcher` whether any recording wants sites: now, and whenever that may have changed."""
    site_watchers.append(watcher)
    tell_watchers()


cdef int tell_watchers() except -1:
    for watcher in site_watchers:
        watcher(any([(<_Log>log).with_sites for log in list(logs.values())]))
    return 0


@atexit.register
def _end_all():
    for log in list(logs.values()):
        log.end_quietly()
