# PyTorch's figures mean the card. So they leave out its blocks' bytes in pages that are asleep or spilled.


cdef inline size_t bytes_on_card(const Source* source, const void* ptr, size_t nbytes) noexcept nogil:
    """Under the ledger's lock, as of the last `notice_departures`."""
    return nbytes if source.departed == NULL else nbytes - overlap(source.departed, <uintptr_t>ptr, nbytes)


cdef size_t overlap(Segments* segments, uintptr_t start, size_t nbytes) noexcept nogil:
    cdef size_t total = 0
    found = segments.upper_bound(start)
    while found != segments.end() and dereference(found).second < start + nbytes:
        total += min(dereference(found).first, start + nbytes) - max(dereference(found).second, start)
        preincrement(found)
    return total


cdef inline bint has_new_departures(Source* source) noexcept nogil:
    return glimpse(&(<PoolState*>source.handle).away.departures) != glimpse(&source.seen_departures)


cdef inline void notice_departures(Ledger* ledger, Source* source) noexcept nogil:
    """With no lock held."""
    if unlikely(has_new_departures(source)):
        recount(ledger, source)


cdef void note_departed(void* segments, uintptr_t address, size_t size) noexcept nogil:
    (<Segments*>segments)[0][address + size] = address


cdef void recount(Ledger* ledger, Source* source) noexcept nogil:
    cdef Segments* departed = new Segments()
    cdef size_t departures = pool_show_departed(<PoolState*>source.handle, departed, note_departed)
    cdef pair[uintptr_t, Entry] listed
    cdef size_t nbytes
    cdef int64_t changes[3]
    changes[:] = [0, 0, 0]
    lock_ledger(ledger)
    for listed in ledger.entries[0]:
        if listed.second.source == source:
            nbytes = listed.second.block.nbytes
            changes[size_class(nbytes)] += (nbytes - overlap(departed, listed.first, nbytes)
                                            - bytes_on_card(source, listed.second.block.ptr, nbytes))
    changes[<int>ANY_SIZE] = changes[<int>SMALL] + changes[<int>LARGE]
    for size in range(<int>SIZE_CLASSES):
        add(&ledger.usage.bytes[size], changes[size])
    ledger.charged += changes[<int>ANY_SIZE]
    del source.departed
    source.departed, source.seen_departures = departed, departures
    if departed.empty():
        del departed
        source.departed = <Segments*>NULL
    unlock_ledger(ledger)
