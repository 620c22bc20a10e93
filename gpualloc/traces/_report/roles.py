"""What a block is for, as far as its stack shows."""

import functools
import re

from gpualloc._base.stacks import BACKWARD, Stack

SET_UP = "weights and other set-up"
ACTIVATIONS = "activations"
GRADIENTS = "gradients and backward temporaries"
OPTIMIZER = "optimizer state and temporaries"
ROLES = (SET_UP, OPTIMIZER, ACTIVATIONS, GRADIENTS)  # the steadiest first, as a chart stacks them

# The first that any frame matches. A backward pass may run a forward pass again, and an optimizer may run both.
_SIGNS = {
    GRADIENTS: re.compile(rf"{re.escape(BACKWARD)}$|torch/autograd/\w+\.py:\d+ \((backward|grad)\)$"),
    ACTIVATIONS: re.compile(r"\((forward|_call_impl)\)$"),
    OPTIMIZER: re.compile(r"/(optim|optimizers|ops/adam)/[\w/]+\.py:\d+|optim\w*\.py:\d+ \(step\)$"),
    SET_UP: re.compile(
        r"\((from_pretrained|load_state_dict)\)$|/safetensors/|torch/serialization\.py"
        r"|torch/nn/[\w/]+\.py:\d+ \((_apply|__init__)\)$"
    ),
}


def role_of(stack: Stack) -> str | None:
    shown = set(map(_role_of_frame, stack))
    return next((role for role in _SIGNS if role in shown), None)


@functools.lru_cache(1 << 14)
def _role_of_frame(frame: str) -> str | None:
    return next((role for role, sign in _SIGNS.items() if sign.search(frame)), None)
