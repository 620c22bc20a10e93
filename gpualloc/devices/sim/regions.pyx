# Which addresses the simulated card knows, and what happens to the host's memory when it forgets them.

ctypedef int (*Compare)(const void*, const void*) noexcept nogil

cdef extern from "<search.h>" nogil:
    void* tsearch(const void* key, void** tree, Compare)
    void* tfind(const void* key, void** tree, Compare)
    void* tdelete(const void* key, void** tree, Compare)

cdef extern from "<fcntl.h>" nogil:
    enum:
        FALLOC_FL_KEEP_SIZE
        FALLOC_FL_PUNCH_HOLE
    int fallocate(int file, int mode, off_t offset, off_t length)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef enum:
    SMALL_ALLOCATION_UNIT = 512


cdef inline Region* region_at(void** tree, uintptr_t address) noexcept nogil:
    return region_overlapping(tree, address, address + 1)


cdef inline bint span_is_accessible(Card* card, Span span) noexcept nogil:
    return span_is_open_to(card, span, card)


cdef int compare_spans(const void* left, const void* right) noexcept nogil:
    """Spans that overlap are equal."""
    if (<const Span*>left).end <= (<const Span*>right).start:
        return -1
    return (<const Span*>right).end <= (<const Span*>left).start


cdef Region* region_overlapping(void** tree, uintptr_t start, uintptr_t end) noexcept nogil:
    cdef Span key = Span(start, end)
    cdef Region** found = <Region**>tfind(&key, tree, compare_spans)
    return found[0] if found != NULL else NULL


cdef size_t charged_bytes(MemoryKind memory, size_t nbytes) noexcept nogil:
    """What a whole allocation takes from its budget."""
    if memory == PINNED_MEMORY:
        return round_up(nbytes, getpagesize())
    return round_up(nbytes, SMALL_ALLOCATION_UNIT if nbytes <= GRANULARITY // 2 else GRANULARITY)


cdef Region* region_add(Sim* sim, RegionKind kind, MemoryKind memory, uintptr_t start, size_t nbytes) noexcept nogil:
    cdef Card* card = sim.card
    cdef Region* stale = NULL if kind == MAPPING else region_overlapping(&card.regions, start, start + nbytes)
    while stale != NULL:  # a registration whose owner unmapped it: the host has given these addresses out again
        region_remove(card, stale)
        stale = region_overlapping(&card.regions, start, start + nbytes)
    cdef Region* region = <Region*>zeroed(sizeof(Region))
    region.span = Span(start, start + nbytes)
    region.kind = kind
    region.memory = memory
    if kind == ALLOCATION or kind == REGISTRATION:
        region.owner = sim
        region.readable = region.writable = True
    if tsearch(region, &card.mappings if kind == MAPPING else &card.regions, compare_spans) == NULL:
        abort()  # no host memory for a tree node
    card.region_counts[<int>kind] += 1
    return region


cdef bint fault_running_work(Card* card, Span span) noexcept nogil:
    """Whether work that another thread is running touches `span`. If so, its context has faulted."""
    cdef bint touched = False
    cdef Queue* queue = card.busy
    cdef Operation* operation
    cdef size_t index
    while queue != NULL:
        if queue.running:
            operation = queue.head.operation
            for index in range(operation.operand_count):
                if compare_spans(&operation.operands[index].span, &span) == 0:
                    queue.sim.faulted = touched = True
        queue = queue.next_busy
    return touched


cdef void region_remove(Card* card, Region* region) noexcept nogil:
    cdef void* start = <void*>region.span.start
    cdef size_t nbytes = region.span.end - region.span.start
    # Work that is running has passed its check, so it gets harmless memory to finish on, at the price of a leak.
    # What another card's work touches cannot be seen from here.
    cdef bint in_use = fault_running_work(card, region.span) or atomic_add(&visitors, 0) > 0
    if region.kind == MAPPING:
        mmap(start, nbytes, PROT_READ | PROT_WRITE if in_use else PROT_NONE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
        page_drop(card, region.page)
    elif region.kind != REGISTRATION:
        if not in_use:
            munmap(start, nbytes)
        if region.kind == RESERVATION:
            card.reserved_bytes -= nbytes
        elif region.memory == PINNED_MEMORY:
            card.pinned_bytes -= charged_bytes(region.memory, nbytes)
        else:
            card.used_bytes -= charged_bytes(region.memory, nbytes)
    card.region_counts[<int>region.kind] -= 1
    tdelete(region, &card.mappings if region.kind == MAPPING else &card.regions, compare_spans)
    free(region.peers.items)
    free(region)


cdef void regions_remove_owned(Card* card, void** tree, Sim* owner, uintptr_t start, uintptr_t end) noexcept nogil:
    """Mappings and reservations have no owner."""
    cdef Region* region = region_overlapping(tree, start, end) if start < end else NULL
    if region == NULL:
        return
    cdef Span span = region.span
    if region.owner == owner:
        region_remove(card, region)
    regions_remove_owned(card, tree, owner, start, span.start)
    regions_remove_owned(card, tree, owner, span.end, end)


cdef bint page_place(Card* card, Page* page) noexcept nogil:
    """Gives it an offset; False if the file is full. As late as it can be, since a page may be far larger than anything
    that can be mapped."""
    if page.offset == 0 and page.nbytes <= FILE_BYTES - card.file_used:
        page.offset = card.file_used
        card.file_used += page.nbytes  # offsets are never used again: the file is sparse, and has exbibytes of them
    return page.offset != 0


cdef int page_file(Card* card, Page* page) noexcept nogil:
    return page.foreign_file - 1 if page.foreign_file else card.file


cdef void page_drop(Card* card, Page* page) noexcept nogil:
    page.refs -= 1
    if page.refs == 0:
        if page.offset != 0 and not page.is_shared:
            fallocate(card.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, page.offset, page.nbytes)
        if page.foreign_file:
            close(page_file(card, page))
        elif page.is_on_host:
            card.pinned_bytes -= page.nbytes
        else:
            card.used_bytes -= page.nbytes
        card.pages -= 1
        free(page)


cdef bint region_is_open_to(const Card* card, const Region* region, const Card* user) noexcept nogil:
    if user == card or region.memory != DEVICE_MEMORY:
        return region.readable
    if region.kind == MAPPING and user.ordinal != card.ordinal:
        return numbers_have(&region.peers, user.ordinal)
    return region.readable and numbers_have(&card.peers, user.serial)


cdef bint span_is_open_to(Card* card, Span span, const Card* user) noexcept nogil:
    cdef Region* region
    while span.start < span.end:
        region = region_at(&card.mappings, span.start)
        if region == NULL:
            region = region_at(&card.regions, span.start)
        if region == NULL or not region_is_open_to(card, region, user):
            return False
        span.start = region.span.end
    return True


cdef bint host_has(Span span) noexcept nogil:
    """Whether the process has all of these addresses mapped."""
    cdef uintptr_t start = span.start - span.start % getpagesize()
    return span.start < span.end and msync(<void*>start, span.end - start, MS_ASYNC) == 0
