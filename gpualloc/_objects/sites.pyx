from gpualloc._objects.readers cimport read_segments
from gpualloc.engine.api cimport DEBUGGING, PoolState, has_flag, is_exiting, registry_next

import atexit
import os
import sys

from gpualloc._base.sizes import format_size

cdef extern from "Python.h":
    void* PyGILState_GetThisThreadState() nogil

cdef dict sites = {}                # never emptied: blocks point into these bytes
cdef str OWN_FOLDER = os.path.dirname(os.path.dirname(__file__))
cdef tuple LIBRARY_FOLDERS = (OWN_FOLDER + os.sep, os.path.dirname(os.__file__) + os.sep, "<frozen ")
cdef Py_ssize_t MOST_LISTED = 20


cdef bint is_library(str filename):
    return filename.startswith(LIBRARY_FOLDERS) or "/site-packages/" in filename or "/dist-packages/" in filename


cdef const char* find_site() noexcept nogil:
    if PyGILState_GetThisThreadState() == NULL or is_exiting():
        return NULL
    with gil:
        return site_of_caller()


cdef const char* site_of_caller() noexcept:
    """The innermost line outside installed libraries, or the innermost of all if there is none."""
    try:
        innermost = frame = sys._getframe()
    except ValueError:              # a C thread that has once held the GIL
        return NULL
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        frame = innermost
    key = frame.f_code.co_filename, frame.f_lineno
    site = sites.get(key)
    if site is None:
        site = sites.setdefault(key, f"{key[0]}:{key[1]}".encode(errors="backslashreplace"))
    return <bytes>site


cdef list leaks_by_site():
    cdef dict sizes = {}
    cdef PoolState* pool = registry_next(NULL)
    while pool != NULL:
        for segment in read_segments(pool) if has_flag(pool, DEBUGGING) else ():
            for block in segment:
                if block.state == "live":
                    sizes.setdefault(block.site or "an unknown line", []).append(block.nbytes)
        pool = registry_next(pool)
    return sorted([(sum(nbytes), len(nbytes), site) for site, nbytes in sizes.items()], reverse=True)


def _report_leaks():
    leaks = leaks_by_site()
    for nbytes, count, site in leaks[:MOST_LISTED]:
        blocks = "1 block" if count == 1 else f"{count} blocks"
        print(f"gpualloc: leaked at exit: {format_size(nbytes)} in {blocks} allocated at {site}", file=sys.stderr)
    if len(leaks) > MOST_LISTED:
        print(f"gpualloc: leaked at exit: less from each of {len(leaks) - MOST_LISTED} more lines", file=sys.stderr)


cdef int report_leaks_at_exit() except -1:
    atexit.unregister(_report_leaks)
    atexit.register(_report_leaks)
    return 0
