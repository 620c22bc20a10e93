"""The environment variables that PyTorch's own allocator heeds."""

import ctypes
import os
import re

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # only the first that is set counts
_REGISTRATION = ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")


def _options(variable: str) -> list[str]:
    return re.sub(r"\s", "", os.environ[variable]).split(",")


def drop_backend() -> None:
    """PyTorch parses its options lazily, and then asserts that a `backend` among them names the allocator in use."""
    for variable in filter(os.environ.__contains__, _VARIABLES):
        kept = [option for option in _options(variable) if option not in ("backend:native", "backend:cudaMallocAsync")]
        if kept != _options(variable):
            os.environ[variable] = ",".join(kept)


def drop_registration() -> None:
    """NCCL would go on using pages that have since been moved. PyTorch ignores these for expandable segments too."""
    for variable in _REGISTRATION:
        os.environ.pop(variable, None)


def memory_fraction() -> float:
    variable = next(filter(os.environ.__contains__, _VARIABLES), None)
    if variable is None:
        return 1
    text = dict(option.partition(":")[::2] for option in _options(variable)).get("per_process_memory_fraction")
    if text is None:
        return 1
    # PyTorch reads it with C's function, which takes spellings that `float` does not.
    strtod = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p, ctypes.c_void_p)(("strtod", ctypes.CDLL(None)))
    digits, rest = os.fsencode(text), ctypes.c_char_p()
    fraction: float = strtod(digits, ctypes.byref(rest))
    if rest.value == digits or not 0 <= fraction <= 1:
        raise ValueError(f"per_process_memory_fraction in {variable} must be from 0 to 1, not {text!r}")
    return fraction


def is_caching_off() -> bool:
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1"
