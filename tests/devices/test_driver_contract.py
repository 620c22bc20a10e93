"""The same assertions on the CUDA and the simulated table. Where they disagree, the simulation is wrong."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from compiled import probe
from kernels import Span, kernels_for

from gpualloc._base.errors import DriverError
from gpualloc.devices import SimulatedDevice, mem_info

MiB = 1 << 20
PAGE = 2 * MiB
LONG_MS = 500  # a delay that outlasts a few driver calls, even on a card that other tests are using
DEVICE, PINNED, MANAGED, PAGEABLE = range(4)
NOT_CAPTURING, CAPTURING, BROKEN = range(3)
OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 0, 1, 2, 201, 400, 600
CONTEXT_DESTROYED, NOT_SUPPORTED, CAPTURE_UNSUPPORTED, CAPTURE_IMPLICIT = 709, 801, 900, 906

kinds = pytest.mark.parametrize("kind", [DEVICE, PINNED, MANAGED], ids=["device", "pinned", "managed"])


class Table:
    """`table.name(...)` gives a call's result or raises; `table.code(name, ...)` gives its code.

    What the `new_` methods make is given back after the test.
    """

    def __init__(self, device):
        self.device = device
        self.cleanup = contextlib.ExitStack()

    def code(self, name, *arguments, **mode):
        return probe.call(self.device, name, *arguments, **mode)[0]

    def call(self, name, *arguments, **mode):
        code, result = probe.call(self.device, name, *arguments, **mode)
        if code:
            raise DriverError(code, name)
        return result

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def new_memory(self, nbytes=4096, kind=DEVICE):
        address = self.allocate(kind, nbytes)
        self.cleanup.callback(self.free, kind, address)
        return Span(address, nbytes)

    def new_event(self, stream=None):
        event = self.event_create()
        self.cleanup.callback(self.event_destroy, event)
        if stream is not None:
            self.event_record(event, stream)
        return event

    def new_stream(self, blocking=False):
        stream = self.stream_create(blocking)
        self.cleanup.callback(self.stream_destroy, stream)
        return stream

    def new_addresses(self, nbytes=4 * PAGE):
        address = self.address_reserve(nbytes)
        self.cleanup.callback(self.address_free, address, nbytes)
        return address

    def new_page(self, nbytes=PAGE, on_host=False):
        if on_host and not probe.describe(self.device)["has_host_pages"]:
            pytest.skip("this driver has no host pages")
        page = self.host_page_create(nbytes) if on_host else self.page_create(nbytes)
        self.cleanup.callback(self.page_release, page)
        return page

    def new_mapping(self, address, page):
        self.cleanup.callback(self.page_unmap, address, PAGE)
        return self.map(address, page)

    def map(self, address, page):
        self.page_map(address, PAGE, page)
        self.set_access(address, PAGE, self.device.ordinal)
        return Span(address, PAGE)


@pytest.fixture
def table(device):
    table = Table(device)
    with table.cleanup:
        yield table
        device.synchronize()


@pytest.fixture
def sim_table(sim):
    table = Table(sim)
    with table.cleanup:
        yield table


def on_another_thread(function, *arguments, **keywords):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments, **keywords).result()


def during_capture(table, kernels, stream, action):
    """What `action` returns while `stream` captures, and the capture's status afterwards."""
    with kernels.capture(stream) as graph:
        outcome = action(), table.stream_capture_status(stream)
        graph.destroy()
    return outcome


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


# Whole allocations


@kinds
def test_an_allocation_is_aligned_usable_and_known(table, kernels, kind):
    memory = table.new_memory(1000, kind)
    assert memory.ptr % 256 == 0
    assert table.pointer_kind(memory.ptr) == table.pointer_kind(memory.ptr + 999) == kind
    kernels.fill(0, memory, 7)
    assert kernels.read(0, memory) == b"\7" * 1000
    if kind != DEVICE:
        assert ctypes.string_at(*memory) == b"\7" * 1000


def test_the_test_kernels_copy_and_count(table, kernels):
    source, target = table.new_memory(100_001), table.new_memory(100_001)
    kernels.fill(2, source, 1)
    kernels.fill(2, Span(source.ptr + 5, 3), 2)
    kernels.copy(2, target, source)
    kernels.verify(2, target, 1)
    assert kernels.mismatches() == 3


def test_ordinary_host_memory_is_pageable(table):
    assert table.pointer_kind(address_of(bytearray(8))) == PAGEABLE


def test_more_than_the_card_has_is_out_of_memory(table):
    free, total = table.memory_info()
    assert 0 < free <= total
    assert table.code("allocate", DEVICE, 2 * total) == OUT_OF_MEMORY
    assert table.code("allocate", DEVICE, 0) == INVALID_VALUE


def test_free_waits_for_the_device(table, kernels):
    stream, address = table.new_stream(), table.allocate(DEVICE, 4 * MiB)
    kernels.delay(stream)
    table.free(DEVICE, address)
    assert table.code("stream_query", stream) == OK


def test_only_whole_allocations_have_ipc_handles(table):
    first, second = table.new_memory(PAGE), table.new_memory(PAGE)
    assert table.ipc_handle(first.ptr) != table.ipc_handle(second.ptr)
    mapped = table.new_mapping(table.new_addresses(), table.new_page())
    assert table.code("ipc_handle", mapped.ptr) == INVALID_VALUE


# Pages


def test_pages_come_in_two_mebibytes(table):
    assert probe.describe(table.device)["granularity"] == PAGE
    assert table.new_addresses(1 << 40) % PAGE == 0
    assert table.code("page_create", MiB) == INVALID_VALUE


def test_a_page_is_mapped_whole(table):
    assert table.code("page_map", table.new_addresses(), PAGE, table.new_page(2 * PAGE)) == NOT_SUPPORTED


def test_an_address_is_mapped_once(table):
    mapped = table.new_mapping(table.new_addresses(), table.new_page())
    assert table.code("page_map", mapped.ptr, PAGE, table.new_page()) == INVALID_VALUE
    assert table.pointer_kind(mapped.ptr) == DEVICE


def test_a_page_at_two_addresses_has_one_content(table, kernels):
    base, page = table.new_addresses(), table.new_page()
    old, new = table.new_mapping(base, page), table.new_mapping(base + 2 * PAGE, page)
    kernels.fill(0, new, 9)
    assert kernels.read(0, old) == b"\x09" * PAGE


def test_a_released_page_lasts_until_its_last_unmap(table, kernels):
    page = table.page_create(PAGE)
    mapped = table.new_mapping(table.new_addresses(), page)
    kernels.fill(0, mapped, 3)
    table.page_release(page)
    assert kernels.read(0, mapped) == b"\3" * PAGE


def test_one_call_covers_adjacent_mappings(table, kernels):
    base = table.new_addresses()
    for address in (base, base + PAGE):
        table.page_map(address, PAGE, table.new_page())
    table.set_access(base, 2 * PAGE, table.device.ordinal)
    table.fill_async(base, 5, 1, 2 * PAGE, 0)
    assert kernels.read(0, Span(base + PAGE - 2, 4)) == b"\5" * 4
    table.page_unmap(base, 2 * PAGE)
    table.new_mapping(base + PAGE, table.new_page())


def test_page_calls_do_not_wait(table, kernels):
    stream, base = table.new_stream(), table.new_addresses()
    kernels.delay(stream, LONG_MS)
    page = table.page_create(PAGE)
    table.map(base, page)
    table.page_unmap(base, PAGE)
    table.page_release(page)
    assert table.code("stream_query", stream) == NOT_READY


def test_a_host_page_works_beside_the_cards_and_is_called_host_memory(table, kernels):
    base = table.new_addresses()
    table.page_map(base, PAGE, table.new_page())
    table.page_map(base + PAGE, PAGE, table.new_page(on_host=True))
    table.set_access(base, 2 * PAGE, table.device.ordinal)
    kernels.fill(0, Span(base, 2 * PAGE), 6)
    assert kernels.read(0, Span(base + PAGE - 2, 4)) == b"\6" * 4
    assert (table.pointer_kind(base), table.pointer_kind(base + PAGE)) == (DEVICE, PINNED)
    table.page_unmap(base, 2 * PAGE)


def test_a_host_page_takes_the_place_of_the_cards_under_a_graph(table, kernels):
    base, card, host, stream = table.new_addresses(), table.new_page(), table.new_page(on_host=True), table.new_stream()
    home, result = table.map(base, card), table.new_memory(PAGE)
    kernels.fill(stream, home, 8)
    with kernels.capture(stream) as graph:
        kernels.copy(stream, result, home)
    kernels.synchronize(stream)
    aside = table.new_mapping(base + 2 * PAGE, card)
    table.page_unmap(*home)
    table.new_mapping(base, host)
    table.copy_async(home.ptr, aside.ptr, PAGE, stream)
    kernels.fill(stream, aside, 0)
    graph.launch()
    assert kernels.read(stream, result) == b"\x08" * PAGE


def test_an_imported_page_is_the_exported_ones_memory_and_outlives_it(table, kernels):
    base, page = table.new_addresses(), table.page_create(PAGE)
    original = table.map(base, page)
    descriptor = table.page_export(page)
    imported = table.page_import(descriptor, PAGE)
    os.close(descriptor)
    again = table.new_mapping(base + PAGE, imported)
    table.page_release(imported)
    kernels.fill(0, original, 9)
    table.synchronize()
    table.page_unmap(*original)
    table.page_release(page)
    assert kernels.read(0, Span(again.ptr, 4)) == b"\x09" * 4


def test_the_host_says_how_much_may_be_pinned(table):
    assert PAGE < on_another_thread(table.pinnable_bytes, enter=False) < 1 << 50


# Streams and events


def test_a_destroyed_streams_handle_returns_with_a_new_id_and_its_work_still_runs(table, kernels):
    memory, old = table.new_memory(), table.stream_create(False)
    old_id = table.stream_id(old)
    kernels.delay(old, LONG_MS)
    kernels.fill(old, memory, 4)
    done = table.new_event(old)
    table.stream_destroy(old)
    new = table.new_stream()
    assert (new, table.code("event_query", done)) == (old, NOT_READY)
    assert table.stream_id(new) != old_id
    table.event_synchronize(done)
    assert kernels.read(new, memory) == b"\4" * memory.nbytes


def test_default_streams_ids(table):
    assert table.stream_id(0) == table.stream_id(1) == on_another_thread(table.stream_id, 0)
    assert table.stream_id(2) == table.stream_id(2)
    assert len({table.stream_id(0), table.stream_id(2), *(on_another_thread(table.stream_id, 2) for _ in "ab")}) == 4


@pytest.mark.parametrize("question", ["stream_id", "stream_capture_status"])
def test_stream_questions_need_no_context_except_for_default_streams(table, question):
    stream = table.new_stream()
    assert on_another_thread(table.call, question, stream, enter=False) == table.call(question, stream)
    assert [on_another_thread(table.code, question, s, enter=False) for s in (0, 1, 2)] == [INVALID_CONTEXT] * 3


def test_calls_without_enter_are_refused(table):
    assert on_another_thread(table.code, "allocate", DEVICE, 256, enter=False) == INVALID_CONTEXT
    assert on_another_thread(table.code, "event_create", enter=False) == INVALID_CONTEXT


def test_garbage_is_not_a_plausible_stream(table):
    stream = table.new_stream()
    assert all(table.stream_is_plausible(handle) for handle in (0, 1, 2, stream))
    garbage = [3, 8, 4096, stream + 1, 1 << 63, (1 << 64) - 8, table.new_addresses()]
    assert [handle for handle in garbage if table.stream_is_plausible(handle)] == []


def test_an_event_marks_the_work_before_it(table, kernels):
    stream, event = table.new_stream(), table.new_event()
    assert table.code("event_query", event) == OK
    kernels.delay(stream, LONG_MS)
    table.event_record(event, stream)
    assert table.code("event_query", event) == NOT_READY
    table.event_synchronize(event)
    assert table.code("event_query", event) == OK


def record_over_context(table):
    event = table.new_event()
    if table.code("event_record_context", event) == NOT_SUPPORTED:
        pytest.skip("this driver is older than CUDA 12.5")
    return event


@pytest.mark.parametrize("kind", ["legacy", "per thread", "blocking", "non-blocking", "destroyed"])
def test_a_contexts_event_marks_the_earlier_work_of_every_stream(table, kernels, kind):
    event = record_over_context(table)
    stream = {"legacy": 0, "per thread": 2}.get(kind)
    if stream is None:
        stream = table.stream_create(False) if kind == "destroyed" else table.new_stream(kind == "blocking")
    kernels.delay(stream, LONG_MS)
    own = table.new_event(stream)
    if kind == "destroyed":
        table.stream_destroy(stream)
    table.event_record_context(event)
    assert table.code("event_query", event) == NOT_READY
    table.event_synchronize(event)
    assert table.code("event_query", own) == OK


def test_a_contexts_event_neither_covers_nor_holds_up_later_work(table, kernels):
    slow, fast = table.new_stream(), table.new_stream()
    before = record_over_context(table)
    kernels.delay(slow, LONG_MS)
    after = record_over_context(table)
    table.event_synchronize(before)
    kernels.delay(fast, 1)
    table.stream_synchronize(fast)
    assert (table.code("stream_query", slow), table.code("event_query", after)) == (NOT_READY, NOT_READY)


def test_a_stream_may_wait_for_a_contexts_event(table, kernels):
    memory, slow, fast = table.new_memory(), table.new_stream(), table.new_stream()
    kernels.fill(slow, memory, 1)
    kernels.synchronize(slow)
    kernels.delay(slow, LONG_MS)
    kernels.verify(slow, memory, 1)
    table.stream_wait_event(fast, record_over_context(table))
    kernels.fill(fast, memory, 2)
    assert kernels.mismatches() == 0


@pytest.mark.parametrize("waits", [False, True])
def test_a_wait_orders_streams_even_if_its_event_is_then_reused(table, kernels, waits):
    memory, slow, fast = table.new_memory(), table.new_stream(), table.new_stream()
    kernels.fill(slow, memory, 1)
    kernels.synchronize(slow)
    kernels.delay(slow, LONG_MS)
    kernels.verify(slow, memory, 1)
    event = table.new_event(slow)
    if waits:
        table.stream_wait_event(fast, event)
    table.event_record(event, table.new_stream())
    kernels.fill(fast, memory, 2)
    assert kernels.mismatches() == (0 if waits else memory.nbytes)


@pytest.mark.parametrize("legacy_first", [False, True])
@pytest.mark.parametrize("other", ["blocking", "per-thread", "non-blocking"])
def test_the_legacy_stream_is_ordered_with_blocking_streams(table, kernels, other, legacy_first):
    stream = 2 if other == "per-thread" else table.new_stream(other == "blocking")
    first, second = (0, stream) if legacy_first else (stream, 0)
    kernels.delay(first, LONG_MS)
    earlier, later = table.new_event(first), table.new_event(second)
    table.event_synchronize(later)
    assert table.code("event_query", earlier) == (NOT_READY if other == "non-blocking" else OK)


# Transfers and host memory


@pytest.mark.parametrize("count", [1, 100_003])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_fill(table, kernels, itemsize, count):
    pattern = bytes(range(0xF1, 0xF1 + itemsize))
    memory, stream = table.new_memory(itemsize * count + 16), table.new_stream()
    kernels.fill(stream, memory, 0)
    table.fill_async(memory.ptr + 8, int.from_bytes(pattern, "little"), itemsize, count, stream)
    assert kernels.read(stream, memory) == bytes(8) + pattern * count + bytes(8)


@kinds
def test_an_eight_byte_fill_works_on_every_kind(table, kernels, kind):
    memory = table.new_memory(64, kind)
    table.fill_async(memory.ptr, int.from_bytes(b"abcdefgh", "little"), 8, 8, 0)
    assert kernels.read(0, memory) == b"abcdefgh" * 8


def test_a_misaligned_fill_is_refused(table):
    assert table.code("fill_async", table.new_memory().ptr + 1, 0, 4, 1, 0) == INVALID_VALUE


@pytest.mark.parametrize("nbytes", [16, 3 * MiB])
def test_pageable_memory_is_done_with_when_a_copy_returns(table, kernels, nbytes):
    memory, stream = table.new_memory(nbytes), table.new_stream()
    source, target = bytearray(b"a" * nbytes), bytearray(nbytes)
    kernels.delay(stream)
    table.copy_async(memory.ptr, address_of(source), nbytes, stream)
    ctypes.memset(address_of(source), 0, nbytes)
    table.copy_async(address_of(target), memory.ptr, nbytes, stream)
    assert target == b"a" * nbytes


def test_pinned_memory_is_read_only_when_the_copy_runs(table, kernels):
    pinned, memory, stream = table.new_memory(MiB, PINNED), table.new_memory(MiB), table.new_stream()
    ctypes.memset(pinned.ptr, 1, MiB)
    kernels.delay(stream, LONG_MS)
    table.copy_async(memory.ptr, pinned.ptr, MiB, stream)
    ctypes.memset(pinned.ptr, 2, MiB)
    assert kernels.read(stream, memory) == b"\2" * MiB


def test_registrations_cannot_overlap(table):
    memory = mmap.mmap(-1, 4 * mmap.PAGESIZE)
    address = address_of(memory)
    table.host_register(address, 2 * mmap.PAGESIZE, False)
    overlap = table.code("host_register", address + mmap.PAGESIZE, 2 * mmap.PAGESIZE, False)
    kind = table.pointer_kind(address)
    table.host_unregister(address)
    assert (overlap, kind) == (712, PINNED)
    assert (table.code("host_unregister", address), table.pointer_kind(address)) == (713, PAGEABLE)


def test_two_registrations_may_share_a_host_page(table):
    memory = mmap.mmap(-1, mmap.PAGESIZE)
    with contextlib.ExitStack() as registered:
        for address in (address_of(memory) + 8, address_of(memory) + 108):
            table.host_register(address, 100, False)
            registered.callback(table.host_unregister, address)
            assert table.pointer_kind(address) == PINNED


@pytest.mark.parametrize("registered_halves", [1, 2])
def test_a_copy_cannot_run_past_the_end_of_a_registration(table, registered_halves):
    memory, target = mmap.mmap(-1, 2 * MiB), table.new_memory(2 * MiB)
    with contextlib.ExitStack() as registered:
        for half in range(registered_halves):
            table.host_register(address_of(memory) + half * MiB, MiB, False)
            registered.callback(table.host_unregister, address_of(memory) + half * MiB)
        code = table.code("copy_async", target.ptr, address_of(memory), 2 * MiB, 0)
        table.synchronize()
    assert code == INVALID_VALUE


def test_read_only_memory_can_be_registered_and_copied_from(table, kernels, tmp_path):
    path, target = tmp_path / "data", table.new_memory(MiB)
    path.write_bytes(b"r" * MiB)
    source = numpy.memmap(path, mode="r")
    table.host_register(source.ctypes.data, MiB, True)
    table.copy_async(target.ptr, source.ctypes.data, MiB, 0)
    copied = kernels.read(0, target)
    table.host_unregister(source.ctypes.data)
    assert copied == b"r" * MiB


@pytest.mark.parametrize("to_host", [False, True])
def test_prefetch_and_advice_are_for_managed_memory(table, to_host):
    location = -1 if to_host else table.device.ordinal
    managed, plain = table.new_memory(MiB, MANAGED), table.new_memory(MiB)
    assert table.code("prefetch_async", *managed, location, 0) == OK
    assert [table.code("advise", *managed, advice, location) for advice in range(1, 7)] == [OK] * 6
    assert table.code("prefetch_async", *plain, location, 0) == INVALID_VALUE
    assert table.code("advise", *plain, 1, location) == INVALID_VALUE


# Captures


def test_captured_work_runs_at_each_launch_and_not_before(table, kernels):
    memory, stream = table.new_memory(), table.new_stream()
    kernels.fill(stream, memory, 1)
    with kernels.capture(stream) as graph:
        kernels.verify(stream, memory, 2)
    assert (table.stream_capture_status(stream), kernels.mismatches()) == (NOT_CAPTURING, 0)
    graph.launch()
    graph.launch(0)
    assert kernels.mismatches() == 2 * memory.nbytes
    graph.destroy()


def test_each_capture_has_its_own_id(table, kernels):
    stream = table.new_stream()
    ids = {during_capture(table, kernels, stream, lambda: table.capture_id(stream))[0] for _ in range(2)}
    assert len(ids) == 2


def prepare_call(table, name):
    """The arguments for a call that is to be made while some other stream captures."""
    other = table.new_stream()
    if name in ("stream_id", "stream_query", "stream_synchronize", "stream_check_context"):
        return (other,)
    if name in ("event_query", "event_synchronize"):
        event = table.new_event(other)
        table.synchronize()
        return (event,)
    if name == "event_record":
        return table.new_event(), other
    if name == "stream_wait_event":
        return other, table.new_event(table.new_stream())
    return (table.new_memory().ptr,) if name == "pointer_kind" else ()


UNSAFE_CALLS = ["event_query", "event_synchronize", "stream_query", "stream_synchronize"]
SAFE_CALLS = ["is_alive", "memory_info", "pointer_kind", "stream_id", "stream_check_context", "event_record"]


@pytest.mark.parametrize("name", [*SAFE_CALLS, "stream_wait_event", *UNSAFE_CALLS])
def test_a_relaxed_call_leaves_another_streams_capture_alone(table, kernels, name):
    call = functools.partial(table.code, name, *prepare_call(table, name))
    assert during_capture(table, kernels, table.new_stream(), call) == (OK, CAPTURING)


@pytest.mark.parametrize("name", UNSAFE_CALLS)
def test_an_unsafe_call_that_is_not_relaxed_breaks_a_capture_from_any_thread(table, kernels, name):
    call = functools.partial(on_another_thread, table.code, name, *prepare_call(table, name), relaxed=False)
    assert during_capture(table, kernels, table.new_stream(), call) == (CAPTURE_UNSUPPORTED, BROKEN)


def test_allocating_without_relaxing_breaks_a_capture(table, kernels):
    call = functools.partial(table.code, "allocate", DEVICE, PAGE, relaxed=False)
    assert during_capture(table, kernels, table.new_stream(), call) == (CAPTURE_UNSUPPORTED, BROKEN)


@kinds
@pytest.mark.parametrize("blocking", [False, True])
def test_allocating_during_a_capture(table, kernels, kind, blocking):
    call = functools.partial(table.new_memory, PAGE, kind)
    assert during_capture(table, kernels, table.new_stream(blocking), call)[1] == CAPTURING


@kinds
@pytest.mark.parametrize("blocking", [False, True])
def test_freeing_during_a_capture(table, kernels, kind, blocking):
    call = functools.partial(table.code, "free", kind, table.allocate(kind, PAGE))
    assert during_capture(table, kernels, table.new_stream(blocking), call) == (OK, CAPTURING)


@pytest.mark.parametrize("blocking", [False, True])
def test_mapping_during_a_capture(table, kernels, blocking):
    def call():
        table.new_mapping(table.new_addresses(), table.new_page())

    assert during_capture(table, kernels, table.new_stream(blocking), call)[1] == CAPTURING


@pytest.mark.parametrize("blocking", [False, True])
def test_unmapping_during_a_capture(table, kernels, blocking):
    call = functools.partial(table.code, "page_unmap", *table.map(table.new_addresses(), table.new_page()))
    assert during_capture(table, kernels, table.new_stream(blocking), call) == (OK, CAPTURING)


@pytest.mark.parametrize("blocking", [False, True])
def test_releasing_a_page_during_a_capture(table, kernels, blocking):
    call = functools.partial(table.code, "page_release", table.page_create(PAGE))
    assert during_capture(table, kernels, table.new_stream(blocking), call) == (OK, CAPTURING)


def test_making_and_destroying_streams_and_events_during_a_capture(table, kernels):
    def call():
        table.event_destroy(table.event_create())
        table.stream_destroy(table.stream_create(False))

    assert during_capture(table, kernels, table.new_stream(), call)[1] == CAPTURING


@pytest.mark.parametrize("name", ["event_query", "event_synchronize"])
def test_asking_about_an_event_recorded_before_its_stream_began_to_capture(table, kernels, name):
    stream = table.new_stream()
    event = table.new_event(stream)
    table.synchronize()
    assert during_capture(table, kernels, stream, lambda: table.code(name, event)) == (OK, CAPTURING)


def test_waiting_for_an_event_recorded_before_its_stream_began_to_capture(table, kernels):
    stream, other = table.new_stream(), table.new_stream()
    kernels.delay(stream)
    event = table.new_event(stream)

    def call():
        return table.code("stream_wait_event", other, event), table.stream_capture_status(other)

    assert during_capture(table, kernels, stream, call) == ((OK, NOT_CAPTURING), CAPTURING)


def test_asking_about_a_captured_event_breaks_the_capture(table, kernels):
    stream = table.new_stream()
    code, status = during_capture(table, kernels, stream, lambda: table.code("event_query", table.new_event(stream)))
    assert (code, status) == (907, BROKEN)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("stream_check_context", (OK, CAPTURING)),
        ("stream_id", (CAPTURE_UNSUPPORTED, BROKEN)),
        ("stream_query", (CAPTURE_UNSUPPORTED, BROKEN)),
        ("stream_synchronize", (CAPTURE_UNSUPPORTED, BROKEN)),
    ],
)
def test_asking_about_the_capturing_stream(table, kernels, name, outcome):
    stream = table.new_stream()
    assert during_capture(table, kernels, stream, lambda: table.code(name, stream)) == outcome


def test_waiting_for_outside_work_breaks_a_capture(table, kernels):
    stream, event = table.new_stream(), table.new_event(table.new_stream())
    call = functools.partial(table.code, "stream_wait_event", stream, event)
    assert during_capture(table, kernels, stream, call) == (905, BROKEN)


def test_recording_a_contexts_event_breaks_a_capture_from_any_thread(table, kernels):
    call = functools.partial(on_another_thread, table.code, "event_record_context", record_over_context(table))
    assert during_capture(table, kernels, table.new_stream(), call) == (CAPTURE_UNSUPPORTED, BROKEN)


@pytest.mark.parametrize("name", ["event_query", "event_synchronize"])
@pytest.mark.parametrize("blocking", [False, True])
def test_asking_about_a_contexts_event_from_before_a_capture(table, kernels, name, blocking):
    stream, event = table.new_stream(blocking), record_over_context(table)
    table.synchronize()
    assert during_capture(table, kernels, stream, lambda: table.code(name, event)) == (OK, CAPTURING)


def test_synchronizing_the_device_breaks_a_capture_and_ending_it_raises(table, kernels):
    stream = table.new_stream()
    with pytest.raises(DriverError) as raised, kernels.capture(stream):
        code = table.code("synchronize")
    assert (code, raised.value.code) == (CAPTURE_UNSUPPORTED, 901)
    assert table.stream_capture_status(stream) == NOT_CAPTURING


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("name", ["stream_capture_status", "stream_id", "event_record", "stream_wait_event"])
def test_the_legacy_stream_during_a_capture(table, kernels, name, blocking):
    event = table.new_event(table.new_stream())
    arguments = {"event_record": (event, 0), "stream_wait_event": (0, event)}.get(name, (0,))
    outcome = during_capture(table, kernels, table.new_stream(blocking), lambda: table.code(name, *arguments))
    if blocking:
        assert outcome == (CAPTURE_IMPLICIT, CAPTURING if name == "stream_capture_status" else BROKEN)
    else:
        assert outcome == (OK, CAPTURING)


def test_asking_about_an_earlier_legacy_event_while_a_blocking_stream_captures(table, kernels):
    event = table.new_event(0)
    table.synchronize()
    call = functools.partial(table.code, "event_query", event)
    assert during_capture(table, kernels, table.new_stream(blocking=True), call) == (OK, CAPTURING)


def test_a_side_stream_joins_a_capture_through_an_event(table, kernels):
    memory, stream, side = table.new_memory(), table.new_stream(), table.new_stream()
    with kernels.capture(stream) as graph:
        table.stream_wait_event(side, table.new_event(stream))
        assert table.capture_id(side) == table.capture_id(stream)
        kernels.fill(side, memory, 6)
        table.stream_wait_event(stream, table.new_event(side))
    assert table.stream_capture_status(side) == NOT_CAPTURING
    graph.launch()
    assert kernels.read(stream, memory) == b"\6" * memory.nbytes
    graph.destroy()


def test_a_side_stream_must_be_joined_again(table, kernels):
    memory, stream, side = table.new_memory(), table.new_stream(), table.new_stream()
    with pytest.raises(DriverError) as raised, kernels.capture(stream):
        table.stream_wait_event(side, table.new_event(stream))
        kernels.fill(side, memory, 6)
    assert raised.value.code == 904


DESTRUCTOR_COUNTERS = []  # kept for good: a destructor may run after its test has failed


def retain_counter(table, stream):
    DESTRUCTOR_COUNTERS.append(ctypes.c_int())
    table.capture_retain(stream, ctypes.addressof(DESTRUCTOR_COUNTERS[-1]))
    return DESTRUCTOR_COUNTERS[-1]


def settled(counter):
    deadline = time.monotonic() + 5
    while counter.value == 0 and time.monotonic() < deadline:
        time.sleep(0.001)
    return counter.value


def test_a_destructor_waits_for_the_graph_and_its_launches(table, kernels):
    stream = table.new_stream()
    with kernels.capture(stream) as graph:
        destroyed = retain_counter(table, stream)
        kernels.delay(stream, LONG_MS)
    graph.launch()
    graph.destroy()
    assert destroyed.value == 0
    table.stream_synchronize(stream)
    assert settled(destroyed) == 1


@pytest.mark.parametrize("broken", [False, True])
def test_a_destructor_runs_for_a_capture_that_gave_no_graph(table, kernels, broken):
    stream = table.new_stream()
    with kernels.capture(stream) as graph:
        destroyed = retain_counter(table, stream)
        if broken:
            table.code("stream_query", stream)
        graph.destroy()
    assert settled(destroyed) == 1


# Contexts


def test_a_second_context_shares_the_card_but_no_streams(table, kernels):
    private = kernels.private_context()
    try:
        ours, theirs = probe.describe(table.device), probe.describe(private.device)
        assert (ours["card"], ours["id"] != theirs["id"]) == (theirs["card"], True)
        assert table.code("stream_check_context", private.create_stream()) == INVALID_CONTEXT
        assert table.code("stream_check_context", table.new_stream()) == OK
    finally:
        private.destroy_context()


def test_a_destroyed_context_stays_dead_when_another_is_made(table, kernels):
    first = kernels.private_context()
    dead = Table(first.device)
    address = dead.allocate(DEVICE, 64 * MiB)
    assert dead.is_alive(enter=False)
    first.destroy_context()
    assert not dead.is_alive(enter=False)
    assert table.pointer_kind(address) == PAGEABLE
    second = kernels.private_context()
    outcome = dead.is_alive(enter=False), dead.code("memory_info")
    second.destroy_context()
    assert outcome == (False, CONTEXT_DESTROYED)


def test_pages_outlive_their_context_and_are_given_back_without_one(table, kernels):
    private = kernels.private_context()
    dead = Table(private.device)
    base, page = dead.address_reserve(PAGE), dead.page_create(PAGE)
    private.fill(0, dead.map(base, page), 8)
    private.destroy_context()
    kind = table.pointer_kind(base)
    calls = [("page_unmap", base, PAGE), ("page_release", page), ("address_free", base, PAGE)]
    assert [on_another_thread(dead.code, *call, enter=False) for call in calls] == [OK] * 3
    assert kind == DEVICE


# What would crash or exhaust a real device, or cannot be seen on one


def test_dead_handles_are_refused_and_counted(sim, sim_table):
    stream, event = sim_table.stream_create(False), sim_table.event_create()
    sim_table.stream_destroy(stream)
    sim_table.event_destroy(event)
    sim_table.new_event()
    assert (sim_table.code("stream_id", stream), sim_table.code("event_query", event)) == (INVALID_HANDLE,) * 2
    assert sim._counts()["dead_handles"] == 2
    sim._forget_dead_handles()


@pytest.mark.parametrize("work", ["kernel", "fill", "copy"])
def test_work_on_memory_that_was_unmapped_meanwhile_faults(sim, sim_table, work):
    mapped = sim_table.map(sim_table.new_addresses(), sim_table.new_page())
    if work == "kernel":
        kernels_for(sim).fill(0, mapped, 1)
    elif work == "fill":
        sim_table.fill_async(mapped.ptr, 1, 1, 8, 0)
    else:
        sim_table.copy_async(sim_table.new_memory().ptr, mapped.ptr, 8, 0)
    sim_table.page_unmap(*mapped)
    assert sim_table.code("stream_synchronize", 0) == 700
    with pytest.raises(DriverError, match="700"):
        sim.synchronize()


def test_unmapping_under_a_running_kernel_faults(sim, sim_table):
    mapped = sim_table.map(sim_table.new_addresses(), sim_table.new_page())

    def kernel(view):
        on_another_thread(sim_table.page_unmap, *mapped)
        view[0] = 1

    sim.default_stream.launch(kernel, mapped)
    with pytest.raises(DriverError, match="700"):
        sim.synchronize()


def test_a_mapping_is_unusable_until_access_is_set(sim, sim_table):
    base = sim_table.new_addresses()
    sim_table.page_map(base, PAGE, sim_table.new_page())
    kernels_for(sim).fill(0, Span(base, 1), 1)
    with pytest.raises(DriverError, match="700"):
        sim.synchronize()
    assert sim_table.code("address_free", base, 4 * PAGE) == INVALID_VALUE
    sim_table.page_unmap(base, PAGE)


def test_a_wait_with_the_gil_lets_another_threads_kernel_finish(sim, sim_table):
    started, ran = threading.Event(), []
    sim.default_stream.launch(lambda: (started.set(), time.sleep(0.05), ran.append(1)))
    with ThreadPoolExecutor(1) as executor:
        executor.submit(sim.synchronize)
        started.wait()
        sim_table.synchronize()
        assert ran == [1]


def test_the_card_fills_with_pages_device_and_managed_memory_but_not_pinned(make_sim):
    table = Table(make_sim("6MiB", _host_memory="8MiB"))
    with table.cleanup:
        table.new_memory(8 * MiB, PINNED)
        table.new_memory(PAGE - 1, DEVICE)
        table.new_memory(PAGE, MANAGED)
        page = table.page_create(PAGE)
        mapped = table.map(table.new_addresses(), page)
        table.page_release(page)
        assert mem_info(table.device) == (0, 6 * MiB)
        assert [table.code("allocate", kind, 1) for kind in (DEVICE, PINNED, MANAGED)] == [OUT_OF_MEMORY] * 3
        assert table.code("page_create", PAGE) == OUT_OF_MEMORY
        table.page_unmap(*mapped)
        assert mem_info(table.device).free == PAGE


def test_host_pages_share_the_hosts_limit_with_pinned_memory(make_sim):
    table = Table(make_sim("2MiB", _host_memory="8MiB"))
    with table.cleanup:
        table.new_memory(PAGE, PINNED)
        table.new_page(2 * PAGE, on_host=True)
        assert (table.pinnable_bytes(), mem_info(table.device).free) == (PAGE, PAGE)
        assert table.code("host_page_create", 2 * PAGE) == OUT_OF_MEMORY
    assert table.pinnable_bytes() == 8 * MiB


def test_a_driver_without_a_contexts_event(make_sim):
    table = Table(make_sim(_context_events=False))
    with table.cleanup:
        assert table.code("event_record_context", table.new_event()) == NOT_SUPPORTED


def test_a_device_without_host_pages(make_sim):
    table = Table(make_sim(_host_pages=False))
    assert not probe.describe(table.device)["has_host_pages"]
    assert table.code("host_page_create", PAGE) == NOT_SUPPORTED


def test_a_page_costs_host_memory_only_from_its_first_write_to_its_release():
    file = os.dup(0)  # the lowest free descriptor, which the device's file is about to get
    os.close(file)
    table = Table(SimulatedDevice("80GiB"))
    with table.cleanup:
        mapped = table.new_mapping(table.new_addresses(), table.new_page())
        table.new_page(64 << 30)
        assert os.fstat(file).st_blocks == 0
        ctypes.memset(mapped.ptr, 1, PAGE)
        assert os.fstat(file).st_blocks * 512 == PAGE
    assert os.fstat(file).st_blocks == 0


def test_a_device_without_virtual_memory_management(make_sim):
    table = Table(make_sim(_paged=False))
    assert probe.describe(table.device)["granularity"] == 0
    assert table.code("address_reserve", PAGE) == table.code("page_create", PAGE) == NOT_SUPPORTED


@pytest.mark.parametrize("code", [OUT_OF_MEMORY, 999])
def test_the_nth_call_fails_once_and_does_nothing(sim, sim_table, code):
    sim._fail_with(code)
    sim.fail_call(4)  # each of these is an `enter` and a call
    sim_table.memory_info()
    assert not sim._failure_fired
    assert sim_table.code("page_create", PAGE) == code
    assert (sim._failure_fired, sim._counts()["pages"]) == (True, 0)
    sim_table.new_page()
    assert (sim._counts()["page_create"], sim._counts()["pages"]) == (2, 1)


def test_free_memory_can_be_under_reported(sim, sim_table):
    total = mem_info(sim).total
    sim._hide_free_bytes(total - PAGE)
    assert mem_info(sim) == (PAGE, total)
    sim_table.new_page(2 * PAGE)
    assert mem_info(sim).free == 0


def test_the_largest_card_counts_its_bytes_exactly(make_sim):
    largest = 2**63 - 1
    table = Table(make_sim(largest))
    with table.cleanup:
        for _ in range(5):  # together they pass 2**64
            table.page_release(table.page_create(2**62))
        table.new_page(2**63 - 2 * PAGE)
        memory = table.new_mapping(table.new_addresses(), table.new_page())
        ctypes.memset(memory.ptr, 1, PAGE)
        assert mem_info(table.device) == (PAGE - 1, largest)
        for nbytes in (PAGE, 2**63, 2**64 - PAGE):
            assert table.code("page_create", nbytes) == table.code("allocate", DEVICE, nbytes) == OUT_OF_MEMORY
        assert table.code("address_reserve", 2**64 - PAGE) == OUT_OF_MEMORY


def test_a_card_whose_file_is_used_up_refuses_new_pages_and_keeps_the_old(sim, sim_table):
    base = sim_table.new_addresses()
    sim._age(file_bytes=2**62 - 2 * PAGE)
    last = sim_table.new_page()
    ctypes.memset(sim_table.new_mapping(base, last).ptr, 1, PAGE)
    assert sim_table.code("page_map", base + PAGE, PAGE, sim_table.new_page()) == OUT_OF_MEMORY
    assert ctypes.string_at(sim_table.new_mapping(base + PAGE, last).ptr, 2) == b"\1\1"


def test_handles_outlast_their_counters(sim, sim_table, make_sim):
    sim_table.event_destroy(sim_table.event_create())
    sim._age(serials=2**24, event_generations=2**32 - 2)
    assert sim_table.new_event(0) != 0
    later = Table(make_sim())
    with later.cleanup:
        stream = later.new_stream()
        assert later.code("stream_query", stream) == OK
        assert sim_table.code("stream_query", stream) == INVALID_CONTEXT
