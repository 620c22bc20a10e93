cdef extern from "<stdlib.h>" nogil:
    void* aligned_alloc(size_t alignment, size_t size)

cdef enum:
    CHUNK_NODES = 1024              # the first of them links the chunks


cdef inline bint store_reserve(Store* store, size_t count) noexcept nogil:
    return store.spare_count >= count or store_grow(store, count)


cdef bint store_grow(Store* store, size_t count) noexcept nogil:
    cdef char* chunk
    cdef size_t position
    while store.spare_count < count:
        chunk = <char*>aligned_alloc(1 << NODE_ALIGNMENT_BITS, CHUNK_NODES * store.node_size)
        if chunk == NULL or <uintptr_t>(chunk + CHUNK_NODES * store.node_size) >> ADDRESS_BITS:
            free(chunk)
            return False
        memset(chunk, 0, CHUNK_NODES * store.node_size)
        (<void**>chunk)[0] = store.chunks
        store.chunks = chunk
        for position in range(CHUNK_NODES - 1, 0, -1):
            store_give(store, chunk + position * store.node_size)
    return True


cdef bint store_contains(Store* store, void* node) noexcept nogil:
    cdef void* chunk = store.chunks
    cdef size_t offset
    while chunk != NULL:
        offset = <size_t>node - <size_t>chunk
        if 0 < offset < CHUNK_NODES * store.node_size:
            return offset % store.node_size == 0
        chunk = (<void**>chunk)[0]
    return False


cdef size_t store_taken(Store* store) noexcept nogil:
    cdef void* chunk = store.chunks
    cdef size_t total = 0
    while chunk != NULL:
        total += CHUNK_NODES - 1
        chunk = (<void**>chunk)[0]
    return total - store.spare_count - store.worn_out


cdef void store_destroy(Store* store) noexcept nogil:
    cdef void* chunk
    while store.chunks != NULL:
        chunk = store.chunks
        store.chunks = (<void**>chunk)[0]
        free(chunk)
