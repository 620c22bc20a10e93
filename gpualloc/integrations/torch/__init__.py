"""PyTorch's CUDA tensors, from the default pools."""

import functools
import threading
import warnings

from gpualloc._core import watch_sites
from gpualloc.integrations.torch._environment import drop_backend, drop_registration

__all__ = ["install"]

_lock = threading.Lock()
_installed = False


def install() -> None:
    """Replaces PyTorch's CUDA allocator, for good. It must come before PyTorch's first use of a GPU."""
    global _installed
    # Not at the top, so that the hooks in this folder load without PyTorch. Not under the lock either, since this
    # import may itself call `install`.
    import torch

    if not _has_cuda():
        raise RuntimeError(
            f"gpualloc cannot be installed into PyTorch {torch.__version__}, which was built without CUDA: "
            "install a CUDA build, or leave 'torch' out"
        )
    from gpualloc.integrations.torch._install import replace_allocator
    from gpualloc.integrations.torch._operators import watch_operators

    with _lock:
        if _installed:
            return
        if torch.cuda.is_initialized() or not replace_allocator():
            raise RuntimeError(
                "it is too late to install gpualloc into PyTorch, which has already initialised CUDA or been given "
                "another allocator: call gpualloc.install() at the top of the script, or start it with `gpualloc run`"
            )
        _installed = True
        for drop in (drop_backend, drop_registration):
            drop()
            torch.cuda._lazy_call(drop)  # once more as CUDA starts, for a script that sets it after its imports
    watch_sites(watch_operators)


@functools.cache
def _suits_every_program() -> bool:
    """The plain hooks do not, so they are only for someone who has asked for PyTorch by name."""
    if not _has_cuda():
        return False
    from gpualloc.integrations.torch._compiler import CompileError, load_allocator

    try:
        load_allocator()
    except CompileError as error:
        warnings.warn(
            f"gpualloc cannot build its PyTorch allocator ({error}), so PyTorch keeps its own. "
            "gpualloc.install('torch') uses PyTorch's plain hooks instead, which need no compiler but do less.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _has_cuda() -> bool:
    import torch

    return torch.version.cuda is not None
