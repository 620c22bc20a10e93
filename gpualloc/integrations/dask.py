"""The pool on every worker of a Dask cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Client, Worker, WorkerPlugin

import gpualloc
from gpualloc._base.sizes import Size, parse_size
from gpualloc._base.stats import Stats
from gpualloc._base.types import Backing
from gpualloc._pools import defaults
from gpualloc._pools.settings import settings_among
from gpualloc.integrations import _check_name

__all__ = ["PoolPlugin", "gather_stats"]


class PoolPlugin(WorkerPlugin):
    """Calls `gpualloc.install` with these arguments on each worker, including those that join or restart later.

    With `simulate`, a size, each worker's tasks run with a SimulatedDevice current instead, and no library is hooked.
    """

    name = "gpualloc"

    def __init__(
        self,
        *libraries: str,
        limit: Size | None = None,
        headroom: Size | None = None,
        slack: float | None = None,
        spill: Size | None = None,
        release_after: float | None = None,
        backing: Backing | None = None,
        debug: bool = False,
        simulate: Size | None = None,
    ) -> None:
        for name in libraries:
            _check_name(name)  # whether it is installed is for the workers to say
        if libraries and simulate is not None:
            raise ValueError("a library cannot run on a simulated device: leave out its name, or `simulate`")
        self._libraries = libraries
        self._settings = settings_among(locals())
        self._simulate = None if simulate is None else parse_size(simulate, "simulate")
        self._device: gpualloc.SimulatedDevice | None = None  # only ever set on a worker

    def setup(self, worker: Worker) -> None:
        if self._simulate is None:
            gpualloc.install(*self._libraries, **self._settings)
            return
        device = self._device = gpualloc.SimulatedDevice(memory=self._simulate)
        gpualloc.set_default_pool(gpualloc.Pool(device, **self._settings))
        # A device is current on one thread only, and Dask has no hook that runs on a task's thread.
        executor: Any = worker.executors["default"]
        executor.submit = partial(executor.submit, _run_on, device)

    def teardown(self, worker: Worker) -> None:
        if self._device is not None:
            vars(worker.executors["default"]).pop("submit", None)
            defaults.forget_device(self._device)
            self._device = None


def _run_on(
    device: gpualloc.SimulatedDevice, task: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    with device:
        return task(*args, **kwargs)


def gather_stats(client: Client, device: int = 0) -> dict[str, Stats]:
    """The statistics of each worker's default pool, by its address. They are all 0 until it has one.

    `device` is as the workers number it, so 0 where each is given one GPU.
    """
    stats: dict[str, Stats] = client.run(_worker_stats, device)  # type: ignore[no-untyped-call, unused-ignore]
    return stats


def _worker_stats(device: int, dask_worker: Worker) -> Stats:
    for plugin in dask_worker.plugins.values():
        if isinstance(plugin, PoolPlugin) and plugin._device is not None and plugin._device.ordinal == device:
            return gpualloc.default_pool(plugin._device).stats()
    for pool in defaults.existing_pools():
        if pool.kind == "device" and isinstance(pool.device, gpualloc.Device) and pool.device.ordinal == device:
            return pool.stats()
    return Stats._make(0 for _ in Stats._fields)
