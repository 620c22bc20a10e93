# distutils: language = c++
# distutils: extra_compile_args = -std=c++17

from gpualloc._core cimport Pool
from gpualloc.integrations.torch._failures cimport fail
from gpualloc.integrations.torch._types cimport DONE

from gpualloc._pools.defaults import on_replacement
from gpualloc.integrations.torch._pools import pool_of, pools_used, uncached

ctypedef void (*ForkHandler)() noexcept nogil

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_atfork(ForkHandler, ForkHandler, ForkHandler)


cdef pthread_mutex_t mutex
cdef list _kept = pools_used        # a C variable keeps them to the very end of the process, as tensors may need


cdef void lock_ledger() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void unlock_ledger() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef Outcome find_source(int device, Source* source) noexcept with gil:
    cdef Pool pool
    try:
        pool = pool_of(device)
    except BaseException as error:
        return fail(error)
    source[0] = Source(<PyObject*>pool, pool.handle, device in uncached)
    lock_ledger()
    sources[device] = source[0]
    unlock_ledger()
    return DONE


def _forget_sources():
    lock_ledger()
    for device in range(MAX_DEVICES):
        sources[device].handle = NULL
    unlock_ledger()


pthread_mutex_init(&mutex, NULL)
pthread_atfork(lock_ledger, unlock_ledger, unlock_ledger)
on_replacement(_forget_sources)
