# An exception cannot pass through PyTorch, so a hook returns an Outcome and leaves the error's text for this thread.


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
    thread_message.assign(<bytes>f"gpualloc: {type(error).__name__}: {error}".encode(errors="replace"))
    if isinstance(error, KeyboardInterrupt):
        PyErr_SetInterrupt()
    return FAILED


cdef Outcome fail_to_allocate(why, asked, int device, free_bytes, PoolState* pool) noexcept:
    """Programs that shrink their batches look for PyTorch's own first words, and read the sizes from them."""
    total = torch_size(pool.context.total_bytes)
    text = "more than 1EB memory" if asked >= 1 << 60 else torch_size(asked)
    text = (
        f"CUDA out of memory. Tried to allocate {text}. GPU {device} has a total capacity of {total} "
        f"of which {torch_size(free_bytes)} is free. {why}"
    )
    thread_message.assign(<bytes>text.encode(errors="replace"))
    return OUT_OF_MEMORY


cdef str torch_size(nbytes):
    return format_size(nbytes) if nbytes < 1 << 40 else f"{nbytes / (1 << 30):.2f} GiB"


cdef public const char* ga_torch_message() noexcept nogil:
    return thread_message.c_str()


cdef Outcome refuse(const char* why) noexcept nogil:
    thread_message.assign(why)
    return FAILED


cdef Outcome refuse_device() noexcept nogil:
    return refuse("gpualloc: invalid device index")
