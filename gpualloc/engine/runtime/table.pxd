# A hash table whose entries are part of the structs that they list, so that adding one cannot fail.


cdef inline Link** table_bucket(Table* table, uint64_t key) noexcept nogil:
    return &table.buckets[key * 0x9E3779B97F4A7C15ULL >> table.shift]


cdef inline Link* link_with_key(Link* link, uint64_t key) noexcept nogil:
    while link != NULL and link.key != key:
        link = link.next
    return link


cdef inline Link* table_find(Table* table, uint64_t key) noexcept nogil:
    return link_with_key(table_bucket(table, key)[0], key)
