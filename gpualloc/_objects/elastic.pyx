# Naming tags, sleeping, waking and spilling, as Python sees them.


cdef Space* space_named(PoolState* pool, name, bint makes) except? NULL:
    if not isinstance(name, str):
        raise TypeError(f"a tag is a string, not {type(name).__name__}")
    if not name or not name.isprintable():
        raise ValueError(f"a tag is a name of printable characters, not {name!r}")
    cdef bytes encoded = name.encode()
    cdef const char* text = encoded
    cdef Space* space = NULL
    with nogil:
        check_status(pool_find_tag(pool, text, makes, &space))
    return space


cdef Space* find_tag(PoolState* pool, name) except NULL:
    cdef Space* space = space_named(pool, name, False)
    if space == NULL:
        known = sorted([repr((<Space*><uintptr_t>tag).tag.name.decode()) for tag in tags_of(pool)])
        raise ValueError(f"the pool has no tag {name!r}: it has {', '.join(known) or 'none'}")
    return space


cdef int require_pages(PoolState* pool, str action) except -1:
    if pool.kind != DEVICE_MEMORY or not pool.backing.has_pages:
        raise ValueError(f"only a pool of device memory with the paged backing can {action}")
    return 0


cdef bytes find_tags(PoolState* pool, tuple names):
    """An array of their spaces, for a Choice."""
    return struct.pack(f"{len(names)}P", *[<size_t>find_tag(pool, name) for name in names])


cdef int check_journey(int status, str action) except -1:
    if status == INVALID_STREAM:
        raise RuntimeError(f"a pool cannot {action} while a graph is being captured")
    return check_status(status)


cdef str describe_exported(PoolState* pool):
    cdef Space* space
    parts = []
    for address in [<uintptr_t>&pool.space, *tags_of(pool)]:
        space = <Space*><uintptr_t>address
        if space.tag.exported_bytes > 0:
            where = "with no tag" if space.tag.name == NULL else f"of tag {space.tag.name.decode()!r}"
            parts.append(f"{format_size(space.tag.exported_bytes)} {where}")
    return ", ".join(parts)


cdef object put_to_sleep(PoolState* pool, tuple names, keep):
    cdef bint keeps_bytes = parse_flag("keep", keep)
    require_pages(pool, "sleep")
    lending.settle()
    cdef bytes spaces = find_tags(pool, names)
    cdef Choice choice = Choice(<Space**><char*>spaces, len(names))
    cdef size_t released = 0
    cdef int status
    with nogil:
        status = pool_sleep(pool, choice, keeps_bytes, &released)
    if status == INVALID_ARGUMENT:
        raise RuntimeError(f"memory cannot sleep while another process has it open: {describe_exported(pool)}")
    check_journey(status, "sleep")
    empty = [repr(name) for name in names if not space_has_pages_away(find_tag(pool, name))]
    if empty or pool.away.bytes == 0:
        where = f"under the tag {' or '.join(empty)}" if empty else "in the pool"
        warnings.warn(
            f"gpualloc found nothing to put to sleep {where}. Was the memory allocated elsewhere, or by a library "
            f"for which `install()` was refused or came too late?",
            RuntimeWarning,
        )
    return released


cdef int wake_up(pool, Internals internals, tuple names) except -1:
    cdef PoolState* engine = internals.engine
    require_pages(engine, "wake")
    cdef bytes spaces = find_tags(engine, names)
    cdef Choice choice = Choice(<Space**><char*>spaces, len(names))
    while True:
        with nogil:
            status = pool_wake(engine, choice)
        if status != OUT_OF_MEMORY or not internals.reclaim(pool, last_failure().nbytes):
            return check_journey(status, "wake")


cdef void warn_of_spill(size_t spilled, size_t allowed) noexcept with gil:
    warnings.warn(
        f"gpualloc has spilled {format_size(spilled)} to host memory, of the {format_size(allowed)} allowed, rather "
        f"than run out. Kernels on it are slow until it is freed, or `pool.wake()` brings it back. This is said once.",
        RuntimeWarning,
    )


cdef int set_spill(PoolState* pool, value) except -1:
    cdef size_t nbytes = 0 if value is None else parse_size(value, "spill", pool.context.total_bytes)
    if nbytes > 0:
        require_pages(pool, "spill")
        if not pool.context.has_host_pages:
            raise ValueError("the pool cannot spill: this driver cannot put host pages behind device addresses")
    with nogil:
        check_status(pool_set_spill(pool, nbytes, warn_of_spill))
