# What gpualloc needs from CPython that Cython cannot say.

from cpython.object cimport PyObject
from cpython.pystate cimport PyThreadState

cdef extern from *:
    """
    #include <frameobject.h>
    #if PY_VERSION_HEX >= 0x030C0000
    #define ga_small_int(x) \
        (PyUnstable_Long_IsCompact((PyLongObject*)x) ? PyUnstable_Long_CompactValue((PyLongObject*)x) : -1)
    #else
    #define ga_small_int(x) (Py_SIZE(x) == 1 ? (Py_ssize_t)((PyLongObject*)x)->ob_digit[0] : -1)
    #endif
    #define ga_adopt(x) (x)
    #define ga_revive(x) PyObject_Init(x, Py_TYPE(x))
    #define ga_has_weak_references(x) (*(PyObject**)((char*)(x) + Py_TYPE(x)->tp_weaklistoffset) != NULL)

    static inline PyObject* ga_or_none(void* found) { return found ? (PyObject*)found : Py_NewRef(Py_None); }
    #define ga_current_context() ga_or_none(Py_XNewRef(PyThreadState_Get()->context))
    #define ga_current_call() ga_or_none(PyThreadState_GetFrame(PyThreadState_Get()))
    #define ga_caller_of(call) ga_or_none(PyFrame_GetBack((PyFrameObject*)(call)))
    static inline int ga_can_be_suspended(PyObject* call) {
        PyCodeObject* code = PyFrame_GetCode((PyFrameObject*)call);
        int flags = code->co_flags;
        Py_DECREF(code);
        return (flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)) != 0;
    }
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetGenerator(call) Py_XNewRef((call)->f_gen)
    #endif
    #define ga_generator_of(call) ga_or_none(PyFrame_GetGenerator((PyFrameObject*)(call)))

    /* A generator has a record for the exception that it is handling, which is in the thread's list while it runs. */
    static inline size_t ga_depth_of(PyThreadState* thread, void* generator) {
        size_t depth = 0;
        for (_PyErr_StackItem* item = thread->exc_info; item != NULL; item = item->previous_item, depth++)
            if ((size_t)((char*)item - (char*)generator) < (size_t)PyGen_Type.tp_basicsize) return depth;
        return SIZE_MAX;
    }

    /* A context keeps its variables in an immutable tree, whose types are all called "hamt...". Only the thread that
       is in the context can replace the tree, and the collector's way to walk it writes nothing. */
    typedef struct { void* type; PyObject* found; } ga_search;
    static inline int ga_search_node(PyObject* node, void* data) {
        ga_search* search = (ga_search*)data;
        PyTypeObject* type = Py_TYPE(node);
        if (type == search->type) return search->found = node, 1;
        if (type->tp_flags & Py_TPFLAGS_HEAPTYPE || strncmp(type->tp_name, "hamt", 4) != 0) return 0;
        return type->tp_traverse(node, ga_search_node, data);
    }
    static inline PyObject* ga_find_in_context(PyThreadState* thread, void* type) {
        ga_search search = {type, NULL};
        if (thread->context != NULL) PyContext_Type.tp_traverse(thread->context, ga_search_node, &search);
        return search.found;
    }
    """
    Py_ssize_t small_int "ga_small_int"(object value)   # its value if that is below 2**30, else negative
    object adopt "ga_adopt"(PyObject* reference)        # takes it over, where a cast would count another
    PyObject* new_reference "Py_NewRef"(object value)
    void revive "ga_revive"(PyObject* dead)             # gives it one reference again
    bint has_weak_references "ga_has_weak_references"(PyObject* instance)
    void gc_track "PyObject_GC_Track"(PyObject* instance)
    void gc_untrack "PyObject_GC_UnTrack"(PyObject* instance)

    # Each of these three gives None if there is none. A call is a frame object.
    object current_context "ga_current_context"()       # itself, where `contextvars` gives only copies
    object current_call "ga_current_call"()
    object caller_of "ga_caller_of"(object call)
    bint can_be_suspended "ga_can_be_suspended"(object call)
    object generator_of "ga_generator_of"(object call)
    bint is_coroutine "PyCoro_CheckExact"(object generator)

    # These two need no GIL, but `thread` must be the state of the calling thread.
    size_t depth_of "ga_depth_of"(PyThreadState* thread, void* generator) nogil     # SIZE_MAX unless it is running
    PyObject* find_in_context "ga_find_in_context"(PyThreadState* thread, void* type) nogil     # a variable's value
