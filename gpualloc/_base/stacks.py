"""A stack is a tuple of frames, the outermost first. This is how they are spelled, in a recording and for a reader.

A frame is a Python line, `train.py:12 (main)`, or what PyTorch was running: an operator such as `aten::mm`, or a node
of the autograd graph, `MmBackward0 (backward pass)`. These are part of the file format.
"""

import re

Stack = tuple[str, ...]

BACKWARD = " (backward pass)"

_LONGEST_NAME = 4096  # in bytes, of a site or a frame
_LONGEST_FRAMES = 32000  # a spreadsheet's cell holds 32,767 characters

# Left uncompiled, which keeps `import gpualloc` quick.
_PYTHON_FRAME = r"(?s)(.*):(\d+)(?: \(([^()]*)\))?"
_FORMULA = r"'*\s*[=+\-@]"
_LIBRARY = r"(?:^|[/\\])(?:(?:site|dist)-packages|lib/python3[.\d]*t?)[/\\]|^<frozen "
# These allocate for their callers, so a line in them says little.
_PLUMBING = (
    r"-packages[/\\](?:torch[/\\](?!optim[/\\])|(?:cupy|numba|numba_cuda|rmm|pycuda)[/\\])"
    r"|[/\\]gpualloc[/\\](?:_|integrations)|lib/python3[.\d]*t?/(?!(?:site|dist)-packages)|^<frozen "
)


def python_frame(filename: str, line: int, function: str) -> str:
    return f"{filename}:{line} ({function})" if function else f"{filename}:{line}"


def file_of(frame: str) -> str:
    """Empty for an operator or a node."""
    match = re.fullmatch(_PYTHON_FRAME, frame)
    return match[1] if match else ""


def is_library(frame: str) -> bool:
    return re.search(_LIBRARY, frame) is not None


def without_plumbing(stack: Stack) -> Stack:
    """Less the lines inside PyTorch and its like, unless there are no others."""
    useful = tuple(frame for frame in stack if not re.search(_PLUMBING, frame))
    return useful if any(map(file_of, useful)) else stack


def shorten(frame: str) -> str:
    """A Python line without its folder."""
    return frame[max(map(file_of(frame).rfind, "/\\")) + 1 :]


def describe(stack: Stack) -> str:
    """The innermost useful line and the operator, as in `loss.py:9 (forward), aten::log_softmax`."""
    useful = [frame for frame in without_plumbing(stack) if file_of(frame)]
    nodes = [frame for frame in stack if frame.endswith(BACKWARD)]
    inside = stack[stack.index(nodes[-1]) + 1 :] if nodes else stack
    operators = [frame for frame in inside if not file_of(frame)]
    operators.sort(key=lambda name: "::" not in name)  # an autograd.Function, such as a checkpoint, may wrap a model
    return ", ".join([*(nodes[-1:] or map(shorten, useful[-1:])), *operators[:1]])


def describe_with_site(stack: Stack, site: str) -> str:
    """`describe`, and the program's own line if that is another."""
    text, own = describe(stack), shorten(site)
    return text if f"{text},".startswith((f"{own} ", f"{own},")) or not site else f"{text}, under {own}"


def cells_of(site: str, number: int, stack: Stack) -> tuple[bytes, bytes]:
    """The cells `Site,Stack,` of a row, and `Frames`, which only the stack's first row has."""
    frames = [_tail(re.sub(r'[%|"\x00-\x1f]', lambda match: f"%{ord(match[0]):02X}", frame)) for frame in stack]
    sizes = [len(frame.encode()) + 1 for frame in frames]
    excess = sum(sizes) - _LONGEST_FRAMES
    if excess > 0:  # the middle of a deep recursion says least
        start = stop = len(frames) // 2
        while excess > 0:
            if start > len(frames) - stop:
                start -= 1
                excess -= sizes[start]
            else:
                excess -= sizes[stop]
                stop += 1
        frames[start:stop] = [f"<{stop - start} more frames>:0"]
    return b"%b,%d," % (_cell(_tail(re.sub(r"[\r\n]", " ", site))), number), _cell("|".join(frames))


def read_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and re.match(_FORMULA, cell) else cell


def _tail(text: str) -> str:
    """Cut between characters, and at the front: the end names the file and the line."""
    return text.encode(errors="backslashreplace")[-_LONGEST_NAME:].decode(errors="ignore")


def _cell(text: str) -> bytes:
    if re.match(_FORMULA, text):  # a spreadsheet would run it, but takes what follows an apostrophe as text
        text = "'" + text
    if re.search(r'[,;\t"]', text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()
