# hooks.h, as Cython sees it.

from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libcpp cimport bool as cbool


cdef extern from "integrations/torch/hooks.h" namespace "gpualloc" nogil:
    enum Outcome:
        DONE
        OUT_OF_MEMORY
        FAILED

    enum SizeClass:
        ANY_SIZE
        SMALL
        LARGE
        SIZE_CLASSES

    struct Tally:
        int64_t current, peak, allocated, freed

    struct Usage:
        Tally blocks[3]
        Tally bytes[3]
        int64_t retries, failures, reserved, peak_reserved
        int64_t growths, shrinkages, grown_bytes, shrunk_bytes

    struct Stream:
        void* handle
        cbool immortal

    enum Action:
        ALLOC
        FREE_REQUESTED
        FREE_COMPLETED
        SEGMENT_MAP
        SEGMENT_UNMAP
        SNAPSHOT
        OOM
        ANNOTATION

    enum Stacks:
        NO_STACKS
        OF_LIVE_BLOCKS
        OF_ALLOCATIONS
        OF_EVERYTHING

    struct Event:
        Action action
        int device
        uintptr_t address
        size_t nbytes
        void* stream
        uint64_t space
        int64_t microseconds
        void* note
        cbool shows_stack

    struct Piece:
        int device
        cbool starts_segment
        uintptr_t address
        size_t size, requested
        void* note
        uint64_t space
        void* stream

    struct Placement:
        void* address
        size_t nbytes
        void* stream

    struct Witness:
        void* (*take_note)(cbool) noexcept nogil
        void (*drop_note)(void*) noexcept nogil
        void (*track)(const Event*) noexcept nogil

    struct HistorySettings:
        cbool is_on, clears
        Stacks stacks
        size_t most_events
        uint32_t skipped

    struct Reader:
        void* self
        void (*piece)(void*, const Piece*) noexcept nogil
        void (*event)(void*, const Event*) noexcept nogil

    struct Hooks:
        Outcome (*allocate)(size_t, int, Stream, uint64_t, void**) noexcept nogil
        size_t (*free)(void*, int*) noexcept nogil
        Outcome (*record_stream)(void*, Stream) noexcept nogil
        Outcome (*usage)(int, Usage*) noexcept nogil
        Outcome (*reset_totals)(int) noexcept nogil
        Outcome (*reset_peaks)(int) noexcept nogil
        Outcome (*trim)() noexcept nogil
        Outcome (*largest_allocatable)(int, size_t*) noexcept nogil
        Outcome (*get_fraction)(int, double*) noexcept nogil
        Outcome (*set_fraction)(int, double) noexcept nogil
        Outcome (*grant_peer)(int, int) noexcept nogil
        Outcome (*set_caching)(cbool) noexcept nogil
        Outcome (*hold_space)(int, uint64_t) noexcept nogil
        void (*release_space)(int, uint64_t) noexcept nogil
        size_t (*count_holds)(int, uint64_t) noexcept nogil
        Outcome (*enter_space)(int, uint64_t, Stream) noexcept nogil
        void (*leave_space)(int, uint64_t) noexcept nogil
        void (*set_lending)(int, uint64_t, cbool) noexcept nogil
        void (*list_live)(int, uint64_t, void*, void (*)(void*, const Placement*) noexcept nogil) noexcept nogil
        Outcome (*restore)(int, uint64_t, const Placement*, size_t) noexcept nogil
        Outcome (*share)(void*, char*, size_t*, ptrdiff_t*) noexcept nogil
        Outcome (*open_shared)(const char*, size_t, int, void**, void**) noexcept nogil
        void (*close_shared)(void*) noexcept nogil
        Outcome (*pin)(size_t, int, void**) noexcept nogil
        void (*unpin)(void*) noexcept nogil
        void* (*find_pinned)(const void*) noexcept nogil
        Outcome (*record_pinned)(void*, void*) noexcept nogil
        Outcome (*share_pinned)(int) noexcept nogil
        Outcome (*trim_pinned)() noexcept nogil
        void (*pinned_usage)(Usage*) noexcept nogil
        void (*reset_pinned)(cbool) noexcept nogil
        void (*record_history)(const Witness*, HistorySettings) noexcept nogil
        void (*start_tracking)(const Witness*) noexcept nogil
        void (*annotate)(int, void*) noexcept nogil
        void (*note_failure)(size_t, int, void*, size_t) noexcept nogil
        Outcome (*snapshot)(uint64_t, cbool, Reader) noexcept nogil
        const char* (*message)() noexcept nogil
