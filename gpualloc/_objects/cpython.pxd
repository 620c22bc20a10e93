# What gpualloc needs from CPython that Cython cannot say.

from cpython.object cimport PyObject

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
