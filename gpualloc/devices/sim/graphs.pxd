# Called with the mutex held.

from libc.stdint cimport uint64_t

from gpualloc.devices.sim.state cimport Event, Graph, Operation, Queue, Sim


cdef int check_unsafe_call(Sim* sim) noexcept nogil
cdef int check_usable(Queue* queue) noexcept nogil
cdef int check_not_capturing(Queue* queue) noexcept nogil
cdef bint blocking_stream_captures(Sim* sim) noexcept nogil
cdef bint break_captures(Sim* sim, bint only_blocking=*) noexcept nogil
cdef Graph* capture_with_id(Sim* sim, uint64_t id) noexcept nogil

cdef int submit(Queue* queue, Operation* operation) noexcept nogil
cdef int capture_wait(Queue* queue, Event* event) noexcept nogil
cdef int capture_begin(Queue* queue, Graph** graph) noexcept nogil
cdef int capture_end(Graph* graph) noexcept nogil
cdef int graph_launch(Graph* graph, Queue* queue) noexcept nogil
cdef void graph_destroy(Graph* graph) noexcept nogil
