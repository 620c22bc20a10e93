"""`Buffer.export` and `open_buffer`, between real processes."""

import contextlib
import gc
import os
import pickle
import random
import signal
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from kernels import Span, kernels_for
from other_process import OtherProcess
from support import GIB, KIB, MIB, eventually

import gpualloc
from gpualloc import DriverError, Pool, SimulatedDevice, Stack, open_buffer
from gpualloc._memory import shared_pages

HANDLE = struct.Struct("16sQQQQ")  # the magic, the lender, the key, an offset and a size


class Other(OtherProcess):
    def open(self, handle):
        return self(f"(buffer := gpualloc.open_buffer({handle!r})).nbytes")

    def export(self, content):
        self(f"(buffer := gpualloc.Pool().allocate({len(content)})).copy_from({content!r})")
        return self("buffer.export()")

    def fork_a_sleeper(self):
        return self("os.fork() or time.sleep(60) or os._exit(0)")

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        yield
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def other(device):
    with Other(isinstance(device, SimulatedDevice)) as process, device:
        yield process
    gc.collect()
    if isinstance(device, SimulatedDevice):  # a thread hears of the other's end
        eventually(lambda: not gpualloc.Pool(device).trim() and not device._counts()["address_bytes"])


@pytest.fixture
def pool(sim):
    with sim:
        yield Pool(sim)
    gc.collect()


def read(buffer):
    return bytes(buffer.copy_to(bytearray(buffer.nbytes)))


def read_as_a_library(buffer, device, offsets):
    mapping = shared_pages.Mapping(buffer.export(), device, keeps_pages=True)
    return [kernels_for(device).read(0, Span(mapping.address + offset, 2)) for offset in offsets]


def live_blocks(pool):
    return pool.stats().live_blocks


def pages_on(sim):
    return sim._counts()["pages"]


@pytest.mark.parametrize("nbytes", [1000, 70 * MIB + 3])
def test_both_processes_see_the_same_bytes(device, other, nbytes):
    pool = Pool(device, limit=128 * MIB)  # which makes the pages small
    before, buffer = pool.allocate(MIB + KIB), pool.allocate(nbytes + 5)
    view = buffer.view(5)
    view.view(0, 4).copy_from(b"head"), view.view(nbytes - 4).copy_from(b"tail")
    assert other.open(pickle.loads(pickle.dumps(view.export()))) == nbytes
    assert other(f"[buffer.view(at, 4).copy_to(bytearray(4)) for at in (0, {nbytes - 4})]") == [b"head", b"tail"]
    assert other(f"buffer.view({nbytes - 4}).copy_from(b'back')") is None
    assert read(view.view(nbytes - 4)) == b"back"
    before.free()


def test_the_block_stays_in_place_until_the_other_lets_go(device, other):
    pool = Pool(device, limit=64 * MIB)
    first, buffer, last = (pool.allocate(16 * MIB) for _ in range(3))
    buffer.view(0, 4).copy_from(b"kept")
    assert other.open(buffer.export()) == 16 * MIB
    first.free(), buffer.free(), last.free()
    gpualloc.memset_async(pool.allocate(44 * MIB), 0)
    device.synchronize()
    assert pool.stats().pages_moved > 0
    assert (other("buffer.view(0, 4).copy_to(bytearray(4))"), live_blocks(pool)) == (b"kept", 1)
    assert other("buffer.free()") is None
    assert live_blocks(pool) == 0


def test_a_receivers_death_ends_its_loans_though_its_child_lives(device, other):
    pool = Pool(device)
    with pool.allocate(MIB) as buffer:
        assert other.open(buffer.export()) == MIB
    child = other.fork_a_sleeper()
    try:
        assert live_blocks(pool) == 1
        other.kill()
        assert eventually(lambda: pool.stats().live_blocks == 0)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_sender_that_changes_its_group_keeps_its_loans(sim):
    """The C library does that with a signal to every thread, which none can block."""
    with Other(True) as other, sim:
        opened = open_buffer(other.export(b"kept"))
        other("pool = buffer.pool; buffer.free(); time.sleep(0.05); os.setegid(os.getegid()); time.sleep(0.05)")
        other("pool.allocate(4).copy_from(b'lost')")
        assert read(opened) == b"kept"


def test_after_a_senders_death_its_buffers_work_and_its_handles_are_stale(other):
    handle = other.export(b"legacy")
    buffer, child = open_buffer(handle), other.fork_a_sleeper()
    try:
        other.kill()
        assert read(buffer) == b"legacy"
        for _ in range(2):  # on the old connection, then with none
            with pytest.raises(ValueError, match="has ended"):
                open_buffer(handle)
            buffer = None
            gc.collect()
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_sender_that_does_not_answer_is_given_up_on_and_can_be_asked_again(other, monkeypatch):
    handle = other.export(b"slow")
    first = open_buffer(handle)
    with other.stopped(), monkeypatch.context() as patch, pytest.raises(TimeoutError, match="did not answer"):
        patch.setattr(shared_pages, "PATIENCE_SECONDS", 0.1)
        open_buffer(handle)
    assert read(open_buffer(handle)) == read(first) == b"slow"
    first.free()
    other("pool = buffer.pool; buffer.free()")
    assert eventually(lambda: other("pool.stats().live_blocks") == 0)


def test_a_signal_interrupts_the_wait_for_a_sender(other):
    handle = other.export(b"slow")
    with other.stopped(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        open_buffer(handle)
    assert read(open_buffer(handle)) == b"slow"


def test_more_closes_than_a_stopped_senders_socket_holds_all_arrive(other):
    handle = other.export(b"many")
    opened = [open_buffer(handle) for _ in range(3000)]
    other("pool = buffer.pool; buffer.free()")
    with other.stopped():
        opened.clear()
    assert eventually(lambda: other("pool.stats().live_blocks") == 0)


def test_a_stopped_receiver_delays_a_trim_once_and_lets_go_of_every_page_later(sim):
    """There are more of them than its socket holds recalls for."""
    pool = Pool(sim, limit="2GiB")
    buffers = [pool.allocate(2 * MIB) for _ in range(800)]
    with Other(True) as other:
        other("from gpualloc._memory.shared_pages import Mapping")
        other(f"for handle in {[each.export() for each in buffers]}: Mapping(handle, device, keeps_pages=True)")
        assert other("device._counts()['pages']") > 700
        with other.stopped():
            buffers.clear()
            assert pool.trim() >= 1600 * MIB
        assert eventually(lambda: other("device._counts()['pages']") == 0)


def test_a_sender_answers_while_it_keeps_the_gil(other):
    handle = other.export(b"busy")
    other.send("ctypes.PyDLL(None).pause()")
    assert [read(open_buffer(handle)) for _ in range(20)] == [b"busy"] * 20


def test_what_a_sender_leaves_behind_is_unmapped_but_for_what_is_open(sim):
    with Other(True) as other, sim:
        other("pool = gpualloc.Pool(limit='1GiB'); buffers = [pool.allocate(2 << 20) for _ in range(5)]")
        other("buffers[2].copy_from(b'kept')")
        for handle in (handles := other("[each.export() for each in buffers]")):
            shared_pages.Mapping(handle, sim, keeps_pages=True)
        opened = open_buffer(handles[2])
        assert pages_on(sim) == 5
    assert eventually(lambda: pages_on(sim) == 1)
    assert read(opened.view(0, 4)) == b"kept"
    opened.free()
    assert eventually(lambda: not sim._counts()["address_bytes"])


def test_a_free_unmaps_only_what_no_other_opened_buffer_is_on(make_sim):
    pool, receiver = Pool(make_sim(), limit="1GiB"), make_sim()
    buffer = pool.allocate(6 * MIB)
    buffer.view(0, 4).copy_from(b"kept")
    with receiver:
        whole, start = open_buffer(buffer.export()), open_buffer(buffer.view(0, 4).export())
    assert pages_on(receiver) == 3
    whole.free()
    assert (pages_on(receiver), read(start)) == (1, b"kept")
    start.free()
    assert pages_on(receiver) == 0


def test_a_free_leaves_the_pages_that_a_library_has_cached(make_sim):
    pool, receiver = Pool(make_sim(), limit="1GiB"), make_sim()
    cached, other = pool.allocate(4 * MIB), pool.allocate(4 * MIB)
    read_as_a_library(cached, receiver, [0])
    with receiver:
        open_buffer(other.export()).free()
    read_as_a_library(cached, receiver, [0])
    assert (pages_on(receiver), receiver._counts()["page_import"]) == (2, 4)


def test_pages_are_fetched_once_until_their_owner_releases_them(make_sim):
    pool, receiver = Pool(make_sim()), make_sim()
    for round_ in range(3):
        buffers = [pool.allocate(300 * KIB) for _ in range(200)]
        for number, buffer in enumerate(buffers):
            buffer.copy_from(bytes([round_, number]))
        for number, buffer in enumerate(buffers):
            assert read_as_a_library(buffer, receiver, [0]) == [bytes([round_, number])]
        del buffers, buffer
    assert receiver._counts()["page_import"] == pages_on(receiver) == pages_on(pool.device)
    pool.trim()
    assert pages_on(receiver) == 0


def test_a_page_that_its_owner_has_moved_is_not_taken_for_the_one_there_now(make_sim):
    pool, receiver, randomly = Pool(make_sim(), limit=96 * MIB), make_sim(), random.Random(1)
    buffers = []
    for step in range(250):
        while sum(each.nbytes for each in buffers) > 40 * MIB:
            buffers.pop(randomly.randrange(len(buffers))).free()
        buffers.append(buffer := pool.allocate(randomly.randrange(1, 30) * MIB + 256 * step))
        marks = range(0, buffer.nbytes - 1, MIB)
        for offset in marks:
            buffer.view(offset, 2).copy_from(bytes([step, offset // MIB]))
        assert read_as_a_library(buffer, receiver, marks) == [bytes([step, at // MIB]) for at in marks]
    assert pool.stats().pages_moved > 50


@pytest.mark.parametrize("limit", ["1GiB", None], ids=["more pages than a message lists", "beyond one mirror"])
def test_long_buffers_open_whole(make_sim, limit):
    pool, receiver = Pool(make_sim(80 * GIB), limit=limit), make_sim()
    buffers = [pool.allocate(300 * MIB if limit else 6 * GIB) for _ in range(3)]
    for number, buffer in enumerate(buffers):
        buffer.view(buffer.nbytes - 1).copy_from(bytes([number]))
    with receiver:
        opened = [open_buffer(buffer.export()) for buffer in buffers]
    assert [read(each.view(each.nbytes - 1)) for each in opened] == [b"\0", b"\1", b"\2"]


def test_a_process_exits_cleanly_with_loans_open_both_ways(device, other):
    mine = Pool(device).allocate(100)
    theirs = open_buffer(other.export(b"last"))
    assert other("(kept := buffer).nbytes") == 4
    assert other.open(mine.export()) == 100
    other.process.stdin.close()
    assert other.process.wait() == 0
    assert read(theirs) == b"last"


def test_a_handle_goes_stale_with_its_buffer_even_if_the_address_is_reused(pool):
    with pool.allocate(MIB) as buffer:
        handle, address = buffer.export(), buffer.ptr
        assert buffer.export() == handle
    with pool.allocate(MIB) as later, pytest.raises(ValueError, match="has been freed"):
        assert (later.ptr, later.export() == handle) == (address, False)
        open_buffer(handle)


def test_only_a_handle_that_was_given_out_is_served(pool):
    buffer = pool.allocate(1000)
    magic, lender, key, _, nbytes = HANDLE.unpack(buffer.export())
    for changed in [(key ^ 2, 0, nbytes), (key, 0, 100 * MIB), (key, 1, 0), (key, 2**64 - 1, 2)]:
        with pytest.raises(ValueError, match=r"stale|does not match"):
            open_buffer(HANDLE.pack(magic, lender, *changed))
    buffer.free()
    assert live_blocks(pool) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("is_before", [True, False], ids=["as a sender", "as a receiver"])
def test_another_user_is_turned_away(sim, is_before):
    """Each side looks at who the other was when it began to listen or connected."""
    with Other(True) as other, sim:
        other("gpualloc.Pool().allocate(1).copy_from(b'x')")  # its imports
        other("os.seteuid(54321)" if is_before else "pass")
        handle = other.export(b"mine")
        other("os.seteuid(0)" if is_before else "os.seteuid(54321)")
        with pytest.raises(ValueError, match="another user's"):
            open_buffer(handle)


def test_what_cannot_be_exported_or_opened_says_why(pool, sim):
    for buffer, why in [
        (pool.allocate(0), "no bytes"),
        (Stack(MIB, pool).allocate(8), "Stack"),
        (Pool(sim, backing="exact").allocate(8), "paged backing"),
        (Pool(sim, kind="pinned").allocate(8), "only device memory"),
        (open_buffer((kept := pool.allocate(8)).export()), "another process's"),
    ]:
        with pytest.raises(ValueError, match=why):
            buffer.export()
    with pytest.raises(TypeError, match="not Buffer"):
        open_buffer(kept)
    with pytest.raises(ValueError, match="not a handle"):
        open_buffer(bytes(64))
    stream = sim.stream()
    captured = pool.allocate(8, stream)
    with stream.capture(), pytest.raises(RuntimeError, match="being captured"):
        captured.export()


def test_export_waits_for_the_blocks_last_user_and_a_free_for_the_receivers_work(pool, sim):
    stream, ran = sim.stream(), []
    with pool.allocate(MIB, stream) as former:
        stream.launch(lambda _: ran.append("former"), former)
    buffer = pool.allocate(MIB, stream)
    opened = open_buffer(buffer.export())
    assert ran == ["former"]
    stream.launch(lambda _: ran.append("receiver"), opened)
    opened.record_stream(stream)
    share = opened.view()
    opened.free()
    assert ran == ["former"]
    share.free()
    assert ran == ["former", "receiver"]


@pytest.mark.parametrize("is_own", [True, False], ids=["this thread's", "another thread's"])
def test_freeing_an_opened_buffer_leaves_a_capture_whole_and_takes_effect_after_it(device, kernels, is_own):
    pool, stream = Pool(device), device.stream()
    buffer, scratch = pool.allocate(MIB), pool.allocate(KIB)
    with device:
        opened = open_buffer(buffer.export())
    buffer.free()
    with kernels.capture(stream) as graph:
        kernels.fill(stream, scratch, 7)
        opened.free() if is_own else ThreadPoolExecutor().submit(opened.free).result()
        assert live_blocks(pool) == 2
    graph.launch(stream)
    assert kernels.read(stream, scratch) == b"\7" * KIB
    assert eventually(lambda: live_blocks(pool) == 1)


def test_open_memory_cannot_sleep_and_sleeping_memory_cannot_be_opened(pool):
    with pool.tag("kv"):
        buffer = pool.allocate(4 * MIB)
    with pool.tag("other"):
        unshared = pool.allocate(4 * MIB)
    buffer.view(0, 2).copy_from(b"kv")
    opened = open_buffer(handle := buffer.export())
    for tags in [(), ("kv",)]:
        with pytest.raises(RuntimeError, match=r"another process has it open: 4(\.0+)? MiB of tag 'kv'"):
            pool.sleep(*tags)
    assert pool.sleep("other") >= unshared.nbytes
    opened.free()
    assert pool.sleep() >= buffer.nbytes
    with pytest.raises(ValueError, match="asleep"):
        open_buffer(handle)
    pool.wake()
    assert read(open_buffer(handle).view(0, 2)) == b"kv"


def test_a_receiver_waits_for_a_sender_whose_job_has_been_put_to_sleep(other):
    handle = other.export(b"parked")
    assert other("buffer.pool._park(5)") > 0
    other.send("time.sleep(0.3); buffer.pool._unpark()")
    assert read(open_buffer(handle)) == b"parked"


def test_the_end_of_a_receivers_context_ends_its_loans(pool, make_sim):
    with pool.allocate(MIB) as buffer, make_sim() as receiver:
        opened = open_buffer(buffer.export())
    receiver._destroy_context()
    assert eventually(lambda: live_blocks(pool) == 0)
    opened.free()
    assert eventually(lambda: not receiver._counts()["address_bytes"])


def test_many_loans_share_one_connection(pool):
    open_buffer((first := pool.allocate(8)).export())
    sockets = lambda: sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())  # noqa: E731
    before, opened = sockets(), [open_buffer(first.export()) for _ in range(50)]
    assert (sockets() <= before, len({each.ptr for each in opened})) == (True, 1)


def test_threads_open_and_close_while_the_owner_frees_and_trims(make_sim):
    pool, receiver = Pool(make_sim()), make_sim()

    def send(number):
        with pool.allocate(number * 40 * KIB + 1) as buffer, receiver:
            buffer.view(buffer.nbytes - 1).copy_from(bytes([number]))
            opened = open_buffer(buffer.export())
        pool.trim()
        return read(opened.view(opened.nbytes - 1))[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(send, range(200))) == list(range(200))
    assert live_blocks(pool) == 0


def test_any_driver_call_of_the_receivers_may_fail(pool, make_sim):
    buffer, failures = pool.allocate(3 * MIB), 0
    handle = buffer.export()
    with make_sim() as receiver:
        gpualloc.default_pool()
        for failing in range(1, 20):
            pool.sleep(), pool.wake()  # new pages, which have to be fetched
            receiver.fail_call(failing)
            try:
                opened = open_buffer(handle)
            except DriverError:
                failures += 1
            receiver.fail_call(None)
            opened = None  # noqa: F841
    buffer.free()
    assert (failures >= 4, eventually(lambda: live_blocks(pool) == 0)) == (True, True)


def test_a_child_that_is_joined_only_at_exit_can_still_open_its_handle(in_empty_folder):
    Path("script.py").write_text(
        "import multiprocessing.util, time, gpualloc\n"
        "gpualloc.SimulatedDevice().__enter__()\n"
        "def child(handle):\n"
        "    time.sleep(0.2)\n"
        "    print(gpualloc.open_buffer(handle).nbytes)\n"
        "if __name__ == '__main__':\n"
        "    buffer = gpualloc.Pool().allocate(7)\n"
        "    multiprocessing.get_context('spawn').Process(target=child, args=[buffer.export()]).start()\n"
    )
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("7\n", "")
