# A device's memory as PyTorch is shown it: its own blocks and the pools' free ranges, without other libraries' blocks.


cdef int lay_out(Ledger* ledger, uint64_t space, vector[Piece]* pieces) noexcept nogil:
    """In address order. For a `space` other than 0, only its own. Gives a pool's status."""
    cdef Source* source = newest_source(ledger)
    cdef int status = OK
    cdef size_t position
    cdef Piece* piece
    while source != NULL and status == OK:
        status = add_pool(ledger, <PoolState*>source.handle, space, pieces)
        source = source.older
    sort(pieces.begin(), pieces.end(), is_lower)
    for position in range(pieces.size()):
        piece = &pieces[0][position]
        piece.starts_segment = position == 0 or not continues(piece, piece - 1)
    return status


cdef bint continues(Piece* piece, Piece* before) noexcept nogil:
    cdef bint adjoins = piece.address == before.address + before.size
    return adjoins and piece.space == before.space and piece.stream == before.stream


cdef cbool is_lower(const Piece& first, const Piece& second) noexcept nogil:
    return first.address < second.address


cdef int add_pool(Ledger* ledger, PoolState* pool, uint64_t space, vector[Piece]* pieces) noexcept nogil:
    cdef BlockRecord* records = NULL
    cdef BlockRecord* record
    cdef Piece piece
    cdef size_t count = 0, position
    if has_flag(pool, IN_FORKED_CHILD | LOST_CONTEXT) or not pool.context.driver.is_alive(&pool.context):
        return OK
    cdef int status = pool_records(pool, &records, &count)
    if status != OK:
        return status
    lock_ledger(ledger)
    for position in range(count):
        record = &records[position]
        piece = Piece(ledger.device, False, record.address, record.size, record.requested, NULL, record.space_key, NULL)
        if record.requested != 0:
            found = ledger.entries.find(record.address)
            if found == ledger.entries.end():
                continue
            piece.space = dereference(found).second.space
        piece.stream = record.stream if piece.space != 0 else NULL
        if space == 0 or piece.space == space:
            pieces.push_back(piece)
    unlock_ledger(ledger)
    free(records)
    return OK
