# The engine's only door: code outside the engine cimports these names from here, and nothing else of it.

# Allocating and freeing
from gpualloc.engine.pool cimport pool_allocate, pool_allocate_in_space, pool_attach_stream, pool_detach_stream
from gpualloc.engine.pool cimport pool_end_use, pool_free, pool_record_stream, pool_try_allocate, pool_try_free
from gpualloc.engine.returns cimport pool_collect_returns
from gpualloc.engine.stack cimport stack_allocate, stack_copy, stack_create, stack_destroy, stack_free
from gpualloc.engine.stack cimport stack_reset_peaks, stack_trim, stack_try_allocate, stack_try_free
from gpualloc.engine.state cimport ALIGNMENT, DEBUGGING, EXACT, FAULT_BYTES, IN_FORKED_CHILD, LOST_CONTEXT, PAGED, SLAB
from gpualloc.engine.state cimport WANT_SITES, Backing, Counters, PoolState, StackState

# Spaces, and elastic memory
from gpualloc.engine.policy.idle cimport Sample, pool_release_unneeded, pool_sample
from gpualloc.engine.policy.settings cimport pool_set_spill, pool_spare_end_of_card
from gpualloc.engine.policy.sleep cimport Choice, pool_sleep, pool_wake
from gpualloc.engine.private cimport private_borrow, private_claim, private_enter, private_hold, private_leave
from gpualloc.engine.private cimport private_owners, private_release, private_set_lending
from gpualloc.engine.routes cimport pool_find_tag, pool_next_tag, route_close, route_of_this_thread, route_open
from gpualloc.engine.state cimport Route, Space

# Stream order
from gpualloc.engine.order.lanes cimport is_legacy, may_be_capturing

# Policy and backing
from gpualloc.engine.backing.exports cimport ExportedPage, allocation_of, export_begin, export_end, export_is_live
from gpualloc.engine.backing.exports cimport export_page
from gpualloc.engine.heap.tokens cimport handle_clear
from gpualloc.engine.policy.largest cimport pool_largest_allocatable
from gpualloc.engine.policy.settings cimport pool_cap_idle, pool_grant_peer, pool_set_budget, pool_set_slack
from gpualloc.engine.policy.settings cimport pool_shrink_cutoffs, pool_start_debugging
from gpualloc.engine.policy.trim cimport pool_trim

# Counting, checking and recording
from gpualloc.engine.observe.check cimport pool_check, pool_take_fault
from gpualloc.engine.observe.recorder cimport LONGEST_CELLS, Recorder, Site, recorder_close, recorder_open
from gpualloc.engine.observe.recording cimport pool_start_recording, pool_stop_recording
from gpualloc.engine.observe.survey cimport BlockRecord, Pressure, Usage, has_eased, pool_counters, pool_pressure
from gpualloc.engine.observe.survey cimport pool_records, pool_reset_peaks, pool_shortage, pool_usage

# Lifetime, settings and failures
from gpualloc.engine.runtime.failure cimport SPILL_ALLOWED, SPILL_FAILED, SPILL_GOES_ON, SPILL_OFF, Failure
from gpualloc.engine.runtime.failure cimport last_failure
from gpualloc.engine.runtime.lifecycle cimport pool_create, pool_release, pools_reap
from gpualloc.engine.runtime.platform cimport CONTEXT_LOST, CORRUPTED, DRIVER_ERROR, FORKED, INVALID_ARGUMENT
from gpualloc.engine.runtime.platform cimport INVALID_STREAM, OK, OUT_OF_HOST_MEMORY, OUT_OF_MEMORY, BlockHandle
from gpualloc.engine.runtime.platform cimport atomic_add, atomic_load, atomic_store, is_exiting, likely, unlikely
from gpualloc.engine.runtime.registry cimport registry_hold, registry_next, registry_pin, registry_unpin
from gpualloc.engine.runtime.slow_path cimport has_flag, is_forked
