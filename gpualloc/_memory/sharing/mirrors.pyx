# Where a borrower maps a lender's pages: in *mirrors* of the lender's addresses, so that neighbours share them.
#
# Fetching a page takes half a millisecond, and libraries open the same ones again and again. So theirs stay mapped
# until the lender recalls them or ends. That costs no memory: the lender has them anyway. The callers hold
# `mirrors_mutex`, and have entered the context if it lives.

cdef size_t MIRROR_MARGIN = <size_t>4 << 30     # of addresses, on either side of the first range that is opened there

cdef struct Page:
    uint64_t serial                 # 0 once it is to be dropped
    uint64_t handle
    uintptr_t address               # the lender's
    size_t size
    bint is_mapped

cdef struct Granule:
    Page* page
    Opening* openings               # that start here, the latest first
    size_t users                    # all that have some of it

cdef struct Mirror:
    uintptr_t start                 # the lender's
    size_t size
    uintptr_t base                  # ours
    size_t unit
    Granule* granules
    size_t contents                 # its pages and openings
    Mirror* next

cdef struct Lender:                 # another process, as one context of this one sees it
    uint64_t name
    Context context
    unsigned forks
    Mirror* mirrors                 # the oldest first, so that a range opens where it did before
    size_t users                    # its openings, from the start of each to its end
    Opening* closing                # those whose end has to be tried again
    bint is_gone
    bint needs_sweep
    bint may_miss_recalls           # the latest was not waited for, so the socket may have been full since
    Lender* next
    Channel recalls
    pthread_mutex_t asking          # guards the rest, and is taken before `mirrors_mutex`
    Channel questions
    uint64_t loans

cdef struct Opening:
    uintptr_t address               # ours
    size_t nbytes
    Lender* lender
    uint64_t loan                   # 0 once the lender has been told of its end
    uint64_t key                    # its handle's
    uint64_t serial
    bint is_usable                  # from when all its pages are mapped, until no work uses them
    bint is_legacy                  # cuIpcCloseMemHandle may close it
    bint unmaps                     # its close drops those of its pages that no other has
    Opening* next
    Opening** referrer
    Mirror* mirror                  # or NULL
    Opening* next_closing

cdef struct Sweep:                  # which pages to drop, besides those that the driver would not take before
    uintptr_t start, end            # of our addresses
    uint64_t recalled               # this one,
    bint drops_idle                 # and all that are not open

cdef pthread_mutex_t mirrors_mutex


cdef inline uintptr_t mirrored(Mirror* mirror, uintptr_t lenders_address) noexcept nogil:
    return mirror.base + (lenders_address - mirror.start)


cdef inline size_t position_in(Mirror* mirror, uintptr_t address) noexcept nogil:
    """Of the granule with that address of ours."""
    return (address - mirror.base) // mirror.unit


cdef inline Granule* granule_at(Mirror* mirror, uintptr_t lenders_address) noexcept nogil:
    return &mirror.granules[position_in(mirror, mirrored(mirror, lenders_address))]


cdef Outcome mirror_make(Context* context, uintptr_t start, size_t size, Mirror** out) noexcept nogil:
    cdef Mirror* mirror = <Mirror*>calloc(1, sizeof(Mirror))
    cdef Granule* granules = <Granule*>calloc(size // context.granularity, sizeof(Granule))
    cdef Outcome outcome = refused(NO_RESOURCES, errno.ENOMEM)
    if mirror != NULL and granules != NULL:
        mirror[0] = Mirror(start, size, 0, context.granularity, granules, 0, NULL)
        outcome = outcome_of(context.driver.address_reserve(context, size, &mirror.base), "cuMemAddressReserve")
    if outcome.refusal == ACCEPTED:
        out[0] = mirror
    else:
        free(mirror)
        free(granules)
    return outcome


cdef Outcome mirror_for(Lender* lender, uintptr_t start, uintptr_t end, Mirror** out) noexcept nogil:
    """One that has those addresses of the lender's."""
    cdef Mirror** link = &lender.mirrors
    cdef size_t margin = min(MIRROR_MARGIN, start)
    cdef Outcome outcome = FINE
    while link[0] != NULL and not (link[0].start <= start and end <= link[0].start + link[0].size):
        link = &link[0].next
    if link[0] == NULL and mirror_make(&lender.context, start - margin, end - start + 2 * margin, link).refusal:
        outcome = mirror_make(&lender.context, start, end - start, link)    # addresses are short, as under `ulimit -v`
    out[0] = link[0]
    return outcome


cdef void mirror_note(Mirror* mirror, Page* page, Page* noted) noexcept nogil:
    cdef size_t position
    for position in range(page.size // mirror.unit):
        granule_at(mirror, page.address)[position].page = noted
    mirror.contents += 1 if noted != NULL else -1


cdef Outcome page_drop(Lender* lender, Mirror* mirror, Page* page) noexcept nogil:
    """What the driver refuses is left for a later sweep."""
    cdef Context* context = &lender.context
    cdef Outcome outcome = FINE
    cdef uintptr_t address = mirrored(mirror, page.address)
    page.serial = 0
    if page.is_mapped:
        outcome = outcome_of(context.driver.page_unmap(context, address, page.size), "cuMemUnmap")
        page.is_mapped = outcome.refusal != ACCEPTED
    if not page.is_mapped:
        outcome = outcome_of(context.driver.page_release(context, page.handle), "cuMemRelease")
    if outcome.refusal == ACCEPTED:
        mirror_note(mirror, page, NULL)
        free(page)
    lender.needs_sweep |= outcome.refusal != ACCEPTED
    return outcome


cdef bint mirror_has(Mirror* mirror, ExportedPage* wanted) noexcept nogil:
    cdef Page* page = granule_at(mirror, wanted.address).page
    return page != NULL and page.serial == wanted.serial and page.address == wanted.address


cdef Outcome mirror_add(Lender* lender, Mirror* mirror, ExportedPage* wanted, int descriptor) noexcept nogil:
    """In place of any pages that the lender has since moved elsewhere."""
    cdef Context* context = &lender.context
    cdef uintptr_t address = mirrored(mirror, wanted.address)
    cdef Granule* granules = granule_at(mirror, wanted.address)
    cdef Outcome outcome = FINE
    cdef size_t position
    for position in range(wanted.size // mirror.unit):
        if granules[position].page != NULL and outcome.refusal == ACCEPTED:
            outcome = page_drop(lender, mirror, granules[position].page)
    cdef Page* page = <Page*>malloc(sizeof(Page)) if outcome.refusal == ACCEPTED else NULL
    if page == NULL:
        return outcome if outcome.refusal != ACCEPTED else refused(NO_RESOURCES, errno.ENOMEM)
    page[0] = Page(wanted.serial, 0, wanted.address, wanted.size, False)
    cdef int code = context.driver.page_import(context, descriptor, page.size, &page.handle)
    if code != DRIVER_OK:
        free(page)
        return outcome_of(code, "cuMemImportFromShareableHandle")
    mirror_note(mirror, page, page)
    outcome = outcome_of(context.driver.page_map(context, address, page.size, page.handle), "cuMemMap")
    page.is_mapped = outcome.refusal == ACCEPTED
    if page.is_mapped:
        outcome = outcome_of(context.driver.set_access(context, address, page.size, context.ordinal), "cuMemSetAccess")
    if outcome.refusal != ACCEPTED:
        page_drop(lender, mirror, page)
    return outcome


cdef void count_opening(Opening* opening, int sign) noexcept nogil:
    cdef Mirror* mirror = opening.mirror
    cdef size_t position, last = position_in(mirror, opening.address + max(opening.nbytes, 1) - 1)
    for position in range(position_in(mirror, opening.address), last + 1):
        mirror.granules[position].users += sign
    mirror.contents += sign


cdef void opening_list(Opening* opening, Mirror* mirror) noexcept nogil:
    cdef Granule* granule = &mirror.granules[position_in(mirror, opening.address)]
    opening.mirror, opening.next, opening.referrer = mirror, granule.openings, &granule.openings
    granule.openings = opening
    if opening.next != NULL:
        opening.next.referrer = &opening.next
    count_opening(opening, 1)


cdef void opening_unlist(Opening* opening) noexcept nogil:
    if opening.mirror != NULL:
        opening.referrer[0] = opening.next
        if opening.next != NULL:
            opening.next.referrer = opening.referrer
        count_opening(opening, -1)
    opening.mirror = NULL


cdef bint is_open(Mirror* mirror, Page* page) noexcept nogil:
    cdef size_t position
    for position in range(page.size // mirror.unit):
        if granule_at(mirror, page.address)[position].users > 0:
            return True
    return False


cdef void sweep_mirror(Lender* lender, Mirror* mirror, Sweep asked) noexcept nogil:
    cdef uintptr_t address = max(asked.start, mirror.base)
    cdef Page* page
    while address < min(asked.end, mirror.base + mirror.size):
        page = mirror.granules[position_in(mirror, address)].page
        address = address - address % mirror.unit + mirror.unit
        if page != NULL:
            address = mirrored(mirror, page.address) + page.size
            if page.serial in (0, asked.recalled) or (asked.drops_idle and not is_open(mirror, page)):
                page_drop(lender, mirror, page)


cdef void sweep(Lender* lender, Sweep asked) noexcept nogil:
    """Empty mirrors go too."""
    cdef Mirror** link = &lender.mirrors
    cdef Mirror* mirror
    lender.needs_sweep &= asked.end != SIZE_MAX
    while link[0] != NULL:
        mirror = link[0]
        sweep_mirror(lender, mirror, asked)
        if mirror.contents > 0:
            link = &mirror.next
        elif lender.context.driver.address_free(&lender.context, mirror.base, mirror.size) != DRIVER_OK:
            lender.needs_sweep, link = True, &mirror.next
        else:
            link[0] = mirror.next
            free(mirror.granules)
            free(mirror)


cdef Opening* opening_in(Mirror* mirror, uintptr_t address, bint is_to_close) noexcept nogil:
    """The latest that has this address of ours. Or for cuIpcCloseMemHandle the oldest that starts there: a cache may
    still have a stale one, and the one that is left then keeps the memory."""
    cdef Granule* granule = &mirror.granules[position_in(mirror, address)]
    cdef Opening* opening
    cdef Opening* oldest = NULL
    while True:
        opening = granule.openings
        while opening != NULL:
            if not is_to_close and address - opening.address < opening.nbytes:
                return opening
            if opening.is_legacy and opening.address == address:
                oldest = opening
            opening = opening.next
        if is_to_close or granule == mirror.granules or granule.page == NULL:
            return oldest
        granule -= 1
