"""Other threads' work is held back while pages change sides, and while a pool is parked."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernels import kernels_for
from support import KIB, MIB, eventually

from gpualloc import OutOfMemoryError, Pool, mem_info, memset_async


def increment(view):
    view[:] = (int.from_bytes(view, "little") + 1).to_bytes(8, "little")


@pytest.fixture
def executor():
    with ThreadPoolExecutor(3) as executor:
        yield executor


@pytest.mark.parametrize("way", ["launch", "graph"])
def test_no_increment_is_lost(sim, executor, way):
    pool, stream = Pool(sim), sim.stream()
    counter = pool.allocate(4 * MIB).view(0, 8)
    counter.copy_from(bytes(8))
    with stream.capture() as graph:
        stream.launch(increment, counter)
    moves, done = executor.submit(lambda: [(pool.sleep(), pool.wake()) for _ in range(20)]), 0
    while not moves.done():
        graph.replay() if way == "graph" else stream.launch(increment, counter)
        stream.synchronize()
        done += 1
    moves.result()
    assert int.from_bytes(counter.copy_to(bytearray(8)), "little") == done > 0


def test_no_copy_or_fill_is_lost(device, executor):
    pool, stream = Pool(device), device.stream()
    buffer = pool.allocate(4 * MIB).view(0, KIB)
    moves, turn = executor.submit(lambda: [(pool.sleep(), pool.wake()) for _ in range(20)]), 0
    while not moves.done():
        turn = (turn + 1) % 256
        memset_async(buffer, turn, stream=stream) if turn % 2 else buffer.copy_from(bytes([turn]) * KIB, stream)
        assert buffer.copy_to(bytearray(KIB), stream) == bytes([turn]) * KIB
    moves.result()


def test_it_gives_up_on_a_kernel_that_waits_for_held_work_and_tries_again(sim, executor):
    pool, waiter, setter, signal = Pool(sim), sim.stream(), sim.stream(), sim.signal()
    buffer = pool.allocate(MIB)
    waiter.wait_signal(signal)
    parking = executor.submit(pool._park, 0.05)
    time.sleep(0.02)
    setter.set_signal(signal)
    assert parking.result() in (None, 2 * MIB)  # the latter if this thread was quicker
    pool._unpark()
    assert pool.sleep(buffer) == 2 * MIB


def test_a_sleep_ends_beside_streams_that_keep_signalling_each_other(sim, executor):
    pool, waiter, setter = Pool(sim), sim.stream(), sim.stream()
    buffer = pool.allocate(MIB)
    moves = executor.submit(lambda: [(pool.sleep(buffer), pool.wake())[0] for _ in range(5)])
    while not moves.done():
        waiter.wait_signal(signal := sim.signal())
        time.sleep(0.001)
        setter.set_signal(signal)
        time.sleep(0.003)
    assert moves.result() == [2 * MIB] * 5


def test_a_sleep_outwaits_another_threads_capture_which_stays_valid(device, kernels, executor):
    pool, stream = Pool(device), device.stream()
    buffer = pool.allocate(MIB)
    with kernels.capture(stream) as graph:
        assert executor.submit(pool._park, 0.01).result() is None
        sleep = executor.submit(pool.sleep)
        time.sleep(0.02)
        kernels.fill(stream, buffer, 3)
    assert sleep.result() == 2 * MIB
    graph.launch()
    assert kernels.read(stream, buffer) == b"\3" * MIB
    graph.destroy()


def test_parking_holds_work_and_misses_and_brings_back_only_its_own_pages(device, kernels, executor):
    pool = Pool(device)
    with pool.tag("asleep"):
        asleep = pool.allocate(2 * MIB)
    pool.sleep("asleep")
    buffer = pool.allocate(6 * MIB)
    kernels.fill(0, buffer, 1)
    assert pool._park(5) >= 6 * MIB
    try:
        held = [executor.submit(kernels.verify, 0, buffer, 1), executor.submit(pool.allocate, MIB)]
        time.sleep(0.05)
        assert not any(each.done() for each in held)
        assert (pool._park(5), pool.stats().reserved_bytes) == (0, 0)
    finally:
        executor.submit(pool._unpark).result()
    assert [each.exception() for each in held] == [None, None]
    assert (pool.stats().host_bytes, kernels.mismatches()) == (asleep.nbytes, 0)
    pool.check()


def test_without_room_it_stays_parked_unless_it_must_go_on(make_sim):
    sim = make_sim("64MiB")
    pool, kernels = Pool(sim), kernels_for(sim)
    buffer = pool.allocate(40 * MIB)
    kernels.fill(0, buffer, 1)
    pool._park(5)
    try:
        usurper = Pool(sim).allocate(40 * MIB)
        with pytest.raises(OutOfMemoryError):
            pool._unpark()
        (verifier := threading.Thread(target=kernels.verify, args=(0, buffer, 1))).start()
        verifier.join(0.05)
        assert verifier.is_alive() and pool.stats().host_bytes == buffer.nbytes
    finally:
        pool._unpark(True)
    verifier.join()
    assert kernels.mismatches() == 0
    del usurper
    assert eventually(lambda: mem_info(sim).free <= 24 * MIB and pool.stats().host_bytes == 0)
    assert kernels.read(0, buffer) == b"\1" * buffer.nbytes


def test_parking_maps_no_page_unless_the_pool_must_go_on_whichever_call_then_fails(make_sim):
    sim = make_sim("64MiB")
    pool, kernels = Pool(sim), kernels_for(sim)
    buffer = pool.allocate(40 * MIB)
    kernels.fill(0, buffer.view(0, 8), 1)
    pool._park(5), pool._unpark()  # which makes the host's pages
    for call in range(1, 16):
        mappings = sim._counts()["page_map"]
        pool._park(5)
        assert sim._counts()["page_map"] == mappings
        usurper = Pool(sim).allocate(mem_info(sim).free)
        sim._fail_only_this_thread()
        sim.fail_call(call)
        pool._unpark(True)
        assert sim._failure_fired
        sim.fail_call(None)
        assert kernels.read(0, buffer.view(0, 8)) == b"\1" * 8
        del usurper
        assert eventually(lambda: pool.stats().host_bytes == 0)


def test_a_pool_that_must_go_on_says_if_its_pages_cannot_be_mapped_and_keeps_their_bytes(sim, capfd):
    pool, kernels = Pool(sim), kernels_for(sim)
    buffer = pool.allocate(8 * MIB)
    kernels.fill(0, buffer, 1)
    pool._park(5)
    sim._make_mapping_failures_last()
    sim._call_before_mapping(lambda: sim._failure_fired or sim.fail_call(1))
    pool._unpark(True)
    sim._call_before_mapping(None)
    sim.fail_call(None)
    assert "refuses to map" in capfd.readouterr().err
    pool.wake()
    assert kernels.read(0, buffer) == b"\1" * buffer.nbytes


def test_a_host_without_room_leaves_the_program_running(make_sim):
    sim = make_sim(_host_memory="2MiB")
    pool = Pool(sim)
    buffer = pool.allocate(8 * MIB)
    with pytest.raises(OutOfMemoryError):
        pool._park(5)
    kernels_for(sim).fill(0, buffer, 1)
    assert pool.stats().host_bytes == 0


@pytest.mark.parametrize("lack", ["_watched", "_context_events", "_host_pages"])
def test_parking_needs_a_gate_and_host_pages(make_sim, lack):
    with pytest.raises(ValueError):
        Pool(make_sim(**{lack: False}))._park(5)
