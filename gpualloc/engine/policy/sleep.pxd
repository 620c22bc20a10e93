# Emptying the card of some spaces, and bringing them back. Each call takes the lock itself, and waits for the device.
# No spaces means all. During a capture they give INVALID_STREAM, and a sleep of exported memory INVALID_ARGUMENT.

cdef struct Choice:
    Space** spaces
    size_t count

cdef int pool_sleep(PoolState* pool, Choice choice, bint keeps_bytes, size_t* released) noexcept nogil
cdef int pool_wake(PoolState* pool, Choice choice) noexcept nogil

# Shows each page that is off the card, under the lock and with no wait. Gives the `departures` of that moment.
cdef size_t pool_show_departed(PoolState* pool, void* self,
                               void (*show)(void* self, uintptr_t address, size_t size) noexcept nogil) noexcept nogil
