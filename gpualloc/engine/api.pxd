# The engine's only door: its structs, its inline hits, and the functions that other extensions may call.

from libc.stdint cimport uint16_t, uint32_t, uint64_t, uint8_t, uintptr_t

from gpualloc._driver cimport DRIVER_OK, LEGACY_STREAM, NOT_CAPTURING, CaptureStatus, Context, MemoryKind, Scope
from gpualloc._driver cimport Gate
from gpualloc.devices.pthread cimport pthread_mutex_t

include "runtime/platform.pxd"
include "ledger/recorder.pxd"
include "state.pxd"
include "runtime/failure.pxd"
include "runtime/flags.pxd"
include "runtime/registry.pxd"
include "runtime/store.pxd"
include "runtime/table.pxd"
include "ledger/counters.pxd"
include "order/clock.pxd"
include "order/handles.pxd"
include "heap/bins.pxd"
include "heap/index.pxd"
include "heap/ranges.pxd"
include "heap/tokens.pxd"
include "streams/lookup.pxd"
include "streams/routes.pxd"
include "policy/idle.pxd"
include "policy/largest.pxd"
include "policy/settings.pxd"
include "policy/sleep.pxd"
include "policy/trim.pxd"
include "observe/check.pxd"
include "observe/recording.pxd"
include "observe/survey.pxd"
include "exports.pxd"
include "lifecycle.pxd"
include "pool.pxd"
include "private.pxd"
include "returns.pxd"
include "stack.pxd"
