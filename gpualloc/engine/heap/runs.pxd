# Runs: neighbouring free ranges with different fences, which one request may take together.
#
# No index lists runs, so they are found by a sweep, which is cut short to keep a miss's time flat. Finding no run
# therefore does not mean that there is none, and a measured length is a lower bound.

from libc.stdint cimport uintptr_t

from gpualloc.engine.state cimport Block, Heap, Lane, PoolState, SlowPath, Space

cdef struct Requester:              # who asks, and so which unfinished fences are no obstacle
    Lane* lane                      # its own; NULL if it can take only what has finished
    bint waits                      # any that has an event

cdef bint range_suits(Block* block, Requester requester) noexcept nogil
# Each stops once it has `enough` bytes, or has looked at `looks` ranges.
cdef size_t run_below(Block* following, Requester requester, size_t enough, size_t looks) noexcept nogil
cdef size_t run_from(Block* first, Requester requester, size_t enough, size_t looks) noexcept nogil
cdef Block* run_find(SlowPath* slow, Heap* heap, size_t size, Requester requester) noexcept nogil
cdef Block* exact_find(Space* space, size_t size, Requester requester, size_t looks) noexcept nogil

cdef int run_await(SlowPath* slow, Lane* lane, Block* first, uintptr_t end) noexcept nogil  # on the GPU
# Makes one unlisted block, with no fences, of that part of a run or a hole. `first` has `address`, and keeps what lies
# below it. Needs two reserved splits, and as many fences as `run_carving_fences` says.
cdef Block* run_carve(PoolState* pool, Block* first, uintptr_t address, size_t size) noexcept nogil
cdef size_t run_carving_fences(Block* first, uintptr_t end) noexcept nogil
cdef int run_take(SlowPath* slow, Lane* lane, Block* first, size_t size) noexcept nogil     # awaits, then carves


cdef inline Block* block_at(Block* block, uintptr_t address) noexcept nogil:
    """Walks down from `block` to the one that has `address`."""
    while block.address > address:
        block = block.before
    return block
