"""Copies and fills."""

import operator
from itertools import pairwise
from typing import SupportsIndex, TypeVar

from gpualloc._base.types import StreamLike
from gpualloc._bridge.queue import Queue
from gpualloc._memory import in_flight
from gpualloc._memory.operands import Operand, Share, choose_queue, operand, require_reachable
from gpualloc._memory.page_locks import Claim, claim_locked
from gpualloc._memory.ranges import HostRange

_Destination = TypeVar("_Destination")
_SOURCE, _DESTINATION = "the source", "the destination"


def copy_from(buffer: Share, src: object, stream: StreamLike | None) -> None:
    _copy_and_wait(operand(buffer, _DESTINATION), operand(src, _SOURCE), buffer._queue(stream))


def copy_to(buffer: Share, dst: _Destination, stream: StreamLike | None) -> _Destination:
    _copy_and_wait(operand(dst, _DESTINATION, written=True), operand(buffer, _SOURCE), buffer._queue(stream))
    return dst


def copy_async(dst: object, src: object, stream: StreamLike | None = None) -> None:
    """Queues a copy between two ranges of equal length, and keeps both alive and unreused until it is done."""
    target, source = operand(dst, _DESTINATION, written=True), operand(src, _SOURCE)
    if target.nbytes != source.nbytes:
        raise ValueError(
            f"the source has {source.nbytes} bytes and the destination {target.nbytes}; they must be equal"
        )
    queue = choose_queue(stream, target, source)
    if _moves_bytes(queue, target, source):
        kept, followers = order_operands(queue, stream, target, source)
        pieces, claims = _plan_copy(queue, target, source)
        in_flight.run(queue, queue.copy, pieces, [*kept, *claims], followers)


def memset_async(
    buf: object, value: SupportsIndex, stream: StreamLike | None = None, *, itemsize: SupportsIndex = 1
) -> None:
    """Queues a fill with an integer of `itemsize` bytes (1, 2, 4 or 8), signed or not."""
    target, itemsize, value = operand(buf, _DESTINATION, written=True), operator.index(itemsize), operator.index(value)
    if isinstance(target.owner, HostRange):
        raise TypeError(f"the destination must be a Buffer, an Array or a CUDA array, not {type(buf).__name__}")
    if itemsize not in (1, 2, 4, 8):
        raise ValueError(f"itemsize must be 1, 2, 4 or 8, not {itemsize}")
    values = 1 << 8 * itemsize
    if not -values // 2 <= value < values:
        raise ValueError(f"{value} does not fit in {itemsize} byte(s)")
    if target.nbytes % itemsize or target.address % itemsize:
        raise ValueError(f"{target.nbytes} bytes at {target.address:#x} are not whole, aligned items of {itemsize}")
    queue = choose_queue(stream, target)
    require_reachable(queue, target)
    if target.nbytes:
        kept, followers = order_operands(queue, stream, target)
        fill = target.address, value % values, itemsize, target.nbytes // itemsize
        in_flight.run(queue, queue.fill, [fill], kept, followers)


def order_operands(
    queue: Queue, stream: StreamLike | None, *operands: Operand
) -> tuple[list[object], list[tuple[Queue, object]]]:
    """Readies `queue` for work on the operands. Returns what to keep until it ends, and which queues must follow it."""
    in_flight.release_finished(queue)
    capture_id = queue.capture_id()
    kept: list[object] = []
    followers = []
    for side in operands:
        # Naming a stream takes over the ordering of Buffers, or uploads could never overlap their stream's kernels.
        own = side.own_queue(queue.device) if stream is None or side.buffer is None else None
        if own is not None and not queue.follow(own) and capture_id is None:
            raise RuntimeError("one side is ordered on a stream that is capturing a graph: pass that stream")
        if side.buffer is None or side.buffer.pool.device != queue.device:
            kept.append(side.owner)
        elif capture_id is not None:
            side.buffer.record_stream(queue.handle)
        elif own is None:
            side.buffer.record_stream(stream)
        else:  # not a recorded use, since the other side's stream need not outlive this one
            followers.append((own, side.owner))
    return kept, followers


def _copy_and_wait(target: Operand, source: Operand, queue: Queue) -> None:
    if source.nbytes > target.nbytes:
        raise ValueError(f"the source has {source.nbytes} bytes, and the destination only {target.nbytes}")
    if not _moves_bytes(queue, target, source):
        return
    own_queues = filter(None, (side.own_queue(queue.device) for side in (target, source)))
    if queue.is_tied_to_capture() or not all(map(queue.follow, own_queues)):
        raise RuntimeError("a copy cannot be waited for while its stream captures a graph: use copy_async")
    pieces, claims = _plan_copy(queue, target, source)
    in_flight.run_and_wait(queue, queue.copy, pieces, [target, source, *claims])
    in_flight.release_finished(queue)


def _moves_bytes(queue: Queue, target: Operand, source: Operand) -> bool:
    require_reachable(queue, target, source)
    if 0 < abs(target.address - source.address) < source.nbytes:
        raise ValueError("the source and the destination overlap")
    return source.nbytes > 0


def _plan_copy(queue: Queue, target: Operand, source: Operand) -> tuple[list[tuple[int, ...]], list[Claim]]:
    """The arguments of `queue.copy` for each piece, and the claims on the page locks that the pieces rely on."""
    claims, cuts = [], {0, source.nbytes}
    for side in (target, source):
        if isinstance(side.owner, HostRange):
            claims.append(claim_locked(queue.device, side.address, source.nbytes))
            cuts.update(edge - side.address for edge in claims[-1].edges() if 0 < edge - side.address < source.nbytes)
    spans = pairwise(sorted(cuts))
    return [(target.address + start, source.address + start, end - start) for start, end in spans], claims
