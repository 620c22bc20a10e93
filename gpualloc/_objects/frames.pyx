# `Stack.frame()`, and which open frame an allocation is inside.
#
# Frames of one thread do not nest in time: a task or a generator may be suspended inside one while other code runs. So
# a frame belongs to the context that opened it, of which each thread and each task has its own; a copy, such as a new
# task starts with, is another context. A frame that a generator or coroutine opened counts only while that is running.
#
# To keep the two apart, CPython's frame objects are "calls" here.

cdef tuple ENTERING = ("__enter__", "__aenter__", "enter_async_context")


cdef object generator_from(call):
    """The nearest call of a generator or coroutine, from `call` outwards; None if there is none."""
    while call is not None and not can_be_suspended(call):
        call = caller_of(call)
    return call


cdef bint is_entering(call) except -1:
    """Whether it is part of a context manager, as with `contextlib.contextmanager`, and opens frames for its user."""
    caller = caller_of(call)
    return call.f_code.co_name in ENTERING or (caller is not None and caller.f_code.co_name in ENTERING)


cdef object generator_of_with():
    """From an `__enter__`: the call of the generator or coroutine that can be suspended inside the block, or None."""
    generator = generator_from(current_call())
    while generator is not None and is_entering(generator):
        generator = generator_from(caller_of(generator))
    return generator


@cython.final
@cython.internal
cdef class Frame:
    """Drops, on leaving, the shares that `allocate` returned inside."""

    cdef OpenFrames frames
    cdef object context
    cdef object owner               # the call of a generator, or else the context
    cdef list shares                # weak, so that `del` inside a frame still frees; None unless open
    cdef Py_ssize_t prune_at

    def __cinit__(self, OpenFrames frames not None):
        self.frames = frames

    cdef int add(self, Buffer buffer) except -1:
        share = weakref.ref(buffer)
        if len(self.shares) >= self.prune_at:
            self.shares = [other for other in self.shares if other() is not None]
            self.prune_at = 2 * len(self.shares) + 64
        self.shares.append(share)
        return 0

    def __enter__(self):
        if self.shares is not None:
            raise RuntimeError("this frame is already open: call frame() again for another")
        generator = generator_of_with()
        if current_context() is None:
            PyContext_CopyCurrent()     # a thread gets its context on first use
        self.context = current_context()
        self.owner = self.context if generator is None else generator
        self.shares = []
        with cython.critical_section(self.frames):
            self.frames.by_owner.setdefault(id(self.owner), []).append(self)
            self.frames.in_generators += generator is not None

    def __exit__(self, *exception):
        cdef int status, first_status = 0
        cdef Buffer buffer
        cdef list siblings
        if self.shares is None:
            raise RuntimeError("this frame is not open")
        key = id(self.owner)
        with cython.critical_section(self.frames):
            siblings = [frame for frame in self.frames.by_owner.pop(key) if frame is not self]
            if siblings:
                self.frames.by_owner[key] = siblings
            self.frames.in_generators -= self.owner is not self.context
        shares, self.shares = self.shares, None
        self.owner = self.context = None
        for share in reversed(shares):
            buffer = share()
            if buffer is not None:
                buffer.drop(&status)
                first_status = first_status or status
        check_status(first_status)


cdef Frame innermost_of(OpenFrames frames, owner, context):
    cdef Frame frame
    with cython.critical_section(frames):
        siblings = frames.by_owner.get(id(owner))
        frame = (<list>siblings)[-1] if siblings else None
    return frame if frame is not None and frame.context is context else None


@cython.final
@cython.internal
cdef class OpenFrames:                  # of one Stack
    cdef dict by_owner                  # id of a generator's call or of a context -> its frames, outermost first
    cdef Py_ssize_t in_generators

    def __cinit__(self):
        self.by_owner = {}

    cdef int add(self, Buffer buffer) except -1:
        """To the frame that the running code is inside, if any."""
        cdef Frame frame
        if not self.by_owner:
            return 0
        context = current_context()
        generator = generator_from(current_call()) if self.in_generators else None
        while generator is not None:
            frame = innermost_of(self, generator, context)
            if frame is not None:
                return frame.add(buffer)
            generator = generator_from(caller_of(generator))
        frame = innermost_of(self, context, context)
        return 0 if frame is None else frame.add(buffer)
