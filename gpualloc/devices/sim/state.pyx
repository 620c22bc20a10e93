# The simulation's state, and how a table call begins and ends. The card's mutex guards everything here.

cdef enum:  # CUresult values that no caller of the table tells apart
    DRIVER_INVALID_DEVICE = 101
    DRIVER_ILLEGAL_STATE = 401
    DRIVER_TIMEOUT = 702            # stands for a deadlock
    DRIVER_CAPTURE_MERGE = 903
    DRIVER_CAPTURE_UNJOINED = 904
    DRIVER_CAPTURE_ISOLATION = 905
    DRIVER_CAPTURED_EVENT = 907

cdef enum:
    GRANULARITY = 2 * 1024 * 1024
    CALL_COUNTERS = 127             # a hash table of the calls' names; cards.pyx checks that they fit

cdef uint64_t FILE_BYTES = <uint64_t>1 << 62

cdef enum:  # what `begin_call` demands
    ANYWHERE = 1                    # needs no `enter`
    OUTLIVES_CONTEXT = 2            # works, without `enter`, once the context is destroyed
    INFALLIBLE = 4                  # `fail_call` passes it by: its callers are destructors, which cannot retry
    MAPS = 8                        # it maps, releases or pins, and so is slow on a GPU
    UNSAFE = 16                     # a global capture forbids it to every thread that has not relaxed its mode

cdef struct Slot:
    void* item                      # NULL while free
    uint32_t generation
    uint32_t next_free

cdef struct Slots:                  # objects behind handles; the slot freed last is the next one used
    Slot* slots
    uint32_t used, live
    uint32_t first_free             # meaningful while live < used

cdef struct Span:
    uintptr_t start, end

cdef struct Numbers:                # a small set
    int* items
    size_t count

cdef struct Page:
    uint64_t offset                 # in the card's file; 0 until it is first mapped
    size_t nbytes
    size_t refs                     # its handle and its mappings
    bint is_on_host                 # it counts as pinned memory
    bint is_shared                  # exported or imported: its bytes stay for as long as the file does
    int foreign_file                # 1 more than an imported one's descriptor; 0 for the card's own
    size_t unmappings
    bint is_spoiled                 # it can be mapped no more: see `set_access` in _driver.pxd

cdef enum RegionKind:
    RESERVATION
    MAPPING
    ALLOCATION
    REGISTRATION

cdef struct Region:
    Span span                       # first, so that a Region is its own search key
    RegionKind kind
    MemoryKind memory
    Sim* owner                      # of an allocation or a registration
    Page* page                      # of a mapping
    size_t unmappings               # that page's, when this one was made
    bint readable, writable
    Numbers peers                   # of a mapping: the ordinals of the other cards that may use it

cdef enum OperationKind:
    COPY                            # operands: destination, source
    FILL
    KERNEL
    DELAY                           # runs only when a wait needs it and nothing else can run
    KEEPSAKE                        # does nothing; a graph and its launches hold one for their user objects

cdef struct Operand:
    Span span
    bint pageable                   # memory that the card does not know, and so cannot check

cdef struct UserObject:
    Destructor destructor
    void* data
    UserObject* next

cdef struct Operation:              # shared between a graph and its launches
    OperationKind kind
    size_t refs
    Sim* sim
    uint64_t value                  # a fill's pattern, or a kernel's token
    size_t itemsize
    void* staging                   # the copy's own snapshot of a pageable source
    UserObject* user_objects
    Operation* next_garbage
    size_t operand_count
    Operand* operands

cdef struct Point:                  # reached once `queue` has finished `count` items; holds a reference to it
    Queue* queue                    # NULL: reached from the start
    uint64_t count

cdef struct Work:
    Operation* operation            # NULL for a wait
    Point awaited
    uint64_t ticket                 # the order of submission on the whole card
    unsigned polls                  # that a delay has sat through
    Work* next

cdef struct Queue:                  # a stream; it outlives its handle while it has work, or a Point names it
    Sim* sim
    size_t refs
    uint64_t id
    bint blocking
    bint running                    # a thread is running `head`, outside the mutex
    Work* head
    Work* tail
    uint64_t submitted, finished
    uint64_t joined_by_legacy       # how much of this queue the legacy stream already waits for
    uint64_t legacy_joined          # and the reverse
    uint64_t joined_by_fences       # the same for the context's queue of fences
    Graph* capture
    size_t branch                   # of `capture`
    Queue* next_busy
    Queue* next_per_thread

cdef struct Node:                   # an operation of a graph, or one branch's wait for another
    Operation* operation
    size_t branch, position         # positions count from 1
    size_t awaited_branch, awaited_position

cdef struct Branch:                 # one stream's part in a capture; the first is the origin's
    Queue* queue                    # held until the capture ends
    size_t length
    size_t joined                   # how much of it the origin's end depends on

cdef struct Graph:
    Sim* sim
    uint64_t id
    bint broken
    bint has_blocking_branch
    Node* nodes
    Branch* branches
    size_t node_count, branch_count
    Operation* keepsake
    Point last_launch
    Graph* next_capture

cdef struct Event:
    Sim* sim
    bint recorded
    Point point
    uint64_t capture_id             # not 0 if it was last recorded in a capture, at this branch and position
    size_t branch, position

cdef struct Sim:                    # a context; freed with its card
    Card* card
    int serial
    bint alive
    bint faulted                    # work touched memory that was not there
    bint deadlocked                 # a wait could not end
    bint is_watched                 # it tells of its captures and of its streams' ends
    Queue* legacy
    Queue* fences                   # follows every other queue, for events over the whole context
    Queue* per_thread
    Sim* next

cdef struct CallCounter:
    const char* name
    uint64_t count

cdef struct Card:
    pthread_mutex_t mutex
    pthread_cond_t progress         # signalled when work finishes
    size_t refs
    int serial, ordinal
    unsigned forks
    Sim* contexts
    Numbers peers                   # the serials of the cards that may use its whole allocations

    int file                        # the sparse memfd that pages are cut from
    uint64_t file_used
    size_t total_bytes, used_bytes
    size_t hidden_free_bytes        # left out of the free bytes that it reports
    size_t host_bytes, pinned_bytes
    size_t granularity
    bint has_host_pages
    void* regions                   # a search tree of everything but mappings
    void* mappings
    Slots page_handles, streams, events

    uint64_t random
    uint64_t tickets, steps
    Queue* busy
    Graph* captures
    Operation* garbage              # to be disposed of outside the mutex
    bint has_mapping_hook
    bint has_context_events

    uint64_t calls_until_failure    # 0 when none is armed
    unsigned long failing_thread    # only its calls count; 0 for any
    int failure_code
    bint failure_fired
    bint mapping_failures_last      # once a call that maps has failed, it goes on failing
    const char* failing_call

    CallCounter calls[CALL_COUNTERS]
    uint64_t host_waits, dead_handles
    size_t pages, reserved_bytes
    size_t region_counts[4]         # by RegionKind
    Card* next_card                 # guarded by the mutex of peers.pyx. It comes last, so a copy can leave it out

cdef struct ThreadState:
    int context                     # the serial of the one entered, or 0
    bint relaxed
    int serial                      # 0 until it needs one
    int kernels_running

cdef extern from * nogil:
    """
    static __thread int sim_thread_state[4];
    #define sim_add(counter, amount) __atomic_add_fetch(counter, amount, __ATOMIC_SEQ_CST)
    """
    int sim_thread_state[4]     # a ThreadState, which Cython declares only after this block
    uint64_t atomic_add "sim_add"(uint64_t* counter, int amount)

cdef uint64_t last_serial, last_id
cdef uint64_t visitors          # of all cards, the operations that are running on another's memory


cdef inline Sim* sim_of(const Context* context) noexcept nogil:
    return <Sim*>context.handle


cdef inline int end_call(Sim* sim, int code) noexcept nogil:
    pthread_mutex_unlock(&sim.card.mutex)
    return code


cdef inline int end_on_failure(Sim* sim, int code) noexcept nogil:
    return code and end_call(sim, code)


cdef inline size_t round_up(size_t nbytes, size_t unit) noexcept nogil:
    return (nbytes + unit - 1) // unit * unit


cdef ThreadState* this_thread() noexcept nogil:
    return <ThreadState*>sim_thread_state


cdef int next_serial() noexcept nogil:
    return <int>atomic_add(&last_serial, 1)


cdef uint64_t next_id() noexcept nogil:
    return atomic_add(&last_id, 1)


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
    """False, and not locked, in a forked child."""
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
    """Holds the mutex if it returns DRIVER_OK."""
    cdef Card* card = sim.card
    if rules & MAPS and card.has_mapping_hook:
        run_mapping_hook(sim)
    if not lock_card(card):
        return DRIVER_NOT_INITIALIZED
    count_call(card, name)
    if not sim.alive:
        if not rules & OUTLIVES_CONTEXT:
            return end_call(sim, DRIVER_CONTEXT_DESTROYED)
    elif not rules & ANYWHERE and this_thread().context != sim.serial:
        return end_call(sim, DRIVER_INVALID_CONTEXT)
    if card.calls_until_failure and not rules & INFALLIBLE and card.failing_thread in (0, pthread_self()):
        card.calls_until_failure -= 1
        if card.calls_until_failure == 0:
            card.failure_fired = True
            if card.mapping_failures_last and (strcmp(name, "page_map") == 0 or strcmp(name, "set_access") == 0):
                card.failing_call = name
            return end_call(sim, card.failure_code)
    if name == card.failing_call:
        return end_call(sim, card.failure_code)
    return end_on_failure(sim, check_unsafe_call(sim)) if rules & UNSAFE else DRIVER_OK
