"""What an out-of-memory error prints if nobody catches it."""

import signal
import subprocess
import sys
import textwrap

import pytest
from support import GIB, MIB

import gpualloc
from gpualloc._explain import holders
from gpualloc._explain.advice import next_step

pytestmark = pytest.mark.usefixtures("in_empty_folder")

PRELUDE = """\
import gpualloc, sys, threading
pool = gpualloc.Pool(gpualloc.SimulatedDevice("64MiB"))
def train(steps=100):
    losses = []
    for _ in range(steps):
        losses.append(pool.allocate(2 << 20))
"""


def errors_of(source, status=1):
    with open("train.py", "w") as script:
        script.write(PRELUDE + textwrap.dedent(source))
    result = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, timeout=60)
    assert result.returncode == status, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("train()", 1),
        ("threading.Thread(target=train).start()", 0),
        ("import concurrent.futures as f; f.ThreadPoolExecutor().submit(train).result()", 1),
        ("try: train()\nexcept MemoryError as error: raise RuntimeError('step failed') from error", 1),
    ],
    ids=["script", "thread", "future", "wrapped"],
)
def test_the_explanation_follows_the_traceback(source, status):
    traceback, explanation = errors_of(source, status).split("\ngpualloc: ")
    assert "OutOfMemoryError" in traceback
    assert explanation.splitlines() == [
        "64.00 MiB is live on simulated device 0 (64.00 MiB reserved).",
        "   64.00 MiB  arrays  train.py:6 losses[*] (32 items)",
        "The card has 0 B free, and 0 B is held outside the pool.",
        "Next: train.py:6 losses[*] holds 64.00 MiB. If it grows with each step, keep fewer, or copies on the host.",
    ]


def test_the_programs_own_hooks_still_run_and_it_is_said_once():
    printed = errors_of("""
        try: train()
        except MemoryError: pass
        earlier = sys.excepthook
        sys.excepthook = lambda *error: print("mine", file=sys.stderr) or earlier(*error)
        train()
        """)
    assert printed.count("mine\n") == printed.count("Traceback") == printed.count("Next: ") == 1


@pytest.mark.parametrize("failure", ["1 / 0", "gpualloc.Pool(pool.device, kind='pinned', limit=1).allocate(9)"])
def test_another_error_prints_nothing_more(failure):
    printed = errors_of(f"try: train()\nexcept MemoryError: pass\n{failure}")
    assert "Error" in printed and "gpualloc: " not in printed


def test_a_thread_that_catches_it_and_exits_prints_nothing():
    source = """
        def work():
            try: train()
            except MemoryError: sys.exit()
        threading.Thread(target=work).start()
        """
    assert errors_of(source, 0) == ""


def test_ctrl_c_while_it_is_handled_is_only_that():
    source = """
        try: train()
        except MemoryError: raise KeyboardInterrupt
        """
    assert errors_of(source, -signal.SIGINT).endswith("\nKeyboardInterrupt\n")


def test_ctrl_c_during_the_explanation_still_leaves_the_traceback():
    source = """
        def interrupt(*_): raise KeyboardInterrupt
        gpualloc._explain.holders.find_holders = interrupt
        sys.excepthook = lambda kind, *_: print("mine", kind.__name__, file=sys.stderr)
        train()
        """
    assert errors_of(source).startswith("mine OutOfMemoryError\n")


def test_an_error_that_has_no_text_is_printed_as_ever():
    source = """
        class Mute(Exception): __str__ = None
        try: train()
        except MemoryError: pass
        raise Mute
        """
    assert "gpualloc" not in errors_of(source).splitlines()[-1]


def test_a_program_finds_its_own_hook_again():
    source = """
        class Reporter:
            sent = 0
            def __call__(self, *error): print("mine", sys.excepthook.sent, file=sys.stderr)
        sys.excepthook = mine = Reporter()
        try: train()
        except MemoryError: pass
        sys.excepthook.sent += 1
        assert sys.excepthook == mine and sys.excepthook in {mine} and mine.sent == 1
        assert threading.excepthook == threading.__excepthook__
        sys.stderr.write("same\\n")
        1 / 0
        """
    assert errors_of(source) == "same\nmine 1\n"


def test_a_multiprocessing_worker():
    source = (
        "import multiprocessing as m\nif __name__ == '__main__': m.get_context('spawn').Process(target=train).start()"
    )
    assert errors_of(source, 0).count("Next: train.py:6 losses[*] holds") == 1


def test_a_worker_that_prints_an_error_that_it_caught_gets_no_explanation():
    source = "import multiprocessing as m, traceback\ndef work():\n try: train()\n except: traceback.print_exc()\n"
    printed = errors_of(source + "if __name__ == '__main__': m.get_context('spawn').Process(target=work).start()", 0)
    assert "OutOfMemoryError" in printed and "Next:" not in printed


def test_a_kept_traceback_is_named():
    printed = errors_of("try: train()\nexcept MemoryError as error: failure = error\ntrain()")
    assert "Next: 64.00 MiB was held only by an earlier error's traceback, failure.__traceback__." in printed


def test_a_caught_error_examines_nothing(sim, monkeypatch):
    monkeypatch.setattr(holders, "find_holders", pytest.fail)
    pool, hooks = gpualloc.Pool(sim, limit=MIB), set()
    for _ in range(3):
        with pytest.raises(gpualloc.OutOfMemoryError, match="out of memory"):
            pool.allocate(GIB)
        hooks.add(sys.excepthook)
    assert len(hooks) == 1


def notebook():
    """What each cell of one IPython session prints."""
    cells = [
        PRELUDE,
        "pool.allocate(40 << 20)",
        "print(gpualloc.explain())",
        "pool.allocate(40 << 20)",
        "%xdel _2",
        "train()",
        "print(gpualloc.explain())",
        "train(20)",
        "%tb",
        "train(20); print('fits')",
        "train()",
        "1/0",
        "train(32); print('fits')",
    ]
    program = f"""
        import os, sys
        os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
        from IPython.core.interactiveshell import InteractiveShell
        shell, sys.stderr = InteractiveShell.instance(), sys.stdout
        def run():
            for cell in {cells!r}:
                shell.run_cell(cell, store_history=True)
                print("<end>")
        run()
        """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return ["", *subprocess.check_output(command, text=True, timeout=120).split("<end>")]


def test_a_notebook_names_old_results_and_old_tracebacks():
    printed = notebook()
    assert "40.00 MiB  arrays  Out[2]\n" in printed[3]
    assert "Next: the notebook keeps 40.00 MiB in earlier cells' results. `%xdel _2`" in printed[4]
    assert "64.00 MiB  arrays  train():6 losses[*] (32 items)" in printed[6].partition("OutOfMemoryError")[2]
    assert "64.00 MiB  arrays  sys.last_traceback: train():6 losses[*]" in printed[7]
    assert "Next: 64.00 MiB was held only by an earlier error's traceback, sys.last_traceback." in printed[8]
    assert "Next: " not in printed[9]
    assert printed[10].strip() == "fits"
    assert printed[11].rstrip().endswith("run `1/0` to free them.") and "gpualloc" not in printed[12]
    assert printed[13].strip() == "fits"


@pytest.mark.parametrize(
    ("changes", "is_capped", "advice"),
    [
        ({}, False, "use a smaller batch. For a brief spike, `gpualloc run --spill"),
        ({"limit": GIB, "outside_bytes": 9 * GIB}, False, "or a higher limit"),
        ({"outside_bytes": 9 * GIB}, False, "`nvidia-smi` lists the processes"),
        ({"outside_bytes": 9 * GIB}, True, "the library's own limit"),
        ({"spill_limit_bytes": GIB}, False, "more than 1.00 GiB to --spill"),
    ],
)
def test_the_next_step_fits(sim, changes, is_capped, advice):
    weights = gpualloc.Pool(sim).allocate(MIB)
    assert advice in next_step(gpualloc.explain(sim).as_dict() | changes, is_capped, False)
    del weights


@pytest.mark.parametrize(("keeps", "advice"), [(False, "trim {}` frees the 40.00 MiB"), (True, "sleep {}` parks")])
def test_the_process_that_holds_the_rest_is_named(sim, keeps, advice):
    source = f"""
        import gpualloc
        gpualloc.install()
        kept = [gpualloc.default_pool(gpualloc.SimulatedDevice()).allocate(40 << 20)][:{keeps}]
        print(flush=True), input()
        """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    weights = gpualloc.Pool(sim).allocate(MIB)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        step = next_step(gpualloc.explain(sim).as_dict() | {"outside_bytes": 40 * MIB}, False, False)
        other.communicate(b"\n")
    assert f"your process {other.pid} " in step and advice.format(other.pid) in step
    del weights
