# The "dealloc" shortcut. Even from its freelist, Cython's making and ending of an object costs more than the engine's
# hit. So Buffer gets a destructor (`tp_dealloc`) that keeps one whose free is a hit as a blank for the next allocation:
# with no references, its fields None, and hidden from the collector.
#
# What that assumes of CPython and Cython is checked at import. If it does not hold, Cython's destructor stays: users
# lose only speed, and test_shortcuts.py fails.

ctypedef void (*Destructor)(PyObject* dying) noexcept

cdef extern from "Python.h":
    """
    #define ga_has_gil (!CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)
    """
    const bint HAS_GIL "ga_has_gil"
    enum:
        Py_TPFLAGS_BASETYPE, Py_TPFLAGS_HAVE_GC, Py_TPFLAGS_HEAPTYPE
    ctypedef struct TypeSlots "PyTypeObject":
        Destructor tp_dealloc
        Destructor tp_finalize
        Destructor tp_del

cdef enum:
    MOST_BLANKS = 64

cdef PyObject* blanks = NULL        # linked through `block.ptr`
cdef int blank_count = 0
cdef Destructor end_buffer = NULL   # Cython's own


cdef inline PyObject* blank_buffer() except NULL:
    """A new reference."""
    global blanks, blank_count
    cdef PyObject* blank = blanks
    if unlikely(blank == NULL):
        return new_reference(Buffer.__new__(Buffer))
    blanks = <PyObject*>(<Buffer>blank).block.ptr
    blank_count -= 1
    revive(blank)                   # only now, so that tracemalloc names this caller's line
    gc_track(blank)
    return blank


cdef void blank_or_end_buffer "ga_blank_or_end_buffer"(PyObject* dying) noexcept:
    """`dying` has no references, so it must not be put in a variable that counts one."""
    global blanks, blank_count
    cdef BlockHandle* block = &(<Buffer>dying).block
    if unlikely(
        blank_count >= MOST_BLANKS or (<Buffer>dying).shared is not None or has_weak_references(dying)
        or (
            block.token != 0
            and not try_give_back((<Buffer>dying).internals.engine, (<Buffer>dying).internals.stack, block)
        )
    ):
        end_buffer(dying)
        return
    gc_untrack(dying)
    if (<Buffer>dying).own_stream is not None:
        (<Buffer>dying).own_stream = None   # each of these may run code that allocates, so it is listed only afterwards
    (<Buffer>dying).internals = None
    (<Buffer>dying).allocator = None
    block.ptr = blanks
    blanks = dying
    blank_count += 1


def _obstacles(type extension_type not None, size_t field_bytes):
    """`field_bytes` is the size of the fields that the shortcut resets, or knows that it need not."""
    cdef TypeSlots* slots = <TypeSlots*>extension_type
    flags = extension_type.__flags__
    hazards = {
        "no GIL guards the list of dead objects": not HAS_GIL,
        "instances hold a reference to their type": flags & Py_TPFLAGS_HEAPTYPE,
        "it can be subclassed": flags & Py_TPFLAGS_BASETYPE,
        "it has a base class to end": extension_type.__base__ is not object,
        "the collector does not track it": not flags & Py_TPFLAGS_HAVE_GC,
        "it has a finalizer": slots.tp_finalize != NULL or slots.tp_del != NULL,
        "it has a __dict__": extension_type.__dictoffset__ != 0,
        "its weak references are not in a field": extension_type.__weakrefoffset__ <= 0,
        "it has other fields than were expected": extension_type.__basicsize__ != sizeof(PyObject) + field_bytes,
    }
    return [hazard for hazard, is_present in hazards.items() if is_present]


def _count_blanks():
    return blank_count


# For the benchmarks. The other shortcut is the lock's, in engine/runtime/lock.h.
cdef set switched_off = set(os.environ.get("GPUALLOC_NO_SHORTCUTS", "").replace(",", " ").split())
if not switched_off <= {"dealloc", "ownership"}:
    raise ValueError(f"GPUALLOC_NO_SHORTCUTS may name dealloc and ownership, not {sorted(switched_off)}")

# The six pointers are Cython's table of methods, `internals`, `allocator`, `own_stream`, `shared` and `__weakref__`.
# Before you count a new field here, reset it in `blank_or_end_buffer`.
if "dealloc" not in switched_off and not _obstacles(Buffer, sizeof(BlockHandle) + 6 * sizeof(void*)):
    end_buffer = (<TypeSlots*>Buffer).tp_dealloc
    (<TypeSlots*>Buffer).tp_dealloc = blank_or_end_buffer
