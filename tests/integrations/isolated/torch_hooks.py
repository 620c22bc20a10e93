"""hooks.h through ctypes, which calls the hooks as PyTorch does: from C, without the GIL."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from types import SimpleNamespace

from gpualloc.integrations.torch import _hooks

MIB = 1 << 20
DONE, OUT_OF_MEMORY, FAILED = range(3)
ANY_SIZE, SMALL, LARGE = range(3)


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tally = structure(current=c_int64, peak=c_int64, allocated=c_int64, freed=c_int64)
FIGURES = ["retries", "failures", "reserved", "peak_reserved", "growths", "shrinkages", "grown_bytes", "shrunk_bytes"]
Usage = structure(blocks=Tally * 3, bytes=Tally * 3, **dict.fromkeys(FIGURES, c_int64))
Stream = structure(handle=c_void_p, immortal=c_bool)
Event = structure(
    action=c_int,
    device=c_int,
    address=c_size_t,
    nbytes=c_size_t,
    stream=c_void_p,
    space=c_uint64,
    microseconds=c_int64,
    note=c_void_p,
    shows_stack=c_bool,
)
Piece = structure(
    device=c_int,
    starts_segment=c_bool,
    address=c_size_t,
    size=c_size_t,
    requested=c_size_t,
    note=c_void_p,
    space=c_uint64,
    stream=c_void_p,
)
Placement = structure(address=c_void_p, nbytes=c_size_t, stream=c_void_p)
AddPlacement = CFUNCTYPE(None, c_void_p, POINTER(Placement))
TakeNote, DropNote, Track = CFUNCTYPE(c_void_p, c_bool), CFUNCTYPE(None, c_void_p), CFUNCTYPE(None, POINTER(Event))
Witness = structure(take_note=TakeNote, drop_note=DropNote, track=Track)
HistorySettings = structure(is_on=c_bool, clears=c_bool, stacks=c_int, most_events=c_size_t, skipped=ctypes.c_uint32)
ShowPiece, ShowEvent = CFUNCTYPE(None, c_void_p, POINTER(Piece)), CFUNCTYPE(None, c_void_p, POINTER(Event))
Reader = structure(self=c_void_p, piece=ShowPiece, event=ShowEvent)
hooks = structure(
    allocate=CFUNCTYPE(c_int, c_size_t, c_int, Stream, c_uint64, POINTER(c_void_p)),
    free=CFUNCTYPE(c_size_t, c_void_p, POINTER(c_int)),
    record_stream=CFUNCTYPE(c_int, c_void_p, Stream),
    usage=CFUNCTYPE(c_int, c_int, POINTER(Usage)),
    reset_totals=CFUNCTYPE(c_int, c_int),
    reset_peaks=CFUNCTYPE(c_int, c_int),
    trim=CFUNCTYPE(c_int),
    largest_allocatable=CFUNCTYPE(c_int, c_int, POINTER(c_size_t)),
    get_fraction=CFUNCTYPE(c_int, c_int, POINTER(c_double)),
    set_fraction=CFUNCTYPE(c_int, c_int, c_double),
    grant_peer=CFUNCTYPE(c_int, c_int, c_int),
    set_caching=CFUNCTYPE(c_int, c_bool),
    hold_space=CFUNCTYPE(c_int, c_int, c_uint64),
    release_space=CFUNCTYPE(None, c_int, c_uint64),
    count_holds=CFUNCTYPE(c_size_t, c_int, c_uint64),
    enter_space=CFUNCTYPE(c_int, c_int, c_uint64, Stream),
    leave_space=CFUNCTYPE(None, c_int, c_uint64),
    set_lending=CFUNCTYPE(None, c_int, c_uint64, c_bool),
    list_live=CFUNCTYPE(None, c_int, c_uint64, c_void_p, AddPlacement),
    restore=CFUNCTYPE(c_int, c_int, c_uint64, POINTER(Placement), c_size_t),
    share=CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_size_t), POINTER(ctypes.c_ssize_t)),
    open_shared=CFUNCTYPE(c_int, c_char_p, c_size_t, c_int, POINTER(c_void_p), POINTER(c_void_p)),
    close_shared=CFUNCTYPE(None, c_void_p),
    pin=CFUNCTYPE(c_int, c_size_t, c_int, POINTER(c_void_p)),
    unpin=CFUNCTYPE(None, c_void_p),
    find_pinned=CFUNCTYPE(c_void_p, c_void_p),
    record_pinned=CFUNCTYPE(c_int, c_void_p, c_void_p),
    share_pinned=CFUNCTYPE(c_int, c_int),
    trim_pinned=CFUNCTYPE(c_int),
    pinned_usage=CFUNCTYPE(None, POINTER(Usage)),
    reset_pinned=CFUNCTYPE(None, c_bool),
    record_history=CFUNCTYPE(None, POINTER(Witness), HistorySettings),
    start_tracking=CFUNCTYPE(None, POINTER(Witness)),
    annotate=CFUNCTYPE(None, c_int, c_void_p),
    note_failure=CFUNCTYPE(None, c_size_t, c_int, c_void_p, c_size_t),
    snapshot=CFUNCTYPE(c_int, c_uint64, c_bool, Reader),
    message=CFUNCTYPE(c_char_p),
).from_address(_hooks.table_address())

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
