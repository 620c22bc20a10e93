# Arithmetic on sizes.


cdef inline size_t round_up(size_t size, size_t power_of_two) noexcept nogil:
    return (size + power_of_two - 1) & ~(power_of_two - 1)


cdef inline size_t surplus(size_t amount, size_t needed) noexcept nogil:
    return amount - needed if amount > needed else 0
