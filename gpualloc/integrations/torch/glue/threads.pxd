# Pointers that are read without a mutex.

cdef extern from * nogil:
    """
    #define ga_load_pointer(place) __atomic_load_n((void**)(place), __ATOMIC_ACQUIRE)
    #define ga_store_pointer(place, value) __atomic_store_n((void**)(place), (void*)(value), __ATOMIC_RELEASE)
    """
    void* load_pointer "ga_load_pointer"(const void* place)
    void store_pointer "ga_store_pointer"(void* place, const void* value)
