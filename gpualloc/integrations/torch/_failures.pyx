# distutils: language = c++
# distutils: extra_compile_args = -std=c++17

from cpython.exc cimport PyErr_SetInterrupt
from libcpp.string cimport string

from gpualloc._core cimport ga_check
from gpualloc.integrations.torch._types cimport DONE, FAILED, OUT_OF_MEMORY

from gpualloc._base.errors import OutOfMemoryError


cdef extern from * nogil:
    """
    #include <string>

    static thread_local std::string thread_message;
    """
    string thread_message


cdef Outcome fail_with_status(int status) noexcept with gil:
    try:
        ga_check(status)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome fail(BaseException error) noexcept:
    cdef bint out_of_memory = isinstance(error, OutOfMemoryError)
    # Libraries that shrink their batches look for PyTorch's own first words.
    text = f"CUDA out of memory. {error}" if out_of_memory else f"gpualloc: {type(error).__name__}: {error}"
    thread_message.assign(<bytes>text.encode(errors="replace"))
    if isinstance(error, KeyboardInterrupt):
        PyErr_SetInterrupt()
    return OUT_OF_MEMORY if out_of_memory else FAILED


cdef const char* message() noexcept nogil:
    return thread_message.c_str()


cdef Outcome refuse(const char* why) noexcept nogil:
    thread_message.assign(why)
    return FAILED


cdef Outcome refuse_device() noexcept nogil:
    return refuse("gpualloc: invalid device index")
