"""Hints about where managed memory should be."""

import operator
from typing import Literal, SupportsIndex

from gpualloc._base.amounts import parse_choice
from gpualloc._base.types import StreamLike
from gpualloc._memory import in_flight, ranges
from gpualloc._memory.operands import Operand, choose_queue, operand, require_reachable
from gpualloc._memory.transfers import order_operands
from gpualloc.devices import BaseDevice

Location = BaseDevice | SupportsIndex | Literal["cpu"]
ADVICE = (  # in the order of CUmem_advise, which starts at 1
    "read_mostly",
    "unset_read_mostly",
    "preferred_location",
    "unset_preferred_location",
    "accessed_by",
    "unset_accessed_by",
)
_HOST_LOCATION = -1


def prefetch(buf: object, to: Location, stream: StreamLike | None = None) -> None:
    """Queues a migration of managed memory to a device, or to "cpu"."""
    memory = operand(buf, "the memory")
    queue = choose_queue(stream, memory)
    require_reachable(queue, memory)
    _require_managed(memory, queue.device, "prefetch")
    location = _location(to, queue.device)
    if memory.nbytes:
        kept, followers = order_operands(queue, stream, memory)
        in_flight.run(queue, queue.prefetch, [(memory.address, memory.nbytes, location)], kept, followers)


def advise(buf: object, advice: str, device: Location | None = None) -> None:
    """Tells the driver how a device (by default the memory's own) or "cpu" will use managed memory."""
    number = parse_choice("advice", advice, ADVICE) + 1
    memory = operand(buf, "the memory")
    owner = choose_queue(None, memory).device
    _require_managed(memory, owner, "advise")
    location = _location(owner if device is None else device, owner)
    if memory.nbytes:
        ranges.advise(owner, memory.address, memory.nbytes, number, location)


def _require_managed(memory: Operand, device: BaseDevice, call: str) -> None:
    kind = ranges.kind_at(device, memory.address) if memory.buffer is None else memory.buffer.pool.kind
    if kind != "managed" and (memory.nbytes or memory.buffer is not None):
        raise ValueError(f"{call} needs managed memory, as from Pool(kind='managed'), not {kind or 'host'} memory")


def _location(place: object, owner: BaseDevice) -> int:
    if isinstance(place, BaseDevice):
        if ranges.address_space(place) != ranges.address_space(owner):
            raise ValueError(f"memory of {owner!r} cannot be reached from {place!r}")
        return place.ordinal
    if isinstance(place, str) and place == "cpu":
        return _HOST_LOCATION
    if isinstance(place, bool) or not isinstance(place, SupportsIndex):
        error = ValueError if isinstance(place, str) else TypeError
        raise error(f"a location is a device, an ordinal or 'cpu', not {place!r}")
    ordinal = operator.index(place)
    if not 0 <= ordinal < 2**31:
        raise ValueError(f"{ordinal} is not a device's ordinal")
    return ordinal
