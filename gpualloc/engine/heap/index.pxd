# Free ranges by size, 32 classes to each power of two. Inserting, removing and finding take constant time.


cdef inline uint64_t bit(unsigned position) noexcept nogil:
    return <uint64_t>1 << (position & 63)


cdef inline unsigned class_of(size_t size) noexcept nogil:
    cdef size_t units = size >> ALIGNMENT_BITS
    cdef unsigned shift = highest_bit(units | 32) - 5
    return (shift << 5) + (units >> shift)


cdef inline void index_insert(Index* index, Block* block) noexcept nogil:
    cdef unsigned size_class = class_of(block.size)
    cdef Block* head = index.heads[size_class]
    block.index = index
    block.size_class = size_class
    block.previous = NULL
    block.next = head
    if head != NULL:
        head.previous = block
    index.heads[size_class] = block
    index.words[size_class >> 6] |= bit(size_class)
    index.summary |= bit(size_class >> 6)
    index.bytes += block.size


cdef inline void index_remove(Block* block) noexcept nogil:
    cdef Index* index = block.index
    cdef unsigned size_class = block.size_class
    block.index = NULL
    index.bytes -= block.size
    if block.next != NULL:
        block.next.previous = block.previous
    if block.previous != NULL:
        block.previous.next = block.next
        return
    index.heads[size_class] = block.next
    if block.next == NULL:
        index.words[size_class >> 6] &= ~bit(size_class)
        if index.words[size_class >> 6] == 0:
            index.summary &= ~bit(size_class >> 6)


cdef inline Block* index_first(Index* index, unsigned size_class) noexcept nogil:
    """The head of the lowest class from `size_class` up that has one."""
    cdef unsigned word = size_class >> 6
    cdef uint64_t bits = index.words[word] & ~(bit(size_class) - 1)
    if bits == 0:
        bits = index.summary & ~(bit(word + 1) - 1)
        if bits == 0:
            return NULL
        word = lowest_bit(bits)
        bits = index.words[word]
    return index.heads[(word << 6) + lowest_bit(bits)]


cdef inline Block* tighter(Block* one, Block* other) noexcept nogil:
    return other if one == NULL or (other != NULL and other.size < one.size) else one


cdef inline Block* index_find(Index* index, size_t size, size_t look) noexcept nogil:
    """A range of at least `size`. The first `look` of its own class come first, since the exact fits are there."""
    cdef unsigned size_class = class_of(size)
    cdef Block* block = index.heads[size_class]
    cdef Block* best = NULL
    while block != NULL and look > 0:
        if block.size == size:
            return block
        if block.size > size:
            best = tighter(best, block)
        block = block.next
        look -= 1
    return best if best != NULL else index_first(index, size_class + 1)
