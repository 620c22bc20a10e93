# Every struct of the engine. All of it is on the host, and guarded by the pool's lock unless a comment says otherwise.

from libc.stdint cimport uint16_t, uint64_t, uint8_t, uintptr_t

from gpualloc._driver cimport Context, MemoryKind, Scope
from gpualloc.engine.observe.recorder cimport Recorder
from gpualloc.engine.runtime.platform cimport Lock




cdef enum:
    MIB = 1048576
    ALIGNMENT_BITS = 8
    ALIGNMENT = 256
    SMALL_LIMIT = 1048576           # smaller blocks have bins, and a heap of their own so they pin no large page
    BIN_COUNT = 4096                # SMALL_LIMIT / ALIGNMENT
    BIN_WORDS = 64
    SIZE_BITS = 47                  # no request or region reaches 2**SIZE_BITS
    CLASS_COUNT = 1152              # covers every such size
    CLASS_WORDS = 18
    MARK_COUNT = 16
    LANE_BUCKETS = 64
    FAULT_BYTES = 512

cdef enum:
    SMALL_HEAP
    LARGE_HEAP
    HEAP_COUNT

cdef enum Backing:
    PAGED
    SLAB
    EXACT

cdef enum PoolFlag:                   # reasons to leave the fast path; bits of PoolState.flags
    WATCH_CONTEXT = 1               # whole allocations die with their context, so each hit asks after it
    WANT_SITES = 2
    DEBUGGING = 4
    CAPS_IDLE = 8                   # a free may have to give memory back
    LOST_CONTEXT = 16
    IN_FORKED_CHILD = 32
    OVER_LIMIT = 64                 # the limit was lowered beneath what could be released then

cdef enum BlockState:
    SPARE                           # a node that describes nothing
    LIVE
    BINNED
    FREE                            # in an index
    QUARANTINED                     # poisoned by debug mode
    BURIED                          # a freed stack entry beneath a live one
    RETIRING                        # addresses whose pages went elsewhere, mapped until their fence finishes
    HOLE                            # addresses with nothing mapped
    EDGE                            # joins the two ends of a region


cdef struct Fence:                  # "everything queued on `lane` up to `sequence`"
    Fence* next
    Lane* lane                      # NULL: no fence
    uint64_t sequence               # 0 on a live block: a use, to be stamped when the block is freed


cdef struct Block:                  # a range of addresses. Blocks tile their region.
    Block* next                     # in its size class, bin, queue or store
    Block* previous
    size_t size
    uintptr_t address
    Block* before                   # neighbours by address; for a stack entry, those beneath and above
    Block* after
    Index* index                    # the one that lists it, else NULL
    uint16_t size_class             # in that index; in a bin, how many lie beneath it
    uint16_t generation             # part of the token, so that a stale token is refused
    uint8_t state
    uint8_t is_guarded              # debug mode wrote guard bytes after `requested`
    Fence fence                     # the first of a list; a live block's own lane
    size_t requested
    void* owner                     # the PoolState or StackState that frees it
    Heap* heap
    const char* site                # the line that allocated it; never freed


cdef struct Region:                 # one address reservation, or one whole allocation
    Block edge                      # comes first, so an edge can be cast to its region
    Region* next
    Region* previous
    uintptr_t base                  # as the driver gave them; `edge` has the usable part
    size_t size
    uint64_t* pages                 # the handle mapped at each page


cdef struct Index:                  # free ranges by size class: a two-level segregated fit
    uint64_t summary                # a bit for each word that is not 0
    size_t bytes
    uint64_t words[CLASS_WORDS]     # a bit for each class that is not empty
    Block* heads[CLASS_COUNT]


cdef struct Bins:                   # small blocks that were just freed, by exact size and unmerged
    uint64_t summary
    uint64_t words[BIN_WORDS]       # a bit for each bin that may hold something
    Block* heads[BIN_COUNT]


cdef struct Heap:
    int number                      # SMALL_HEAP or LARGE_HEAP
    size_t page_size
    size_t reserved
    Region* regions
    Block* retiring
    uint64_t retiring_swept         # the pool's `progress` when every retiring range was last looked at
    uint64_t multi_lane_swept          # and every multi-lane one
    Index ready                     # free ranges that nothing uses any more
    Index multi_lane                # free ranges that several lanes may still use
    Index holes


cdef struct Mark:                   # an event, and the last sequence number that it covers
    void* event
    uint64_t sequence


cdef struct Lane:                   # one stream, or one stream's part in an arena
    # A free is stamped with `clock`, and recording an event advances it: finished <= recorded < clock. Lanes are
    # reused but never freed, and their clocks never go back, so a fence may outlive the stream that it names.
    uint64_t clock
    uint64_t stamped                # the latest stamp; above `recorded` while some free has no event
    size_t users                    # live blocks and uses that name this lane
    bint is_lazy                    # a free needs no driver call
    int attached                    # holders who keep the stream alive; the legacy lane has one
    void* stream
    uint64_t stream_id              # tells it from a later stream with the same handle
    PoolState* pool
    Lane* next_in_bucket
    Lane* next
    uint64_t recorded
    uint64_t finished
    uint64_t settled                # `finished` when its indexes were last swept
    bint is_graph                   # its fences cannot be waited for, and finish when the arena dies
    Arena* arena                    # NULL once that has happened
    int oldest_mark
    int mark_count
    Mark marks[MARK_COUNT]          # a ring
    Index indexes[HEAP_COUNT]       # free ranges that only this lane may still use
    Bins bins


cdef struct Arena:                  # the memory of one captured graph, or of several that share a key
    Arena* next
    uint64_t key                    # 0 if it is not shared
    uint64_t capture_id             # of the latest capture that retained it
    int graphs                      # atomic: the driver's thread counts it down


cdef struct Store:                  # nodes of one size, in chunks that never move
    void* spare
    size_t spare_count
    size_t node_size
    void* chunks


cdef struct Counters:
    size_t live_bytes
    size_t peak_live_bytes
    size_t live_blocks
    size_t reserved_bytes
    size_t peak_reserved_bytes
    size_t pages_moved


cdef struct PoolState:
    int flags                     # atomic: read before the lock is taken
    bint reuses_in_order            # device memory: a lane may take back what it freed before that has finished
    size_t rounding                 # sizes are rounded up to a multiple of this + 1
    size_t bin_limit                # smaller blocks use the bins
    Lane* legacy
    Recorder* recorder
    Counters counters
    Store blocks
    Lock lock

    Context context
    MemoryKind kind
    Backing backing
    size_t capacity                 # the most that this kind of memory could ever hold
    size_t limit
    size_t headroom
    size_t idle_limit               # a free that leaves more than this idle gives memory back
    uint64_t peers                  # a bit for each other device that may touch the pages
    int releasing                   # threads that are freeing slabs without the lock; those still count as reserved
    size_t demand                   # the most bytes ever wanted at once; unlike the peaks, only a trim resets it
    size_t repeated_moves                    # bytes moved, or passed between the heaps, that new demand does not explain

    Store fences
    uint64_t progress               # rises whenever a fence may have finished
    Lane* lanes
    Lane* spare_lanes
    size_t lane_count
    size_t lanes_before_sweep
    Lane* buckets[LANE_BUCKETS]     # by stream handle
    Arena* arenas
    StackState* stacks

    const char* (*find_site)() noexcept nogil   # may take the GIL
    Block* oldest_quarantined
    Block* newest_quarantined
    size_t quarantined_bytes
    void* inspection_stream
    char fault[FAULT_BYTES]         # what `check` or debug mode found, until it is raised

    PoolState* next                 # these three belong to the registry's lock
    int holders
    int pins

    Heap heaps[HEAP_COUNT]


cdef struct LastUser:               # part of a stack's region, and the work that may still touch it
    size_t start
    size_t end
    Lane* lane
    uint64_t sequence


cdef struct StackState:
    PoolState* pool
    Lane* sole_lane                 # not NULL: users[0] is the only last user, and is on this lane
    uintptr_t base                  # 0 while it has no region
    size_t size
    size_t head
    size_t high_water
    Block* top                      # `floor` while it is empty
    LastUser* users                 # only their parts above `head` count
    size_t user_count
    size_t user_capacity
    size_t overflow_bytes
    size_t high_water_overflow
    bint owns_region
    Block* region                   # the pool's block, or the caller's if it brought one
    size_t retry_below              # the region did not fit: ask again once the pool has fewer live bytes
    StackState* next
    Block floor                     # not an entry; the lowest one lies on it


cdef struct SlowPath:                  # one stay on a slow path: the lock is held, and the pool's context is current
    PoolState* pool
    int* ticket
    Scope scope
    bint can_call                   # False if the context could not be entered
    bint can_wait                   # the asking stream can be made to wait for an event
    bint device_is_short            # it was the device, not the limit, that refused to grow
    bint lacks_addresses            # the process had no range of addresses as long as the request
