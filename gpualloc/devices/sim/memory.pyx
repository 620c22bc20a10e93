# The simulated table's calls on allocations, pages and host registrations.

cdef int SPARSE = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE


cdef Region* region_starting(Card* card, RegionKind kind, uintptr_t address) noexcept nogil:
    cdef Region* region = region_at(&card.mappings if kind == MAPPING else &card.regions, address)
    return region if region != NULL and region.kind == kind and region.span.start == address else NULL


cdef int memory_info(const Context* context, size_t* free, size_t* total) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "memory_info", 0)
    if code != DRIVER_OK:
        return code
    total[0] = sim.card.total_bytes
    free[0] = sim.card.total_bytes - sim.card.used_bytes
    free[0] -= min(free[0], sim.card.hidden_free_bytes)
    return end_call(sim, DRIVER_OK)


cdef int allocate(const Context* context, MemoryKind kind, size_t nbytes, uintptr_t* address) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "allocate", MAPS | UNSAFE)
    if code != DRIVER_OK:
        return code
    if nbytes == 0 or kind == PAGEABLE_MEMORY:
        return end_call(sim, DRIVER_INVALID_VALUE)
    cdef size_t* used = &sim.card.pinned_bytes if kind == PINNED_MEMORY else &sim.card.used_bytes
    cdef size_t budget = sim.card.host_bytes if kind == PINNED_MEMORY else sim.card.total_bytes
    if nbytes > budget or used[0] + charged_bytes(kind, nbytes) > budget:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    cdef void* memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, SPARSE, -1, 0)
    if memory == MAP_FAILED:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    used[0] += charged_bytes(kind, nbytes)
    address[0] = region_add(sim, ALLOCATION, kind, <uintptr_t>memory, nbytes).span.start
    return end_call(sim, DRIVER_OK)


cdef int free_allocation(const Context* context, MemoryKind kind, uintptr_t address) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "free", MAPS | UNSAFE)
    if code != DRIVER_OK:
        return code
    run_all(sim)
    if sim.deadlocked:
        return end_blocking_call(sim, outcome(sim))
    cdef Region* region = region_starting(sim.card, ALLOCATION, address)
    if region == NULL or (region.memory == PINNED_MEMORY) != (kind == PINNED_MEMORY):
        sim.card.dead_handles += 1
        return end_blocking_call(sim, DRIVER_INVALID_VALUE)
    region_remove(sim.card, region)
    return end_blocking_call(sim, DRIVER_OK)


cdef int ipc_handle(const Context* context, uintptr_t address, char* handle) noexcept nogil:
    """Names the allocation, as the driver's does, though no other process can open it."""
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "ipc_handle", 0)
    if code != DRIVER_OK:
        return code
    cdef Region* region = region_at(&sim.card.regions, address)
    if region == NULL or region.kind != ALLOCATION or region.memory != DEVICE_MEMORY:
        return end_call(sim, DRIVER_INVALID_VALUE)
    memset(handle, 0, IPC_HANDLE_BYTES)
    memcpy(handle, &region.span, sizeof(Span))
    return end_call(sim, DRIVER_OK)


cdef int pointer_kind(const Context* context, uintptr_t address, MemoryKind* kind) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "pointer_kind", 0)
    if code != DRIVER_OK:
        return code
    cdef Region* region = region_at(&sim.card.regions, address)
    if region != NULL and region.kind == RESERVATION:
        region = region_at(&sim.card.mappings, address)
    kind[0] = PAGEABLE_MEMORY if region == NULL else region.memory
    if region != NULL and region.kind == MAPPING and region.page.is_on_host:
        kind[0] = PINNED_MEMORY
    return end_call(sim, DRIVER_OK)


cdef int begin_page_call(Sim* sim, const char* name, int rules, uintptr_t address, size_t nbytes) noexcept nogil:
    cdef int code = begin_call(sim, name, rules)
    if code != DRIVER_OK:
        return code
    if sim.card.granularity == 0:
        return end_call(sim, DRIVER_NOT_SUPPORTED)
    if address + nbytes <= address or address % GRANULARITY or nbytes % GRANULARITY:
        return end_call(sim, DRIVER_INVALID_VALUE)
    return DRIVER_OK


cdef int address_reserve(const Context* context, size_t nbytes, uintptr_t* address) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_page_call(sim, "address_reserve", MAPS, 0, nbytes)
    if code != DRIVER_OK:
        return code
    cdef char* padded = <char*>mmap(NULL, nbytes + GRANULARITY, PROT_NONE, SPARSE, -1, 0)
    if <void*>padded == MAP_FAILED:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    cdef size_t before = (GRANULARITY - <uintptr_t>padded % GRANULARITY) % GRANULARITY
    if before:
        munmap(padded, before)
    munmap(padded + before + nbytes, GRANULARITY - before)
    sim.card.reserved_bytes += nbytes
    address[0] = region_add(sim, RESERVATION, DEVICE_MEMORY, <uintptr_t>padded + before, nbytes).span.start
    return end_call(sim, DRIVER_OK)


cdef int address_free(const Context* context, uintptr_t address, size_t nbytes) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_page_call(sim, "address_free", OUTLIVES_CONTEXT | INFALLIBLE, address, nbytes)
    if code != DRIVER_OK:
        return code
    cdef Region* region = region_starting(sim.card, RESERVATION, address)
    if (region == NULL or region.span.end != address + nbytes
            or region_overlapping(&sim.card.mappings, address, address + nbytes) != NULL):
        return end_call(sim, DRIVER_INVALID_VALUE)
    region_remove(sim.card, region)
    return end_call(sim, DRIVER_OK)


cdef int create_page(Sim* sim, const char* name, bint is_on_host, size_t nbytes, uint64_t* handle) noexcept nogil:
    cdef Card* card = sim.card
    cdef int code = begin_page_call(sim, name, MAPS, 0, nbytes)
    if code != DRIVER_OK:
        return code
    if is_on_host and not card.has_host_pages:
        return end_call(sim, DRIVER_NOT_SUPPORTED)
    cdef size_t* used = &card.pinned_bytes if is_on_host else &card.used_bytes
    if nbytes > (card.host_bytes if is_on_host else card.total_bytes) - used[0]:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    cdef Page* page = <Page*>zeroed(sizeof(Page))
    page[0] = Page(0, nbytes, 1, is_on_host, False, 0, 0, False)
    used[0] += nbytes
    card.pages += 1
    handle[0] = handle_add(&card.page_handles, page)
    return end_call(sim, DRIVER_OK)


cdef int page_create(const Context* context, size_t nbytes, uint64_t* handle) noexcept nogil:
    return create_page(sim_of(context), "page_create", False, nbytes, handle)


cdef int host_page_create(const Context* context, size_t nbytes, uint64_t* handle) noexcept nogil:
    return create_page(sim_of(context), "host_page_create", True, nbytes, handle)


cdef size_t pinnable_bytes(const Context* context) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    if not lock_card(sim.card):
        return 0
    cdef size_t room = sim.card.host_bytes - sim.card.pinned_bytes
    end_call(sim, DRIVER_OK)
    return room


cdef int page_release(const Context* context, uint64_t handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "page_release", OUTLIVES_CONTEXT | MAPS)
    if code != DRIVER_OK:
        return code
    cdef Page* page = <Page*>handle_find(sim.card, &sim.card.page_handles, handle)
    if page == NULL:
        return end_call(sim, DRIVER_INVALID_VALUE)
    slots_remove(&sim.card.page_handles, <uint32_t>handle)
    page_drop(sim.card, page)
    return end_call(sim, DRIVER_OK)


cdef int page_map(const Context* context, uintptr_t address, size_t nbytes, uint64_t handle) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef Card* card = sim.card
    cdef int code = begin_page_call(sim, "page_map", MAPS, address, nbytes)
    if code != DRIVER_OK:
        return code
    cdef Page* page = <Page*>handle_find(card, &card.page_handles, handle)
    cdef Region* reservation = region_at(&card.regions, address)
    if (page == NULL or reservation == NULL or reservation.kind != RESERVATION
            or address + nbytes > reservation.span.end
            or region_overlapping(&card.mappings, address, address + nbytes) != NULL):
        return end_call(sim, DRIVER_INVALID_VALUE)
    if nbytes != page.nbytes:
        return end_call(sim, DRIVER_NOT_SUPPORTED)
    if page.is_spoiled:
        return end_call(sim, DRIVER_UNKNOWN)
    if not page_place(card, page) or MAP_FAILED == mmap(
        <void*>address, nbytes, PROT_NONE, MAP_SHARED | MAP_FIXED, page_file(card, page), page.offset
    ):
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    page.refs += 1
    cdef Region* mapping = region_add(sim, MAPPING, DEVICE_MEMORY, address, nbytes)
    mapping.page, mapping.unmappings = page, page.unmappings
    return end_call(sim, DRIVER_OK)


cdef bint is_whole_mappings(Card* card, uintptr_t address, uintptr_t end) noexcept nogil:
    cdef Region* mapping
    while address < end:
        mapping = region_starting(card, MAPPING, address)
        if mapping == NULL:
            return False
        address = mapping.span.end
    return address == end


cdef int page_unmap(const Context* context, uintptr_t address, size_t nbytes) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef uintptr_t end = address + nbytes
    cdef Region* mapping
    cdef int code = begin_page_call(sim, "page_unmap", OUTLIVES_CONTEXT | MAPS, address, nbytes)
    if code != DRIVER_OK:
        return code
    if not is_whole_mappings(sim.card, address, end):
        return end_call(sim, DRIVER_INVALID_VALUE)
    while address < end:
        mapping = region_at(&sim.card.mappings, address)
        address = mapping.span.end
        mapping.page.unmappings += 1
        region_remove(sim.card, mapping)
    return end_call(sim, DRIVER_OK)


cdef int set_access(const Context* context, uintptr_t address, size_t nbytes, int ordinal) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef uintptr_t end = address + nbytes
    cdef Region* mapping
    cdef int code = begin_page_call(sim, "set_access", MAPS, address, nbytes)
    if code != DRIVER_OK:
        return code
    if not is_whole_mappings(sim.card, address, end):
        return end_call(sim, DRIVER_INVALID_VALUE)
    if ordinal < 0 and ordinal != HOST_LOCATION:
        return end_call(sim, DRIVER_INVALID_DEVICE)
    if mprotect(<void*>address, nbytes, PROT_READ | PROT_WRITE) != 0:
        return end_call(sim, DRIVER_OUT_OF_MEMORY)
    while address < end:
        mapping = region_at(&sim.card.mappings, address)
        mapping.page.is_spoiled |= not mapping.readable and mapping.unmappings != mapping.page.unmappings
        if ordinal == context.ordinal:
            mapping.readable = mapping.writable = True
        elif ordinal != HOST_LOCATION:
            numbers_add(&mapping.peers, ordinal)
        address = mapping.span.end
    return end_call(sim, DRIVER_OK)


cdef int host_register(const Context* context, uintptr_t address, size_t nbytes, bint read_only) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "host_register", MAPS | UNSAFE)
    if code != DRIVER_OK:
        return code
    if not host_has(Span(address, address + nbytes)):
        return end_call(sim, DRIVER_INVALID_VALUE)
    cdef Region* known = region_overlapping(&sim.card.regions, address, address + nbytes)
    if known != NULL:
        return end_call(sim, DRIVER_ALREADY_REGISTERED if known.kind == REGISTRATION else DRIVER_INVALID_VALUE)
    region_add(sim, REGISTRATION, PINNED_MEMORY, address, nbytes).writable = not read_only
    return end_call(sim, DRIVER_OK)


cdef int host_unregister(const Context* context, uintptr_t address) noexcept nogil:
    cdef Sim* sim = sim_of(context)
    cdef int code = begin_call(sim, "host_unregister", MAPS | UNSAFE)
    if code != DRIVER_OK:
        return code
    run_all(sim)
    cdef Region* region = region_starting(sim.card, REGISTRATION, address)
    if region == NULL:
        return end_blocking_call(sim, DRIVER_NOT_REGISTERED)
    region_remove(sim.card, region)
    return end_blocking_call(sim, DRIVER_OK)
