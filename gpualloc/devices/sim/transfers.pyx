# The simulated table's copies, fills, prefetches and advice.

cdef enum:
    STAGING_BYTES = 1024 * 1024     # a pageable source up to this size is copied aside, and the call does not wait
    SET_READ_MOSTLY = 1             # the values of CUmem_advise
    SET_PREFERRED_LOCATION = 3
    SET_ACCESSED_BY = 5
    UNSET_ACCESSED_BY = 6


cdef bint describe_operand(Card* card, uintptr_t address, size_t nbytes, bint written, Operand* out) noexcept nogil:
    """False if the driver would refuse the range: one that starts in memory it knows must end in the same."""
    cdef Region* region = region_at(&card.regions, address)
    out[0] = Operand(Span(address, address + nbytes), region == NULL)
    if region == NULL:
        return host_has(out.span)
    if nbytes > region.span.end - address:
        return False
    if region.kind == RESERVATION:
        return span_is_accessible(card, out.span)
    return region.writable or not written


cdef int copy_async(const Context* context, uintptr_t dst, uintptr_t src, size_t nbytes, void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef Operand target, source
    cdef int code = begin_stream_call(sim, "copy_async", 0, stream, &queue)
    if code != DRIVER_OK:
        return code
    if nbytes == 0:
        return end_call(sim, DRIVER_OK)
    if not (describe_operand(sim.card, dst, nbytes, True, &target)
            and describe_operand(sim.card, src, nbytes, False, &source)):
        return end_call(sim, DRIVER_INVALID_VALUE)
    cdef Operation* copy = operation_new(sim, COPY, 2)
    cdef bint waits = queue.capture == NULL and (target.pageable or source.pageable)
    if waits and not target.pageable and nbytes <= STAGING_BYTES:
        copy.staging = memcpy(zeroed(nbytes), <void*>src, nbytes)
        source.span = Span(<uintptr_t>copy.staging, <uintptr_t>copy.staging + nbytes)
        waits = False
    copy.operands[0] = target
    copy.operands[1] = source
    code = submit(queue, copy)
    if code != DRIVER_OK or not waits:
        return end_call(sim, code)
    run_until(sim, queue_end(queue))
    return end_blocking_call(sim, DRIVER_OK)


cdef int fill_async(const Context* context, uintptr_t dst, uint64_t value, size_t itemsize, size_t count,
                    void* stream) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef Operand target
    cdef int code = begin_stream_call(sim, "fill_async", 0, stream, &queue)
    if code != DRIVER_OK:
        return code
    if itemsize not in (1, 2, 4, 8) or dst % min(itemsize, <size_t>4) or count > SIZE_MAX // itemsize:
        return end_call(sim, DRIVER_INVALID_VALUE)
    if count == 0:
        return end_call(sim, DRIVER_OK)
    if not describe_operand(sim.card, dst, itemsize * count, True, &target) or target.pageable:
        return end_call(sim, DRIVER_INVALID_VALUE)
    cdef Operation* fill = operation_new(sim, FILL, 1)
    fill.operands[0] = target
    fill.value = value
    fill.itemsize = itemsize
    return end_call(sim, submit(queue, fill))


cdef int check_managed(const Context* context, uintptr_t address, size_t nbytes, int location) noexcept nogil:
    cdef Region* region = region_at(&sim_of(context).card.regions, address)
    if region == NULL or region.memory != MANAGED_MEMORY or nbytes == 0 or nbytes > region.span.end - address:
        return DRIVER_INVALID_VALUE
    return DRIVER_OK if location == HOST_LOCATION or location == context.ordinal else DRIVER_INVALID_DEVICE


cdef int prefetch_async(const Context* context, uintptr_t address, size_t nbytes, int location,
                        void* stream) noexcept nogil:
    """Only checks its arguments, as `advise` does: simulated memory has no place to move to."""
    cdef Sim* sim = sim_of(context)
    cdef Queue* queue
    cdef int code = begin_stream_call(sim, "prefetch_async", 0, stream, &queue)
    return code or end_call(sim, check_managed(context, address, nbytes, location) or check_usable(queue))


cdef int advise(const Context* context, uintptr_t address, size_t nbytes, int advice, int location) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "advise", 0)
    if code != DRIVER_OK:
        return code
    if not SET_READ_MOSTLY <= advice <= UNSET_ACCESSED_BY:
        return end_call(sim, DRIVER_INVALID_VALUE)
    if advice not in (SET_PREFERRED_LOCATION, SET_ACCESSED_BY, UNSET_ACCESSED_BY):  # the others ignore the location
        location = HOST_LOCATION
    return end_call(sim, check_managed(context, address, nbytes, location))
