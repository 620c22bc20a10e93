"""Snapshots, history and trackers below PyTorch's allocator class. Needs no PyTorch."""

import ctypes
import itertools
import os
import random
import threading
import time

import pytest
from torch_hooks import (
    DONE,
    MIB,
    DropNote,
    HistorySettings,
    TakeNote,
    Track,
    Witness,
    allocate,
    as_torchs,
    copied,
    free,
    hooks,
    snapshot,
    usage,
)

import gpualloc
from gpualloc.integrations.torch import _pools

ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_MAP, SEGMENT_UNMAP, SNAPSHOT, OOM, ANNOTATE = 0, 1, 2, 5, 6, 7, 8, 9
ANNOTATION = 31
NO_STACKS, OF_LIVE_BLOCKS, OF_ALLOCATIONS, OF_EVERYTHING = range(4)

notes = {}  # those not dropped yet: whether each has a stack
numbers = itertools.count(1)
tracked = []


def take_note(with_stack):
    notes[number := next(numbers)] = with_stack
    return number


witness = Witness(TakeNote(take_note), DropNote(notes.pop), Track(lambda event: tracked.append(copied(event))))


def record(is_on=True, stacks=OF_EVERYTHING, most_events=2**64 - 1, clears=False, skipped=()):
    hooks.record_history(witness, HistorySettings(is_on, clears, stacks, most_events, sum(1 << bit for bit in skipped)))


def actions(events):
    return [event.action for event in events]


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    with gpualloc.SimulatedDevice("1GiB") as device:
        monkeypatch.setattr(_pools, "resolve_device", lambda index: device)
        gpualloc.set_default_pool(pool := gpualloc.Pool(device))
        yield pool
        record(False)
        device.synchronize()
        hooks.trim()  # or later snapshots would list this pool's idle memory
    assert notes == {}


@pytest.mark.parametrize("options", [{}, {"backing": "slab"}, {"backing": "exact"}, {"debug": True}])
def test_a_snapshot_has_torchs_blocks_and_the_free_ranges_but_no_other_librarys(pool, options):
    gpualloc.set_default_pool(pool := gpualloc.Pool(pool.device, **options))
    tensors = {allocate(1000): 1000, allocate(3 * MIB): 3 * MIB}
    with pool.allocate(8 * MIB) as foreign:
        tensors[allocate(5 * MIB + 1)] = 5 * MIB + 1
        free(allocate(20 * MIB))
        taken = snapshot()
        assert {address: piece.requested for address, piece in taken.live.items()} == tensors
        assert not any(start <= foreign.ptr < end for start, end in taken.segments)
        assert sum(end - start for start, end in taken.segments) == pytest.approx(usage().reserved, abs=4096)
    assert taken.segments == sorted(taken.segments)
    assert taken.events == []
    for ptr in tensors:
        free(ptr)


def test_a_snapshot_covers_a_former_pool(pool):
    old = allocate(100)
    gpualloc.set_default_pool(gpualloc.Pool(pool.device))
    new = allocate(200)
    assert snapshot().live.keys() == {old, new}
    free(old), free(new)


def test_a_snapshot_of_one_pool_id_even_during_its_capture(pool):
    ordinary, stream = allocate(100), pool.device.stream()
    record()
    with stream.capture():
        captured = allocate(MIB, stream, space=2)
        assert snapshot(space=2).segments == [[captured, captured + MIB]]
    assert snapshot(space=3).segments == []
    assert snapshot().live.keys() == {ordinary, captured}
    assert [event.space for event in snapshot().events if event.action == ALLOC] == [2]
    free(ordinary), free(captured)


def note_of(inside):
    shown = []
    hooks.show_note(inside, None, hooks.show_note.argtypes[-1](lambda _, note: shown.append(note)))
    return shown


def test_nothing_is_noted_while_the_history_is_off_but_live_blocks_keep_their_stacks():
    record()
    kept = allocate(100)
    record(False)
    assert notes == {(note := snapshot().live[kept].note): True}
    assert [note_of(kept + offset) for offset in (-1, 0, 99, 100)] == [[], [note], [note], []]
    free(kept)
    assert (notes, note_of(kept)) == ({}, [])
    before = next(numbers)
    free(allocate(100)), hooks.trim(), hooks.note_failure(1, 0, None, 0)
    assert (snapshot().events, next(numbers)) == ([], before + 1)


def test_a_live_block_can_be_annotated():
    record()
    ptr = allocate(100)
    hooks.annotate_block(ptr, note := take_note(True))
    hooks.annotate_block(ptr + 1, take_note(True))
    (event,) = [event for event in snapshot().events if event.action == ANNOTATE]
    assert (event.address, event.nbytes, event.note) == (ptr, 100, note)
    free(ptr)


def test_a_blocks_life(pool):
    stream, began = pool.device.stream(), time.time_ns() // 1000
    record()
    ptr = allocate(5 * MIB + 1, stream)
    free(ptr)
    hooks.trim()
    hooks.note_failure(7 * MIB, 0, None, 123)
    events = snapshot().events
    assert snapshot(with_events=False).events == []
    assert actions(events) == [SEGMENT_MAP, ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_UNMAP, OOM]
    assert {(each.address, each.nbytes, each.stream) for each in events[1:4]} == {
        (ptr, 5 * MIB + 1, stream.__cuda_stream__()[1])
    }
    assert (events[5].address, events[5].nbytes) == (123, 7 * MIB)
    assert began <= events[0].microseconds <= events[-1].microseconds <= time.time_ns() // 1000


def use_on_another_stream(device):
    ptr, other = allocate(16, device.stream()), device.stream()
    assert hooks.record_stream(ptr, as_torchs(other)) == DONE
    other.launch(lambda: None)
    free(ptr)


def use_without_caching(_):
    hooks.set_caching(False)
    free(allocate(MIB))
    hooks.set_caching(True)
    _pools.uncached.clear()


def send_and_receive(_):
    ptr, handle, length = allocate(8), ctypes.create_string_buffer(256), ctypes.c_size_t()
    mapping = ctypes.c_void_p()
    assert hooks.share(ptr, handle, length, ctypes.c_ssize_t()) == DONE
    assert hooks.open_shared(handle.raw, length, 0, ctypes.c_void_p(), mapping) == DONE
    hooks.close_shared(mapping)
    free(ptr)


@pytest.mark.parametrize("earlier", [use_on_another_stream, use_without_caching, send_and_receive])
def test_an_earlier_tensor_keeps_no_page_from_a_trim(pool, earlier):
    earlier(pool.device)
    record()
    free(allocate(48))
    hooks.trim()
    taken = snapshot()
    assert (taken.segments, taken.events[-1].action, notes[taken.events[-1].note]) == ([], SEGMENT_UNMAP, True)


def test_a_snapshot_is_marked_in_later_ones():
    ptr = allocate(1000)
    record()
    assert snapshot().events == []
    assert [(event.action, event.nbytes) for event in snapshot().events] == [(SNAPSHOT, 1000)]
    free(ptr)


@pytest.mark.parametrize("stacks", range(4))
def test_which_stacks_are_kept(stacks):
    record(stacks=stacks, skipped=[SEGMENT_MAP, FREE_COMPLETED])
    live = allocate(100)
    free(allocate(100))
    taken = snapshot()
    _, allocation, release = taken.events
    assert notes.get(taken.live[live].note, False) == (stacks >= OF_LIVE_BLOCKS)
    assert all((event.shows_stack and notes[event.note]) == (stacks >= OF_ALLOCATIONS) for event in taken.events)
    assert (release.note == allocation.note) == (stacks in (OF_LIVE_BLOCKS, OF_ALLOCATIONS))
    free(live)


def test_only_the_latest_events_are_kept_but_every_live_blocks_stack():
    record(most_events=4)
    live = allocate(1)
    for nbytes in range(2, 100):
        free(allocate(nbytes))
    taken = snapshot()
    assert [event.nbytes for event in taken.events] == [98, 99, 99, 99]
    assert notes[taken.live[live].note]
    assert len(notes) <= 4
    record(most_events=0)
    assert len(snapshot().events) == 1
    record(clears=True)
    assert (taken := snapshot()).events == []
    assert notes[taken.live[live].note]
    free(live)


def test_annotations_are_kept_apart_from_the_events():
    record(most_events=2)
    for _ in range(3):
        hooks.annotate(0, last := take_note(False))
    free(allocate(100))
    events = snapshot().events
    assert actions(events) == [FREE_REQUESTED, FREE_COMPLETED, ANNOTATION, ANNOTATION]
    assert events[-1].note == last


def undo(taken):
    """Walks back as PyTorch's viewer does, and gives the segments and blocks from before the first event."""
    segments, live = [tuple(segment) for segment in taken.segments], set(taken.live)
    for event in reversed(taken.events):
        start, end = event.address, event.address + event.nbytes
        if event.action == ALLOC:
            live.remove(start)
        elif event.action == FREE_COMPLETED:
            live.add(start)
        elif event.action == SEGMENT_MAP:
            ((low, high),) = [(low, high) for low, high in segments if low <= start and end <= high]
            segments.remove((low, high))
            segments += [part for part in ((low, start), (end, high)) if part[0] < part[1]]
        elif event.action == SEGMENT_UNMAP:
            assert not any(low < end and start < high for low, high in segments)
            touching = [(low, high) for low, high in segments if high == start or low == end]
            segments = [segment for segment in segments if segment not in touching]
            segments.append((min([start, *(low for low, _ in touching)]), max([end, *(high for _, high in touching)])))
        assert all(any(low <= address < high for low, high in segments) for address in live)
    return sorted(map(list, segments)), live


@pytest.mark.parametrize("seed", range(3))
def test_undoing_the_events_leads_back_to_the_start_through_moves_trims_and_other_libraries(pool, seed):
    pool.limit, chance = 256 * MIB, random.Random(seed)
    tensors, arrays = [allocate(3 * MIB), allocate(100)], []
    start = snapshot()
    record()
    for step in range(400):
        nbytes = chance.choice([chance.randint(1, 9000), chance.randint(MIB, 64 * MIB)])
        while pool.stats().live_bytes + nbytes > 180 * MIB:
            arrays.pop().free() if arrays else free(tensors.pop(chance.randrange(len(tensors))))
        arrays.append(pool.allocate(nbytes)) if step % 7 == 0 else tensors.append(allocate(nbytes))
        if step % 150 == 0:
            hooks.trim()
        if step % 170 == 0:
            pool.trim()
    assert pool.stats().pages_moved > 0
    assert undo(snapshot()) == (start.segments, set(start.live))
    for ptr in tensors:
        free(ptr)


def test_threads_and_forks(pool):
    def churn(stream):
        for step in range(300):
            free(allocate(5000 + step % 5 * MIB, stream))

    record()
    threads = [threading.Thread(target=churn, args=(pool.device.stream(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert actions((taken := snapshot()).events).count(FREE_COMPLETED) == 900
    assert undo(taken) == ([], set())
    inherited = allocate(100)
    if (child := os.fork()) == 0:
        os._exit(free(inherited) != 100 or snapshot().segments != [])
    assert os.waitpid(child, 0)[1] == 0
    free(inherited)


def test_a_tracker_hears_everything_without_a_history():
    """A tracker stays for good, so it is attached in a child."""
    if (child := os.fork()) == 0:
        try:
            gpualloc.set_default_pool(gpualloc.Pool(device := gpualloc.SimulatedDevice()))
            _pools.resolve_device = lambda index: device
            hooks.start_tracking(witness)
            record(False, skipped=[ALLOC])
            free(allocate(MIB))
            hooks.trim()
            assert actions(tracked) == [SEGMENT_MAP, ALLOC, FREE_REQUESTED, FREE_COMPLETED, SEGMENT_UNMAP]
            os._exit(snapshot().events != [] or notes != {})
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
