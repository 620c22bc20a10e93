"""The pool's lock by itself, through the two C programs beside this file."""

import ctypes
import json
import os
import platform
import shlex
import subprocess
from pathlib import Path

import pytest

import gpualloc

SEATS = 32
NO_SECCOMP = 77


def kernel_has_membarrier():
    """Asks the kernel, not the lock, so that a lock which wrongly gives up ownership cannot skip its own tests."""
    number, query, private_expedited = {"x86_64": 324}.get(platform.machine(), 283), 0, 1 << 3
    commands = ctypes.CDLL(None).syscall(number, query, 0, 0)
    return commands > 0 and bool(commands & private_expedited)


needs_membarrier = pytest.mark.skipif(not kernel_has_membarrier(), reason="this kernel has no membarrier")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lock")
    flags = ["-O2", *os.environ.get("GPUALLOC_CFLAGS", "").split(), "-pthread", f"-I{Path(gpualloc.__file__).parent}"]
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # they link their own runtime
    for name in ("lock_stress", "lock_cases"):
        command = [*shlex.split(os.environ.get("CC") or "gcc"), *flags, Path(__file__).with_name(f"{name}.c")]
        subprocess.run([*command, "-o", folder / name], check=True, env=plain)

    def run(name, *arguments, off=""):
        command, environment = [folder / name, *map(str, arguments)], plain | {"GPUALLOC_NO_SHORTCUTS": off}
        child = subprocess.run(command, env=environment, timeout=120, capture_output=True, text=True)
        if child.returncode == NO_SECCOMP:
            pytest.skip("this kernel has no system call filters")
        assert child.returncode == 0, child.stderr
        return json.loads(child.stdout)

    return run


@needs_membarrier
def test_the_lock_excludes_while_it_changes_owners(run):
    result = run("lock_stress", 300, -1)
    assert (result["lost"], result["can_be_owned"]) == (0, 1)
    assert result["as_owner"] > 0
    assert result["revocations"] > 0


@needs_membarrier
def test_it_still_excludes_when_a_filter_comes_to_refuse_membarrier(run):
    result = run("lock_stress", 100, 20)
    assert (result["lost"], result["can_be_owned"]) == (0, 0)
    assert result["as_owner"] > 0


def test_it_excludes_and_is_never_owned_when_that_is_switched_off(run):
    result = run("lock_stress", 50, -1, off="call,ownership")
    assert (result["lost"], result["as_owner"]) == (0, 0)


@needs_membarrier
@pytest.mark.parametrize("kernel", ["usual", "no-membarrier", "no-membarrier,no-affinity"])
def test_a_guest_waits_for_an_owner_whose_flag_it_cannot_see_yet(run, kernel):
    assert run("lock_cases", "intrusions", kernel) == 0


@needs_membarrier
@pytest.mark.parametrize("kernel", ["no-effect", "no-membarrier,no-effect"])
def test_without_the_barrier_it_would_not(run, kernel):
    assert run("lock_cases", "intrusions", kernel) == 1


@needs_membarrier
@pytest.mark.parametrize(("threads", "owners"), [(1, 1), (SEATS, SEATS), (3 * SEATS, SEATS)])
def test_a_thread_that_is_alone_comes_to_own_it_while_there_are_seats(run, threads, owners):
    assert run("lock_cases", "owners", threads) == owners


@needs_membarrier
def test_the_streak_may_wrap(run):
    assert run("lock_cases", "owners-after-wrap", 1) == 1
