# A hash table whose entries are part of the structs that they list, so that adding one cannot fail.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport Link, Table

cdef void table_init(Table* table) noexcept nogil
cdef void table_add(Table* table, Link* link, uint64_t key) noexcept nogil
cdef void table_remove(Table* table, Link* link) noexcept nogil     # does nothing if it is in no table
cdef void table_destroy(Table* table) noexcept nogil


cdef inline Link** table_bucket(Table* table, uint64_t key) noexcept nogil:
    return &table.buckets[key * 0x9E3779B97F4A7C15ULL >> table.shift]


cdef inline Link* link_with_key(Link* link, uint64_t key) noexcept nogil:
    while link != NULL and link.key != key:
        link = link.next
    return link


cdef inline Link* table_find(Table* table, uint64_t key) noexcept nogil:
    return link_with_key(table_bucket(table, key)[0], key)


cdef inline Link* table_find_next(Link* link) noexcept nogil:
    return link_with_key(link.next, link.key)
