"""Compiles a C++ file of this folder against the installed PyTorch, once, and loads it."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from gpualloc.integrations.torch import _hooks

_OLDEST = "2.6"
_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


class CompileError(Exception):
    """The library cannot be had on this machine."""


def load_allocator() -> ctypes.CDLL:
    if torch.__version__ < _OLDEST:
        raise CompileError(f"it needs PyTorch {_OLDEST} or newer, and this is {torch.__version__}")
    libraries = ["-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda", "-ldl"]  # these bring the CUDA runtime
    return load("allocator.cpp", [*libraries, _hooks.__file__])


def load(source: str, libraries: list[str]) -> ctypes.CDLL:
    try:
        try:
            return _load_from(_cache_folder(), source, libraries)
        except (OSError, RuntimeError):  # no home, or one that is read-only or cannot hold executables
            with tempfile.TemporaryDirectory(prefix="gpualloc-") as folder:
                return _load_from(Path(folder), source, libraries)
    except OSError as error:
        raise CompileError(str(error)) from error


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpualloc")


def _load_from(folder: Path, source: str, libraries: list[str]) -> ctypes.CDLL:
    library = folder / f"torch-{torch.__version__}-{_fingerprint(source)}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            # The lock only spares the other ranks the work, so a file system without locks will do.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                with tempfile.TemporaryDirectory(dir=folder) as unfinished:
                    _compile(Path(unfinished, library.name), source, libraries).replace(library)
    return ctypes.CDLL(str(library))


def _fingerprint(source: str) -> str:
    """Tells apart everything that may share a home folder and cannot share a build."""
    build = (torch.version.git_version, torch.version.cuda, _flags(), platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(build).encode())
    for path in [_SOURCES / source, *sorted(_SOURCES.glob("*.h"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _flags() -> list[str]:
    abi = int(torch.compiled_with_cxx11_abi())
    standard = "c++17" if torch.__version__ < "2.12" else "c++20"
    return [f"-std={standard}", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]


def _compile(output: Path, source: str, libraries: list[str]) -> Path:
    command = [*_compiler(), *_flags(), str(_SOURCES / source), "-o", str(output)]
    command += ["-isystem", str(_TORCH / "include"), "-L", str(_TORCH / "lib"), *libraries]
    if "-lc10_cuda" in libraries:
        command += ["-isystem", str(_cuda_headers()), "-idirafter", str(_SOURCES)]
    if sys.stderr is not None and os.isatty(2):
        print(
            f"gpualloc: compiling {source} for PyTorch {torch.__version__}, once; this takes a few seconds",
            file=sys.stderr,
            flush=True,
        )
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        lines = result.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise CompileError(f"{command[0]} failed on PyTorch {torch.__version__}: {cause}")
    return output


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise CompileError(f"there is no C++ compiler{f' {chosen[0]!r}' if chosen else ''}: install g++, or set CXX")


def _cuda_headers() -> Path:
    major = str(torch.version.cuda).partition(".")[0]
    wheels = [Path(entry, "nvidia") for entry in (str(_TORCH.parent), *sys.path)]
    roots = [wheel / name for wheel in wheels for name in (f"cu{major}", "cuda_runtime")]
    roots += [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), Path("/usr")]
    roots.append(Path(sys.prefix, "targets", f"{platform.machine()}-linux"))  # conda's
    for root in roots:
        if (root / "include/cuda_runtime_api.h").is_file():
            return root / "include"
    raise CompileError("the CUDA runtime's headers are missing: set CUDA_HOME")
