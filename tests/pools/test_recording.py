import csv
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from gpualloc import OutOfMemoryError, Pool
from gpualloc._pools import recording as _recording
from gpualloc.traces import load

MIB = 1 << 20
PROGRAM = "import os, gpualloc\npool = gpualloc.Pool(gpualloc.SimulatedDevice())\n"

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def pool(make_sim):
    return Pool(make_sim("1GiB"))


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def actions(path):
    return [(row["Action"], int(row["Size"])) for row in rows(path)]


def run_program(text):
    return subprocess.run([sys.executable, "-c", PROGRAM + text], capture_output=True, text=True, timeout=60)


def test_a_recording_is_an_rmm_log_that_starts_with_the_live_blocks(pool):
    stream = pool.device.stream()
    with pool.allocate(10) as old, pool.record("trace.csv") as recording, pool.allocate(3 * MIB, stream) as new:
        pointers = [old.ptr, new.ptr, new.ptr]
    assert recording.path.read_text().startswith("Thread,Time,Action,Pointer,Size,Stream\n")
    assert actions("trace.csv") == [("allocate", 10), ("allocate", 3 * MIB), ("free", 3 * MIB)]
    handle = hex(stream.__cuda_stream__()[1])
    assert [row["Stream"] for row in rows("trace.csv")] == ["0", handle, handle]
    assert [row["Pointer"] for row in rows("trace.csv")] == [hex(pointer) for pointer in pointers]
    for row in rows("trace.csv"):
        assert re.fullmatch(r"\d\d:\d\d:\d\d\.\d{6}", row["Time"])
        assert int(row["Thread"]) == threading.get_native_id()


def test_sizes_of_every_length_are_written_exactly(sim):
    pool = Pool(sim, limit=0)
    sizes = [10**power - less for power in range(1, 19) for less in (1, 0)]
    with pool.record("trace.csv"):
        for size in sizes:
            with pytest.raises(OutOfMemoryError):
                pool.allocate(size)
    assert list(dict.fromkeys(actions("trace.csv"))) == [("allocate failure", size) for size in sizes]
    assert {row["Pointer"] for row in rows("trace.csv")} == {"(nil)"}


@pytest.mark.parametrize("filename", ["model.py", 'a,"b".py', "zoë\nbreak.py"])
def test_sites_are_quoted_and_stay_on_one_line(pool, filename):
    with pool.record("trace.csv", sites=True):
        exec(compile("\npool.allocate(5).free()", filename, "exec"))
    site = filename.replace("\n", " ") + ":2"
    assert rows("trace.csv")[0]["Site"] == site
    assert load("trace.csv").sites == ("", site)


def test_threads_write_whole_rows(pool):
    def work():
        for size in range(1, 2001):
            pool.allocate(size).free()

    threads = [threading.Thread(target=work) for _ in range(4)]
    with pool.record("trace.csv"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = load("trace.csv")
    assert (trace.operations, trace.notes) == (16000, ())
    assert {int(row["Thread"]) for row in rows("trace.csv")} == {thread.native_id for thread in threads}


def test_old_rows_and_failures_reach_the_file_at_once(pool):
    with pool.record("trace.csv"):
        pool.allocate(1).free()
        time.sleep(0.06)
        with pool.allocate(2):
            assert actions("trace.csv") == [("allocate", 1), ("free", 1), ("allocate", 2)]
            with pytest.raises(OutOfMemoryError):
                pool.allocate(2 << 30)
            assert load("trace.csv").failed_request.nbytes == 2 << 30


def test_what_was_written_before_a_crash_can_be_read():
    result = run_program(
        "pool.record('trace.csv')\nfor _ in range(20000): pool.allocate(7).free()\nos.kill(os.getpid(), 9)"
    )
    assert result.returncode == -signal.SIGKILL
    trace = load("trace.csv")
    cut_short = f"line {trace.operations + 2}: left out: the last line is cut short"  # the kill can land inside a write
    assert trace.operations > 36000 and trace.notes in [(), (cut_short,)]


def test_a_recording_that_is_never_left_ends_at_exit_and_a_forked_child_adds_nothing():
    result = run_program(
        "pool.record('trace.csv').__enter__()\nfor _ in range(3): pool.allocate(7).free()\nif os.fork(): os.wait()"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert actions("trace.csv") == [("allocate", 7), ("free", 7)] * 3


def test_a_child_of_multiprocessing_ends_its_own_recording():
    result = run_program(
        "import multiprocessing\n"
        "def work():\n"
        "    own = gpualloc.Pool(gpualloc.SimulatedDevice())\n"
        "    own.record('trace.csv')\n"
        "    for _ in range(3): own.allocate(7).free()\n"
        "multiprocessing.get_context('fork').Process(target=work).start()"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(actions("trace.csv")) == 6


def test_placeholders_are_filled_in(pool, monkeypatch):
    for name in _recording._RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with pool.record("{rank}-{other}.csv") as recording:
        assert recording.path.name == "0-{other}.csv"
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("RANK", "9")
    with pool.record("rank{rank}/{pid}.{device}.csv"):
        assert os.listdir("rank9") == [f"{os.getpid()}.{pool.device.ordinal}.csv"]


def test_no_recording_overwrites_another(pool):
    other = Pool(pool.device)
    with pool.record("trace.csv"), pytest.warns(RuntimeWarning, match="trace-2.csv"), other.record("trace.csv"):
        pool.allocate(1).free()
        other.allocate(2).free()
    with pytest.warns(RuntimeWarning, match="trace-3.csv"), pool.record("trace.csv"):
        pool.allocate(3).free()
    assert [load(name).peak_live_bytes for name in ("trace.csv", "trace-2.csv", "trace-3.csv")] == [1, 2, 3]


def test_an_empty_file_is_used_unless_a_recording_has_claimed_it(pool, tmp_path):
    (tmp_path / "trace.csv").touch()
    descriptor = _recording._claim(tmp_path / "trace.csv", is_new=False)
    assert _recording._claim(tmp_path / "trace.csv", is_new=False) is None
    os.close(descriptor)
    with pool.record("trace.csv") as recording:
        assert recording.path.name == "trace.csv"


def test_a_refused_recording_leaves_nothing_behind(pool):
    with pool.record("first.csv"):
        descriptors = len(os.listdir("/proc/self/fd"))
        with pytest.raises(RuntimeError, match="already"):
            pool.record("second.csv")
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    with pytest.raises(FileNotFoundError):
        pool.record("absent/trace.csv")
    with pytest.raises(ValueError, match="plain text"):
        pool.record("trace.csv.gz")
    with pytest.raises(TypeError):
        pool.record(3)
    assert os.listdir() == ["first.csv"]


def test_a_failed_write_is_reported_and_the_pool_goes_on():
    result = run_program(
        "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))\n"
        "with pool.record('trace.csv'):\n"
        "    for _ in range(9000): pool.allocate(7).free()"
    )
    assert "the recording is incomplete: File too large: 'trace.csv'" in result.stderr
    assert load("trace.csv").operations > 10


def test_run_records_a_program(tmp_path):
    (tmp_path / "job.py").write_text(
        "import gpualloc\nwith gpualloc.SimulatedDevice():\n    gpualloc.default_pool().allocate(123)\n"
    )
    subprocess.run([sys.executable, "-m", "gpualloc", "run", "--record", "t.csv", "--sites", "job.py"], check=True)
    trace = load("t.csv")
    assert trace.peak_live_bytes == 123 and trace.sites[1].endswith("job.py:3")


@pytest.mark.parametrize("filename", ["=1+1", "+1", "-1", "@SUM(1)", "'=1+1", "\t=1", '=a,"b"'])
def test_a_site_is_never_a_formula_and_reads_back(pool, filename):
    with pool.record("trace.csv", sites=True):
        exec(compile("pool.allocate(5).free()", filename, "exec"))
    assert rows("trace.csv")[0]["Site"] == f"'{filename}:1"
    assert load("trace.csv").sites == ("", f"{filename}:1")


@pytest.mark.parametrize("padding", range(3))
def test_a_long_site_is_cut_between_characters(pool, padding):
    filename = "€" * 5000 + "x" * padding
    with pool.record("trace.csv", sites=True):
        exec(compile("pool.allocate(5).free()", filename, "exec"))
    site = rows("trace.csv")[0]["Site"]
    assert 4093 < len(site.encode()) <= 4096 and f"{filename}:1".endswith(site)


def test_a_slow_reader_in_the_same_process_gets_every_row():
    result = run_program(
        "import threading, time\nos.mkfifo('pipe')\nrows = []\n"
        "def drain():\n"
        "    with open('pipe') as pipe:\n"
        "        time.sleep(0.3)\n"
        "        rows.extend(pipe)\n"
        "reader = threading.Thread(target=drain)\nreader.start()\n"
        "with pool.record('pipe'):\n"
        "    for size in range(1, 100_001): pool.allocate(size)\n"  # 10 MB: more than the backlog may hold
        "reader.join()\n"
        "print([int(row.split(',')[4]) for row in rows[1::2]] == list(range(1, 100_001)))"
    )
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_a_reader_that_leaves_ends_only_the_recording(pool):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with pytest.raises(BrokenPipeError, match="incomplete"), pool.record("pipe"):
        os.close(reader)
        for _ in range(100_000):
            pool.allocate(1).free()
    pool.record("trace.csv").close()


def test_ctrl_c_never_leaves_a_pool_recording():
    result = run_program(
        "import random, signal\nrandom.seed(1)\nsignal.signal(signal.SIGALRM, signal.default_int_handler)\n"
        "kept = []\n"  # a notebook keeps the traceback, and with it every frame's variables
        "pool.record(os.devnull).close()\n"
        "for _ in range(500):\n"
        "    try:\n"
        "        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, 0.001), 0.05)\n"
        "        while True:\n"
        "            with pool.record(os.devnull): pool.allocate(1)\n"
        "    except KeyboardInterrupt as error:\n"
        "        signal.setitimer(signal.ITIMER_REAL, 0)\n"
        "        kept.append(error)\n"
        "with pool.record('trace.csv'): pool.allocate(7)"
    )
    assert result.returncode == 0, result.stderr
    assert actions("trace.csv") == [("allocate", 7), ("free", 7)]


def test_a_recording_that_nobody_can_close_gives_way_to_the_next(pool):
    pool.record("first.csv")
    pool.allocate(1).free()
    with pool.record("second.csv"):
        pool.allocate(2).free()
    assert [load(name).peak_live_bytes for name in ("first.csv", "second.csv")] == [1, 2]
