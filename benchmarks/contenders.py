"""Each allocator behind the few calls that the sections need. One is made in each worker, which imports its library."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import gpualloc
from benchmarks import driver, native, programs
from benchmarks.results import MISSING
from benchmarks.steps import PythonReplay, Steps

OURS = "gpualloc"
SIMULATED = "gpualloc, simulated"
BASELINE = "baseline"  # another build of gpualloc
ASYNC = "cuMemAllocAsync"
TORCH, EXPANDABLE, TORCH_ON_OURS = "PyTorch", "PyTorch expandable", "PyTorch on gpualloc"
TORCH_ON_BASELINE = "PyTorch on the baseline"
TORCH_WORKERS = {OURS: TORCH_ON_OURS, TORCH: TORCH, BASELINE: TORCH_ON_BASELINE, EXPANDABLE: EXPANDABLE}  # by label
SHORTCUTS = ("dealloc", "ownership")
BUSY_STEPS = 2048  # between two delays on every stream

Statement = tuple[str, dict[str, Any]]  # for timeit: the code and its names


class Setup(NamedTuple):
    """What a run will ask of its workers, so that all can load and compile it at once while they start."""

    simulated: bool = False
    calls_from_c: bool = True
    runs_programs: bool = False


class Contender:
    def __init__(self, setup: Setup) -> None:
        self.enter_thread()

    def enter_thread(self) -> None:
        driver.make_current()

    def new_stream(self) -> Any:
        """A stream of the library's own."""
        raise NotImplementedError

    @cached_property
    def held_stream(self) -> Any:
        return self.new_stream()

    def pair(self, nbytes: int, stream: Any) -> Statement:
        """The library's quickest way to allocate and free from Python. No stream means the legacy one."""
        raise NotImplementedError

    def empty(self, nbytes: int) -> Statement:
        """For array libraries: make an array and drop it."""
        raise NotImplementedError

    def c_allocator(self, stream_count: int) -> contextlib.AbstractContextManager[tuple[Any, list[int]]]:
        """A `loops.Allocator`, and stream handles of which the first is the legacy stream."""
        raise NotImplementedError

    def replay(self, steps: Steps) -> Any:
        """Something with `run` and `free_survivors`. `reset` follows it."""
        raise NotImplementedError

    def reset(self) -> None:
        """Gives cached memory back and forgets the peaks."""
        raise NotImplementedError

    def peak_reserved(self) -> int:
        raise NotImplementedError

    def pages_moved(self) -> int:
        return 0

    def peak_live(self) -> float:
        """Bytes as asked for. A program's are the same on every allocator, so only gpualloc is asked."""
        return MISSING

    def check(self) -> None:
        """Raises if the allocator's own records are wrong."""

    def synchronize(self) -> None:
        """Raises once a fault on the GPU has made the context useless."""
        driver.call("cuCtxSynchronize")


class Gpualloc(Contender):
    def __init__(self, setup: Setup) -> None:
        self.simulated = setup.simulated
        self.device: Any = gpualloc.SimulatedDevice("80GiB") if setup.simulated else gpualloc.Device(0)
        self._replaying = contextlib.ExitStack()
        super().__init__(setup)
        with contextlib.suppress(RuntimeError):  # reported by the sections that need the loops
            native.loops()

    def enter_thread(self) -> None:
        if not self.simulated:
            super().enter_thread()

    def synchronize(self) -> None:
        self.device.synchronize()

    def new_stream(self) -> Any:
        return self.device.stream()

    def pair(self, nbytes: int, stream: Any) -> Statement:
        names = {"pool": gpualloc.Pool(self.device), "stream": stream}
        return f"pool.allocate({nbytes})" if stream is None else f"pool.allocate({nbytes}, stream)", names

    def pinned_pair(self, nbytes: int) -> Statement:
        return f"pool.allocate({nbytes})", {"pool": self._pinned_pool}

    @cached_property
    def _pinned_pool(self) -> gpualloc.Pool:
        return gpualloc.Pool(self.device, kind="pinned")

    @contextlib.contextmanager
    def c_allocator(self, stream_count: int, limit: int | None = None, **more: Any) -> Iterator[tuple[Any, list[int]]]:
        pool = gpualloc.Pool(self.device, limit=limit, **more)
        streams = [self.new_stream() for _ in range(stream_count - 1)]
        allocator = native.loops().PoolAllocator(pool, streams)
        try:
            yield allocator, [0, *(stream.handle for stream in streams)]
        finally:
            self.device.synchronize()
            allocator.detach()
            pool.trim()

    def replay(self, steps: Steps, **settings: Any) -> Any:
        allocator, handles = self._replaying.enter_context(self.c_allocator(steps.stream_count, **settings))
        self._stats = allocator.pool.stats
        return native.loops().Replay(allocator, steps, handles)

    def run_busy(self, replay: Any, length: int, handles: list[int]) -> None:
        """One simulated pass in which no work finishes, as when the host runs far ahead of the GPU."""
        for start in range(0, length, BUSY_STEPS):
            for handle in handles:
                self.device._wrap_stream(handle)._delay()
            replay.run(start, start + BUSY_STEPS)

    def reset(self) -> None:
        self._replaying.close()

    def peak_reserved(self) -> int:
        return int(self._stats().peak_reserved_bytes)

    def pages_moved(self) -> int:
        return int(self._stats().pages_moved)


class CPeer(Contender):
    @contextlib.contextmanager
    def compiling(self, build: Callable[[], Path], setup: Setup) -> Iterator[None]:
        """Compiles while the body imports. A failure is kept, and raised by each call that needs the library."""
        with ThreadPoolExecutor(1) as compiler:
            self.library = compiler.submit(build).result if setup.calls_from_c else build
            yield

    def native_allocator(self) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def c_allocator(self, stream_count: int) -> Iterator[tuple[Any, list[int]]]:
        yield self.native_allocator(), [0, *map(driver.lasting_stream, range(stream_count - 1))]

    def replay(self, steps: Steps) -> Any:
        with self.c_allocator(steps.stream_count) as (allocator, handles):
            return native.loops().Replay(allocator, steps, handles)


class AsyncPool:
    """For contenders that draw on the driver's own pool."""

    def reset(self) -> None:
        driver.reset_async_pool()

    def peak_reserved(self) -> int:
        return driver.async_pool_peak()


class CuMemAllocAsync(AsyncPool, CPeer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.reset()

    def native_allocator(self) -> Any:
        functions = native.function_addresses("libcuda.so.1", "cuMemAllocAsync", "cuMemFreeAsync")
        return native.loops().PeerAllocator(*functions)

    def new_stream(self) -> int:
        return driver.lasting_stream(0)

    def pair(self, nbytes: int, stream: Any) -> Statement:
        api = driver.api()
        names = {"allocate": api.cuMemAllocAsync, "free": api.cuMemFreeAsync, "stream": api.CUstream(stream or 0)}
        return f"free(allocate({nbytes}, stream)[1], stream)", names


class Torch(CPeer):
    def __init__(self, setup: Setup) -> None:
        with self.compiling(native.torch_raw_library, setup):
            self.torch = importlib.import_module("torch")
            super().__init__(setup)
            self.torch.empty(1, device="cuda")
            if setup.runs_programs:
                programs.configure_torch()

    def native_allocator(self) -> Any:
        return native.loops().PeerAllocator(*native.function_addresses(self.library(), "torch_allocate", "torch_free"))

    def pair(self, nbytes: int, stream: Any) -> Statement:
        bindings = self.torch._C  # the public functions add a device guard, and take several times as long
        allocate, free = bindings._cuda_cudaCachingAllocator_raw_alloc, bindings._cuda_cudaCachingAllocator_raw_delete
        handle = 0 if stream is None else stream.cuda_stream
        return f"free(allocate({nbytes}, {handle}))", {"allocate": allocate, "free": free}

    def empty(self, nbytes: int) -> Statement:
        names = {"empty": self.torch.empty, "dtype": self.torch.uint8, "device": self.torch.device("cuda", 0)}
        return f"empty({nbytes}, dtype=dtype, device=device)", names

    def pinned_pair(self, nbytes: int) -> Statement:
        return f"empty({nbytes}, dtype=dtype, pin_memory=True)", {"empty": self.torch.empty, "dtype": self.torch.uint8}

    def new_stream(self) -> Any:
        return self.torch.cuda.Stream()

    def reset(self) -> None:
        self.torch.cuda.synchronize()
        self.torch._C._cuda_clearCublasWorkspaces()
        self.torch.cuda.empty_cache()
        self.torch.cuda.reset_peak_memory_stats()

    def peak_reserved(self) -> int:
        return int(self.torch.cuda.max_memory_reserved())

    def set_cap(self, nbytes: int | None) -> None:
        total = self.torch.cuda.get_device_properties(0).total_memory
        self.torch.cuda.set_per_process_memory_fraction(1.0 if nbytes is None else nbytes / total)


class Cupy(Contender):
    def __init__(self, setup: Setup) -> None:
        self.cupy = importlib.import_module("cupy")
        super().__init__(setup)
        self.pool = self.cupy.get_default_memory_pool()

    def pair(self, nbytes: int, stream: Any) -> Statement:
        (self.cupy.cuda.Stream.null if stream is None else stream).use()
        return f"pool.malloc({nbytes})", {"pool": self.pool}

    def empty(self, nbytes: int) -> Statement:
        self.cupy.cuda.Stream.null.use()
        return f"empty({nbytes}, dtype)", {"empty": self.cupy.empty, "dtype": self.cupy.dtype("uint8")}

    def pinned_pair(self, nbytes: int) -> Statement:
        return f"pool.malloc({nbytes})", {"pool": self.cupy.get_default_pinned_memory_pool()}

    def new_stream(self) -> Any:
        return self.cupy.cuda.Stream(non_blocking=True)

    def replay(self, steps: Steps) -> PythonReplay:
        malloc, current = self.pool.malloc, None

        def allocate(nbytes: int, stream: Any) -> object:
            nonlocal current
            if stream is not current:
                current = stream.use()
            return malloc(nbytes)

        streams = [self.cupy.cuda.Stream.null, *(self.new_stream() for _ in range(steps.stream_count - 1))]
        return PythonReplay(allocate, steps, streams)

    def reset(self) -> None:
        self.cupy.cuda.Stream.null.use()
        self.pool.free_all_blocks()

    def peak_reserved(self) -> int:
        return int(self.pool.total_bytes())  # it shrinks only when the card is full


class CupyAsync(AsyncPool, Cupy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.cupy.cuda.set_allocator(self.cupy.cuda.malloc_async)
        self.reset()


class OnGpualloc(Contender):
    """A library under `gpualloc run`. The figures are the pool's own, so that they cannot be another allocator's."""

    def reset(self) -> None:
        super().reset()
        gpualloc.default_pool().trim()
        gpualloc.default_pool().reset_peaks()

    def peak_reserved(self) -> int:
        if not (peak := gpualloc.default_pool().stats().peak_reserved_bytes):
            raise RuntimeError("the library did not allocate from gpualloc")
        return peak

    def pages_moved(self) -> int:
        return gpualloc.default_pool().stats().pages_moved

    def peak_live(self) -> float:
        return gpualloc.default_pool().stats().peak_live_bytes

    def check(self) -> None:
        gpualloc.default_pool().check()

    def set_cap(self, nbytes: int | None) -> None:
        gpualloc.default_pool().limit = nbytes  # which is what `--limit` sets

    def empty(self, nbytes: int) -> Statement:
        eval(*(statement := super().empty(nbytes)))
        self.peak_reserved()
        return statement


class TorchOnGpualloc(OnGpualloc, Torch):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup._replace(calls_from_c=False))


class CupyOnGpualloc(OnGpualloc, Cupy):
    pass


class CudaCore(AsyncPool, Contender):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.device = importlib.import_module("cuda.core").Device(0)
        self.device.set_current()
        self.resource = self.device.memory_resource
        self.reset()

    def new_stream(self) -> Any:
        return self.device.create_stream()

    def pair(self, nbytes: int, stream: Any) -> Statement:
        names = {"resource": self.resource, "stream": self.device.default_stream if stream is None else stream}
        return f"resource.allocate({nbytes}, stream=stream)", names


class Rmm(CPeer):
    """Its pools start empty, which is their tightest setting."""

    def __init__(self, setup: Setup) -> None:
        with self.compiling(native.rmm_pool_library, setup):
            super().__init__(setup)
            resources = importlib.import_module("rmm").mr
            self.streams = importlib.import_module("rmm.pylibrmm.stream")
            self.pool = resources.PoolMemoryResource(resources.CudaMemoryResource(), initial_pool_size=0)

    def native_allocator(self) -> Any:
        functions = native.function_addresses(self.library(), "rmm_pool_allocate", "rmm_pool_free")
        return native.loops().SizedPeerAllocator(*functions)

    def new_stream(self) -> Any:
        return self.streams.Stream()

    def pair(self, nbytes: int, stream: Any) -> Statement:
        names = {"pool": self.pool, "stream": self.streams.DEFAULT_STREAM if stream is None else stream}
        return f"pool.deallocate(pool.allocate({nbytes}, stream), {nbytes}, stream)", names

    def reset(self) -> None:
        ctypes.CDLL(str(self.library())).rmm_pool_reset()

    def peak_reserved(self) -> int:
        size = ctypes.CDLL(str(self.library())).rmm_pool_size  # it never shrinks
        size.restype = ctypes.c_size_t
        return int(size())


class Pycuda(Contender):
    def __init__(self, setup: Setup) -> None:
        importlib.import_module("pycuda.autoprimaryctx")

    def pair(self, nbytes: int, stream: Any) -> Statement:
        """Its pool knows no streams."""
        return f"pool.allocate({nbytes})", {"pool": importlib.import_module("pycuda.tools").DeviceMemoryPool()}


class Recipe(NamedTuple):
    create: Callable[[Setup], Contender]
    family: str  # what --allocators calls it
    needs: tuple[str, ...] = ()
    environment: Mapping[str, str] = {}
    under_gpualloc_run: bool = False
    can_be_simulated: bool = False


def without(shortcut: str) -> str:
    return f"{OURS} without {shortcut}"


_OURS = Recipe(Gpualloc, "gpualloc", can_be_simulated=True)

CONTENDERS = {
    OURS: _OURS,
    SIMULATED: _OURS._replace(create=lambda setup: Gpualloc(setup._replace(simulated=True))),
    **{without(name): _OURS._replace(environment={"GPUALLOC_NO_SHORTCUTS": name}) for name in SHORTCUTS},
    BASELINE: _OURS._replace(family=BASELINE),
    ASYNC: Recipe(CuMemAllocAsync, "async"),
    TORCH: Recipe(Torch, "default", ("torch",)),
    EXPANDABLE: Recipe(Torch, "expandable", ("torch",), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    TORCH_ON_OURS: Recipe(TorchOnGpualloc, "gpualloc", ("torch",), under_gpualloc_run=True),
    TORCH_ON_BASELINE: Recipe(TorchOnGpualloc, BASELINE, ("torch",), under_gpualloc_run=True),
    "CuPy": Recipe(Cupy, "default", ("cupy",)),
    "CuPy async": Recipe(CupyAsync, "async", ("cupy",)),
    "CuPy on gpualloc": Recipe(CupyOnGpualloc, "gpualloc", ("cupy",), under_gpualloc_run=True),
    "CuPy on the baseline": Recipe(CupyOnGpualloc, BASELINE, ("cupy",), under_gpualloc_run=True),
    "cuda.core": Recipe(CudaCore, "cuda.core", ("cuda.core",)),
    "RMM": Recipe(Rmm, "rmm", ("rmm",)),
    "PyCUDA": Recipe(Pycuda, "pycuda", ("pycuda",)),
}
