"""The processes that hold a GPU's memory, as NVML knows them. The package nvidia-ml-py is optional."""

import os
from contextlib import suppress
from pathlib import Path

from gpualloc._base.neighbours import Neighbour
from gpualloc.devices.gpu import started_driver


def processes_on(ordinal: int) -> list[Neighbour]:
    """Largest first. This only adds to an error's message, so whatever goes wrong gives an empty list."""
    try:
        import pynvml

        bus_id = started_driver().bus_id(ordinal)  # NVML numbers the cards in its own way
        pynvml.nvmlInit()
        try:
            card = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
            found = list(pynvml.nvmlDeviceGetComputeRunningProcesses(card))
            with suppress(pynvml.NVMLError):
                found += pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)
        finally:
            pynvml.nvmlShutdown()  # counted, so the program's own use of NVML goes on
    except Exception:
        return []
    held = {(process.pid, process.usedGpuMemory) for process in found if process.usedGpuMemory}  # some are in both
    # In a container the numbers may be the host's, and name other processes here.
    are_ours = any(pid == os.getpid() for pid, _ in held)
    processes = [Neighbour(pid, _name_of(pid) if are_ours else "", nbytes, pid == os.getpid()) for pid, nbytes in held]
    return sorted(processes, key=lambda process: (-process.nbytes, process.pid))


def _name_of(pid: int) -> str:
    """Not its command line, which may hold another user's secrets and would end up in logs."""
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""
