# Mutexes, and pointers that are read without one.

ctypedef void (*ForkHandler)() noexcept nogil

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(ForkHandler, ForkHandler, ForkHandler)

cdef extern from * nogil:
    """
    #define ga_load_pointer(place) __atomic_load_n((void**)(place), __ATOMIC_ACQUIRE)
    #define ga_store_pointer(place, value) __atomic_store_n((void**)(place), (void*)(value), __ATOMIC_RELEASE)
    """
    void* load_pointer "ga_load_pointer"(const void* place)
    void store_pointer "ga_store_pointer"(void* place, const void* value)
