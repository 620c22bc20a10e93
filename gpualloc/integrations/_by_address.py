"""For RMM and cuda.core, which free an address on a stream of their choice."""

from gpualloc import Buffer
from gpualloc.integrations._peers import linked_pool


class AddressTable:
    """Holds the buffers that one device's default pool has handed out. Streams are integer handles."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._live: dict[int, tuple[Buffer, int, object]] = {}

    def allocate(self, nbytes: int, stream: int, stream_owner: object = None) -> int:
        """`stream_owner` is kept until the memory has gone back."""
        buffer = linked_pool(self.ordinal).allocate(nbytes, stream)
        if buffer.ptr:
            self._live[buffer.ptr] = buffer, stream, stream_owner
        return buffer.ptr

    def free(self, address: int, stream: int | None) -> None:
        if not address:
            return
        try:
            buffer, first_stream, _stream_owner = self._live.pop(address)
        except KeyError:
            raise ValueError(f"{address:#x} is not a live allocation of this gpualloc memory resource") from None
        buffer.free(None if stream == first_stream else stream)
