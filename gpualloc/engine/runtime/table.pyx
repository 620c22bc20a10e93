cdef inline Link* table_find_next(Link* link) noexcept nogil:
    return link_with_key(link.next, link.key)


cdef void table_init(Table* table) noexcept nogil:
    table.buckets = table.first_buckets
    table.shift = 64 - highest_bit(FIRST_BUCKETS)


cdef void link_in(Table* table, Link* link) noexcept nogil:
    link.referrer = table_bucket(table, link.key)
    link.next = link.referrer[0]
    link.referrer[0] = link
    if link.next != NULL:
        link.next.referrer = &link.next


cdef void double_buckets(Table* table, size_t count) noexcept nogil:
    """Without host memory for that, lookups only get slower."""
    cdef Link** former = table.buckets
    cdef Link** buckets = <Link**>calloc(2 * count, sizeof(Link*))
    cdef Link* link
    cdef size_t number
    if buckets == NULL:
        return
    table.buckets = buckets
    table.shift -= 1
    for number in range(count):
        while former[number] != NULL:
            link = former[number]
            former[number] = link.next
            link_in(table, link)
    if former != table.first_buckets:
        free(former)


cdef void table_add(Table* table, Link* link, uint64_t key) noexcept nogil:
    cdef size_t bucket_count = <size_t>1 << (64 - table.shift)
    table.count += 1
    if 2 * table.count > bucket_count:
        double_buckets(table, bucket_count)
    link.key = key
    link_in(table, link)


cdef void table_remove(Table* table, Link* link) noexcept nogil:
    """Does nothing if it is in no table."""
    if link.referrer == NULL:
        return
    link.referrer[0] = link.next
    if link.next != NULL:
        link.next.referrer = link.referrer
    link.referrer = NULL
    table.count -= 1


cdef void table_destroy(Table* table) noexcept nogil:
    if table.buckets != table.first_buckets:
        free(table.buckets)
