cdef inline Block* index_following(Block* block) noexcept nogil:
    return block.next if block.next != NULL else index_first(block.index, block.size_class + 1)
