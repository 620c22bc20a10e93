# What a hit needs from CPython that Cython cannot say.

from cpython.object cimport PyObject

ctypedef void (*Destructor)(PyObject* dying) noexcept
ctypedef object (*FastCall)(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords)

cdef extern from *:
    """
    #if PY_VERSION_HEX >= 0x030C0000
    #define ga_small_int(x) \
        (PyUnstable_Long_IsCompact((PyLongObject*)x) ? PyUnstable_Long_CompactValue((PyLongObject*)x) : -1)
    #else
    #define ga_small_int(x) (Py_SIZE(x) == 1 ? (Py_ssize_t)((PyLongObject*)x)->ob_digit[0] : -1)
    #endif
    #define ga_can_revive (CYTHON_USE_FREELISTS && !CYTHON_USE_TYPE_SPECS && !CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)
    #define ga_revive(x) PyObject_Init(x, Py_TYPE(x))
    #define ga_has_weak_references(x) (*(PyObject**)((char*)(x) + Py_TYPE(x)->tp_weaklistoffset) != NULL)
    #define ga_destructor_of(type) (&((PyTypeObject*)(type))->tp_dealloc)
    #define ga_definition_of(method) (((PyMethodDescrObject*)(method))->d_method)
    #define ga_is_fast_call(method) (Py_IS_TYPE(method, &PyMethodDescr_Type) \
        && ga_definition_of(method)->ml_flags == (METH_FASTCALL | METH_KEYWORDS))
    #define ga_entry_of(method) (&ga_definition_of(method)->ml_meth)
    """
    ctypedef void* PyCFunction
    Py_ssize_t small_int "ga_small_int"(object value)   # its value if that is below 2**30, else negative
    const bint CAN_REVIVE "ga_can_revive"               # there is a GIL, and instances hold no reference to their type
    void revive "ga_revive"(PyObject* dead)             # gives it one reference again
    bint has_weak_references "ga_has_weak_references"(PyObject* instance)
    Destructor* destructor_of "ga_destructor_of"(type extension_type)
    void gc_track "PyObject_GC_Track"(PyObject* instance)
    void gc_untrack "PyObject_GC_UnTrack"(PyObject* instance)
    bint is_fast_call "ga_is_fast_call"(object method)
    PyCFunction* entry_of "ga_entry_of"(object method)  # the C function behind a method that `is_fast_call`
