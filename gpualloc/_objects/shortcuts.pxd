from cpython.object cimport PyObject

ctypedef void (*Destructor)(PyObject* dying) noexcept
ctypedef object (*FastCall)(self, PyObject** arguments, Py_ssize_t count, PyObject* keywords)

# Each stores Cython's function in `former` and puts `shortcut` in its place, unless that is unsafe or switched off.
cdef int install_call(method, FastCall shortcut, FastCall* former) except -1
cdef int install_dealloc(type extension_type, size_t field_bytes, Destructor shortcut, Destructor* former) except -1
