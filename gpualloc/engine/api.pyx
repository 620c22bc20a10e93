"""The engine, as one unit of compilation: its files call each other directly, and can be inlined in each other."""

from libc.errno cimport EINTR, ENOMEM, errno
from libc.math cimport sqrt
from libc.stdint cimport SIZE_MAX, UINT64_MAX, int64_t
from libc.stdio cimport fprintf, snprintf, stderr
from libc.stdlib cimport calloc, free, malloc, qsort, realloc
from libc.string cimport memcpy, memset, strcmp, strdup, strlen
from libc.time cimport localtime_r, time_t, tm
from posix.mman cimport MADV_NOHUGEPAGE, MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, madvise, mmap
from posix.mman cimport munmap
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.stat cimport S_IFMT, S_IFREG, fstat, struct_stat
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec
from posix.unistd cimport close, getpid, usleep, write

from gpualloc._driver cimport CAPTURING, DEVICE_MEMORY, DRIVER_CAPTURE_INVALIDATED, DRIVER_INVALID_CONTEXT
from gpualloc._driver cimport DRIVER_INVALID_HANDLE, DRIVER_OUT_OF_MEMORY, HOST_LOCATION, MANAGED_MEMORY
from gpualloc._driver cimport DRIVER_NOT_SUPPORTED, PER_THREAD_STREAM, PINNED_MEMORY
from gpualloc.devices.appeals cimport Appeal, appeal_end, appeal_next
from gpualloc.devices.pthread cimport pthread_atfork, pthread_mutex_init, pthread_mutex_lock, pthread_mutex_unlock
from gpualloc.devices.pthread cimport pthread_self
from gpualloc.devices.watch cimport watch_enter, watch_enter_for, watch_leave, watch_listen, watch_may_clear

# A folder uses only those above it.
include "runtime/failure.pyx"
include "runtime/registry.pyx"
include "runtime/sizes.pyx"
include "runtime/slow_path.pyx"
include "runtime/store.pyx"
include "runtime/table.pyx"
include "ledger/counters.pyx"
include "ledger/recorder.pyx"
include "ledger/writer.pyx"
include "order/clock.pyx"
include "order/contexts.pyx"
include "order/entry.pyx"
include "order/events.pyx"
include "order/fences.pyx"
include "order/lanes.pyx"
include "heap/bins.pyx"
include "heap/debug.pyx"
include "heap/granules.pyx"
include "heap/index.pyx"
include "heap/lookup.pyx"
include "heap/offers.pyx"
include "heap/owners.pyx"
include "heap/ranges.pyx"
include "heap/runs.pyx"
include "heap/tokens.pyx"
include "streams/graphs.pyx"
include "streams/last_users.pyx"
include "streams/lookup.pyx"
include "streams/notices.pyx"
include "streams/progress.pyx"
include "streams/routes.pyx"
include "streams/sharing.pyx"
include "streams/spaces.pyx"
include "streams/uses.pyx"
include "backing/away.pyx"
include "backing/budget.pyx"
include "backing/chores.pyx"
include "backing/costs.pyx"
include "backing/exports.pyx"
include "backing/gate.pyx"
include "backing/mapping.pyx"
include "backing/pages.pyx"
include "backing/paging.pyx"
include "backing/plan.pyx"
include "backing/regions.pyx"
include "backing/slabs.pyx"
include "backing/supply.pyx"
include "backing/transit.pyx"
include "policy/choice.pyx"
include "policy/homecoming.pyx"
include "policy/idle.pyx"
include "policy/journey.pyx"
include "policy/largest.pyx"
include "policy/miss.pyx"
include "policy/settings.pyx"
include "policy/sleep.pyx"
include "policy/spill.pyx"
include "policy/trim.pyx"
include "observe/check.pyx"
include "observe/recording.pyx"
include "observe/survey.pyx"
include "exports.pyx"
include "lifecycle.pyx"
include "pool.pyx"
include "private.pyx"
include "returns.pyx"
include "stack.pyx"
