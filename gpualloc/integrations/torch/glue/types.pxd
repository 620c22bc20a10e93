# The types of hooks.h, as Cython sees them.

cdef extern from *:
    """
    // What `cdef public` expands to.
    #undef __PYX_EXTERN_C
    #define __PYX_EXTERN_C extern "C" __attribute__((visibility("default")))
    """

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
        ANNOTATE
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
