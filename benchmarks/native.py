"""Compiles loops.pyx and the peers' C++ on first use, into build/benchmarks/."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).parent
BUILD = HERE.parent / "build" / "benchmarks"
SHARED_LIBRARY = ["-O2", "-shared", "-fPIC"]


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{name} is not installed", name=name)
    return Path(spec.origin).parent


def _compiler(variable: str, default: str) -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def _run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


def _built(source: Path, depends_on: str, compile_to: Callable[[Path], None]) -> Path:
    """Of the workers that ask at once, one compiles and the others wait for it."""
    digest = hashlib.sha256((source.read_text() + depends_on + sys.version).encode()).hexdigest()[:16]
    library = BUILD / f"{source.stem}-{digest}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            compile_to(partial)
            partial.rename(library)
    return library


@functools.cache
def loops() -> ModuleType:
    source, package = HERE / "loops.pyx", _package_folder("gpualloc")

    def compile_to(library: Path) -> None:
        generated = library.with_suffix(".c")
        _run(sys.executable, "-m", "cython", "-I", package.parent, source, "-o", generated)
        _run(*_compiler("CC", "cc"), *SHARED_LIBRARY, "-I", sysconfig.get_path("include"), generated, "-o", library)

    library = _built(source, (package / "_core.pxd").read_text() + metadata.version("Cython"), compile_to)
    spec = importlib.util.spec_from_file_location("benchmarks.loops", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cuda_folders() -> list[Path]:
    """The toolkit's, then those of NVIDIA's wheels."""
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    wheels = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/cu[0-9]*")]
    return [Path(os.environ.get("CUDA_HOME", nvcc.parent.parent)), *wheels]


def rmm_pool_library() -> Path:
    source, rmm, logger = HERE / "rmm_pool.cpp", _package_folder("librmm"), _package_folder("rapids_logger")
    ours, cuda = _package_folder("gpualloc"), _cuda_folders()
    includes = [rmm / "include" / "rapids", *(folder / "include" for folder in (rmm, logger, ours, *cuda))]
    includes.append(Path(sysconfig.get_path("include")))  # gpualloc.h includes Python.h
    libraries = [folder / name for folder in (rmm, logger, *cuda) for name in ("lib64", "lib")]

    def compile_to(library: Path) -> None:
        flags = [*SHARED_LIBRARY, "-std=c++20", "-DNDEBUG", *(f"-I{folder}" for folder in includes)]
        links = [flag for folder in libraries for flag in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
        links += ["-Wl,--no-as-needed", "-lrapids_logger", "-lrmm", "-lcudart_static", "-ldl", "-lrt", "-pthread"]
        _run(*_compiler("CXX", "c++"), *flags, source, "-o", library, *links)

    return _built(source, f"{rmm} {(rmm / 'VERSION').read_text()}", compile_to)


def torch_raw_library() -> Path:
    """Does not import torch, so it can compile while torch loads."""
    source, torch = HERE / "torch_raw.cpp", _package_folder("torch")
    includes = [folder / "include" for folder in (torch, *_cuda_folders())]
    includes.append(_package_folder("gpualloc") / "integrations" / "torch")  # stand-ins for what only the toolkit has

    def compile_to(library: Path) -> None:
        flags = [*SHARED_LIBRARY, "-std=c++17", *(f"-I{folder}" for folder in includes)]
        links = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-lc10_cuda"]
        _run(*_compiler("CXX", "c++"), *flags, source, "-o", library, *links)

    return _built(source, metadata.version("torch"), compile_to)


def function_addresses(library: Path | str, *names: str) -> list[int | None]:
    loaded = ctypes.CDLL(str(library))
    return [ctypes.cast(loaded[name], ctypes.c_void_p).value for name in names]
