cimport cython
from libc.stdint cimport uintptr_t

from gpualloc.engine.api cimport BlockHandle, PoolState


@cython.final
cdef class Offer:
    cdef PoolState* engine
    cdef BlockHandle block
    cdef object weak_share          # a WeakBuffer, or None if the pool lasts and the block's owner sees to its life
    cdef uintptr_t address
    cdef readonly size_t nbytes


cdef Offer offer_block(PoolState* engine, BlockHandle block)    # of a paged pool
