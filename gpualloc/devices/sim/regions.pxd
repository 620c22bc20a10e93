from libc.stdint cimport uintptr_t

from gpualloc._driver cimport MemoryKind
from gpualloc.devices.sim.state cimport Card, Page, Region, RegionKind, Sim, Span


cdef Region* region_overlapping(void** tree, uintptr_t start, uintptr_t end) noexcept nogil
cdef Region* region_add(Sim* sim, RegionKind kind, MemoryKind memory, uintptr_t start, size_t nbytes) noexcept nogil
cdef void region_remove(Card* card, Region* region) noexcept nogil
cdef void regions_remove_owned(Sim* sim, uintptr_t start, uintptr_t end) noexcept nogil
cdef bint page_place(Card* card, Page* page) noexcept nogil    # gives it an offset; False if the file is full
cdef int page_file(Card* card, Page* page) noexcept nogil
cdef void page_drop(Card* card, Page* page) noexcept nogil
cdef size_t charged_bytes(MemoryKind memory, size_t nbytes) noexcept nogil
cdef bint span_is_open_to(Card* card, Span span, const Card* user) noexcept nogil
cdef bint host_has(Span span) noexcept nogil


cdef inline Region* region_at(void** tree, uintptr_t address) noexcept nogil:
    return region_overlapping(tree, address, address + 1)


cdef inline bint span_is_accessible(Card* card, Span span) noexcept nogil:
    return span_is_open_to(card, span, card)
