# Nodes for blocks and fences. Reserve first, so that taking one cannot fail halfway through a change.

from gpualloc.engine.state cimport Store

cdef enum:
    NODE_ALIGNMENT_BITS = 7         # a Block's size. A token leaves these bits of its address out
    ADDRESS_BITS = 48               # and those above, which no node's address has

cdef bint store_grow(Store* store, size_t count) noexcept nogil
cdef bint store_contains(Store* store, void* node) noexcept nogil
cdef size_t store_taken(Store* store) noexcept nogil
cdef void store_destroy(Store* store) noexcept nogil


cdef inline bint store_reserve(Store* store, size_t count) noexcept nogil:
    return store.spare_count >= count or store_grow(store, count)


cdef inline void* store_take(Store* store) noexcept nogil:
    cdef void* node = store.spare
    store.spare = (<void**>node)[0]
    store.spare_count -= 1
    return node


cdef inline void store_give(Store* store, void* node) noexcept nogil:
    (<void**>node)[0] = store.spare
    store.spare = node
    store.spare_count += 1
