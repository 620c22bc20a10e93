"""Runs each file of isolated/ in a process of its own, because installing into a library cannot be undone."""

import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = Path(__file__).with_name("isolated")


def run_checks(name, *libraries):
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"{library} is not installed")
    options = ["-v", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "--timeout=100"]
    options += ["-o", f"pythonpath={shlex.quote(str(ISOLATED.parents[2]))}"]  # for kernels.py
    options += ["-W", "error::pytest.PytestUnraisableExceptionWarning"]  # how a failure in a free shows
    child = subprocess.run(
        [sys.executable, "-m", "pytest", *options, ISOLATED / f"check_{name}.py"], capture_output=True, text=True
    )
    print(child.stdout, child.stderr)
    assert child.returncode == 0, f"check_{name}.py failed: its report is in the captured output"
    assert "Traceback" not in child.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("cupy", "cupy"),
        ("cupy_graphs", "cupy"),
        ("numba", "numba_cuda"),
        ("rmm", "rmm"),
        ("cuda_core", "cuda.core"),
        ("pycuda", "pycuda"),
    ],
)
def test_library_on_the_gpu(name, library):
    run_checks(name, library)


@pytest.mark.gpu
def test_installing_after_the_libraries_have_used_the_gpu():
    run_checks("late", "cupy", "numba_cuda", "cuda.core")


@pytest.mark.gpu
@pytest.mark.whole_card
def test_room_for_cublas_and_cufft():
    run_checks("headroom", "cupy")


def test_libraries_on_a_simulated_device():
    run_checks("simulated")
