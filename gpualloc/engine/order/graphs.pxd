# What ties captured memory to the life of the graphs that replay into it.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport PoolState, SlowPath, Space

# The space of the graph that `stream` is capturing, held by that graph. Graphs that give one `key` share it.
cdef int space_of_capture(SlowPath* slow, void* stream, uint64_t key, Space** found) noexcept nogil
cdef Space* space_with_key(PoolState* pool, uint64_t key) noexcept nogil    # opens it if need be; NULL without memory
cdef void spaces_drain(PoolState* pool) noexcept nogil  # lets go of private spaces with no owner, once their work ends
cdef void graphs_reap(PoolState* pool) noexcept nogil   # closes the spaces whose graphs are all gone
cdef bint any_graph_exists() noexcept nogil             # known to any pool; if none does, no known capture is under way
