# Arenas: what ties captured memory to the life of the graphs that replay into it.

from libc.stdint cimport uint64_t

from gpualloc.engine.state cimport Arena, PoolState, SlowPath




# The arena of the graph that `stream` is capturing, retained by that graph. Graphs that give one `key` share it.
cdef int arena_of_capture(SlowPath* slow, void* stream, uint64_t key, Arena** found) noexcept nogil
cdef void arenas_reap(PoolState* pool) noexcept nogil   # finishes the lanes of those whose graphs are all gone
cdef bint any_graph_exists() noexcept nogil             # known to any pool; if none does, no known capture is under way
