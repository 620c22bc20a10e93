"""PyTorch's CUDA tensors, from the default pools."""

import ctypes
import threading
import warnings

import torch

from gpualloc.integrations.torch import _compiler, _hooks

__all__ = ["install"]

_lock = threading.Lock()
_installed = False


def install() -> None:
    """Replaces PyTorch's CUDA allocator, for good. It must come before PyTorch's first use of a GPU."""
    global _installed
    with _lock:
        if _installed:
            return
        if not _has_cuda():
            raise RuntimeError(
                f"gpualloc cannot be installed into PyTorch {torch.__version__}, which was built without CUDA: "
                "install a CUDA build, or leave 'torch' out"
            )
        if torch.cuda.is_initialized() or not _replace_allocator():
            raise RuntimeError(
                "it is too late to install gpualloc into PyTorch, which has already initialised CUDA or been given "
                "another allocator: call gpualloc.install() at the top of the script, or start it with `gpualloc run`"
            )
        _installed = True


def _has_cuda() -> bool:
    return torch.version.cuda is not None


def _replace_allocator() -> bool:
    """False if PyTorch's present allocator is already in use."""
    try:
        library = _compiler.load_allocator()
    except _compiler.CompileError as error:
        warnings.warn(
            f"gpualloc cannot build its PyTorch allocator ({error}) and is using PyTorch's plain hooks instead. "
            "Tensors still come from the pool, but torch.cuda's memory statistics and cudnn.benchmark will raise, "
            "running out of memory is a plain RuntimeError, and other GPUs get no peer access.",
            RuntimeWarning,
            stacklevel=3,
        )
        return _install_plain_hooks()
    library.gpualloc_install.restype = ctypes.c_bool
    return bool(library.gpualloc_install(ctypes.c_void_p(_hooks.table_address())))


def _install_plain_hooks() -> bool:
    allocate, free, setters = _hooks.plain_addresses()
    allocator = torch._C._cuda_customAllocator(allocate, free)
    for setter, address in setters.items():
        getattr(allocator, setter)(address)
    try:
        torch._C._cuda_changeCurrentAllocator(allocator)
    except RuntimeError:
        return False
    return True
