"""Transfers and registrations in numbers and sizes past each of their cutoffs."""

import gc
import random
import weakref

import numpy
import pytest
from support import GIB, KIB

from gpualloc import DriverError, Pool, copy_async, host_register, host_unregister, memset_async, prefetch

MOST_UNFINISHED = 4


def copy_new_source(target, stream):
    source = numpy.ones(target.nbytes, "u1")
    copy_async(target, source, stream)
    return weakref.ref(source)


def kept(watches):
    return [watch() is not None for watch in watches]


@pytest.mark.parametrize("release", ["transfers", "collection"])
def test_finished_sources_are_found_among_many_busy_streams(sim, release, collector_off):
    pool, host = Pool(sim), numpy.ones(200 * 8, "u1")
    streams = [sim.stream() for _ in range(200)]
    target, sources = pool.allocate(8), list(host.reshape(200, 8))
    watches = list(map(weakref.ref, sources))
    with host_register(host, sim):  # or the driver would wait for each copy
        for stream in streams:
            copy_async(target, sources.pop(0), stream)
        for stream in streams[::7]:
            stream.synchronize()
        if release == "collection":
            gc.collect()
        else:
            for _ in range(len(streams) // MOST_UNFINISHED):
                memset_async(target, 0)
        assert not any(kept(watches[::7]))
        assert all(is_kept or stream.query() for is_kept, stream in zip(kept(watches), streams, strict=True))
        assert any(kept(watches))
        sim.synchronize()


def test_a_transfer_does_not_look_at_every_graph_but_finds_each_in_time(sim, collector_off):
    stream, graphs, watches = sim.stream(), [], []
    target = Pool(sim).allocate(8, stream)
    for _ in range(400):
        with stream.capture() as graph:
            watches.append(copy_new_source(target, stream))
        graphs.append(graph)
    for graph in graphs[::2]:
        graph.destroy()
    own = copy_new_source(target, stream)
    target.copy_to(bytearray(8))
    assert own() is None and sum(kept(watches)) > 350
    for _ in range(200 // MOST_UNFINISHED):
        memset_async(target, 0)
    assert kept(watches) == [False, True] * 200
    for graph in graphs[1::2]:
        graph.destroy()
    memset_async(target, 0)
    assert not any(kept(watches))


def test_thousands_of_registrations_are_undone_in_any_order(sim):
    host = numpy.random.default_rng(1).integers(0, 256, 5000 * 16, "u1")
    parts = [row[:8] for row in host.reshape(5000, 16)] * 2
    for part in parts:
        host_register(part, sim)
    buffer = Pool(sim).allocate(host.nbytes)
    with host_register(host, sim):
        assert sim._counts()["registrations"] == 10_000
        buffer.copy_from(host)
    assert buffer.copy_to(bytearray(host.nbytes)) == host.tobytes()
    random.Random(1).shuffle(parts)
    for part in parts:
        host_unregister(part)
    assert sim._counts()["registrations"] == 0


def test_the_latest_registration_of_a_range_is_undone_first(sim):
    host = numpy.ones(KIB, "u1")
    first, middle, last = (host_register(host, sim) for _ in range(3))
    middle.unregister()
    host_unregister(host)
    assert ["undone" in repr(each) for each in (first, middle, last)] == [False, True, True]
    host_unregister(host)


def test_an_unregister_that_fails_can_be_tried_again(sim):
    host = numpy.ones(KIB, "u1")
    host_register(host, sim)
    for call in range(1, 20):
        sim.fail_call(call)
        try:
            host_unregister(host)
            break
        except DriverError:
            sim.fail_call(None)
            assert sim._counts()["registrations"] == 1
    assert 1 < call < 19 and sim._counts()["registrations"] == 0


def test_two_cards_register_the_same_bytes_apart(make_sim):
    host, one, other = numpy.ones(KIB, "u1"), make_sim(), make_sim()
    with host_register(host, one), host_register(host, other):
        assert one._counts()["registrations"] == other._counts()["registrations"] == 1


def test_offsets_and_sizes_past_32_bits_are_not_cut(sim):
    buffer = Pool(sim).allocate(4 * GIB + 16)
    memset_async(buffer.view(0, 16), 1)
    memset_async(buffer.view(4 * GIB), 2)
    copy_async(buffer.view(4 * GIB + 8), buffer.view(0, 8))
    assert buffer.view(4 * GIB).copy_to(bytearray(16)) == b"\2" * 8 + b"\1" * 8
    with pytest.raises(ValueError, match=f"{4 * GIB + 16} bytes"):
        buffer.copy_to(bytearray(16))
    sparse = numpy.zeros(4 * GIB + 16, "u1")  # untouched, so it takes no memory
    with host_register(sparse, sim), host_register(sparse[4 * GIB :], sim):
        assert sim._counts()["registrations"] == 1


def test_an_ordinal_past_32_bits_is_not_taken_for_a_small_one(sim):
    managed = Pool(sim, kind="managed").allocate(KIB)
    for ordinal in (2**31, 2**32, 2**64):
        with pytest.raises(ValueError, match="not a device's ordinal"):
            prefetch(managed, ordinal)
