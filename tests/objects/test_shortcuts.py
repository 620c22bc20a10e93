"""The two replaced functions: that they are in use, that each switch works, and that what would break them is seen."""

import ctypes
import gc
import os
import re
import struct
import subprocess
import sys
import sysconfig
import traceback
import types
from pathlib import Path

import pytest
from support import KIB, run_program

import gpualloc
from gpualloc import Buffer, Pool, Stack
from gpualloc._objects.buffer import count_blanks
from gpualloc._objects.shortcuts import call_obstacles, dealloc_obstacles, obstacles

HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")
needs_gil = pytest.mark.skipif(not HAS_GIL, reason="without a GIL, dead buffers are not kept")
MOST_BLANKS = 64
FIELD_BYTES = Buffer.__basicsize__ - object.__basicsize__


def functions_entered(pool):
    with pytest.raises(ValueError) as raised:
        pool.allocate(-1)
    return " ".join(entry.name for entry in traceback.extract_tb(raised.tb))


def shortcuts_in_use(device):
    """Judged by what happens, not by what shortcuts.pyx says."""
    pool = Pool(device)
    for _ in range(3):
        pool.allocate(KIB)
    seen = {"call": "allocate_by_position" in functions_entered(pool), "dealloc": count_blanks() > 0}
    return sorted(name for name in seen if seen[name])


def test_nothing_stands_in_the_way_of_a_shortcut():
    assert obstacles == {"call": [], "dealloc": [] if HAS_GIL else ["no GIL guards the list of dead objects"]}


def test_the_call_stays_short_once_the_interpreter_has_specialised_it(sim):
    pool = Pool(sim)
    assert all("allocate_by_position" in functions_entered(pool) for _ in range(200))


@needs_gil
@pytest.mark.parametrize(
    ("off", "left"), [("", ["call", "dealloc"]), ("call", ["dealloc"]), ("ownership,dealloc", ["call"])]
)
def test_each_switch_turns_off_its_own_shortcut(sim, monkeypatch, off, left):
    monkeypatch.setenv("GPUALLOC_NO_SHORTCUTS", off)
    child = run_program(f"import runpy; print(runpy.run_path({__file__!r})['shortcuts_in_use'](device))", sim)
    assert child.stdout.strip() == str(left), child.stderr


def test_a_misspelt_switch_is_refused(sim, monkeypatch):
    monkeypatch.setenv("GPUALLOC_NO_SHORTCUTS", "calls")
    assert "may name call, dealloc and ownership, not ['calls']" in run_program("", sim).stderr


@pytest.mark.parametrize("off", ["", "call,dealloc"])
def test_buffers_behave_alike_either_way_under_cpythons_own_checks(off):
    tests = Path(__file__).with_name("test_buffer_objects.py")
    command = [sys.executable, "-X", "dev", "-m", "pytest", "-q", "-p", "no:cacheprovider", tests]
    child = subprocess.run(command, env=os.environ | {"GPUALLOC_NO_SHORTCUTS": off}, capture_output=True, text=True)
    assert child.returncode == 0 and "skipped" not in child.stdout, child.stdout + child.stderr


def test_a_method_that_is_called_another_way_is_left_alone():
    assert call_obstacles(Pool.allocate) == []
    assert call_obstacles(Pool.trim) == ["it is not a plain C method"]
    assert call_obstacles(list.append) == ["it has another calling convention"]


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
    assert obstacle in dealloc_obstacles(kind, kind.__basicsize__ - object.__basicsize__)


def test_a_field_that_a_blank_would_keep_is_noticed():
    assert "it has other fields than were expected" in dealloc_obstacles(Buffer, FIELD_BYTES - 8)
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
    assert count_blanks() == 0
    fresh = pool.allocate(KIB)
    former = id(stack.allocate(256, stream))
    assert count_blanks() == 1
    revived = pool.allocate(KIB)
    assert (id(revived), count_blanks()) == (former, 0)
    assert anatomy(revived) == anatomy(fresh)
    del held


@needs_gil
def test_dead_buffers_past_the_most_that_are_kept_just_end(sim):
    pool = Pool(sim)
    for _ in range(3):
        buffers = [pool.allocate(size) for size in range(1, 10 * MOST_BLANKS)]
        assert [buffer.nbytes for buffer in buffers] == list(range(1, 10 * MOST_BLANKS))
        del buffers
        assert (count_blanks(), pool.stats().live_blocks) == (MOST_BLANKS, 0)
