# Every struct of the engine. All of it is on the host, and guarded by the pool's lock unless a comment says otherwise.
# docs/architecture.md has a glossary, and a worked example.

cdef enum:
    MIB = 1048576
    ALIGNMENT_BITS = 8
    ALIGNMENT = 256
    SMALL_LIMIT = 1048576           # smaller blocks have bins, and a heap of their own so they keep no large page
    NARROW_GAP = 8388608            # a shorter free range is mostly parts of pages that its live neighbours keep
    BIN_COUNT = 4096                # SMALL_LIMIT / ALIGNMENT
    BIN_WORDS = 64
    SIZE_BITS = 47                  # no request or region reaches 2**SIZE_BITS
    CLASS_COUNT = 1152              # covers every such size
    CLASS_WORDS = 18
    MARK_COUNT = 16
    ANY_STREAM = 3                  # in place of a handle: memory that every stream may use, and so none has first
    FIRST_BUCKETS = 16
    FAULT_BYTES = 512
    LANDMARK_COUNT = 2048

cdef enum:                          # they keep short blocks off large pages: see docs/pages.md
    SMALL_HEAP                      # blocks below SMALL_LIMIT
    MEDIUM_HEAP                     # those below `Paging.least_large`
    LARGE_HEAP                      # any other block
    HUGE_HEAP                       # those whose pages are too large for that; only the paged backing has it
    HEAP_COUNT

cdef enum Library:                  # each has its own lane on a stream: see order/handles.pxd
    NO_LIBRARY                      # a caller of the pool itself
    PYTORCH_LIBRARY
    CUPY_LIBRARY
    DRIVER_POOL_LIBRARY             # whoever would have drawn on the driver's stream-ordered pool

cdef enum BackingKind:              # as users choose it. The last two share a table
    PAGED
    SLAB
    EXACT

cdef enum PoolFlag:                 # reasons to leave the fast path; bits of PoolState.flags
    WATCH_CONTEXT = 1               # whole allocations die with their context, so each hit asks whether it lives
    WANT_SITES = 2
    DEBUGGING = 4
    CAPS_IDLE = 8                   # a free may have to give memory back
    LOST_CONTEXT = 16
    IN_FORKED_CHILD = 32
    OVER_LIMIT = 64                 # the limit was lowered beneath what could be released then
    RECORDER_BEHIND = 128           # its reader is slow, so calls pause for it
    HAS_ROUTES = 256                # a request has to find out its space
    HAS_SPACES = 512                # a freed block may be of another space than the default
    PAGES_AWAY = 1024               # or lie on pages that are not on the card
    STREAMS_COMPETE = 2048          # or be due to pass to another stream: see streams/sharing.pyx
    HAS_OFFERS = 65536              # or be known outside the pool: see exports.pxd
    WIDE_HITS = 69376               # those five, which cost a hit only a function call
    CROWDS_CARD = 4096              # it has part of the card's end, which idle memory may not keep
    MISALIGNED = 8192               # some ranges are from before its rounding was raised

cdef enum BlockState:
    SPARE                           # a node that describes nothing
    LIVE
    BINNED
    FREE                            # in an index
    STRANDED                        # free, but on a page that is away from the card: see backing/away.pyx
    QUARANTINED                     # poisoned by debug mode
    BURIED                          # a freed stack entry beneath a live one
    CLAIMED                         # set apart by a thread that is calling the driver without the lock
    FILLING                         # the same for a hole that it maps pages into
    RETIRING                        # addresses whose pages went elsewhere, and that are still to be unmapped
    RELEASING                       # the same for one page that is then given up
    HOLE                            # addresses with nothing mapped
    EDGE                            # joins the two ends of a region

cdef enum Place:                    # where a page is
    ON_CARD
    ASLEEP                          # on the host
    SPILLED                         # on the host too, and counted against the pool's `spill`
    PARKED                          # on the host too, with the whole program stopped
    DROPPED                         # nowhere: its addresses wait for a wake

ctypedef void (*SpillWarning)(size_t spilled, size_t allowed) noexcept nogil    # may take the GIL
ctypedef void (*PageListener)(uint64_t serial) noexcept nogil                   # may wait
ctypedef void (*RangeListener)(uintptr_t address, size_t size) noexcept nogil   # under the pool's lock

cdef struct Cutoffs:                # each bounds time or host memory, never what is right; tests shrink them all
    unsigned bin_depth              # blocks in a bin. They do not merge, so only so many are kept
    unsigned generations            # times that a block's node is handed out before it is replaced
    size_t quick_look               # entries of one list that a hit examines
    size_t sweep                    # ranges, holes or lanes that a search examines, unless it is thorough
    size_t uses                     # fences of one block that are searched for a duplicate
    size_t last_users               # entries of a stack before one lane's are joined
    size_t unused_lanes             # lanes that stay awake with nothing to do, and that nothing names
    size_t quiet_lanes              # the same, but that a block or a holder names
    size_t retiring_bytes           # of old addresses that wait for a fence, before the pool grows instead of moving
    int marks                       # events of one timeline; at most MARK_COUNT
    double unseen_capture           # seconds that a capture which nobody announced is taken to last after a request
    size_t transit_bytes            # that a sleep or a wake copies at least, while other pages are mapped

cdef struct Link:                   # an entry of a Table, inside the struct that it lists
    uint64_t key
    Link* next
    Link** referrer                 # the pointer that leads here; NULL while it is in no table

cdef struct Table:                  # a hash table that grows. Keys may repeat
    Link** buckets
    unsigned shift                  # 64 - log2 of the number of buckets
    size_t count
    Link* first_buckets[FIRST_BUCKETS]

cdef struct Fence:                  # "everything queued on `lane` when the pool's clock showed `sequence`"
    Fence* next
    Lane* lane
    uint64_t sequence               # 0 on a live block: a use, to be stamped when the block is freed

cdef struct Block:                  # a range of addresses. Blocks tile their region.
    Block* next                     # in its size class, bin, queue or store
    Block* previous
    size_t size
    uintptr_t address
    Block* before                   # neighbours by address; for a stack entry, those beneath and above
    Block* after
    Index* index                    # the one that lists it, else NULL
    uint32_t generation             # part of the token, so that a stale token is refused
    uint16_t size_class             # in that index; in a bin, how many lie beneath it
    uint8_t state
    uint8_t is_guarded              # debug mode wrote guard bytes after `requested`
    Lane* lane                      # its own stream's. Once it is free, that may take it back at once; NULL if any may
    uint64_t freed_at               # on the pool's clock
    Fence* uses                     # a list of the other streams that were recorded
    size_t requested
    void* owner                     # the PoolState or StackState that frees it
    Heap* heap                      # the one that has its addresses, even while another space borrows it
    const char* site                # the line that allocated it; never freed
    size_t uses_until_tidy          # how many more streams may be recorded before its ended uses are dropped

cdef struct Granule:                # the driver's unit of addresses, 2 MiB. A page is mapped at one or more in a row
    uint64_t page                   # the driver's handle
    uint32_t position               # of this granule in that page
    uint32_t count                  # of that page's granules
    Place place
    bint is_mapped
    bint is_occupied                # by a block, as of the last marking: see policy/choice.pyx

cdef struct Region:                 # one address reservation, or one whole allocation
    Block edge                      # comes first, so an edge can be cast to its region
    Link by_size                    # comes second, for the same reason; the exact backing lists free regions by it
    Region* next
    Region* previous
    uintptr_t base
    size_t size
    Granule* granules               # for the paged backing: what is mapped where

cdef struct Index:                  # free ranges by size class: a two-level segregated fit
    uint64_t summary                # a bit for each word that is not 0
    size_t bytes
    uint64_t words[CLASS_WORDS]     # a bit for each class that is not empty
    Block* heads[CLASS_COUNT]

cdef struct Bins:                   # small blocks that were just freed, by exact size and unmerged
    uint64_t summary
    uint64_t words[BIN_WORDS]       # a bit for each bin that may hold something
    Block* heads[BIN_COUNT]

cdef struct Cache:                  # the free ranges that only one lane may still use, and so can take back at once
    Bins bins
    Index indexes[HEAP_COUNT]

cdef struct Heap:
    int number                      # its place in the space's heaps
    Space* space
    size_t reserved                 # on the card
    size_t loose_bytes              # of those, pages that are about to back its addresses, or have just stopped
    size_t away_bytes               # its addresses whose pages are not on the card, or not mapped
    bint is_in_transit              # a sleep or a wake is moving its pages
    Region* regions
    uint64_t pending_swept          # the order's `progress` when every pending range was last looked at
    Index ready                     # free ranges that nothing uses any more
    Index pending                   # unfinished free ranges that are in no lane's cache
    Index holes
    Block* unsorted                 # stranded ranges that nothing uses any more, until `away_sort` has seen them
    Index stranded                  # and what that left of them

cdef struct Mark:                   # an event, and the last stamp that it covers
    void* event
    uint64_t sequence

cdef struct Timeline:               # the events that follow the work of one stream, or of one whole context
    uint64_t recorded               # stamps up to this one have an event, or have finished
    uint64_t finished
    int oldest_mark
    int mark_count
    Mark marks[MARK_COUNT]          # a ring

cdef struct Reach:                  # a context whose streams may touch the pool's memory
    Reach* next                     # only ever added to
    Context context
    Timeline events

cdef struct Order:                  # the pool's one clock: see order/clock.pxd
    uint64_t clock
    uint64_t recorded               # these two are the least of the contexts'
    uint64_t finished
    uint64_t progress               # rises whenever any work is seen to have finished
    uint64_t shared_at              # when the lanes last had to give up their long ranges
    size_t freed_since_poll         # under STREAMS_COMPETE
    uint64_t outwaited              # the stamp for which a request last waited in vain for a capture to end
    bint lacks_fence                # the driver has no event over a whole context, as before CUDA 12.5
    double wary_until               # a capture that nobody announced may be under way until then
    Reach home                      # the pool's own context, and after it those of its peers

cdef struct Lane:                   # one library's part in a stream, or in that stream's capture
    # Lanes are reused but never freed, and the clock never goes back, so a finished fence may outlive its stream.
    Link by_stream                  # comes first, so it can be cast to its lane
    Cache* cache                    # for the default space; NULL until it needs one, and while it rests
    uint64_t stamped                # the latest free or use
    size_t blocks                   # live blocks that were allocated on it
    bint frees_inline               # a free can be a hit: it has a cache, and takes back what it frees
    void* known_as                  # the handle by which a request finds it with no question, if it has a cache and its
    void* stream                    # stream is held. That one has the library in it, and this one is the driver's
    Library library
    size_t uses                     # recorded uses of other lanes' live blocks
    size_t attached                 # holders who keep the stream alive; the legacy lane has one
    size_t keepers                  # slow paths that need it to stay awake while they release the lock
    uint64_t stream_id              # tells it from a later stream with the same handle
    PoolState* pool
    Cache** other_caches            # for the other spaces, by their number less 1. It has these only with `cache`
    size_t other_count
    Space* space                    # the one that lists it: a graph's, or else the default
    bint is_awake                   # it is in its space's list. A lane with nothing to do rests, and costs no time
    bint is_graph                   # its fences cannot be waited for, and finish when its graphs are gone
    bint is_always_idle             # its stream is held for good, and is never given work
    Lane* next                      # in that list, or among the spare lanes
    Lane* next_made
    uint64_t awaited                # the latest stamp that should have an event on this very stream
    uint64_t ended_at               # not 0 once its stream has been destroyed: the stamp after all of its work
    uint64_t settled                # the order's `progress` when its cache was last swept
    uint64_t seen_by_tidy           # the last pass over a block's uses that met this lane
    Timeline events

cdef struct Counters:
    size_t live_bytes
    size_t peak_live_bytes
    size_t allocations
    size_t frees
    size_t reserved_bytes
    size_t peak_reserved_bytes
    size_t pages_moved
    size_t host_bytes

cdef struct Offer:                  # memory that is known outside the pool: see exports.pxd
    Link by_address                 # comes first, so it can be cast to its offer
    Link by_key                     # comes second, for the same reason
    size_t size
    Heap* heap
    Space* graph                    # the borrowing space whose ranges these are; NULL if it is one live block
    Offer* next                     # of that space
    uint64_t serial
    size_t opens
    bint is_registered
    bint is_tracked
    bint has_ended                  # its block has been freed, and goes back at the last close

cdef struct Serial:                 # of a page that another process may have mapped
    Link by_page                    # comes first, so it can be cast to its serial
    uint64_t number

cdef struct Exports:
    Table by_address
    Table by_key
    Table serials

cdef struct Loan:                   # a space that borrows: a graph's, or a private one
    size_t holders                  # graphs that keep it open, and one more for the owners of a private space
    uint64_t last_use               # eager work that was queued by then may touch its ranges
    void* capturer                  # the thread of its first request in a capture
    Space* capturers_space          # where that thread's latest went
    Offer* offers
    size_t opens                    # of those. Each is a holder too
    Space* next                     # the default space heads this list
    Space* previous

cdef struct Ownership:              # of a private space: see private.pxd
    size_t owners
    size_t entries                  # owners that are sending requests to it now
    bint lends
    bint is_released                # it has had its last owner

cdef struct Tag:                    # a space with memory of its own
    char* name
    size_t exported_bytes           # that other processes have open, counted for each. It cannot sleep meanwhile
    bint is_asleep                  # between `sleep` and `wake`
    bint has_warned                 # of a request meanwhile
    size_t sleeps                   # how many it has had, so that whoever keeps a block for reuse can tell
    Counters counters               # its share of the pool's; not kept for the default space
    Space* next                     # which heads this list

cdef struct Space:                  # memory that shares a fate: the pool's ordinary memory, a tag's, or some graphs'
    Link by_key                     # comes first, so it can be cast to its space. Graphs with one key share a space
    PoolState* pool
    size_t number                   # of a tag's; 0 for any other
    bint borrows                    # its ranges are another space's, which gets them back when this one closes
    bint is_exact                   # each block is a whole allocation, and fits only its own size
    bint reuses_in_order            # device memory: a lane may take back what it freed before that has finished
    size_t rounding                 # sizes are rounded up to a multiple of this + 1
    size_t bin_limit                # smaller blocks use the bins
    Lane* lanes                     # those that are awake, the latest first. A stream's are in the default space
    size_t lane_count
    Loan loan
    Ownership ownership
    Tag tag
    Table free_by_size              # for an exact one
    Heap heaps[HEAP_COUNT]

cdef struct Route:                  # sends the requests that are made inside it to a space: see routes.pxd
    Space* space
    void* owner                     # for the router
    bint is_open
    Route* next

cdef struct Router:                 # both are called on the thread that asks, which may not hold the GIL
    Route* (*choose)(PoolState* pool) noexcept nogil    # under the lock. NULL for none
    void (*warn_of_sleep)(const char* tag) noexcept nogil

cdef struct Stray:                  # what the driver is to take back. Any part may be 0
    Stray* next
    uintptr_t address
    size_t mapped_bytes
    size_t reserved_bytes           # of addresses
    uint64_t page
    bint is_pinned_copy             # `page` is the address of a whole allocation
    Heap* heap                      # that still counts the page as reserved
    size_t page_bytes

cdef struct HostPage:
    Link link                       # comes first, so it can be cast to its page
    Stray parts                     # the page, and its window: addresses of its own, at which copies always reach it
    HostPage* next                  # among the unused ones
    HostPage** referrer

cdef struct HostSupply:
    Table by_size                   # the unused ones
    Table by_handle                 # the others
    HostPage* unused
    size_t unused_bytes
    size_t used_bytes
    size_t spilled_bytes            # of those
    size_t most_used
    size_t most_asleep              # since the last `pool.trim()`
    double spilled_at               # when a request last spilled; 0 if none has

cdef struct Chores:                 # what is to go back to the driver: see backing/chores.pyx
    Block* oldest_waiting           # a queue of ranges, by the stamps that must finish before they are unmapped
    Block* newest_waiting
    size_t waiting_bytes
    Block* due                      # those that can be unmapped now
    size_t releasing_bytes          # of all these, what still counts as reserved
    Stray* strays
    size_t flights                  # threads that are calling the driver without the lock
    size_t releasers                # those of them that have taken memory to release from the queue
    pthread_mutex_t mapping_turn    # among the flights, and never with the lock
    bint is_granting                # one of them is opening the pages to a peer, so they must stay where they are

cdef struct Capture:                # one captured graph's hold on its space
    Link by_id                      # comes first, so it can be cast to its capture
    PoolState* pool
    Space* space
    Capture* next_ended

cdef struct Store:                  # nodes of one size, in chunks that never move
    void* spare
    size_t spare_count
    size_t node_size
    size_t worn_out                 # nodes that are never used again
    void* chunks

cdef struct Paging:                 # all that backing/costs.pyx remembers, for all the spaces together
    size_t least_large              # the shortest block of the large heap
    size_t least_huge               # and of the huge one; SIZE_MAX while that is closed
    size_t demand                   # the most bytes wanted at once; unlike the peaks, only giving memory back resets it
    size_t moves                    # of pages, since then
    size_t given_up                 # by how much that reset lowered the demand
    size_t regrowth                 # the lesser of that for the last two
    double slack                    # the user's, as a share of the demand; negative if moves are to earn it

cdef struct Budget:                 # see backing/budget.pyx
    size_t capacity                 # the most that this kind of memory could ever hold
    size_t available                # the most that the pool could hold when the device was last asked
    size_t limit
    size_t headroom

cdef struct Idling:                 # when idle memory goes back with no trim: see policy/idle.pyx
    size_t limit                    # a free that leaves more than this idle gives memory back
    bint spares_end_of_card
    size_t ceiling                  # what could be reserved short of the card's end, when the device was last asked
    size_t freed_while_crowding
    uint64_t waited_for             # the last stamp that such a free has waited for
    size_t demand                   # the most that was seen on the card. A trim or a wake hides that from `Paging`
    bint has_set_aside              # idle ranges wait for their fences, to be released

cdef struct Homecoming:             # see policy/homecoming.pyx
    int is_expected                 # atomic
    bint is_off                     # for tests
    bint is_under_way               # the thread that sees to it is at this pool
    bint watches_frees              # for the one that ends the spike
    bint has_room                   # at the last look
    int failures                    # in a row
    double next_look
    double paid_off_at              # the end of the rest that earlier ones have earned. Until then, pages stay away

cdef struct Away:                   # pages that are not on the card: see backing/away.pyx
    size_t bytes                    # of all the heaps
    size_t departures               # counts up whenever a page leaves the card, or one that has left is replaced
    bint is_in_transit              # a thread is moving pages to or from the host, without the lock
    size_t spill                    # how many bytes may be made on the host when the card is full
    SpillWarning warn_of_spill
    bint has_spilled
    size_t quick_spills             # requests that may spill without the costlier searches, which have just failed
    Homecoming homecoming
    const Gate* parked_behind       # NULL unless the pool is parked
    size_t parked_bytes

cdef struct Peaks:                  # of the live bytes. They lack what the counters have seen since `fold_peak`
    size_t since_reset
    size_t since_sample

cdef struct Lanes:
    Table by_stream
    Lane* spare
    size_t awake_after_tidy         # how many stayed awake the last time that any could be put to rest
    uint64_t tidies                 # counts the passes over blocks' uses

cdef struct Graphs:
    Table captures_by_id
    Table spaces_by_key
    Capture* ended                  # atomic: the driver's thread adds to it

cdef struct Debug:                  # see heap/debug.pyx
    Block* oldest_quarantined
    Block* newest_quarantined
    size_t quarantined_bytes
    void* stream
    size_t inspectors               # threads that are reading or filling blocks without the lock
    char fault[FAULT_BYTES]         # what `check` or debug mode found, until it is raised

cdef struct Listing:                # the pool's entry in the registry, under that one's lock
    PoolState* next
    size_t holders
    size_t visitors

cdef struct PoolState:              # what a hit reads comes first
    int flags                       # atomic: read before the lock is taken
    Recorder* recorder
    Counters counters               # of all its spaces together
    Cutoffs cutoffs
    Paging paging
    Store blocks
    Lock lock
    Order order
    Lane legacy
    Lane anywhere                   # that of ANY_STREAM
    Lanes lanes
    Table tags                      # their spaces, by a hash of the name
    Route* routes                   # the newest first
    const Router* router            # NULL until the first is opened
    Context context
    MemoryKind kind
    const Backing* backing
    Budget budget
    Idling idling
    Chores chores
    HostSupply host
    Away away
    Peaks peaks
    Store fences
    Graphs graphs
    Exports exports
    StackState* stacks
    const char* (*find_site)() noexcept nogil   # may take the GIL
    Debug debug
    Listing listing
    Space space                     # the default one. Inline, for a hit's sake
    Block* landmarks[LANDMARK_COUNT]    # see heap/lookup.pyx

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

cdef struct SlowPath:               # one stay on a slow path: the lock is held, and the pool's context is current
    PoolState* pool
    int* ticket
    Scope scope
    const Gate* gate                # which this thread may pass meanwhile; NULL if there is none
    bint can_call                   # False if the context could not be entered
    bint may_fence                  # False for a mere question, where a fence could break a capture that is unseen
    bint is_captured                # the asking stream is capturing
    bint can_wait                   # the asking stream can be made to wait for an event
    bint may_spill                  # the request is a program's, not for a stack's region
    bint is_thorough                # searches ignore their cutoffs, since the request would otherwise fail
    bint device_is_short            # it was the device, not the limit, that refused to grow
    bint host_is_short              # it had no more to pin
    size_t hidden_room              # bytes that the driver is thought to have, whatever it reports as free
    bint lacks_addresses            # the process had no range of addresses as long as the request

cdef enum Waits:                    # what a request's stream may be made to wait for
    FOR_NOTHING
    FOR_STREAMS                     # the events of single streams
    FOR_CONTEXT                     # and those over the whole context

cdef struct Requester:              # who asks, and so which unfinished fences are no obstacle
    Lane* lane                      # its own; NULL if it can take only what has finished
    int waits

cdef struct Backing:                # how memory is got from the driver and given back. Each call may release the lock
    bint has_pages                  # which can be moved, put to sleep and shared, and which outlive their context
    # These two set `first` to the start of a run that holds the request. One adds at most `most` new bytes, and does
    # nothing else; the other may also move or release what is idle.
    int (*grow)(SlowPath*, Heap*, Lane*, size_t size, Requester, size_t most, Block** first) noexcept nogil
    int (*assemble)(SlowPath*, Heap*, Lane*, size_t size, Requester, Block** first) noexcept nogil
    size_t (*probe)(SlowPath*, size_t nbytes) noexcept nogil        # gives the slow path's `hidden_room`
    int (*trim)(SlowPath*, Heap*, size_t keep) noexcept nogil       # only what is listed as ready
    int (*give_back)(SlowPath*, Block*) noexcept nogil              # a chore that is due
    size_t (*releasable_bytes)(PoolState*, Block*) noexcept nogil   # of a free range
    size_t (*growth_step)(PoolState*) noexcept nogil
