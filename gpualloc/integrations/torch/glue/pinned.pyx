# PyTorch's pinned tensors, from one paged pool of host memory.
# Nothing may call the pool or Python while it holds the mutex.


ctypedef ordered_map[uintptr_t, BlockHandle] Blocks

cdef Source pinned_source           # its handle is NULL until the first request, and is read without the mutex
cdef void* declining = NULL         # not NULL once every request goes to PyTorch's allocator. Read without it too
# Blocks are allocated on a stream that never has work, so that a free waits only for the copies that were recorded.
cdef void* idle_stream
cdef list _pinned_kept = []         # the pool and that stream. A C variable keeps them to the very end of the process

cdef pthread_mutex_t pinned_mutex   # for the rest
cdef Blocks* pinned_blocks = new Blocks()  # ordered, since a copy may start in the middle of one
cdef Usage pinned_usage


cdef inline PoolState* pinned_pool() noexcept nogil:
    return <PoolState*>load_pointer(&pinned_source.handle)


cdef Outcome open_pinned_pool(int device) noexcept with gil:
    global idle_stream
    cdef Pool pool
    try:
        with locked():
            if pinned_pool() != NULL or declining != NULL:
                return DONE
            pool = _pools.open_pinned(device)
            if pool is None:
                store_pointer(&declining, &pinned_source)
                return DONE
            stream = pool.device.stream()
            _pinned_kept[:] = pool, stream
            idle_stream = <void*><uintptr_t>stream.__cuda_stream__()[1]
            ga_check(pool_attach_stream(<PoolState*>pool.handle, idle_stream, True))
            store_pointer(&pinned_source.handle, pool.handle)
    except BaseException as error:
        return fail(error)
    return DONE


cdef public Outcome ga_torch_pin(size_t nbytes, int device, void** ptr) noexcept nogil:
    cdef BlockHandle block
    cdef bint is_first = pinned_pool() == NULL and load_pointer(&declining) == NULL
    cdef Outcome outcome = open_pinned_pool(device) if is_first else DONE
    ptr[0] = NULL
    if outcome != DONE or nbytes == 0 or load_pointer(&declining) != NULL:
        return outcome
    cdef int status = pool_allocate(pinned_pool(), nbytes, idle_stream, &block)
    if status == GA_OUT_OF_MEMORY:  # pages come from the card's NUMA node only, and PyTorch can try the others
        return DONE
    if status != GA_OK:
        return fail_with_status(status)
    lock_pinned()
    pinned_blocks[0][<uintptr_t>block.ptr] = block
    count(&pinned_usage, nbytes, nbytes, 1)
    count_growth(&pinned_usage, &pinned_source)
    unlock_pinned()
    ptr[0] = block.ptr
    return DONE


cdef BlockHandle block_around(const void* inside) noexcept nogil:
    """Under the mutex. One with no address if there is none."""
    cdef BlockHandle block = BlockHandle(NULL, 0, 0)
    above = pinned_blocks.upper_bound(<uintptr_t>inside)
    if above != pinned_blocks.begin():
        block = dereference(predecrement(above)).second
    return block if <uintptr_t>inside - <uintptr_t>block.ptr < block.nbytes else BlockHandle(NULL, 0, 0)


cdef BlockHandle look_up(const void* inside) noexcept nogil:
    lock_pinned()
    cdef BlockHandle block = block_around(inside)
    unlock_pinned()
    return block


cdef public void ga_torch_unpin(void* ptr) noexcept nogil:
    lock_pinned()
    cdef BlockHandle block = block_around(ptr)
    if block.ptr != NULL:
        pinned_blocks.erase(<uintptr_t>block.ptr)
        count(&pinned_usage, block.nbytes, block.nbytes, -1)
    unlock_pinned()
    if block.ptr != NULL:
        pool_free(pinned_pool(), &block)     # a destructor cannot raise, and PyTorch meets the failure at its next call


cdef public void* ga_torch_find_pinned(const void* inside) noexcept nogil:
    return look_up(inside).ptr


cdef public Outcome ga_torch_record_pinned(void* ptr, void* stream) noexcept nogil:
    cdef BlockHandle block = look_up(ptr)
    cdef int status = pool_record_stream(pinned_pool(), &block, stream) if block.ptr != NULL else GA_OK
    return DONE if status == GA_OK else fail_with_status(status)


cdef public Outcome ga_torch_share_pinned(int device) noexcept with gil:
    try:
        with locked():
            store_pointer(&declining, &pinned_source)
            if pinned_pool() != NULL:
                _pinned_kept[0].grant_access(_pools.resolve_device(device))
    except BaseException as error:
        return fail(error)
    return DONE


cdef public Outcome ga_torch_trim_pinned() noexcept nogil:
    cdef size_t released
    cdef int status = pool_trim(pinned_pool(), 0, &released) if pinned_pool() != NULL else GA_OK
    return DONE if status == GA_OK else fail_with_status(status)


cdef public void ga_torch_pinned_usage(Usage* out) noexcept nogil:
    cdef Counters counters
    cdef bint has_pool = pinned_pool() != NULL and pool_counters(pinned_pool(), &counters) == GA_OK
    lock_pinned()
    if has_pool:
        count_growth(&pinned_usage, &pinned_source)
        count_reserved(&pinned_usage, &counters, counters.reserved_bytes - counters.live_bytes, 1LL << 62)
    out[0] = pinned_usage
    unlock_pinned()


cdef public void ga_torch_reset_pinned(cbool peaks) noexcept nogil:
    if pinned_pool() == NULL:
        return
    if peaks:
        pool_reset_peaks(pinned_pool())
    lock_pinned()
    count_growth(&pinned_usage, &pinned_source)
    if peaks:
        forget_peaks(&pinned_usage)
    else:
        forget_totals(&pinned_usage)
    unlock_pinned()


cdef void lock_pinned() noexcept nogil:
    pthread_mutex_lock(&pinned_mutex)


cdef void unlock_pinned() noexcept nogil:
    pthread_mutex_unlock(&pinned_mutex)


pthread_mutex_init(&pinned_mutex, NULL)
# A DataLoader forks its workers while another's thread pins.
pthread_atfork(lock_pinned, unlock_pinned, unlock_pinned)
