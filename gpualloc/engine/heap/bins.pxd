# A lane's small blocks, kept as they were freed so that the same size costs one pop.


cdef inline Block* bins_pop(Bins* bins, size_t size) noexcept nogil:
    cdef Block* block = bins.heads[size >> ALIGNMENT_BITS]
    if block != NULL:
        bins.heads[size >> ALIGNMENT_BITS] = block.next
    return block


cdef inline bint bins_push(Bins* bins, Block* block, unsigned depth) noexcept nogil:
    cdef size_t number = block.size >> ALIGNMENT_BITS
    cdef Block* head = bins.heads[number]
    if head == NULL:
        block.size_class = 0
        if not bins.words[number >> 6] & bit(number):
            bins.words[number >> 6] |= bit(number)
            bins.summary |= bit(number >> 6)
    elif head.size_class + 1 < depth:
        block.size_class = head.size_class + 1
    else:
        return False
    block.state = BINNED
    block.next = head
    bins.heads[number] = block
    return True
