"""The kinds of argument that many calls share."""

from typing import Literal, Protocol, SupportsIndex


class HasCudaStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


StreamLike = SupportsIndex | HasCudaStream
Kind = Literal["device", "pinned", "managed"]
Backing = Literal["paged", "slab", "exact"]
