"""Buffer's replaced destructor: that it is in use, that its switch works, and that what would break it is seen."""

import ctypes
import gc
import os
import re
import struct
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import pytest
from support import KIB, run_program

import gpualloc
from gpualloc import Buffer, Pool, Stack
from gpualloc._objects.buffer import _count_blanks, _obstacles

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="without a GIL, dead buffers are not kept")
MOST_BLANKS = 64
FIELD_BYTES = Buffer.__basicsize__ - object.__basicsize__


@needs_gil
@pytest.mark.parametrize(("off", "blanks"), [("", 1), ("ownership", 1), ("ownership,dealloc", 0)])
def test_dead_buffers_are_kept_unless_that_is_switched_off(sim, monkeypatch, off, blanks):
    monkeypatch.setenv("GPUALLOC_NO_SHORTCUTS", off)
    source = """
        pool = gpualloc.Pool(device)
        for _ in range(3):
            pool.allocate(1024)
        print(gpualloc._objects.buffer._count_blanks())
    """
    child = run_program(source, sim)
    assert child.stdout == f"{blanks}\n", child.stderr


def test_a_misspelt_switch_is_refused(sim, monkeypatch):
    monkeypatch.setenv("GPUALLOC_NO_SHORTCUTS", "calls")
    assert "may name dealloc and ownership, not ['calls']" in run_program("", sim).stderr


@pytest.mark.parametrize("off", ["", "dealloc"])
def test_buffers_behave_alike_either_way_under_cpythons_own_checks(off):
    tests = Path(__file__).with_name("test_buffer_objects.py")
    command = [sys.executable, "-X", "dev", "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    child = subprocess.run(command, env=os.environ | {"GPUALLOC_NO_SHORTCUTS": off}, capture_output=True, text=True)
    assert child.returncode == 0 and "skipped" not in child.stdout, child.stdout + child.stderr


@pytest.mark.parametrize(
    ("kind", "obstacle"),
    [
        (type("Heap", (), {}), "instances hold a reference to their type"),
        (Pool, "it can be subclassed"),
        (bool, "it has a base class to end"),
        (float, "the collector does not track it"),
        (types.GeneratorType, "it has a finalizer"),
        (types.FunctionType, "it has a __dict__"),
        (list, "its weak references are not in a field"),
    ],
)
def test_a_type_that_needs_more_of_its_destructor_is_left_alone(kind, obstacle):
    assert obstacle in _obstacles(kind, kind.__basicsize__ - object.__basicsize__)


def test_a_field_that_a_blank_would_keep_is_noticed():
    assert "it has other fields than were expected" in _obstacles(Buffer, FIELD_BYTES - 8)
    declaration = (Path(gpualloc.__file__).parent / "_objects/buffer.pxd").read_text().partition("class Buffer:")[2]
    fields = re.findall(r"^    cdef [^(#\n]*?(\w+) *(?:#.*)?$", declaration, re.MULTILINE)
    assert fields == ["block", "internals", "allocator", "own_stream", "shared", "__weakref__"]


def anatomy(buffer):
    """All that CPython and Cython know of it, but for the address and the token of its block."""
    words = list(
        struct.unpack(f"{FIELD_BYTES // 8}Q", ctypes.string_at(id(buffer) + object.__basicsize__, FIELD_BYTES))
    )
    block = words.index(buffer.ptr)
    del words[block + 2], words[block]
    header = ctypes.string_at(id(buffer), object.__basicsize__)
    return header, words, gc.is_tracked(buffer), gc.is_finalized(buffer), gc.get_referents(buffer)


@needs_gil
def test_a_revived_buffer_is_byte_for_byte_what_cython_makes(sim):
    pool, stream = Pool(sim), sim.stream()
    stack = Stack(KIB, Pool(sim))
    held = [pool.allocate(KIB) for _ in range(MOST_BLANKS)]
    stack.allocate(256, stream).view()  # ends the slow way, and makes what follows a hit
    assert _count_blanks() == 0
    fresh = pool.allocate(KIB)
    former = id(stack.allocate(256, stream))
    assert _count_blanks() == 1
    revived = pool.allocate(KIB)
    assert (id(revived), _count_blanks()) == (former, 0)
    assert anatomy(revived) == anatomy(fresh)
    del held


@needs_gil
def test_dead_buffers_past_the_most_that_are_kept_just_end(sim):
    pool = Pool(sim)
    for _ in range(3):
        buffers = [pool.allocate(size) for size in range(1, 10 * MOST_BLANKS)]
        assert [buffer.nbytes for buffer in buffers] == list(range(1, 10 * MOST_BLANKS))
        del buffers
        assert (_count_blanks(), pool.stats().live_blocks) == (MOST_BLANKS, 0)
