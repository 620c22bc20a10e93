"""hooks.h through ctypes, which calls the hooks as PyTorch does: from C, without the GIL."""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p
from pathlib import Path
from types import SimpleNamespace

from gpualloc.integrations.torch import _hooks

MIB = 1 << 20
DONE, OUT_OF_MEMORY, FAILED = range(3)
ANY_SIZE, SMALL, LARGE = range(3)

HEADER = re.sub(r"//.*|\bconst ", "", Path(_hooks.__file__).with_name("hooks.h").read_text())
types = {name: getattr(ctypes, f"c_{name}") for name in ("bool", "int", "double", "size_t")}
types |= {f"{name}_t": getattr(ctypes, f"c_{name}") for name in ("int64", "uint32", "uint64")}
types |= {"void": None, "void*": c_void_p, "char*": ctypes.c_char_p}
types |= {"uintptr_t": ctypes.c_size_t, "ptrdiff_t": ctypes.c_ssize_t}
types |= dict.fromkeys(re.findall(r"enum (\w+)", HEADER), c_int)


def type_named(name):
    return types[name] if name in types else POINTER(type_named(name.removesuffix("*")))


def function_type(result, parameters):
    each = re.findall(r"\w[^,(]*(?:\(.*\))?", parameters)
    return CFUNCTYPE(type_named(result), *(declared(parameter)[0][1] for parameter in each))


def declared(declaration):
    """The names and types in "int first, second[SIZE_CLASSES]", or in "void (*name)(int parameter)"."""
    if function := re.fullmatch(r"\s*(\S+) \(\*(\w+)\)\((.*)\)", declaration):
        return [(function[2], function_type(function[1], function[3]))]
    kind, names = declaration.split(maxsplit=1)
    listed = re.findall(r"(\w+)(\[SIZE_CLASSES])?", names)
    return [(name, type_named(kind) * 3 if is_array else type_named(kind)) for name, is_array in listed]


for name, body in re.findall(r"struct (\w+) {(.*?)};", HEADER, re.DOTALL):
    fields = [field for declaration in body.split(";")[:-1] for field in declared(declaration)]
    types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})

hooks = SimpleNamespace()
for result, name, parameters in re.findall(r"(\S+) ga_torch_(\w+)\((.*?)\);", HEADER, re.DOTALL):
    setattr(hooks, name, function_type(result, parameters)((f"ga_torch_{name}", ctypes.CDLL(_hooks.__file__))))

Usage, Stream, Placement, Witness, HistorySettings, Reader = (
    types[name] for name in ("Usage", "Stream", "Placement", "Witness", "HistorySettings", "Reader")
)
AddPlacement = hooks.list_live.argtypes[-1]
TakeNote, DropNote, Track = (kind for _, kind in Witness._fields_)
_, ShowPiece, ShowEvent = (kind for _, kind in Reader._fields_)

immortal_streams = []


def as_torchs(stream, immortal=True):
    if stream is None:
        return Stream(None, False)
    if immortal:
        immortal_streams.append(stream)
    return Stream(stream.__cuda_stream__()[1], immortal)


def allocate(nbytes, stream=None, space=0, immortal=True, expect=DONE):
    ptr = c_void_p()
    assert hooks.allocate(nbytes, 0, as_torchs(stream, immortal), space, ptr) == expect, hooks.message()
    return ptr.value


def free(ptr):
    return hooks.free(ptr, c_int())


def ask(hook, kind, device=0):
    answer = kind()
    assert hook(device, answer) == DONE, hooks.message()
    return answer


def usage():
    return ask(hooks.usage, Usage)


def copied(pointer):
    return type(pointer[0]).from_buffer_copy(pointer[0])


def snapshot(space=0, with_events=True):
    pieces, events, segments = [], [], []
    reader = Reader(
        None,
        ShowPiece(lambda _, piece: pieces.append(copied(piece))),
        ShowEvent(lambda _, event: events.append(copied(event))),
    )
    assert hooks.snapshot(space, with_events, reader) == DONE
    for piece in pieces:
        if piece.starts_segment:
            segments.append([piece.address, piece.address])
        assert segments[-1][1] == piece.address, "pieces must tile their segment"
        segments[-1][1] += piece.size
    live = {piece.address: piece for piece in pieces if piece.requested}
    return SimpleNamespace(segments=segments, pieces=pieces, live=live, events=events)
