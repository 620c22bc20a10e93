# The table of device calls: the only way from the engine to a device. devices/ implements it twice.
#
# Every call returns a CUresult and may come from any thread, with or without the GIL. Only the calls marked "blocks"
# may wait for the device or take the GIL: the engine may make the others under its lock. Unless marked "anywhere", a
# call is made between `enter` and `leave`. Streams 0 and 1 are the legacy stream, whatever 0 may mean to other code
# in the process, and 2 is the calling thread's.

from libc.stdint cimport uint64_t, uintptr_t

cdef enum:  # the CUresult values that callers tell apart
    DRIVER_OK = 0
    DRIVER_INVALID_VALUE = 1
    DRIVER_OUT_OF_MEMORY = 2
    DRIVER_NOT_INITIALIZED = 3
    DRIVER_INVALID_CONTEXT = 201
    DRIVER_INVALID_HANDLE = 400
    DRIVER_NOT_READY = 600
    DRIVER_ILLEGAL_ADDRESS = 700
    DRIVER_CONTEXT_DESTROYED = 709
    DRIVER_ALREADY_REGISTERED = 712
    DRIVER_NOT_REGISTERED = 713
    DRIVER_NOT_SUPPORTED = 801
    DRIVER_CAPTURE_UNSUPPORTED = 900
    DRIVER_CAPTURE_INVALIDATED = 901
    DRIVER_CAPTURE_IMPLICIT = 906   # the legacy stream was named while a blocking stream captures
    DRIVER_UNKNOWN = 999

cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2
    IPC_HANDLE_BYTES = 64
    HOST_LOCATION = -1              # in place of a device ordinal

cdef enum MemoryKind:
    DEVICE_MEMORY
    PINNED_MEMORY
    MANAGED_MEMORY
    PAGEABLE_MEMORY                 # only from `pointer_kind`: an address the driver does not know

cdef enum CaptureStatus:
    NOT_CAPTURING
    CAPTURING
    CAPTURE_BROKEN                  # invalidated, and not yet ended

ctypedef void (*Destructor)(void* data) noexcept nogil

cdef struct Scope:                  # what `enter` changed, for `leave` to restore
    int pushed
    int capture_mode

cdef struct Gate:                   # holds back other threads' launches, copies and fills: see devices/gate.h
    void (*close)() noexcept nogil  # it stays closed until every closer has opened it, from any thread
    bint (*is_clear)() noexcept nogil               # no other thread is still in a call that came before that
    void (*open)() noexcept nogil
    void (*exempt)(int change) noexcept nogil       # 1 lets this thread's calls pass, until -1
    bint (*is_holding)() noexcept nogil             # a call is waiting at it

cdef struct Context:                # one context of one device; copied by value, kept valid by `retain`
    const Driver* driver
    void* handle                    # the CUcontext, or the simulation's state
    uint64_t id                     # never reused in this process, unlike `handle`
    uint64_t card                   # equal for contexts that draw on the same physical memory
    uint64_t identity               # that card's, in every process: the start of its UUID. A simulated one's ordinal
    int ordinal
    size_t total_bytes
    size_t unusable_bytes           # of those that `memory_info` calls free, the most that cannot be allocated
    size_t granularity              # of pages; 0 without virtual memory management
    bint has_host_pages             # `host_page_create` works
    bint is_watched                 # devices/watch.pxd hears of all its captures, and of each stream's end

cdef struct Driver:
    # Contexts. All anywhere.
    void (*retain)(const Context*) noexcept nogil
    void (*release)(const Context*) noexcept nogil
    bint (*is_alive)(const Context*) noexcept nogil             # False once destroyed or reset
    int (*enter)(const Context*, Scope*) noexcept nogil         # makes it current if alive; relaxes the capture mode
    void (*leave)(const Context*, Scope*) noexcept nogil        # only after an `enter` that succeeded

    int (*synchronize)(const Context*) noexcept nogil           # blocks; breaks any capture
    int (*memory_info)(const Context*, size_t* free, size_t* total) noexcept nogil

    # Other devices. Their pages are reached through the owner's `set_access`, and whole allocations by `enable_peer`.
    bint (*can_reach)(const Context*, const Context* owner) noexcept nogil      # anywhere; if the hardware allows it
    int (*enable_peer)(const Context*, const Context* owner) noexcept nogil     # blocks; may be repeated

    # Whole allocations. Pinned memory is portable and device-mapped.
    int (*allocate)(const Context*, MemoryKind, size_t nbytes, uintptr_t* address) noexcept nogil
    int (*free)(const Context*, MemoryKind, uintptr_t address) noexcept nogil   # blocks
    int (*ipc_handle)(const Context*, uintptr_t address, char* handle) noexcept nogil
    int (*pointer_kind)(const Context*, uintptr_t address, MemoryKind* kind) noexcept nogil

    # Pages. They and their addresses outlive the context, and are then given back without `enter`.
    int (*address_reserve)(const Context*, size_t nbytes, uintptr_t* address) noexcept nogil
    int (*address_free)(const Context*, uintptr_t address, size_t nbytes) noexcept nogil
    int (*page_create)(const Context*, size_t nbytes, uint64_t* page) noexcept nogil
    int (*page_release)(const Context*, uint64_t page) noexcept nogil           # takes effect at its last unmap
    int (*page_map)(const Context*, uintptr_t address, size_t nbytes, uint64_t page) noexcept nogil
    int (*page_unmap)(const Context*, uintptr_t address, size_t nbytes) noexcept nogil  # whole mappings; no wait
    # If a page is unmapped elsewhere between its `page_map` and this call, driver 580 fails its every later mapping.
    int (*set_access)(const Context*, uintptr_t address, size_t nbytes, int ordinal) noexcept nogil

    # Streams. The two questions may be asked anywhere, but streams 0 to 2 then may give DRIVER_INVALID_CONTEXT.
    int (*stream_capture_status)(const Context*, void* stream, CaptureStatus* status) noexcept nogil
    int (*stream_id)(const Context*, void* stream, uint64_t* id) noexcept nogil  # breaks that stream's capture
    bint (*stream_is_plausible)(const Context*, void* stream) noexcept nogil    # anywhere; never crashes on garbage
    int (*stream_check_context)(const Context*, void* stream) noexcept nogil    # DRIVER_INVALID_CONTEXT if another's
    int (*stream_create)(const Context*, bint blocking, void** stream) noexcept nogil
    int (*stream_destroy)(const Context*, void* stream) noexcept nogil
    int (*stream_query)(const Context*, void* stream) noexcept nogil
    int (*stream_synchronize)(const Context*, void* stream) noexcept nogil      # blocks
    int (*stream_wait_event)(const Context*, void* stream, void* event) noexcept nogil

    # Events, without timing.
    int (*event_create)(const Context*, void** event) noexcept nogil
    int (*event_destroy)(const Context*, void* event) noexcept nogil
    int (*event_record)(const Context*, void* event, void* stream) noexcept nogil
    int (*event_record_context)(const Context*, void* event) noexcept nogil     # on all streams; breaks any capture
    int (*event_query)(const Context*, void* event) noexcept nogil
    int (*event_synchronize)(const Context*, void* event) noexcept nogil        # blocks

    # Graphs, for a stream that is CAPTURING. After `capture_retain` succeeds, `destructor` runs once, on any thread,
    # when the graph and its executables are gone and their launches have finished. It may not call the driver.
    int (*capture_id)(const Context*, void* stream, uint64_t* id) noexcept nogil
    int (*capture_retain)(const Context*, void* stream, Destructor destructor, void* data) noexcept nogil

    # Transfers and host memory.
    int (*copy_async)(const Context*, uintptr_t dst, uintptr_t src, size_t nbytes,
                      void* stream) noexcept nogil                              # blocks if a side is pageable
    int (*fill_async)(const Context*, uintptr_t dst, uint64_t value, size_t itemsize, size_t count,
                      void* stream) noexcept nogil                              # itemsize is 1, 2, 4 or 8
    int (*host_register)(const Context*, uintptr_t address, size_t nbytes, bint read_only) noexcept nogil
    int (*host_unregister)(const Context*, uintptr_t address) noexcept nogil    # blocks
    int (*prefetch_async)(const Context*, uintptr_t address, size_t nbytes, int location, void* stream) noexcept nogil
    int (*advise)(const Context*, uintptr_t address, size_t nbytes, int advice, int location) noexcept nogil

    # Pages of the host's memory, which are mapped and released as the card's are. Making one takes 0.3 s a GiB.
    int (*host_page_create)(const Context*, size_t nbytes, uint64_t* page) noexcept nogil       # blocks
    size_t (*pinnable_bytes)(const Context*) noexcept nogil     # anywhere; the host is in danger beyond these

    # A page of the card as a file descriptor, which the caller closes. A process that imports it gets a page of its own
    # to map and release, on the same memory. That lasts until every process has let go.
    int (*page_export)(const Context*, uint64_t page, int* descriptor) noexcept nogil
    int (*page_import)(const Context*, int descriptor, size_t nbytes, uint64_t* page) noexcept nogil

    # Both anywhere.
    const Gate* (*gate)(const Context*) noexcept nogil          # NULL if work can be queued without passing one
    void (*let_work_run)(const Context*) noexcept nogil         # blocks for a moment, between two polls
