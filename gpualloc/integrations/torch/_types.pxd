# hooks.h, as Cython sees it.

from libc.stdint cimport int64_t, uint64_t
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
        const char* (*message)() noexcept nogil
