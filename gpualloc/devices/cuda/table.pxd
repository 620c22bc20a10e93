from cuda.bindings cimport cydriver

from gpualloc._driver cimport Driver


cdef const Driver* cuda_driver() noexcept nogil     # usable only after cuInit has succeeded
cdef void page_properties(int ordinal, cydriver.CUmemAllocationProp* properties) noexcept nogil
