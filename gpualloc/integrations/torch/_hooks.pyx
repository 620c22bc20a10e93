# distutils: language = c++
# distutils: extra_compile_args = -std=c++17
"""The table of functions through which PyTorch reaches the pools. Importing it does not need PyTorch."""

from libc.stdint cimport uintptr_t
from libcpp cimport bool as cbool

from gpualloc.integrations.torch._blocks cimport allocate, free, record_stream
from gpualloc.integrations.torch._failures cimport fail, message
from gpualloc.integrations.torch._history cimport annotate, is_watched, note_failure, note_trim, record_history
from gpualloc.integrations.torch._history cimport snapshot, start_tracking
from gpualloc.integrations.torch._ledger cimport Ledger, forget_sources, newest_ledger
from gpualloc.integrations.torch._pinned cimport find_pinned, pin, pinned_usage, record_pinned, reset_pinned
from gpualloc.integrations.torch._pinned cimport share_pinned, trim_pinned, unpin
from gpualloc.integrations.torch._private cimport count_holds, enter_space, hold_space, leave_space, list_live
from gpualloc.integrations.torch._private cimport release_space, restore, set_lending
from gpualloc.integrations.torch._sharing cimport close_shared, open_shared, share
from gpualloc.integrations.torch._statistics cimport count_all_growth, reset_peaks, reset_totals, usage
from gpualloc.integrations.torch._types cimport DONE, Hooks, Outcome

from gpualloc.integrations.torch import _pools


cdef extern from "integrations/torch/plain.h" namespace "gpualloc::plain" nogil:
    const Hooks* plain_hooks "gpualloc::plain::hooks"
    # Only their addresses are taken, so their parameters are left out.
    void plain_allocate "gpualloc::plain::allocate"()
    void plain_release "gpualloc::plain::release"()
    void plain_record_stream "gpualloc::plain::record_stream"()
    void plain_trim "gpualloc::plain::trim"()
    void plain_set_fraction "gpualloc::plain::set_fraction"()
    void plain_begin_capture "gpualloc::plain::begin_capture"()
    void plain_end_capture "gpualloc::plain::end_capture"()


cdef Outcome trim() noexcept with gil:
    try:
        _pools.trim()
    except BaseException as error:
        return fail(error)
    cdef Ledger* ledger = newest_ledger()
    while ledger != NULL:
        count_all_growth(ledger)
        if is_watched():
            with nogil:
                note_trim(ledger)
        ledger = ledger.older
    return DONE


cdef Outcome largest_allocatable(int device, size_t* nbytes) noexcept with gil:
    try:
        nbytes[0] = _pools.pool_of(device).largest_allocatable()
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome get_fraction(int device, double* fraction) noexcept with gil:
    try:
        fraction[0] = _pools.get_fraction(device)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome set_fraction(int device, double fraction) noexcept with gil:
    try:
        _pools.set_fraction(device, fraction)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome grant_peer(int device, int peer) noexcept with gil:
    try:
        _pools.grant_peer(device, peer)
    except BaseException as error:
        return fail(error)
    return DONE


cdef Outcome set_caching(cbool is_on) noexcept with gil:
    try:
        _pools.set_caching(is_on)
    except BaseException as error:
        return fail(error)
    finally:
        forget_sources()
    return DONE


cdef Hooks table
table.allocate = allocate
table.free = free
table.record_stream = record_stream
table.usage = usage
table.reset_totals = reset_totals
table.reset_peaks = reset_peaks
table.trim = trim
table.largest_allocatable = largest_allocatable
table.get_fraction = get_fraction
table.set_fraction = set_fraction
table.grant_peer = grant_peer
table.set_caching = set_caching
table.hold_space = hold_space
table.release_space = release_space
table.count_holds = count_holds
table.enter_space = enter_space
table.leave_space = leave_space
table.set_lending = set_lending
table.list_live = list_live
table.restore = restore
table.share = share
table.open_shared = open_shared
table.close_shared = close_shared
table.pin = pin
table.unpin = unpin
table.find_pinned = find_pinned
table.record_pinned = record_pinned
table.share_pinned = share_pinned
table.trim_pinned = trim_pinned
table.pinned_usage = pinned_usage
table.reset_pinned = reset_pinned
table.record_history = record_history
table.start_tracking = start_tracking
table.annotate = annotate
table.note_failure = note_failure
table.snapshot = snapshot
table.message = message

plain_hooks = &table


def table_address():
    """Of the Hooks in hooks.h."""
    return <uintptr_t>&table


def plain_addresses():
    """Of PyTorch's two plug-in functions, and of the others by the name of their setter."""
    return <uintptr_t>plain_allocate, <uintptr_t>plain_release, {
        "set_record_stream_fn": <uintptr_t>plain_record_stream,
        "set_reset_fn": <uintptr_t>plain_trim,
        "set_memory_fraction_fn": <uintptr_t>plain_set_fraction,
        "set_begin_allocate_to_pool": <uintptr_t>plain_begin_capture,
        "set_end_allocate_to_pool_fn": <uintptr_t>plain_end_capture,
    }
