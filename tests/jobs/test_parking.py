"""`gpualloc sleep` and `wake`."""

import contextlib
import itertools
import select
import signal
import sys
from pathlib import Path

import pytest
from kernels import cuda_call
from support import MIB, eventually

from gpualloc import DriverError
from gpualloc._jobs import client

WORKER = """
import hashlib, threading, gpualloc

steps, digests, is_over = [0], [], threading.Event()

def work(device):
    '''Each step's state follows from the last one's, on memory of ever other sizes.'''
    with device:
        pool = gpualloc.default_pool()
        state = pool.allocate(32)
        state.copy_from(bytes(32))
        while not is_over.is_set():
            later = pool.allocate(32 + steps[0] % 5 * 2**21)
            gpualloc.copy_async(later.view(0, 32), state.view(0, 32))
            later.view(0, 32).copy_from(hashlib.sha256(later.view(0, 32).copy_to(bytearray(32))).digest())
            state = later
            steps[0] += 1
        digests.append(bytes(state.view(0, 32).copy_to(bytearray(32))))

def begin(device):
    global thread
    thread = threading.Thread(target=work, args=[device])
    thread.start()

def is_right():
    is_over.set()
    thread.join()
    expected = bytes(32)
    for _ in range(steps[0]):
        expected = hashlib.sha256(expected).digest()
    return digests == [expected]
"""
WRITE = "kept.view(0, 4).copy_from(b'kept')"
READ = "kept.view(0, 4).copy_to(bytearray(4))"


def is_waiting(job):
    return not select.select([job.process.stdout], [], [], 0.2)[0]


def figures(command):
    return [(row["state"], row["reserved_bytes"], row["host_bytes"]) for row in command("top", "--json")]


def test_a_job_that_is_parked_again_and_again_stands_still_and_ends_right(start, command, device):
    Path("worker.py").write_text(WORKER)
    job = start(device=device).hold(64)
    assert job("import worker; worker.begin(device)") is None
    for _ in range(5):
        steps = job("worker.steps[0]")
        assert eventually(lambda steps=steps: job("worker.steps[0]") > steps + 2)
        assert command("sleep", job.pid, "--json")["released_bytes"] >= 64 * MIB
        [(state, reserved, on_host)] = figures(command)
        assert (state, reserved, on_host >= 64 * MIB) == ("parked", 0, True)
        assert job("began = worker.steps[0]; time.sleep(0.05); worker.steps[0] - began") <= 1
        assert command("wake", job.pid, "--json") == {"pid": job.pid, "was_parked": True}
        assert [(state, on_host) for state, _, on_host in figures(command)] == [("running", 0)]
    assert job("worker.is_right()") is True
    assert job("pool.check()") is None
    assert job.finish() == ""


def test_asking_twice_does_no_harm(start, command):
    job = start().hold()
    assert "was not parked" in command("wake", job.pid)
    assert "gave back 72.00 MiB" in command("sleep", job.pid)
    assert "was parked already" in command("sleep", job.pid)
    assert "[parked]" in command("top")
    assert "kept" in command("explain", job.pid)
    command("trim", job.pid)
    assert "goes on" in command("wake", job.pid)
    assert job(f"{WRITE}; {READ}") == b"kept"


def test_a_request_for_memory_waits_too(start, command):
    job = start().hold()
    command("sleep", job.pid)
    job.begin("pool.allocate(100 * MIB).nbytes")
    assert is_waiting(job) and figures(command) == [("parked", 0, 8 * MIB)]
    command("wake", job.pid)
    assert job.result() == 100 * MIB


def test_it_is_parked_and_woken_while_it_keeps_the_gil(start, command):
    job = start().hold()
    assert job(f"{WRITE}; keep_the_gil()") == "keeping"
    command("sleep", job.pid)
    command("wake", job.pid)
    assert (job(""), job(READ)) == (None, b"kept")


def test_what_the_program_put_to_sleep_itself_stays_so(start, command):
    job = start().hold()
    assert job("tag = pool.tag('kv'); tag.__enter__(); kv = pool.allocate(32 * MIB); pool.sleep('kv')") == 32 * MIB
    command("sleep", job.pid)
    command("wake", job.pid)
    assert figures(command) == [("running", 8 * MIB, 32 * MIB)]


def test_a_wake_with_no_room_for_one_pool_leaves_all_parked_and_whole(start, command):
    job = start(memory="100MiB").hold(60, 2)
    assert job(f"{WRITE}; second = gpualloc.Pool().allocate(10 * MIB); 0") == 0
    command("sleep", job.pid)
    assert job("rival = gpualloc.Pool().allocate(40 * MIB); 0") == 0
    assert "stays parked, since its card has no room for its 0.06 GiB" in command("wake", job.pid, status=1)
    assert job("pool.stats().reserved_bytes + second.pool.stats().reserved_bytes") == 0
    job.begin(READ)
    assert is_waiting(job)


def test_a_later_wake_succeeds_once_there_is_room(start, command):
    job = start().hold(60, 2)
    assert job(WRITE) is None
    command("sleep", job.pid)
    assert job("pool.limit = 10 * MIB; 0") == 0
    assert "stays parked" in command("wake", job.pid, status=1)
    assert figures(command) == [("parked", 0, 60 * MIB)]
    assert job("pool.limit = None; 0") == 0
    command("wake", job.pid)
    assert job(READ) == b"kept"


@pytest.mark.parametrize(
    ("number", "setup", "status"),
    [
        (signal.SIGINT, "signal.signal(signal.SIGINT, signal.default_int_handler)", -signal.SIGINT),
        (signal.SIGTERM, "0", -signal.SIGTERM),
        (signal.SIGTERM, f"signal.signal(signal.SIGTERM, lambda *_: sys.exit(len({READ})))", 4),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGTERM with a handler that saves"],
)
def test_a_signal_ends_a_parked_job_that_has_no_room(start, command, device, number, setup, status):
    job = start(device=device).hold()
    assert job(f"{setup}; 0") == 0
    command("sleep", job.pid)
    job.begin(f"pool.limit = 0; tell(0); {READ}; time.sleep(60)")
    assert job.result() == 0 and is_waiting(job)
    job.process.send_signal(number)
    assert job.process.wait(20) == status


@pytest.mark.whole_card
def test_a_handler_reads_a_parked_jobs_memory_though_another_has_filled_the_card(start, command, gpu):
    job = start(device=gpu).hold(1024)
    assert job(f"{WRITE}; signal.signal(signal.SIGINT, lambda *_: None); 0") == 0
    command("sleep", job.pid)
    with gpu, contextlib.ExitStack() as taken:
        for power in range(37, 20, -1):
            with contextlib.suppress(DriverError):
                while True:
                    taken.callback(cuda_call, "cuMemFree", cuda_call("cuMemAlloc", 2**power))
        job.begin(f"tell(0); {READ}")
        assert job.result() == 0 and is_waiting(job)
        job.process.send_signal(signal.SIGINT)
        assert job.result() == b"kept" and figures(command)[0][2] >= 1000 * MIB


def test_after_a_ctrl_c_that_it_handles_a_job_goes_on_and_comes_home(start, command):
    job = start().hold()
    assert job(f"{WRITE}; seen = []; signal.signal(signal.SIGINT, signal.SIG_IGN); 0") == 0
    command("sleep", job.pid)
    job.process.send_signal(signal.SIGINT)
    assert job("time.sleep(0.1)") is None and figures(command)[0][0] == "parked"
    job.begin(f"signal.signal(signal.SIGINT, lambda *_: seen.append(1)); tell(0); {READ}, len(seen)")  # as a cell does
    assert job.result() == 0 and is_waiting(job)
    job.process.send_signal(signal.SIGINT)
    assert job.result() == (b"kept", 1)
    assert eventually(lambda: figures(command) == [("running", 8 * MIB, 0)])
    assert command("sleep", job.pid, "--json")["was_parked"] is False
    assert job("time.sleep(0.1)") is None and figures(command)[0][0] == "parked"


def test_a_handler_that_calls_the_one_before_it_can_be_set_meanwhile(start, command):
    job = start().hold()
    assert job("seen = []; signal.signal(signal.SIGTERM, lambda *_: seen.append(1)); 0") == 0
    command("sleep", job.pid)
    assert job("import faulthandler; faulthandler.register(signal.SIGTERM, chain=True); time.sleep(0.1)") is None
    job.process.terminate()
    assert job(f"{READ} and len(seen)") == 1


@pytest.mark.parametrize("wakes_first", [False, True])
def test_a_library_that_borrows_a_signal_meanwhile_gives_it_back(start, command, wakes_first):
    """As PyArrow does while it reads a file."""
    job = start().hold()
    assert job("seen = []; signal.signal(signal.SIGTERM, lambda *_: seen.append(1)); 0") == 0
    command("sleep", job.pid)
    assert job("import faulthandler; faulthandler.register(signal.SIGTERM); time.sleep(0.1)") is None
    if wakes_first:
        command("wake", job.pid)
    assert job("faulthandler.unregister(signal.SIGTERM); time.sleep(0.1)") is None
    command("wake", job.pid)
    assert job("signal.raise_signal(signal.SIGTERM); len(seen)") == 1


def test_more_handlers_than_relays_all_run(start, command):
    job = start().hold()
    setup = "seen = []; libc = ctypes.CDLL(None); make = ctypes.CFUNCTYPE(None, ctypes.c_int)"
    assert job(f"{setup}; handlers = [make(lambda _, n=n: seen.append(n)) for n in range(20)]; 0") == 0
    for number in range(20):
        assert job(f"libc.signal(signal.SIGHUP, handlers[{number}]); 0") == 0
        command("sleep", job.pid)
        assert job("signal.raise_signal(signal.SIGHUP); seen[-1]") == number
        command("wake", job.pid)


def test_a_parked_job_may_drop_its_pool_fork_and_end(start, command, device):
    job = start(device=device).hold()
    assert job("other = gpualloc.Pool().allocate(MIB); 0") == 0
    command("sleep", job.pid)
    assert job("import warnings; warnings.simplefilter('ignore'); os.waitpid(os.fork() or os._exit(0), 0)[1]") == 0
    assert job("del other; 0") == 0
    assert job.finish() == ""


def test_a_job_whose_work_does_not_end_goes_on(start, command):
    job = start().hold()
    assert job("go, stream = device.signal(), device.stream(); stream.wait_signal(go)") is None
    assert "--wait gives them longer" in command("sleep", job.pid, "--wait", 0.3, status=1)
    assert job(f"device.stream().set_signal(go); {WRITE}; {READ}") == b"kept"
    command("sleep", job.pid, "--wait", 1e300)


def test_no_command_breaks_a_capture(start, command, device):
    job = start(device=device).hold()
    assert job(f"sys.path.append({str(Path(__file__).parents[1])!r}); from kernels import kernels_for; 0") == 0
    assert job("stream = device.stream(); graph = kernels_for(device).capture(stream); graph.__enter__(); 0") == 0
    assert job("gpualloc.memset_async(kept, 7, stream=stream); pool.allocate(MIB, stream).free()") is None
    command("top"), command("explain", job.pid), command("trim", job.pid)
    assert "a graph's capture did not end" in command("sleep", job.pid, "--wait", 0.1, status=1)
    assert job("graph.__exit__(None, None, None); 0") == 0
    command("sleep", job.pid), command("wake", job.pid)
    assert job(f"graph.launch(stream); stream.synchronize(); {READ}") == bytes([7] * 4)


def test_a_job_that_cannot_be_parked_says_why_and_goes_on(start, command):
    job = start("--backing", "slab")
    assert "no GPU memory in a pool yet" in command("sleep", job.pid, status=1)
    assert "was not parked" in command("wake", job.pid)
    assert "That takes the paged backing" in command("sleep", job.hold().pid, status=1)
    assert job(f"{WRITE}; {READ}") == b"kept"


def test_a_job_that_the_host_has_no_room_for_goes_on(start, command):
    job = start()
    assert job("device = gpualloc.SimulatedDevice(_host_memory='4MiB').__enter__(); 0") == 0
    assert "the host has no room to pin its 0.01 GiB" in command("sleep", job.hold().pid, status=1)
    assert job(f"{WRITE}; {READ}") == b"kept"


@pytest.mark.parametrize("failing", ["sleep 1000", "wake"])
def test_any_driver_call_may_fail(start, command, failing):
    job, refusals = start().hold(2, 2), 0
    assert job(WRITE) is None
    for call in itertools.count(1):
        if failing == "wake":
            command("sleep", job.pid)
        job(f"device.fail_call({call})")
        try:
            client.ask(job.pid, failing)
            state = "running" if failing == "wake" else "parked"
        except client.Refusal:
            state, refusals = "parked" if failing == "wake" else "running", refusals + 1
        has_fired = job("fired = device._failure_fired; device.fail_call(None); fired")
        assert figures(command)[0][0] == state
        command("wake", job.pid)
        assert job(f"pool.check(); {READ}") == b"kept"
        if has_fired is False:
            break
    assert refusals > 3


@pytest.mark.gpu
def test_one_that_loaded_the_driver_first_says_so(start, command, gpu):
    job = start(
        launcher=[sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1'); import servant"], device=gpu
    )
    assert job("gpualloc.install(); 0") == 0
    assert "before any import of CUDA" in command("sleep", job.hold().pid, status=1)
