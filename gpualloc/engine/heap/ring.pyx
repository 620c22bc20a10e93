# A paged heap of host memory places each block right after the one before, as a ring buffer does.
#
# Pinned blocks mostly carry batches to the card, and so are freed in the order that they came. Placed in that order,
# they leave their free bytes in one piece. The tightest fit would scatter those, and joining them again means moving
# pages, which on the host takes ten times as long as copying them.


cdef inline bint is_ring(Heap* heap) noexcept nogil:
    return not heap.space.reuses_in_order and heap.space.backing == PAGED and heap.number != SMALL_HEAP


cdef inline void ring_advance(Block* taken, size_t size) noexcept nogil:
    taken.heap.ring_head = taken.address + size


cdef Block* ring_find(Heap* heap, size_t size, size_t looks) noexcept nogil:
    """The ready range that touches the latest block's end, if it holds `size` and is among the first `looks` that
    might."""
    cdef Block* block = index_first(&heap.ready, class_of(size))
    while block != NULL and looks > 0:
        if block.address <= heap.ring_head <= block.address + block.size:
            return block if block.size >= size else NULL
        block = index_following(block)
        looks -= 1
    return NULL
