# Simulated pages between processes. A page's descriptor is the card's file, opened anew and set to that page.


cdef int reopen(int file) noexcept nogil:
    """Unlike a duplicate, it has a position of its own."""
    cdef char[32] path
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file)
    return open(path, O_RDWR | O_CLOEXEC)


cdef int page_export(const Context* context, uint64_t handle, int* descriptor) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "page_export", 0)
    if code != DRIVER_OK:
        return code
    cdef Page* page = <Page*>handle_find(sim.card, &sim.card.page_handles, handle)
    if page == NULL or page.is_on_host:
        return end_call(sim, DRIVER_INVALID_VALUE)
    descriptor[0] = reopen(page_file(sim.card, page)) if page_place(sim.card, page) else -1
    if descriptor[0] < 0:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    lseek(descriptor[0], page.offset, SEEK_SET)
    page.is_shared = True
    return end_call(sim, DRIVER_OK)


cdef int page_import(const Context* context, int descriptor, size_t nbytes, uint64_t* handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "page_import", 0)
    if code != DRIVER_OK:
        return code
    cdef long offset = lseek(descriptor, 0, SEEK_CUR)
    cdef int file = reopen(descriptor) if offset > 0 else -1
    if file < 0:
        return end_call(sim, DRIVER_INVALID_VALUE)
    cdef Page* page = <Page*>zeroed(sizeof(Page))
    page[0] = Page(offset, nbytes, 1, False, True, file + 1, 0, False)
    sim.card.pages += 1
    handle[0] = handle_add(&sim.card.page_handles, page)
    return end_call(sim, DRIVER_OK)
