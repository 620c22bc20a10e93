"""Handles, per-thread state, and the checks that every simulated call starts with."""

from libc.stdint cimport UINT32_MAX, uint32_t, uint64_t, uintptr_t
from libc.stdio cimport fputs, stderr
from libc.stdlib cimport abort, calloc, realloc
from libc.string cimport strcmp

from gpualloc._driver cimport DRIVER_CONTEXT_DESTROYED, DRIVER_INVALID_CONTEXT, DRIVER_NOT_INITIALIZED, DRIVER_OK
from gpualloc.devices.base cimport fork_count

cdef extern from * nogil:
    """
    static __thread int sim_thread_state[4];
    static int sim_serials, sim_visitors;
    static unsigned long long sim_ids;
    #define sim_increment(counter) __atomic_add_fetch(&(counter), 1, __ATOMIC_RELAXED)
    """
    int sim_thread_state[4]     # a ThreadState, which Cython declares only after this block
    int sim_serials, sim_visitors
    uint64_t sim_ids
    uint64_t sim_increment(...)
    int __ATOMIC_SEQ_CST
    int __atomic_add_fetch(int* counter, int amount, int order)


cdef ThreadState* this_thread() noexcept nogil:
    return <ThreadState*>sim_thread_state


cdef int next_serial() noexcept nogil:
    return <int>sim_increment(sim_serials)


cdef void skip_serials(int count) noexcept nogil:
    global sim_serials
    sim_serials += count


cdef uint64_t next_id() noexcept nogil:
    return sim_increment(sim_ids)


cdef int count_visitors(int change) noexcept nogil:
    return __atomic_add_fetch(&sim_visitors, change, __ATOMIC_SEQ_CST)


cdef void* or_abort(void* memory) noexcept nogil:
    # Only small records come through here. A simulation that lost one would give wrong answers from then on.
    if memory == NULL:
        fputs("gpualloc: the simulated device ran out of host memory\n", stderr)
        abort()
    return memory


cdef void* zeroed(size_t nbytes) noexcept nogil:
    return or_abort(calloc(1, nbytes))


cdef void* with_room(void* array, size_t count, size_t itemsize) noexcept nogil:
    """`array`, which has `count` items, with room for one more. Its capacity is the next power of two."""
    if count & (count - 1):
        return array
    return or_abort(realloc(array, (2 * count if count else 1) * itemsize))


cdef uint64_t random_below(Card* card, uint64_t bound) noexcept nogil:
    card.random += 0x9E3779B97F4A7C15ULL  # SplitMix64
    cdef uint64_t bits = (card.random ^ (card.random >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return (bits ^ (bits >> 31)) % bound


cdef bint numbers_have(const Numbers* numbers, int number) noexcept nogil:
    cdef size_t index
    for index in range(numbers.count):
        if numbers.items[index] == number:
            return True
    return False


cdef void numbers_add(Numbers* numbers, int number) noexcept nogil:
    if not numbers_have(numbers, number):
        numbers.items = <int*>with_room(numbers.items, numbers.count, sizeof(int))
        numbers.items[numbers.count] = number
        numbers.count += 1


cdef uint32_t slots_add(Slots* slots, void* item) noexcept nogil:
    cdef uint32_t index = slots.first_free
    if slots.live < slots.used:
        slots.first_free = slots.slots[index].next_free
    else:
        index = slots.used
        slots.slots = <Slot*>with_room(slots.slots, slots.used, sizeof(Slot))
        slots.slots[index].generation = 0
        slots.used += 1
    slots.slots[index].item = item
    slots.slots[index].generation = slots.slots[index].generation % UINT32_MAX + 1  # never 0: no handle is null
    slots.live += 1
    return index


cdef void slots_remove(Slots* slots, uint32_t index) noexcept nogil:
    slots.slots[index].item = NULL
    slots.slots[index].next_free = slots.first_free
    slots.first_free = index
    slots.live -= 1


cdef uint64_t handle_add(Slots* slots, void* item) noexcept nogil:
    """A handle whose low half is its slot, and which stays dead when that slot is used again."""
    cdef uint32_t index = slots_add(slots, item)
    return <uint64_t>slots.slots[index].generation << 32 | index


cdef void* handle_find(Card* card, Slots* slots, uint64_t handle) noexcept nogil:
    cdef uint32_t index = <uint32_t>handle
    if index < slots.used and slots.slots[index].item != NULL and slots.slots[index].generation == handle >> 32:
        return slots.slots[index].item
    card.dead_handles += 1
    return NULL


cdef bint lock_card(Card* card) noexcept nogil:
    if card.forks != fork_count():  # the mutex may be held for ever, and the pages are still the parent's
        return False
    pthread_mutex_lock(&card.mutex)
    return True


cdef void count_call(Card* card, const char* name) noexcept nogil:
    cdef size_t index = <uintptr_t>name % CALL_COUNTERS  # names are literals, so the address is the key
    while card.calls[index].name != NULL and card.calls[index].name != name:
        index = (index + 1) % CALL_COUNTERS
    card.calls[index].name = name
    card.calls[index].count += 1


cdef int begin_call(Sim* sim, const char* name, int rules) noexcept nogil:
    cdef Card* card = sim.card
    if not lock_card(card):
        return DRIVER_NOT_INITIALIZED
    count_call(card, name)
    if not sim.alive:
        if not rules & OUTLIVES_CONTEXT:
            return end_call(sim, DRIVER_CONTEXT_DESTROYED)
    elif not rules & ANYWHERE and this_thread().context != sim.serial:
        return end_call(sim, DRIVER_INVALID_CONTEXT)
    if card.calls_until_failure and not rules & INFALLIBLE:
        card.calls_until_failure -= 1
        if card.calls_until_failure == 0:
            card.failure_fired = True
            if card.mapping_failures_last and (strcmp(name, "page_map") == 0 or strcmp(name, "set_access") == 0):
                card.failing_call = name
            return end_call(sim, card.failure_code)
    return end_call(sim, card.failure_code) if name == card.failing_call else DRIVER_OK
