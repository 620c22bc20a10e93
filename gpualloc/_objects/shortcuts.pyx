"""The two places where gpualloc replaces a function that Cython generated, to make a hit from Python cheaper.

call: `Pool.allocate` gets an entry (`ml_meth`) that skips the parsing of arguments given by position.
dealloc: `Buffer` gets a destructor (`tp_dealloc`) that keeps the dead object for the next allocation.

The replacements stand beside their classes, whose fields they need. What they assume of CPython and Cython is checked
here, at import. If it does not hold, Cython's function stays: users lose only speed, and test_shortcuts.py fails.

For the benchmarks, GPUALLOC_NO_SHORTCUTS=call,dealloc,ownership switches off those that it names. The third is the
lock's, in engine/runtime/lock.h.
"""

import os

cdef extern from "Python.h":
    """
    #define ga_has_gil (!CYTHON_COMPILING_IN_CPYTHON_FREETHREADING)
    """
    const bint HAS_GIL "ga_has_gil"
    enum:
        METH_FASTCALL, METH_KEYWORDS, Py_TPFLAGS_BASETYPE, Py_TPFLAGS_HAVE_GC, Py_TPFLAGS_HEAPTYPE
    ctypedef void* PyCFunction
    ctypedef struct PyMethodDef:
        PyCFunction ml_meth
        int ml_flags
    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method
    ctypedef struct TypeSlots "PyTypeObject":
        Destructor tp_dealloc
        Destructor tp_finalize
        Destructor tp_del

cdef set switched_off = set(os.environ.get("GPUALLOC_NO_SHORTCUTS", "").replace(",", " ").split())
if not switched_off <= {"call", "dealloc", "ownership"}:
    raise ValueError(f"GPUALLOC_NO_SHORTCUTS may name call, dealloc and ownership, not {sorted(switched_off)}")

obstacles = {}      # by shortcut, why it is not installed; empty if it is


def call_obstacles(method):
    if type(method) is not type(list.append):
        return ["it is not a plain C method"]
    if (<PyMethodDescrObject*>method).d_method.ml_flags != METH_FASTCALL | METH_KEYWORDS:
        return ["it has another calling convention"]
    return []


def dealloc_obstacles(type extension_type not None, size_t field_bytes):
    """`field_bytes` is the size of the fields that the shortcut resets, or knows that it need not."""
    cdef TypeSlots* slots = <TypeSlots*>extension_type
    flags = extension_type.__flags__
    hazards = {
        "no GIL guards the list of dead objects": not HAS_GIL,
        "instances hold a reference to their type": flags & Py_TPFLAGS_HEAPTYPE,
        "it can be subclassed": flags & Py_TPFLAGS_BASETYPE,
        "it has a base class to end": extension_type.__base__ is not object,
        "the collector does not track it": not flags & Py_TPFLAGS_HAVE_GC,
        "it has a finalizer": slots.tp_finalize != NULL or slots.tp_del != NULL,
        "it has a __dict__": extension_type.__dictoffset__ != 0,
        "its weak references are not in a field": extension_type.__weakrefoffset__ <= 0,
        "it has other fields than were expected": extension_type.__basicsize__ != sizeof(PyObject) + field_bytes,
    }
    return [hazard for hazard, is_present in hazards.items() if is_present]


cdef bint may_install(str name, list found) except -1:
    obstacles[name] = ["it is switched off"] if name in switched_off else found
    return not obstacles[name]


cdef int install_call(method, FastCall shortcut, FastCall* former) except -1:
    if may_install("call", call_obstacles(method)):
        former[0] = <FastCall>(<PyMethodDescrObject*>method).d_method.ml_meth
        (<PyMethodDescrObject*>method).d_method.ml_meth = <PyCFunction><void*>shortcut
    return 0


cdef int install_dealloc(type extension_type, size_t field_bytes, Destructor shortcut, Destructor* former) except -1:
    if may_install("dealloc", dealloc_obstacles(extension_type, field_bytes)):
        former[0] = (<TypeSlots*>extension_type).tp_dealloc
        (<TypeSlots*>extension_type).tp_dealloc = shortcut
    return 0
