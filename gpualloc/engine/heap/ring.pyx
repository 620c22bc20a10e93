from gpualloc.engine.heap.index cimport class_of, index_first, index_following


cdef Block* ring_find(Heap* heap, size_t size, size_t looks) noexcept nogil:
    cdef Block* block = index_first(&heap.ready, class_of(size))
    while block != NULL and looks > 0:
        if block.address <= heap.ring_head <= block.address + block.size:
            return block if block.size >= size else NULL
        block = index_following(block)
        looks -= 1
    return NULL
