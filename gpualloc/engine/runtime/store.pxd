# Nodes for blocks and fences. Reserve first, so that taking one cannot fail halfway through a change.

cdef enum:
    NODE_ALIGNMENT_BITS = 7         # a Block's size. A token leaves these bits of its address out
    ADDRESS_BITS = 48               # and those above, which no node's address has


cdef inline void* store_take(Store* store) noexcept nogil:
    cdef void* node = store.spare
    store.spare = (<void**>node)[0]
    store.spare_count -= 1
    return node


cdef inline void store_give(Store* store, void* node) noexcept nogil:
    (<void**>node)[0] = store.spare
    store.spare = node
    store.spare_count += 1
