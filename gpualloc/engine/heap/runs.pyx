from libc.stdint cimport SIZE_MAX

from gpualloc.engine.backing.regions cimport whole_page_bytes
from gpualloc.engine.heap.index cimport FULL_LOOK, class_of, index_find, index_first, index_following, index_insert
from gpualloc.engine.heap.index cimport index_remove, tighter
from gpualloc.engine.heap.ranges cimport Cursor, block_join_next, cursor_advance, cursor_start, heap_insert
from gpualloc.engine.heap.ranges cimport heap_reserve_splits, heap_split
from gpualloc.engine.order.fences cimport fence_has_finished, fences_add, fences_clear, fences_prune, stream_await_all
from gpualloc.engine.runtime.platform cimport OK, OUT_OF_HOST_MEMORY
from gpualloc.engine.state cimport EXACT, FREE, Fence, Index




# No index lists runs, so they are found by a sweep. Stopping it keeps a miss's time flat, and loses no memory: before a
# request fails the host waits, and ranges that have finished merge.
cdef enum:
    LONGEST_SWEEP = 1024


cdef bint range_suits(Block* block, Requester requester) noexcept nogil:
    cdef Fence* fence = &block.fence
    if block.state != FREE:
        return False
    while fence != NULL:
        if not (fence_has_finished(fence) or fence.lane == requester.lane):
            if not (requester.waits and fence.sequence <= fence.lane.recorded):
                return False
        fence = fence.next
    return True


cdef Block* run_start(Block* following, Requester requester) noexcept nogil:
    """The first range of the run that ends just before `following`, or `following` if there is none."""
    while range_suits(following.before, requester):
        following = following.before
    return following


cdef size_t run_size(Block* first, Requester requester, size_t enough) noexcept nogil:
    """A very long run is measured only until it holds `enough`."""
    cdef size_t size = 0, count = 0
    while range_suits(first, requester) and (size < enough or count < LONGEST_SWEEP):
        size += first.size
        count += 1
        first = first.after
    return size


cdef Block* find_in(Index* index, size_t size, Requester requester) noexcept nogil:
    cdef Block* block = index_find(index, size, FULL_LOOK)
    if block != NULL and not range_suits(block, requester):
        block = index_first(index, class_of(size))
        while block != NULL and not (block.size >= size and range_suits(block, requester)):
            block = index_following(block)
    return block


cdef Block* find_single(PoolState* pool, Heap* heap, size_t size, Requester requester) noexcept nogil:
    cdef Block* best = find_in(&heap.ready, size, requester)
    cdef Lane* lane = pool.lanes
    while lane != NULL:
        if lane == requester.lane or (requester.waits and not lane.is_graph):
            best = tighter(best, find_in(&lane.indexes[heap.number], size, requester))
        lane = lane.next
    return tighter(best, find_in(&heap.multi_lane, size, requester)) if requester.waits else best


cdef bint may_have_runs(PoolState* pool, Heap* heap, size_t size, Requester requester) noexcept nogil:
    """Spares the sweep where one index holds all that suits, as it does in a program with one stream."""
    cdef size_t total = heap.ready.bytes
    cdef size_t most = total
    cdef Lane* lane = pool.lanes
    while lane != NULL:
        if lane == requester.lane or requester.waits:
            total += lane.indexes[heap.number].bytes
            most = max(most, lane.indexes[heap.number].bytes)
        lane = lane.next
    if requester.waits:
        total += heap.multi_lane.bytes
    return total >= size and total > most


cdef Block* run_find(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil:
    """The first range of the tightest run that holds `size`. A single range is preferred: it has fewer fences."""
    cdef PoolState* pool = slow.pool
    cdef Block* best = find_single(pool, heap, size, requester)
    if pool.backing == EXACT:
        return best if best != NULL and best.size == size else NULL
    if best != NULL or not may_have_runs(pool, heap, size, requester):
        return best

    cdef size_t best_size = 0, found_size, looks = 0
    cdef Cursor cursor
    cdef Block* block = cursor_start(&cursor, pool, heap, 0)
    while block != NULL and looks < LONGEST_SWEEP:
        looks += 1
        if not range_suits(block.before, requester):
            found_size = run_size(block, requester, size)
            if found_size >= size and (best == NULL or found_size < best_size):
                best, best_size = block, found_size
        block = cursor_advance(&cursor)
    return best


cdef bint splits_a_page(Block* first, Requester requester) noexcept nogil:
    """Whether the run has an idle page that lies in no one of its ranges."""
    cdef size_t page_size = first.heap.page_size
    cdef size_t whole = whole_page_bytes(first.address, run_size(first, requester, SIZE_MAX), page_size)
    while range_suits(first, requester):
        whole -= whole_page_bytes(first.address, first.size, page_size)
        first = first.after
    return whole > 0


cdef void run_join(PoolState* pool, Block* first, Requester requester) noexcept nogil:
    cdef Fence* fence
    index_remove(first)
    fences_prune(pool, &first.fence)
    while range_suits(first.after, requester):
        fence = &first.after.fence
        while fence != NULL:
            if not fence_has_finished(fence):
                fences_add(pool, &first.fence, fence.lane, fence.sequence)
            fence = fence.next
        fences_clear(pool, &first.after.fence)
        index_remove(first.after)
        block_join_next(pool, first)
    heap_insert(pool, first)


cdef bint runs_join_split_pages(PoolState* pool, Heap* heap, Requester requester) noexcept nogil:
    """Makes one range, with all their fences, of each run that splits a page. False if there was none."""
    cdef bint has_joined = False
    cdef size_t looks = 0
    cdef Cursor cursor
    if not may_have_runs(pool, heap, heap.page_size, requester):
        return False
    cdef Block* block = cursor_start(&cursor, pool, heap, 0)
    while block != NULL and looks < LONGEST_SWEEP:
        looks += 1
        if looks == LONGEST_SWEEP:  # it may have seen nothing but the middle of one long run
            block = run_start(block, requester)
        if range_suits(block.before, requester) or not range_suits(block, requester) or not splits_a_page(block, requester):
            block = cursor_advance(&cursor)
        elif heap_reserve_splits(pool, 1):
            run_join(pool, block, requester)
            has_joined, looks = True, 0
            block = cursor_start(&cursor, pool, heap, 0)
        else:
            break
    return has_joined


cdef int run_take(SlowPath* slow, Lane* lane, Block* first, size_t size) noexcept nogil:
    """Makes `first` an unlisted block of `size` bytes with no fences, after making the lane wait for them."""
    cdef PoolState* pool = slow.pool
    cdef Block* block = first
    cdef size_t covered = 0
    cdef int status = OK if heap_reserve_splits(pool, 1) else OUT_OF_HOST_MEMORY
    while status == OK and covered < size:
        status = stream_await_all(slow, lane, &block.fence)
        covered += block.size
        block = block.after
    if status != OK:
        return status

    cdef Block* last = block.before
    cdef Index* index = last.index
    block = first
    while block != last.after:
        index_remove(block)
        block = block.after
    if covered > size:
        index_insert(index, heap_split(pool, last, last.size - (covered - size)))
    fences_clear(pool, &first.fence)
    while first.size < size:
        fences_clear(pool, &first.after.fence)
        block_join_next(pool, first)
    return OK
