from gpualloc.engine.api cimport BlockRecord, Usage

cdef object stats_of(Usage* usage)
cdef object info_of(BlockRecord* record)
