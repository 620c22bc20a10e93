"""What a block is for, as far as its stack shows."""

import functools
import itertools
import re

from gpualloc._base.stacks import BACKWARD, Stack, file_of, is_library

SET_UP = "weights and other set-up"
ACTIVATIONS = "activations"
GRADIENTS = "gradients and backward temporaries"
OPTIMIZER = "optimizer state and temporaries"
ROLES = (SET_UP, OPTIMIZER, ACTIVATIONS, GRADIENTS)  # the steadiest first, as a chart stacks them

# The first that any frame matches. A backward pass may run a forward pass again, and an optimizer may run both.
# Repeats are bounded, or a long frame would take quadratic time.
_SIGNS = {
    GRADIENTS: re.compile(rf"{re.escape(BACKWARD)}$|torch/autograd/\w+\.py:\d+ \((backward|grad)\)$"),
    ACTIVATIONS: re.compile(r"\((forward|_call_impl)\)$"),
    OPTIMIZER: re.compile(r"/(optim|optimizers|ops/adam)/[\w/]{1,80}\.py:\d+|optim\w{,30}\.py:\d+ \(step\)$"),
    SET_UP: re.compile(
        r"\((from_pretrained|load_state_dict)\)$|/safetensors/|torch/serialization\.py"
        r"|torch/nn/[\w/]{1,80}\.py:\d+ \((_apply|__init__)\)$"
    ),
}


def role_of(stack: Stack) -> str | None:
    shown = set(map(_role_of_frame, stack))
    return next((role for role in _SIGNS if role in shown), None)


def line_of_user(stack: Stack) -> str | None:
    """The program's own line that called the model, or else its innermost. A model's many lines would split a leak."""
    callers = itertools.takewhile(lambda frame: _role_of_frame(frame) != ACTIVATIONS, stack)
    own = [frame for frame in callers if file_of(frame) and not is_library(frame)]
    if own:
        return own[-1].rpartition(" (")[0] if own[-1].endswith(")") else own[-1]
    return "the backward pass" if role_of(stack) == GRADIENTS else None  # its thread runs no line of the program


@functools.lru_cache(1 << 14)
def _role_of_frame(frame: str) -> str | None:
    return next((role for role, sign in _SIGNS.items() if sign.search(frame)), None)
